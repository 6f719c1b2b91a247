//! The conversation in which a new process takes over from an old one.
//!
//! | From | Message | Meaning |
//! |---|---|---|
//! | old | descriptors, twice | its kernel sockets, if any; the links of its programs |
//! | both | see `generations` | only if the old one may go on serving |
//! | new | `Release` | let go of the queues |
//! | old | `Released` | done, but for the interfaces that it lists, where it has other sockets; a port just closes |
//! | new | `Commit` | it is receiving, so the old one can end |
//!
//! If the connection ends before that, whichever process is left goes on alone.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::ipc::channel::{self, Answer, Fault, MessageKind, Others, PATIENCE, Peer};
use crate::program::XdpLinks;
use crate::retry;

pub(crate) const OPERATION: &str = "take over";
const MOST_LINKS: usize = 1024;
/// The old process may have to wait for the kernel to close each of many sockets.
pub(super) const RELEASE_WAIT: Duration = Duration::from_secs(30);

/// The new process's connection to the old one.
#[derive(Debug)]
pub(crate) struct OldProcess(pub(super) Peer);

/// What the old process has offered, apart from kernel sockets.
pub(crate) struct TakeOverOffer {
    pub(crate) from: OldProcess,
    pub(crate) links: XdpLinks,
}

/// Why there is nothing to take over.
pub(crate) enum NoOffer {
    Nobody,
    /// A process has refused, or could not be asked. That matters only if the caller then finds its
    /// interface or its port in use.
    Refused(Error),
}

impl OldProcess {
    /// Asks for the offer of `topic`. `check` gets up to `most` sockets, and refuses them with `None`.
    /// `go_on` has the rest of the conversation until its deadline. Only offers of this process's user and
    /// of `other_user` count.
    pub(crate) fn find<S, T>(
        topic: &str,
        other_user: Option<u32>,
        most: usize,
        check: impl Fn(Vec<OwnedFd>) -> Option<S>,
        go_on: impl Fn(&Self, S, Instant) -> Result<T, Fault>,
    ) -> Result<(TakeOverOffer, T), NoOffer> {
        let hear = |peer: Peer, deadline| {
            let sockets = peer.expect_descriptors(most, deadline)?;
            let sockets = check(sockets).ok_or(Fault::Garbled)?;
            let links = peer.expect_descriptors(MOST_LINKS, deadline)?;
            let links = XdpLinks::received(links).ok_or(Fault::Garbled)?;
            let from = Self(peer);
            let heard = go_on(&from, sockets, deadline)?;
            Ok((TakeOverOffer { from, links }, heard))
        };
        // Another take-over may be under way.
        let is_final = |answer: &_| !matches!(answer, Ok(Answer::Refused(Fault::Busy, _)));
        let ask = || channel::ask(topic, Others::Named(other_user), hear);
        match retry::until(PATIENCE, ask, is_final) {
            Ok(Answer::Given(offer)) => Ok(offer),
            Ok(Answer::Refused(fault, process)) => {
                Err(NoOffer::Refused(fault.explain(OPERATION, process)))
            }
            Ok(Answer::Nobody) => Err(NoOffer::Nobody),
            Err(error) => Err(NoOffer::Refused(Error::io(OPERATION, &error))),
        }
    }

    pub(crate) fn process(&self) -> u32 {
        self.0.process
    }

    /// Has the old process let go of its queues, and gives the indices of the interfaces that it keeps.
    pub(crate) fn release(&self) -> Result<Vec<u32>> {
        let asked = self.0.send(MessageKind::Release, &[]);
        match asked.and_then(|()| self.0.expect(MessageKind::Released, RELEASE_WAIT)) {
            Ok(body) => {
                let (indices, _) = body.as_chunks();
                Ok(indices.iter().copied().map(u32::from_le_bytes).collect())
            }
            Err(Fault::Gone) => Ok(Vec::new()),
            Err(fault) => Err(fault.explain(OPERATION, self.0.process)),
        }
    }

    /// Tells the old process that it can end.
    #[cfg(feature = "udp")]
    pub(crate) fn commit(self) {
        let _ = self.0.send(MessageKind::Commit, &[]);
    }
}

/// The old process's connection to the new one.
pub(crate) struct NewProcess<'a>(pub(crate) &'a Peer);

impl NewProcess<'_> {
    /// Has the new process ask again in a moment.
    #[cfg(feature = "udp")]
    pub(crate) fn put_off(&self) {
        let _ = self.0.send(MessageKind::Busy, &[]);
    }

    pub(crate) fn offer(&self, sockets: &[BorrowedFd<'_>], links: &XdpLinks) -> Result<(), Fault> {
        self.0.send_descriptors(sockets)?;
        self.0.send_descriptors(&links.descriptors())
    }

    /// Waits until the new process wants the queues. It may first have to load a program
    /// and make its UMEMs.
    pub(crate) fn await_request(&self) -> Result<(), Fault> {
        self.0.expect(MessageKind::Release, RELEASE_WAIT).map(drop)
    }

    /// Says that the queues are free, but for those of the interfaces in `kept`. It then waits for as
    /// long as the new process takes to start.
    #[cfg(feature = "udp")]
    pub(crate) fn await_commit(&self, kept: &[u32]) -> Result<(), Fault> {
        let body: Vec<_> = kept.iter().flat_map(|index| index.to_le_bytes()).collect();
        self.0.send(MessageKind::Released, &body)?;
        self.0.expect(MessageKind::Commit, Duration::MAX).map(drop)
    }
}
