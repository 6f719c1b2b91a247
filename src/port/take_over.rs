//! One process's port taking the place of another's.
//!
//! A queue has one UMEM at a time, so the old sockets must close before the new ones bind. The new process
//! first does all else that is slow or can fail.

use std::time::{Duration, Instant};

use crate::device::Device;
use crate::diagnostics::trace;
use crate::error::{Error, Result};
use crate::ipc::SocketList;
use crate::ipc::channel::{Capability, Peer, Server};
use crate::ipc::take_over::{NewProcess, NoOffer, OldProcess, TakeOverOffer};
use crate::program::XdpLinks;
use crate::queue::SocketFlag;
use crate::wait::HEALTH_INTERVAL;

/// By then every receiver that slept has woken once, and seen that it is to stay alert.
const ALERT_TIME: Duration = HEALTH_INTERVAL.saturating_add(Duration::from_millis(20));

fn topic(device: &Device, first_queue: u32) -> String {
    format!("port/{}/{first_queue}", device.index())
}

/// The process that offers the port which begins at `first_queue`. It goes on undisturbed.
pub(super) fn find_offer(
    device: &Device,
    first_queue: u32,
    other_user: Option<u32>,
) -> Result<TakeOverOffer, NoOffer> {
    let no_sockets = |_| Some(());
    let nothing_more = |_: &_, (), _| Ok(());
    match OldProcess::find(&topic(device, first_queue), other_user, 0, no_sockets, nothing_more) {
        Ok((offer, ())) => Ok(offer),
        Err(NoOffer::Refused(error)) => Err(NoOffer::Refused(error.on(device.name()))),
        Err(NoOffer::Nobody) => Err(NoOffer::Nobody),
    }
}

/// Lets other processes take the port over. The new process binds its sockets when the server is
/// dropped, so the server must live as long as ours do.
pub(super) fn offer(
    device: &Device,
    first_queue: u32,
    sockets: SocketList,
    links: XdpLinks,
) -> Result<Server> {
    let name = device.name().to_owned();
    let serve = move |peer: &Peer| serve_take_over(peer, &name, &sockets, &links);
    Server::start(&topic(device, first_queue), 1, Capability::NetAdmin, serve)
        .map_err(|error| Error::io("offer a port for taking over", &error).on(device.name()))
}

fn serve_take_over(peer: &Peer, interface: &str, sockets: &SocketList, links: &XdpLinks) {
    let process = peer.process;
    let start = Instant::now();
    sockets.set_flag(SocketFlag::StayAlert, true);

    let new_process = NewProcess(peer);
    let is_asked = new_process.offer(&[], links).is_ok() && new_process.await_request().is_ok();
    // The new process has nothing more to say, so whatever comes now is the end of its connection.
    if !is_asked || peer.has_spoken(ALERT_TIME.saturating_sub(start.elapsed())) {
        sockets.set_flag(SocketFlag::StayAlert, false);
        trace::warn("take_over_failed", interface, format_args!("process {process} has given up"));
        return;
    }

    trace::info("replaced", interface, format_args!("process {process} takes over the port"));
    sockets.for_each(|socket| {
        socket.leave_maps();
        socket.flags.set(SocketFlag::End, true);
    });
    // Closing the connection would tell the new process that the queues are free. This wait ends when
    // the server is dropped, or the new process is gone.
    while !peer.has_spoken(HEALTH_INTERVAL) {}
}
