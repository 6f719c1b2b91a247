//! Asking those who offer a topic, of whom any may be a stranger that stalls.

use std::io;
use std::time::Instant;

use super::name::Name;
use super::peer::{Fault, PATIENCE, Peer};

/// How many offers of other users root considers.
const MOST_STRANGERS: usize = 64;

/// What came of asking.
pub(crate) enum Answer<T> {
    Given(T),
    /// With the process. It explains why something else is in use, and alone proves nothing.
    Refused(Fault, u32),
    Nobody,
}

/// The first answer that `hear` accepts, from this user or root if possible. They all have one deadline.
pub(crate) fn ask<T>(
    topic: &str,
    hear: impl Fn(Peer, Instant) -> Result<T, Fault>,
) -> io::Result<Answer<T>> {
    let (mut answer, mut trusted, mut strangers) = (Answer::Nobody, Vec::new(), Vec::new());
    for name in Name::all(topic)? {
        match Peer::connect(&name) {
            Ok(peer) if peer.is_trusted() => trusted.push(peer),
            Ok(peer) => strangers.extend(Some(peer).filter(|_| strangers.len() < MOST_STRANGERS)),
            Err(Fault::Gone) => {}
            Err(fault) => answer = Answer::Refused(fault, name.process),
        }
    }
    let (deadline, mut first_refusal) = (Instant::now() + PATIENCE, None);
    for peer in trusted.into_iter().chain(strangers) {
        let process = peer.process;
        match hear(peer, deadline) {
            Ok(heard) => return Ok(Answer::Given(heard)),
            Err(Fault::Gone) => {}
            Err(fault) => _ = first_refusal.get_or_insert(Answer::Refused(fault, process)),
        }
    }
    Ok(first_refusal.unwrap_or(answer))
}
