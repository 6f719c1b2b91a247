//! Telling a `tracing` subscriber when a port's link goes down and comes up.

use std::sync::{Arc, Weak};

use crate::device::{Device, LinkMonitor, Subscription};
use crate::diagnostics::trace;
use crate::queue::DeviceQueue;

/// Emits the events of `device` for as long as any of `queues` is bound.
pub(super) fn trace_link<'a>(device: &Device, queues: impl Iterator<Item = &'a Arc<DeviceQueue>>) {
    // A port works as well without its events.
    let Ok(monitor) = LinkMonitor::for_tracing() else { return };
    let name = device.name().to_owned();
    let queues: Vec<Weak<DeviceQueue>> = queues.map(Arc::downgrade).collect();
    let mut last_reason = None;
    monitor.subscribe(move || {
        let reason = why_down(&name);
        // After the query, since closing the last socket can itself take the link down.
        if queues.iter().all(|queue| queue.strong_count() == 0) {
            return Subscription::End;
        }
        if reason != last_reason {
            match &reason {
                Some(why) => {
                    trace::warn("link_down", &name, format_args!("the link is down: {why}"));
                }
                None => trace::info("link_up", &name, format_args!("the link is up")),
            }
            last_reason = reason;
        }
        Subscription::Keep
    });
}

/// `None` if the link is up.
fn why_down(interface: &str) -> Option<String> {
    match Device::query(interface) {
        Err(error) => Some(error.reason().to_owned()),
        Ok(device) if !device.is_up() => Some("it is switched off".to_owned()),
        Ok(device) if !device.has_carrier() => Some("it has no carrier".to_owned()),
        Ok(_) => None,
    }
}
