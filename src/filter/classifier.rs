//! Applying a filter to packets that a program already has.

use super::compile::Interpreter;
use super::{Action, Filter};
use crate::error::{Error, Result};

/// Says what a [`Filter`] would do with a packet, without the kernel and with no capability. It
/// interprets the XDP program that is compiled for the filter, so the two agree.
///
/// ```
/// use xskit::filter::Classifier;
/// use xskit::Action;
///
/// let classifier = Classifier::new(&"arp".parse()?)?;
/// let arp = [&[0xff; 12][..], &[0x08, 0x06], &[0; 28]].concat();
/// assert_eq!(classifier.verdict(&arp).action, Action::Socket);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct Classifier {
    interpreter: Interpreter,
    /// The action of each rule, and last the one for packets that match none.
    actions: Vec<Action>,
}

/// What a filter does with one packet.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Verdict {
    /// The number of the first rule that matched, if one did.
    pub rule: Option<usize>,
    /// Where the packet would go.
    pub action: Action,
}

impl Classifier {
    /// Compiles `filter`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a filter past its limits, or too large to compile.
    pub fn new(filter: &Filter) -> Result<Self> {
        filter.check()?;
        let Some(interpreter) = filter.interpreter() else {
            let reason = "its program would be too long";
            let remedy = "give many addresses or ports to one `Match`, and not each a rule";
            return Err(Error::invalid("compile a filter", reason, remedy));
        };
        Ok(Self { interpreter, actions: filter.actions().cloned().collect() })
    }

    /// `packet` starts with its Ethernet header.
    pub fn verdict(&self, packet: &[u8]) -> Verdict {
        let Some(number) = self.interpreter.run(packet) else {
            return Verdict { rule: None, action: Action::Pass };
        };
        let is_default = number + 1 == self.actions.len();
        let rule = if is_default { None } else { Some(number) };
        Verdict { rule, action: self.actions[number].clone() }
    }
}
