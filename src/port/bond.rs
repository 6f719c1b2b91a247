//! Following which members a bond uses, for the sockets that are bound to them.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::Duration;

use nix::poll::PollFlags;

use crate::device::{Device, Stacking};
use crate::error::{Error, Result};
use crate::privilege;
use crate::queue::BondMember;
use crate::sys::netlink::Notifications;
use crate::sys::packet_socket::PacketSocket;
use crate::sys::xsk;

const OPERATION: &str = "follow the bond";
/// How often the thread looks unasked, and so how soon it ends after the last socket.
const INTERVAL: Duration = Duration::from_millis(250);

/// Gives the state of each of `members`, and starts a thread that keeps it current while any is in use.
pub(super) fn follow(bond: &Device, members: &[Device]) -> Result<Vec<Arc<BondMember>>> {
    let failed = |error| Error::io(OPERATION, &error).on(bond.name());
    let socket = Arc::new(PacketSocket::bind(bond.index()).map_err(|errno| failed(errno.into()))?);
    let events = Notifications::of(&[libc::RTNLGRP_LINK]).map_err(failed)?;
    let state = |_| Arc::new(BondMember { is_active: false.into(), bond: Arc::clone(&socket) });
    let states: Vec<_> = members.iter().map(state).collect();
    let followed: Vec<_> =
        members.iter().map(Device::index).zip(states.iter().map(Arc::downgrade)).collect();
    let (bond, (starting, started)) = (bond.index(), mpsc::channel::<()>());
    let run = move || {
        let _ = privilege::drop_for_this_thread();
        update(bond, &followed);
        drop(starting);
        while followed.iter().any(|(_, state)| state.strong_count() > 0) {
            let _ = xsk::poll(events.as_fd(), PollFlags::POLLIN, INTERVAL);
            events.drain(|_| {});
            update(bond, &followed);
        }
    };
    thread::Builder::new().name("xskit-bond".to_owned()).spawn(run).map_err(failed)?;
    // The user may call `drop_capabilities` next, which fails while this thread still has any.
    let _ = started.recv();
    Ok(states)
}

fn update(bond: u32, followed: &[(u32, Weak<BondMember>)]) {
    for (index, state) in followed {
        let is_active = Stacking::query(*index).is_some_and(|it| it.is_active_member_of(bond));
        state.upgrade().inspect(|state| state.is_active.store(is_active, Relaxed));
    }
}
