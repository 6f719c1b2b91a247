//! The conversation in which a new process takes over from an old one.
//!
//! | From | Message | Meaning |
//! |---|---|---|
//! | old | descriptors, twice | its kernel sockets, if any; the links of its programs |
//! | new | `Release` | let go of the queues |
//! | old | `Released` | done, but for the interfaces that it lists, where it has other sockets; a port just closes |
//! | new | `Commit` | it is receiving, so the old one can end |
//!
//! If the connection ends before that, whichever process is left goes on alone.

#![allow(dead_code, reason = "some steps are only for the UDP socket")]

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use crate::channel::{self, Answer, Fault, Kind, Others, PATIENCE, Peer};
use crate::error::{Error, Result};
use crate::program::Links;
use crate::retry;

pub(crate) const OPERATION: &str = "take over";
const MOST_LINKS: usize = 1024;
/// The old process may have to wait for the kernel to close each of many sockets.
const RELEASE_WAIT: Duration = Duration::from_secs(30);

/// The old process, to the new one.
#[derive(Debug)]
pub(crate) struct Predecessor(Peer);

/// What the old process has offered.
pub(crate) struct Offer<T> {
    pub(crate) from: Predecessor,
    pub(crate) sockets: T,
    pub(crate) links: Links,
}

impl Predecessor {
    /// `check` gets up to `most` sockets, and refuses them with `None`. Without an offer it gives the reason,
    /// if a process has given one. Only offers of this process's user and of `other_user` count.
    pub(crate) fn find<T>(
        topic: &str,
        other_user: Option<u32>,
        most: usize,
        check: impl Fn(Vec<OwnedFd>) -> Option<T>,
    ) -> Result<Offer<T>, Option<Error>> {
        let hear = |peer: Peer, deadline| {
            let sockets = check(peer.expect_descriptors(most, deadline)?).ok_or(Fault::Garbled)?;
            let links = Links::received(peer.expect_descriptors(MOST_LINKS, deadline)?)
                .ok_or(Fault::Garbled)?;
            Ok(Offer { from: Self(peer), sockets, links })
        };
        // Another take-over may be under way.
        let is_final = |answer: &_| !matches!(answer, Ok(Answer::Refused(Fault::Busy, _)));
        let ask = || channel::ask(topic, Others::Named(other_user), hear);
        match retry::until(PATIENCE, ask, is_final) {
            Ok(Answer::Given(offer)) => Ok(offer),
            Ok(Answer::Refused(fault, process)) => Err(Some(fault.explain(OPERATION, process))),
            Ok(Answer::Nobody) => Err(None),
            Err(error) => Err(Some(Error::io(OPERATION, &error))),
        }
    }

    pub(crate) fn process(&self) -> u32 {
        self.0.process
    }

    /// Has it let go of its queues, and gives the indices of the interfaces that it keeps.
    pub(crate) fn release(&self) -> Result<Vec<u32>> {
        match self
            .0
            .send(Kind::Release, &[])
            .and_then(|()| self.0.expect(Kind::Released, RELEASE_WAIT))
        {
            Ok(body) => Ok(body.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()),
            Err(Fault::Gone) => Ok(Vec::new()),
            Err(fault) => Err(fault.explain(OPERATION, self.0.process)),
        }
    }

    pub(crate) fn commit(self) {
        let _ = self.0.send(Kind::Commit, &[]);
    }
}

/// The new process, to the old one.
pub(crate) struct Successor<'a>(pub(crate) &'a Peer);

impl Successor<'_> {
    /// Has it ask again in a moment.
    pub(crate) fn put_off(&self) {
        let _ = self.0.send(Kind::Busy, &[]);
    }

    pub(crate) fn offer(&self, sockets: &[BorrowedFd<'_>], links: &Links) -> Result<(), Fault> {
        self.0.send_descriptors(sockets)?;
        self.0.send_descriptors(&links.descriptors())
    }

    /// It may first have to load a program and make its UMEMs.
    pub(crate) fn await_request(&self) -> Result<(), Fault> {
        self.0.expect(Kind::Release, RELEASE_WAIT).map(drop)
    }

    /// Says that the queues are free but for those of `kept`, and waits for as long as it takes to start.
    pub(crate) fn await_commit(&self, kept: &[u32]) -> Result<(), Fault> {
        let body: Vec<_> = kept.iter().flat_map(|index| index.to_le_bytes()).collect();
        self.0.send(Kind::Released, &body)?;
        self.0.expect(Kind::Commit, Duration::MAX).map(drop)
    }
}
