//! One process's port taking the place of another's.
//!
//! A queue has one UMEM at a time, so the old sockets must close before the new ones bind. The new process
//! first does all else that is slow or can fail.

use std::time::{Duration, Instant};

use crate::channel::{Capability, Peer, Server};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::program::Links;
use crate::queue::{Duty, Roster};
use crate::socket::HEALTH_INTERVAL;
use crate::takeover::{Offer, Predecessor, Successor};
use crate::trace;

/// By then every receiver that slept has woken once, and seen that it is to stay alert.
const ALERT_TIME: Duration = HEALTH_INTERVAL.saturating_add(Duration::from_millis(20));

fn topic(device: &Device, first_queue: u32) -> String {
    format!("port/{}/{first_queue}", device.index())
}

pub(super) fn find(
    device: &Device,
    first_queue: u32,
    other_user: Option<u32>,
) -> Result<Offer<()>, Option<Error>> {
    let found = Predecessor::find(&topic(device, first_queue), other_user, 0, |_| Some(()));
    found.map_err(|refusal| refusal.map(|error| error.on(device.name())))
}

/// The new process goes on when the server is dropped, and so that must live as long as the sockets.
pub(super) fn offer(
    device: &Device,
    first_queue: u32,
    sockets: Roster,
    links: Links,
) -> Result<Server> {
    let name = device.name().to_owned();
    let serve = move |peer: &Peer| hand_over(peer, &name, &sockets, &links);
    Server::start(&topic(device, first_queue), 1, Capability::NetAdmin, serve)
        .map_err(|error| Error::io("offer a port for taking over", &error).on(device.name()))
}

fn hand_over(peer: &Peer, interface: &str, sockets: &Roster, links: &Links) {
    let (successor, process, start) = (Successor(peer), peer.process, Instant::now());
    sockets.for_each(|socket| socket.duties.set(Duty::StayAlert, true));
    let is_asked = successor.offer(&[], links).and_then(|()| successor.await_request()).is_ok();
    if !is_asked || peer.has_spoken(ALERT_TIME.saturating_sub(start.elapsed())) {
        sockets.for_each(|socket| socket.duties.set(Duty::StayAlert, false));
        return trace::warn(
            "take_over_failed",
            interface,
            format_args!("process {process} has given up"),
        );
    }
    trace::info("replaced", interface, format_args!("process {process} takes over the port"));
    sockets.for_each(|socket| {
        socket.leave_maps();
        socket.duties.set(Duty::End, true);
    });
    while !peer.has_spoken(HEALTH_INTERVAL) {}
}
