//! The side of the process that has the packets.
//!
//! Each message of [`Kind::Copies`] has the number of copies lost so far, and then records. The first has
//! none, and is sent once the sockets are copying.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::channel::{Fault, Kind, MOST_BYTES, Peer, Server};
use crate::error::{Error, Result};
use crate::queue::{Backlog, CHUNK_BYTES, Duty, MOST_LISTENERS, Roster, SocketInfo, Tap};
use crate::trace;

/// How often a listener's thread looks for copies, so that no socket need wake it.
const INTERVAL: Duration = Duration::from_millis(2);

pub(super) fn topic(ifindex: u32) -> String {
    format!("dump/{ifindex}")
}

/// Lets other processes listen for as long as it lives.
#[derive(Debug)]
pub(crate) struct Offer {
    shared: Arc<Shared>,
    _server: Server,
}

#[derive(Debug, Default)]
struct Shared {
    tap: Arc<Tap>,
    sockets: Roster,
    /// Held while a socket is added, and while a listener comes or goes.
    changing: Mutex<()>,
}

impl Offer {
    pub(crate) fn new(interface: &str, ifindex: u32) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let (served, name) = (Arc::clone(&shared), interface.to_owned());
        let server =
            Server::start(&topic(ifindex), MOST_LISTENERS, move |peer| served.serve(peer, &name));
        let server =
            server.map_err(|error| Error::io("offer packets for dumping", &error).on(interface))?;
        Ok(Self { shared, _server: server })
    }

    pub(crate) fn add(&self, socket: &Arc<SocketInfo>) {
        socket.tap.get_or_init(|| Arc::clone(&self.shared.tap));
        let _turn = self.shared.changing.lock();
        self.shared.sockets.add(socket);
        socket.duties.set(Duty::Copy, self.shared.tap.has_listener());
    }
}

impl Shared {
    fn change_listeners<T>(&self, change: impl FnOnce() -> T) -> T {
        let (_turn, result) = (self.changing.lock(), change());
        let is_heard = self.tap.has_listener();
        self.sockets.for_each(|it| it.duties.set(Duty::Copy, is_heard));
        result
    }

    fn serve(&self, peer: &Peer, interface: &str) {
        let Some(backlog) = self.change_listeners(|| self.tap.open()) else { return };
        let Peer { process, user, .. } = peer;
        trace::info("dump", interface, format_args!("process {process} of user {user} listens"));
        let _ = forward(backlog, peer);
        let lost = backlog.lost.load(Ordering::Relaxed);
        self.change_listeners(|| backlog.close());
        trace::info(
            "dump_ended",
            interface,
            format_args!("process {process} has lost {lost} copies"),
        );
    }
}

/// While the listener does not read, this waits, and the backlog fills.
fn forward(backlog: &Backlog, peer: &Peer) -> Result<(), Fault> {
    let (mut body, mut told, mut is_over) = (Vec::with_capacity(MOST_BYTES), 0_u64, false);
    peer.send(Kind::Copies, &told.to_le_bytes())?;
    loop {
        let lost = backlog.lost.load(Ordering::Relaxed);
        body.clear();
        body.extend(lost.to_le_bytes());
        while body.len() + CHUNK_BYTES <= MOST_BYTES && backlog.read(&mut body) {}
        if std::mem::replace(&mut told, lost) != lost || body.len() > size_of_val(&lost) {
            peer.send(Kind::Copies, &body)?;
        }
        if body.len() + CHUNK_BYTES <= MOST_BYTES {
            if is_over {
                return Ok(());
            }
            // A listener has nothing to say, so it has gone, or the sockets have.
            is_over = peer.has_spoken(INTERVAL);
        }
    }
}
