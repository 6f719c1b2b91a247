//! Trying a filter on packets, with no interface.

use std::mem;

use super::load::{self, LoadSettings, MAX_SOCKETS_PER_QUEUE, ProgramForm};
use super::maps::{FilterStatistics, LoadedFilter};
use crate::error::{Error, ErrorKind, Result};
use crate::filter::{Action, Filter, HintSources, Verdict};
use crate::sys::bpf;
use crate::want::Fallback;

const OPERATION: &str = "try a filter";
const ETHERNET_LEN: usize = 14;
/// The most that any MTU lets in.
const LONGEST_TRIED: usize = ETHERNET_LEN + u16::MAX as usize;
/// This reaches past all headers. A kernel without formulas reads no further, and its test run takes no
/// more than a page.
const LONGEST_WITHOUT_FORMULAS: usize = 1024;

/// Shows what a [`Filter`] would do with a packet, by running the real XDP program on it in the
/// kernel. Nothing is attached, and nothing is sent.
///
/// ```no_run
/// use xskit::program::DryRun;
/// use xskit::Action;
///
/// let mut dry_run = DryRun::new(&"arp".parse()?)?;
/// let arp = [&[0xff; 12][..], &[0x08, 0x06], &[0; 28]].concat();
/// assert_eq!(dry_run.verdict(&arp)?.action, Action::Socket);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct DryRun {
    loaded: LoadedFilter,
    actions: Vec<Action>,
    /// The counts before the next packet. The one that then rises shows which rule matched.
    counted: FilterStatistics,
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
        let loaded = load::load(&LoadSettings::default(), HintSources::default(), None)?;
        let mut dry_run =
            Self { loaded, actions: Vec::new(), counted: FilterStatistics::default() };
        dry_run.set_filter(filter)?;
        Ok(dry_run)
    }

    /// Changes to another filter.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new). The old filter then stays.
    pub fn set_filter(&mut self, filter: &Filter) -> Result<()> {
        filter.check()?;
        // No packet leaves, so every slot is allowed, and any index will do for an interface.
        let actions = filter.resolve_actions(MAX_SOCKETS_PER_QUEUE, |_| Ok(0))?;
        self.loaded.set(filter, &actions, ProgramForm::Compiled)?;
        self.actions = filter.actions().cloned().collect();
        self.counted = self.loaded.statistics()?;
        Ok(())
    }

    /// Has one entry if the filter got no program of its own, and the general one runs in its place.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        Vec::from_iter(self.loaded.entry.form().fallback())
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
        let longest =
            if self.loaded.supports_formulas { LONGEST_TRIED } else { LONGEST_WITHOUT_FORMULAS };
        let packet = &packet[..packet.len().min(longest)];
        bpf::test_run(self.loaded.entry.program(), packet)
            .map_err(|errno| Error::os(OPERATION, errno))?;

        let before = mem::replace(&mut self.counted, self.loaded.statistics()?);
        let rule = self.counted.rules.iter().zip(&before.rules).position(|(now, then)| now != then);
        // The action for packets that match no rule comes after those of the rules.
        let action = self.actions[rule.unwrap_or(before.rules.len())].clone();
        Ok(Verdict { rule, action })
    }
}
