//! Serving a topic to the processes of the same user, and to root's.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::net::{Shutdown, SocketFlags, accept_with, listen, shutdown};

use super::name::Announcement;
use super::peer::{Kind, Peer};
use crate::privilege;

const THREAD: &str = "xskit-channel";
/// After a failure to accept, as for lack of descriptors.
const PAUSE: Duration = Duration::from_millis(100);

/// Owns the threads, which have no capability. Dropping it has each client look gone to its thread,
/// and waits for those.
#[derive(Debug)]
pub(crate) struct Server {
    listener: Arc<Announcement>,
    /// `None` only during the drop.
    thread: Option<JoinHandle<()>>,
    /// The id of the process that started the thread.
    process: u32,
}

impl Server {
    /// Runs `serve` on a thread for each client, for at most `most` at a time.
    pub(crate) fn start(
        topic: &str,
        most: usize,
        serve: impl Fn(&Peer) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let listener = Arc::new(Announcement::new(topic)?);
        listen(&listener.0, 64)?;
        let shared = Arc::clone(&listener);
        let thread = privilege::spawn_powerless(THREAD, move || accept(&shared, most, &serve))?;
        Ok(Self { listener, thread: Some(thread), process: std::process::id() })
    }
}

fn accept(listener: &Announcement, most: usize, serve: &(impl Fn(&Peer) + Sync)) {
    let mut clients = Vec::<Weak<Peer>>::new();
    thread::scope(|scope| {
        while await_client(listener) {
            let accepted = accept_with(&listener.0, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
            let Ok(peer) = accepted.map_err(io::Error::from).and_then(Peer::new).map(Arc::new)
            else {
                thread::sleep(PAUSE);
                continue;
            };
            clients.retain(|client| client.strong_count() > 0);
            if !peer.is_trusted() || clients.len() >= most {
                let _ = peer.send(if peer.is_trusted() { Kind::Busy } else { Kind::Denied }, &[]);
                continue;
            }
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

/// False once `listener` has been shut down. A blocking `accept` would hold a descriptor meanwhile.
fn await_client(listener: &Announcement) -> bool {
    let mut fds = [PollFd::new(listener.0.as_fd(), PollFlags::POLLIN)];
    while poll(&mut fds, PollTimeout::NONE).is_err() {
        thread::sleep(PAUSE);
    }
    fds[0].revents() == Some(PollFlags::POLLIN)
}

impl Drop for Server {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        // A forked child has no such thread, and shares the socket with its parent.
        if self.process != std::process::id() {
            return std::mem::forget(thread);
        }
        let _ = shutdown(&self.listener.0, Shutdown::Both);
        let _ = thread.join();
    }
}

// The thread's handle is touched only by the drop.
impl std::panic::UnwindSafe for Server {}
impl std::panic::RefUnwindSafe for Server {}
