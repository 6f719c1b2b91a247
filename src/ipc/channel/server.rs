//! Serving a topic to the processes of the same user, and to those of root that have a capability.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::geteuid;
use rustix::net::{Shutdown, SocketFlags, accept_with, listen, shutdown};

use super::name::Announcement;
use super::peer::{MessageKind, Peer};
use super::proof::{Capability, Proof};
use crate::sys::thread::BackgroundThread;

const THREAD: &str = "xskit-channel";
/// After a failure to accept, as for lack of descriptors.
const PAUSE: Duration = Duration::from_millis(100);
/// How many clients may owe their proof. Beyond that, the oldest is sent away.
const MOST_UNPROVEN: usize = 8;

/// Owns the threads, which have no capability. Dropping it has each client look gone to its thread,
/// and waits for those.
#[derive(Debug)]
pub(crate) struct Server {
    _thread: BackgroundThread,
}

impl Server {
    /// Runs `serve` on a thread for each client, for at most `most` at a time. Root must show `needed`
    /// to a server of another user.
    pub(crate) fn start(
        topic: &str,
        most: usize,
        needed: Capability,
        serve: impl Fn(&Peer) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let listener = Arc::new(Announcement::new(topic)?);
        listen(&listener.0, 64)?;
        let admission = Admission {
            listener: Arc::clone(&listener),
            listening_user: geteuid().as_raw(),
            own_proof: Proof::new()?,
            needed,
            unproven: Vec::new(),
        };
        // Shutting the listener down both wakes the thread and tells it to end.
        let wake = move || _ = shutdown(&listener.0, Shutdown::Both);
        let thread = BackgroundThread::spawn(THREAD, wake, move |_| run(admission, most, &serve))?;
        Ok(Self { _thread: thread })
    }
}

/// Ends when the listener has been shut down and every client's thread has ended.
fn run(mut admission: Admission, most: usize, serve: &(impl Fn(&Peer) + Sync)) {
    let mut clients = Vec::<Weak<Peer>>::new();
    thread::scope(|scope| {
        while let Some(peer) = admission.next_client() {
            clients.retain(|client| client.strong_count() > 0);
            if clients.len() >= most {
                let _ = peer.send(MessageKind::Busy, &[]);
                continue;
            }
            let peer = Arc::new(peer);
            clients.push(Arc::downgrade(&peer));
            let _ = thread::Builder::new().name(THREAD.to_owned()).spawn_scoped(scope, move || {
                serve(&peer);
                // Closing would not do while a forked child has a copy.
                let _ = shutdown(&peer, Shutdown::Both);
            });
        }
        for client in clients.iter().filter_map(Weak::upgrade) {
            let _ = shutdown(&client, Shutdown::Read);
        }
    });
}

/// Decides who becomes a client. It waits for no single process, so none can hold the others up.
struct Admission {
    listener: Arc<Announcement>,
    /// The user that clients see, even if the process has become another since.
    listening_user: u32,
    /// Made while the process still had its capabilities.
    own_proof: Proof,
    needed: Capability,
    /// Oldest first.
    unproven: Vec<Peer>,
}

impl Admission {
    /// `None` once the listener has been shut down.
    fn next_client(&mut self) -> Option<Peer> {
        loop {
            // A blocking `accept` would hold a descriptor meanwhile.
            let mut fds = vec![PollFd::new(self.listener.0.as_fd(), PollFlags::POLLIN)];
            for peer in &self.unproven {
                fds.push(PollFd::new(peer.as_fd(), PollFlags::POLLIN));
            }
            while poll(&mut fds, PollTimeout::NONE).is_err() {
                thread::sleep(PAUSE);
            }
            // The first entry is the listener's.
            let answered = fds[1..].iter().position(|fd| fd.any() == Some(true));
            let admitted = if let Some(index) = answered {
                let peer = self.unproven.remove(index);
                self.check_proof(peer)
            } else if fds[0].revents() == Some(PollFlags::POLLIN) {
                self.accept()
            } else {
                return None;
            };
            if admitted.is_some() {
                return admitted;
            }
        }
    }

    /// Gives the new connection if it needs no proof.
    fn accept(&mut self) -> Option<Peer> {
        let accepted = accept_with(&self.listener.0, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        let Ok(peer) = accepted.map_err(io::Error::from).and_then(Peer::new) else {
            thread::sleep(PAUSE);
            return None;
        };
        let is_own_user = peer.user == geteuid().as_raw();
        if is_own_user && peer.user == self.listening_user {
            return Some(peer);
        }
        if !is_own_user && peer.user != 0 {
            let _ = peer.send(MessageKind::Denied, &[]);
        } else if peer.send_proof(&self.own_proof).is_ok() {
            if self.unproven.len() == MOST_UNPROVEN {
                let oldest = self.unproven.remove(0);
                let _ = oldest.send(MessageKind::Busy, &[]);
            }
            self.unproven.push(peer);
        }
        None
    }

    /// Gives the connection back if its proof is good enough.
    fn check_proof(&self, peer: Peer) -> Option<Peer> {
        let is_capable = peer.expect_proof(self.needed).ok()?;
        if is_capable || peer.user == geteuid().as_raw() {
            return Some(peer);
        }
        let _ = peer.send(MessageKind::Incapable, &[self.needed as u8]);
        None
    }
}
