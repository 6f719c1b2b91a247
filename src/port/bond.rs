//! Following which members a bond uses, for the sockets that are bound to them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::watch;
use crate::device::{Device, Stacking};
use crate::error::{Error, Result};
use crate::privilege;
use crate::queue::BondMember;
use crate::sys::packet_socket::PacketSocket;

const OPERATION: &str = "follow the bond";

/// Gives the state of each of `members`, and starts a thread that keeps it current while any is in use.
pub(super) fn follow(bond: &Device, members: &[Device]) -> Result<Vec<Arc<BondMember>>> {
    let failed = |error| Error::io(OPERATION, &error).on(bond.name());
    let socket = Arc::new(PacketSocket::bind(bond.index()).map_err(|errno| failed(errno.into()))?);
    let state = |_| Arc::new(BondMember { is_active: false.into(), bond: Arc::clone(&socket) });
    let states: Vec<_> = members.iter().map(state).collect();
    let followed: Vec<_> =
        members.iter().map(Device::index).zip(states.iter().map(Arc::downgrade)).collect();
    let bond = bond.index();
    let look = move || {
        update(bond, &followed);
        followed.iter().any(|(_, state)| state.strong_count() > 0)
    };
    watch::links(look)
        .and_then(|work| privilege::spawn_powerless("xskit-bond", work))
        .map_err(failed)?;
    Ok(states)
}

fn update(bond: u32, followed: &[(u32, Weak<BondMember>)]) {
    for (index, state) in followed {
        let is_active = Stacking::query(*index).is_some_and(|it| it.is_active_member_of(bond));
        state.upgrade().inspect(|state| state.is_active.store(is_active, Relaxed));
    }
}
