//! Following the state of interfaces on a thread.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::poll::PollFlags;

use crate::device::Device;
use crate::privilege;
use crate::queue::DeviceQueue;
use crate::sys::netlink::Notifications;
use crate::sys::xsk;
use crate::trace;

/// How often the thread looks unasked, and so how soon it ends after the last socket.
const INTERVAL: Duration = Duration::from_millis(250);

/// Calls `look` now, and then on a new thread whenever a link may have changed, until it says to end.
pub(super) fn links(
    thread: &str,
    mut look: impl FnMut() -> bool + Send + 'static,
) -> io::Result<()> {
    let events = Notifications::of(&[libc::RTNLGRP_LINK])?;
    let mut goes_on = look();
    let run = move || {
        while goes_on {
            let _ = xsk::poll(events.as_fd(), PollFlags::POLLIN, INTERVAL);
            events.drain(|_| {});
            goes_on = look();
        }
    };
    privilege::spawn_powerless(thread, run).map(drop)
}

/// Tells a subscriber when `device` goes down and comes up, for as long as any of `queues` is bound.
pub(super) fn trace_link<'a>(device: &Device, queues: impl Iterator<Item = &'a Arc<DeviceQueue>>) {
    let (name, queues) =
        (device.name().to_owned(), queues.map(Arc::downgrade).collect::<Vec<Weak<_>>>());
    let mut last = None;
    let _ = links("xskit-link", move || {
        let fault = match Device::query(&name) {
            Err(error) => Some(error.reason().to_owned()),
            Ok(now) if !now.is_up() => Some("it is switched off".to_owned()),
            Ok(now) => (!now.has_carrier()).then(|| "it has no carrier".to_owned()),
        };
        let is_in_use = queues.iter().any(|queue| queue.strong_count() > 0);
        match &fault {
            _ if fault == last || !is_in_use => {}
            Some(why) => trace::warn("link_down", &name, format_args!("the link is down: {why}")),
            None => trace::info("link_up", &name, format_args!("the link is up")),
        }
        last = fault;
        is_in_use
    });
}
