//! The side of the process that has the packets.
//!
//! Each message of [`MessageKind::Copies`] has the number of copies lost so far, and then records. The first has
//! none, and is sent once the sockets are copying. A listener that shuts its end down gets the rest, and
//! then the end of the connection.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::diagnostics::tap::{Backlog, CHUNK_BYTES, MOST_LISTENERS, Tap, TapRecord};
use crate::diagnostics::trace;
use crate::error::{Error, Result};
use crate::ipc::SocketList;
use crate::ipc::channel::{Capability, Fault, MOST_BYTES, MessageKind, Peer, Server};
use crate::queue::{SocketFlag, SocketInfo};

/// How often a listener's thread looks for copies, so that no socket need wake it.
const INTERVAL: Duration = Duration::from_millis(2);
/// The length of the count of lost copies, with which each message begins.
const COUNT_BYTES: usize = size_of::<u64>();

pub(super) fn topic(ifindex: u32) -> String {
    format!("dump/{ifindex}")
}

/// Lets other processes listen for as long as it lives.
#[derive(Debug)]
pub(crate) struct Offer {
    copier: Arc<Copier>,
    _server: Server,
}

/// What an offer shares with the threads of its listeners.
#[derive(Debug, Default)]
struct Copier {
    tap: Arc<Tap>,
    sockets: SocketList,
    /// Held while a socket is added, and while a listener comes or goes.
    changing: Mutex<()>,
    /// Set when the offer is dropped. From then on no listener is waited for.
    is_closing: AtomicBool,
}

impl Offer {
    pub(crate) fn new(interface: &str, ifindex: u32) -> Result<Self> {
        let copier = Arc::<Copier>::default();
        let serve = {
            let copier = Arc::clone(&copier);
            let interface = interface.to_owned();
            move |peer: &Peer| copier.serve(peer, &interface)
        };
        let server = Server::start(&topic(ifindex), MOST_LISTENERS, Capability::NetRaw, serve)
            .map_err(|error| Error::io("offer packets for dumping", &error).on(interface))?;
        Ok(Self { copier, _server: server })
    }

    /// For a caller that picks the packets to copy itself.
    #[cfg(feature = "udp")]
    pub(crate) fn tap(&self) -> &Arc<Tap> {
        &self.copier.tap
    }

    /// Has listeners get the packets of `socket` too.
    pub(crate) fn add(&self, socket: &Arc<SocketInfo>) {
        socket.tap.get_or_init(|| Arc::clone(&self.copier.tap));
        let _changing = self.copier.changing.lock();
        self.copier.sockets.add(socket);
        socket.flags.set(SocketFlag::Copy, self.copier.tap.has_listener());
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.copier.is_closing.store(true, Ordering::Relaxed);
    }
}

impl Copier {
    /// Runs `change`, and then has the sockets copy just if anyone listens.
    fn change_listeners<T>(&self, change: impl FnOnce() -> T) -> T {
        let _changing = self.changing.lock();
        let result = change();
        let is_heard = self.tap.has_listener();
        self.sockets.set_flag(SocketFlag::Copy, is_heard);
        result
    }

    fn serve(&self, peer: &Peer, interface: &str) {
        let Some(backlog) = self.change_listeners(|| self.tap.open()) else { return };
        let Peer { process, user, .. } = peer;
        trace::info("dump", interface, format_args!("process {process} of user {user} listens"));
        let _ = self.forward(backlog, peer);
        let lost = backlog.lost.load(Ordering::Relaxed);
        self.change_listeners(|| backlog.close());
        trace::info(
            "dump_ended",
            interface,
            format_args!("process {process} has lost {lost} copies"),
        );
    }

    /// While the listener does not read, this waits, and the backlog fills.
    fn forward(&self, backlog: &Backlog, peer: &Peer) -> Result<(), Fault> {
        let mut body = Vec::with_capacity(MOST_BYTES);
        let mut lost_told = 0_u64;
        let mut is_over = false;
        peer.send(MessageKind::Copies, &lost_told.to_le_bytes())?;
        loop {
            let lost = backlog.lost.load(Ordering::Relaxed);
            body.clear();
            body.extend(lost.to_le_bytes());
            while body.len() + CHUNK_BYTES <= MOST_BYTES && backlog.read(&mut body) {}
            if lost != lost_told || body.len() > COUNT_BYTES {
                match self.send_until_closing(peer, &body) {
                    Err(Fault::Busy) => return count_the_rest(backlog, peer, body),
                    result => result?,
                }
                lost_told = lost;
            }
            let has_caught_up = body.len() + CHUNK_BYTES <= MOST_BYTES;
            if is_over && has_caught_up {
                return Ok(());
            }
            // A listener has nothing to say, so it is ending, or the sockets are.
            let pause = if has_caught_up { INTERVAL } else { Duration::ZERO };
            if !is_over && peer.has_spoken(pause) {
                backlog.stop();
                is_over = true;
            }
        }
    }

    fn send_until_closing(&self, peer: &Peer, body: &[u8]) -> Result<(), Fault> {
        loop {
            match peer.send_within(MessageKind::Copies, body, INTERVAL) {
                Err(Fault::Busy) if !self.is_closing.load(Ordering::Relaxed) => {}
                result => return result,
            }
        }
    }
}

/// Tells the listener that the copies of the message `unsent` are lost, with all that are behind them.
fn count_the_rest(backlog: &Backlog, peer: &Peer, mut unsent: Vec<u8>) -> Result<(), Fault> {
    backlog.stop();
    unsent.drain(..COUNT_BYTES);
    loop {
        let mut records = &unsent[..];
        while TapRecord::read(&mut records).is_some() {
            backlog.lost.fetch_add(1, Ordering::Relaxed);
        }
        unsent.clear();
        if !backlog.read(&mut unsent) {
            break;
        }
    }
    peer.send_last(MessageKind::Copies, &backlog.lost.load(Ordering::Relaxed).to_le_bytes())
}
