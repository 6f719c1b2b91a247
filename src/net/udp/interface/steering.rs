//! The filter that takes each socket's datagrams to its slot, and leaves the rest to the kernel.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use crate::error::Result;
use crate::filter::{Action, Filter, Match, Prefix};
use crate::host::policy::{Cleared, Obstacle};
use crate::host::route::{RouteReader, RoutingTables};
use crate::lock::Lock;
use crate::net::udp::settings::Listening;
use crate::packet::ETHERNET_LEN;
use crate::program::{Program, SocketMap};
use crate::queue::SocketInfo;

/// The length field of IPv6 leaves this much of the packet out.
const IPV6_LEN: u16 = 40;

/// What the filter depends on, besides the sockets.
#[derive(Debug, PartialEq)]
struct HostSettings {
    mac: [u8; 6],
    /// Of an IP packet. A longer one does not fit a frame, or was merged from several.
    longest: u16,
    /// Those for which the kernel would take a datagram here.
    local: Vec<IpAddr>,
    /// Sources that are likely forged. The kernel decides, by `accept_local` among others.
    suspect: Vec<Prefix>,
}

type Listeners = BTreeMap<u8, Listening>;

#[derive(Debug)]
pub(super) enum SteeringTarget {
    Program(Arc<Program>),
    /// Another loader's program chooses the packets, for one slot. Its sockets are in the map only while
    /// a filter of ours would send them something.
    Map(Arc<SocketMap>, Lock<Vec<Weak<SocketInfo>>>),
}

#[derive(Debug)]
pub(crate) struct Steering {
    pub(crate) index: u32,
    target: SteeringTarget,
    /// The longest packet that a frame takes.
    room: usize,
    pub(crate) routes: Lock<RouteReader>,
    /// Set while the program cannot tell which VLAN a datagram is in.
    pub(super) hidden_tags: Lock<Option<Obstacle>>,
    /// By slot.
    listeners: Lock<Listeners>,
    /// What the program's filter was made for. It stays locked for the whole of an update, so that an
    /// older filter never replaces a newer one.
    installed: Lock<Option<(Option<HostSettings>, Listeners)>>,
}

impl Steering {
    pub(super) fn new(
        index: u32,
        target: SteeringTarget,
        room: usize,
        routes: RouteReader,
    ) -> Self {
        let (listeners, installed) = Default::default();
        Self {
            index,
            target,
            room,
            routes: Lock::new(routes),
            hidden_tags: Lock::default(),
            listeners,
            installed,
        }
    }

    pub(super) fn program(&self) -> Option<&Arc<Program>> {
        if let SteeringTarget::Program(program) = &self.target { Some(program) } else { None }
    }

    pub(super) fn register(&self, slot: u8, sockets: &[Arc<SocketInfo>]) -> Result<()> {
        match &self.target {
            SteeringTarget::Program(program) => {
                for socket in sockets {
                    program.register_slot(&**socket, slot.into())?;
                }
                Ok(())
            }
            SteeringTarget::Map(_, known) => {
                *known.lock() = sockets.iter().map(Arc::downgrade).collect();
                self.update(true)
            }
        }
    }

    /// Keeps an update from putting the sockets back in another loader's map.
    pub(super) fn unregister(&self) {
        if let SteeringTarget::Map(_, sockets) = &self.target {
            sockets.lock().clear();
        }
    }

    /// From the next update on, the datagrams for `listener` go to `slot`.
    pub(super) fn assign(&self, slot: u8, listener: Listening) {
        self.listeners.lock().insert(slot, listener);
    }

    /// The slot's rule stays until the next change. That is harmless: the program passes a packet to
    /// the kernel when its slot is empty.
    pub(super) fn forget(&self, slot: u8) {
        self.listeners.lock().remove(&slot);
    }

    /// Why the host's settings keep incoming datagrams off the fast path, if they do.
    pub(super) fn obstacle(&self) -> Option<String> {
        if let Some(obstacle) = &*self.hidden_tags.lock() {
            return Some(obstacle.to_string());
        }
        if let Some(address) = self.uncleared_under_other_loader() {
            return Some(format!(
                "the host's policy may touch datagrams for {address}, which another loader's program \
                 cannot tell from the others, so the kernel socket receives everything"
            ));
        }
        host_obstacle(&self.routes.lock().tables(), self.index).map(|obstacle| obstacle.reason)
    }

    fn uncleared_under_other_loader(&self) -> Option<IpAddr> {
        let SteeringTarget::Map(..) = self.target else { return None };
        let host = self.host(&self.routes.lock().tables())?;
        self.listeners.lock().values().find_map(|listener| uncleared(&host, listener))
    }

    fn host(&self, tables: &RoutingTables) -> Option<HostSettings> {
        let link = tables.host.link(self.index).filter(|_| self.hidden_tags.lock().is_none())?;
        let suspect = tables.suspect_sources(link);
        let mut local = tables.local_addresses(self.index, link).ok()?;
        local.retain(|address| address.is_ipv6() || suspect.is_ok());
        Some(HostSettings {
            mac: link.mac?,
            longest: (link.mtu as usize).min(self.room - ETHERNET_LEN) as u16,
            local,
            suspect: suspect.unwrap_or_default(),
        })
    }

