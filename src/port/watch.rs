//! Following the state of interfaces on a thread.

use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

use nix::poll::PollFlags;

use crate::device::Device;
use crate::privilege::{self, Holder};
use crate::queue::DeviceQueue;
use crate::sys::netlink::Notifications;
use crate::sys::xsk;
use crate::trace;

/// How often the thread looks unasked, and so how soon it ends after the last socket.
const INTERVAL: Duration = Duration::from_millis(250);

/// Gives the work of a thread that calls `look` whenever a link may have changed, until that says to end.
pub(super) fn links(mut look: impl FnMut() -> bool) -> io::Result<impl FnOnce()> {
    let events = Notifications::of(&[libc::RTNLGRP_LINK])?;
    let mut goes_on = look();
    Ok(move || {
        while goes_on {
            let _ = xsk::poll(events.as_fd(), PollFlags::POLLIN, INTERVAL);
            events.drain(|_| {});
            goes_on = look();
        }
    })
}

/// Tells a subscriber when `device` goes down and comes up, for as long as any of `queues` is bound.
pub(super) fn trace_link<'a>(device: &Device, queues: impl Iterator<Item = &'a Arc<DeviceQueue>>) {
    let (name, queues) =
        (device.name().to_owned(), queues.map(Arc::downgrade).collect::<Vec<Weak<_>>>());
    let mut last = None;
    // Nobody has asked for this thread, and glibc aborts a `setuid` that fails in one without capabilities.
    let mut holder = Some(Holder::new(None));
    let work = links(move || {
        if let Some(_asked) = holder.take_if(|holder| holder.is_asked()) {
            let _ = privilege::drop_for_this_thread();
        }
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
    let _ = work.and_then(|work| thread::Builder::new().name("xskit-link".to_owned()).spawn(work));
}
