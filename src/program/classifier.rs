//! Applying a filter to packets that a program already has.

use super::dry_run::Verdict;
use crate::error::{Error, Result};
use crate::filter::{Action, Filter, Interpreter};

/// Says what a [`Filter`] would do with a packet, without the kernel and with no capability. It
/// interprets the XDP program that is compiled for the filter, so the two agree.
///
/// ```
/// use xskit::{Action, Classifier};
///
/// let classifier = Classifier::new(&"arp".parse()?)?;
/// let arp = [&[0xff; 12][..], &[0x08, 0x06], &[0; 28]].concat();
/// assert_eq!(classifier.verdict(&arp).action, Action::Socket);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct Classifier {
    interpreter: Interpreter,
    actions: Vec<Action>,
}

impl Classifier {
    /// Compiles `filter`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a filter past its limits, or too large to compile.
    pub fn new(filter: &Filter) -> Result<Self> {
        filter.check()?;
        let too_large = || {
            let remedy = "give many addresses or ports to one `Match`, and not each a rule";
            Error::invalid("compile a filter", "its program would be too long", remedy)
        };
        let interpreter = filter.interpreter().ok_or_else(too_large)?;
        Ok(Self { interpreter, actions: filter.actions().cloned().collect() })
    }

    /// `packet` starts with its Ethernet header.
    pub fn verdict(&self, packet: &[u8]) -> Verdict {
        let number = self.interpreter.run(packet);
        let action = number.map_or(Action::Pass, |number| self.actions[number].clone());
        Verdict { rule: number.filter(|number| number + 1 < self.actions.len()), action }
    }
}