    /// Has the filter follow the host and the sockets. Only a thread with capabilities gets it
    /// compiled, and with `anew` one does so even if nothing has changed.
    pub(crate) fn update(&self, anew: bool) -> Result<()> {
        let mut installed = self.installed.lock();
        let host = self.host(&self.routes.lock().tables());
        let listeners = self.listeners.lock().clone();
        let is_current = installed.as_ref().is_some_and(|(old_host, old)| {
            *old_host == host
                && listeners.iter().all(|(slot, listener)| old.get(slot) == Some(listener))
        });
        if anew || !is_current {
            // After a failure, the next update tries again.
            *installed = None;
            match &self.target {
                SteeringTarget::Program(program) => {
                    let filter = host
                        .as_ref()
                        .map_or_else(Filter::none, |host| self.filter(host, &listeners));
                    // The old filter may take what is no longer allowed, so the kernel gets everything.
                    program
                        .set_filter(&filter)
                        .inspect_err(|_| _ = program.set_filter(&Filter::none()))?;
                }
                SteeringTarget::Map(map, sockets) => {
                    let listens = |listener: &Listening| {
                        listener.obstacle.is_none()
                            && [0, self.index].contains(&listener.device)
                            && listener.cleared != Cleared::Nothing
                            && host.as_ref().is_some_and(|host| uncleared(host, listener).is_none())
                    };
                    let is_open = listeners.values().any(listens);
                    for socket in sockets.lock().iter().filter_map(Weak::upgrade) {
                        if is_open { map.register(&*socket)? } else { _ = socket.leave_maps() }
                    }
                }
            }
            *installed = Some((host, listeners));
        }
        Ok(())
    }

    fn filter(&self, host: &HostSettings, listeners: &Listeners) -> Filter {
        let fits = |version: Match, most: u16| version.and(Match::ip_length_below(most + 1));
        let fits = fits(Match::ipv4(), host.longest)
            .or(fits(Match::ipv6(), host.longest.saturating_sub(IPV6_LEN)));
        let ours = Match::destination_mac(host.mac).and(Match::untagged());
        let plain = ours.and(Match::udp()).and(!Match::ip_options()).and(fits);
        let for_kernel = (!plain).or(Match::source(host.suspect.iter().copied()));
        let mut listeners: Vec<_> = listeners.iter().collect();
        listeners.retain(|(_, listener)| [0, self.index].contains(&listener.device));
        // With `SO_REUSEADDR` several can match, and the kernel takes the most particular.
        listeners.sort_by_key(|(_, listener)| {
            (listener.local.ip().is_unspecified(), listener.peer.is_none(), listener.device == 0)
        });
        let mut filter = Filter::none().rule(for_kernel, Action::Pass);
        for (&slot, listener) in listeners {
            let heard = host.local.iter().copied().filter(|&address| listener.listens_on(address));
            let is_fast = |&address: &IpAddr| {
                listener.obstacle.is_none() && listener.cleared.contains(address)
            };
            let (fast, slow): (Vec<_>, Vec<_>) = heard.partition(is_fast);
            // Passing the others keeps them from a less particular socket.
            for (addresses, action) in [(fast, Action::Slot(slot.into())), (slow, Action::Pass)] {
                if !addresses.is_empty() {
                    filter = filter.rule(datagrams_for(listener, addresses), action);
                }
            }
        }
        filter
    }
}

fn datagrams_for(listener: &Listening, addresses: Vec<IpAddr>) -> Match {
    let ports = Match::destination_ports(listener.local.port()..=listener.last_port);
    let to_it = ports.and(Match::destination(addresses));
    let Some(peer) = listener.peer else { return to_it };
    to_it.and(Match::source_ports([peer.port()])).and(Match::source([peer.ip().to_canonical()]))
}

/// An address of `listener` that the host's policy keeps off the fast path, although it clears others.
fn uncleared(host: &HostSettings, listener: &Listening) -> Option<IpAddr> {
    let Cleared::Only(_) = listener.cleared else { return None };
    let mut heard = host.local.iter().copied().filter(|&address| listener.listens_on(address));
    heard.find(|&address| !listener.cleared.contains(address))
}

/// What the routing has that keeps incoming datagrams off the fast path of the interface `index`.
pub(crate) fn host_obstacle(tables: &RoutingTables, index: u32) -> Option<Obstacle> {
    let link = tables.host.link(index)?;
    let all = tables.local_addresses(index, link).err().map(|why| (why, "everything"));
    let (why, what) = all.or_else(|| Some((tables.suspect_sources(link).err()?, "IPv4")))?;
    let reason = format!("{why}, so the kernel socket receives {what}");
    Some(Obstacle::new(reason, "do without that setting".to_owned()))
}
