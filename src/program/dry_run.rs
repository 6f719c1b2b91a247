//! Trying a filter on packets, with no interface.

use super::form::Fallbacks;
use super::load::{self, MAX_SOCKETS_PER_QUEUE, Settings};
use super::rules::{FilterStatistics, Rules};
use crate::error::{Error, ErrorKind, Result};
use crate::filter::{Action, Filter, Hints};
use crate::sys::bpf;
use crate::want::Fallback;

const OPERATION: &str = "try a filter";
const ETHERNET_LEN: usize = 14;
/// The most that any MTU lets in.
const LONGEST_TRIED: usize = ETHERNET_LEN + u16::MAX as usize;
/// Beyond all headers. A kernel that cannot read further takes no more than a page either.
const HEADERS: usize = 1024;

/// Shows what a [`Filter`] would do with a packet, by running the real XDP program on it in the
/// kernel. Nothing is attached, and nothing is sent.
///
/// ```no_run
/// use xskit::{Action, DryRun};
///
/// let mut dry_run = DryRun::new(&"arp".parse()?)?;
/// let arp = [&[0xff; 12][..], &[0x08, 0x06], &[0; 28]].concat();
/// assert_eq!(dry_run.verdict(&arp)?.action, Action::Socket);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct DryRun {
    rules: Rules,
    actions: Vec<Action>,
    counted: FilterStatistics,
    fallbacks: Fallbacks,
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

impl DryRun {
    /// Loads the program with `filter`. This needs `CAP_BPF` and `CAP_NET_ADMIN`. The interface of a
    /// redirect need not exist.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] for a filter past its limits, or [`ErrorKind::PermissionDenied`].
    pub fn new(filter: &Filter) -> Result<Self> {
        filter.check()?;
        let rules = load::load(&Settings::default(), Hints::default(), None)?;
        let mut this = Self {
            rules,
            actions: Vec::new(),
            counted: FilterStatistics::default(),
            fallbacks: Fallbacks::new(&[]),
        };
        this.set_filter(filter)?;
        Ok(this)
    }

    /// Changes to another filter.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new). The old filter then stays.
    pub fn set_filter(&mut self, filter: &Filter) -> Result<()> {
        filter.check()?;
        self.rules.set(filter, &filter.verdicts(MAX_SOCKETS_PER_QUEUE, |_| Ok(0))?, Ok(()))?;
        self.actions = filter.actions().cloned().collect();
        self.counted = self.rules.statistics()?;
        Ok(())
    }

    /// Has one entry if the filter got no program of its own, and the general one runs in its place.
    pub fn fallbacks(&self) -> &[Fallback] {
        self.fallbacks.of(self.rules.entry.form())
    }

    /// Runs the program on `packet`, which starts with its Ethernet header.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidLength`] for a packet shorter than that header.
    pub fn verdict(&mut self, packet: &[u8]) -> Result<Verdict> {
        if packet.len() < ETHERNET_LEN {
            let reason = format!("the packet has {} bytes", packet.len());
            let remedy = "give at least the 14 of an Ethernet header";
            return Err(Error::new(ErrorKind::InvalidLength, OPERATION, reason, remedy));
        }
        let longest = if self.rules.reads_bytes { LONGEST_TRIED } else { HEADERS };
        bpf::test_run(self.rules.entry.program(), &packet[..packet.len().min(longest)])
            .map_err(|errno| Error::os(OPERATION, errno))?;
        let before = std::mem::replace(&mut self.counted, self.rules.statistics()?);
        let rule = self.counted.rules.iter().zip(&before.rules).position(|(now, then)| now != then);
        Ok(Verdict { rule, action: self.actions[rule.unwrap_or(before.rules.len())].clone() })
    }
}
