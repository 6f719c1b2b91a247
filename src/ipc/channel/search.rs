//! Asking those who offer a topic, of whom any may be a stranger that stalls.

use std::io;
use std::time::{Duration, Instant};

use nix::unistd::geteuid;

use super::fault::Fault;
use super::name::Name;
use super::peer::{PATIENCE, Peer, Standing};

/// How many offers of strangers are considered: in all, and for each user.
const MOST_STRANGERS: usize = 64;
const MOST_FOR_ONE_USER: usize = 4;
/// How long a server that has spoken has for the rest, if others have used the time up.
const GRACE: Duration = Duration::from_secs(1);

/// Whose offers a client takes, besides those of its own user.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Others {
    /// Those of this user alone, if there is one.
    Named(Option<u32>),
    /// Anyone's, because what is offered cannot be forged.
    Any,
}

/// What came of asking.
pub(crate) enum Answer<T> {
    Given(T),
    /// With the id of the process. It explains why something else is in use, and alone proves nothing.
    Refused(Fault, u32),
    Nobody,
}

/// A process of this user or of `other_user` that offers `topic`. It need not answer.
#[cfg(feature = "udp")]
pub(crate) fn trusted_process(topic: &str, other_user: Option<u32>) -> Option<u32> {
    let names = Name::all(topic).ok()?;
    let mut peers = names.iter().filter_map(|name| Peer::connect(name).ok());
    let trusted =
        peers.find(|peer| peer.user == geteuid().as_raw() || Some(peer.user) == other_user)?;
    Some(trusted.process)
}

/// The first answer that `hear` accepts, from this user if possible. They all have one deadline.
pub(crate) fn ask<T>(
    topic: &str,
    others: Others,
    hear: impl Fn(Peer, Instant) -> Result<T, Fault>,
) -> io::Result<Answer<T>> {
    let own_user = geteuid().as_raw();
    let mut answer = Answer::Nobody;
    let mut candidates = Vec::new();
    let mut strangers = Vec::<(Peer, Standing)>::new();
    for name in Name::all(topic)? {
        let peer = match Peer::connect(&name) {
            Ok(peer) => peer,
            Err(Fault::Gone) => continue,
            Err(fault) => {
                answer = Answer::Refused(fault, name.process);
                continue;
            }
        };
        match others {
            _ if peer.user == own_user => candidates.push((peer, Standing::OwnUser)),
            Others::Named(user) if user == Some(peer.user) => {
                candidates.push((peer, Standing::NamedUser));
            }
            Others::Named(_) => answer = Answer::Refused(Fault::Unnamed(peer.user), peer.process),
            Others::Any => {
                let of_user = strangers.iter().filter(|(other, _)| other.user == peer.user).count();
                if of_user < MOST_FOR_ONE_USER && strangers.len() < MOST_STRANGERS {
                    strangers.push((peer, Standing::Tolerated));
                }
            }
        }
    }
    candidates.append(&mut strangers);

    let deadline = Instant::now() + PATIENCE;
    let mut first_refusal = None;
    for (peer, standing) in candidates {
        let process = peer.process;
        let left = deadline.saturating_duration_since(Instant::now());
        let heard = match peer.greet(standing, left) {
            Ok(()) => hear(peer, deadline.max(Instant::now() + GRACE)),
            Err(fault) => Err(fault),
        };
        match heard {
            Ok(heard) => return Ok(Answer::Given(heard)),
            Err(Fault::Gone) => {}
            Err(fault) => {
                first_refusal.get_or_insert(Answer::Refused(fault, process));
            }
        }
    }
    // What a server has said explains more than a failure to reach another.
    Ok(first_refusal.unwrap_or(answer))
}
