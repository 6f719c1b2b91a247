//! Following which members a bond uses, for the sockets that are bound to them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use crate::device::{Device, LinkMonitor, Stacking, Subscription};
use crate::error::{Error, Result};
use crate::queue::BondMember;
use crate::sys::packet_socket::PacketSocket;

const OPERATION: &str = "follow the bond";

/// Gives the state of each of `members`. The monitor of links keeps those current while any is in use.
pub(super) fn follow(bond: &Device, members: &[Device]) -> Result<Vec<Arc<BondMember>>> {
    let failed = |error| Error::io(OPERATION, &error).on(bond.name());
    let bond_index = bond.index();
    let socket = PacketSocket::bind(bond_index).map_err(|errno| failed(errno.into()))?;
    let socket = Arc::new(socket);

    let mut states = Vec::new();
    let mut followed = Vec::new();
    for member in members {
        let state = BondMember { is_active: AtomicBool::new(false), bond: Arc::clone(&socket) };
        let state = Arc::new(state);
        followed.push((member.index(), Arc::downgrade(&state)));
        states.push(state);
    }

    let monitor = LinkMonitor::for_bonds().map_err(failed)?;
    monitor.subscribe(move || update(bond_index, &followed));
    Ok(states)
}

/// `followed` has each member's interface index and state.
fn update(bond_index: u32, followed: &[(u32, Weak<BondMember>)]) -> Subscription {
    let mut subscription = Subscription::End;
    for (member_index, state) in followed {
        let stacking = Stacking::query(*member_index);
        let is_active = stacking.is_some_and(|stacking| stacking.is_active_member_of(bond_index));
        if let Some(state) = state.upgrade() {
            state.is_active.store(is_active, Ordering::Relaxed);
            subscription = Subscription::Keep;
        }
    }
    subscription
}
