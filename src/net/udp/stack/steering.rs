//! Telling the XDP program which datagrams are for the stack's sockets. It leaves the rest to the kernel.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::table::{Member, PortMembers, Table};
use crate::error::{Error, Result};
use crate::host::policy::Cleared;
use crate::host::sharers::BoundSocket;
use crate::net::udp::settings::{Listening, Reuse};
use crate::program::{
    AddressClass, BanListNumber, PortRule, SocketKey, SocketMap, UdpHost, UdpProgram,
};
use crate::queue::SocketInfo;

#[derive(Debug)]
pub(super) enum SteeringTarget {
    Program(Arc<UdpProgram>),
    /// Another loader's program chooses the packets, for one member. The sockets are in its map only while a
    /// program of ours would send them something.
    Map {
        map: Arc<SocketMap>,
        sockets: Vec<Arc<SocketInfo>>,
        is_registered: bool,
    },
    /// The stack is closing, or its rings are in memory.
    None,
}

#[derive(Debug)]
pub(super) struct Steering {
    target: SteeringTarget,
    /// `None` while the kernel must receive everything. Its `cleared` is worked out from `partly_cleared`.
    pub(super) host: Option<UdpHost>,
    /// The addresses of the wildcard members that the host's policy lets have only some, with how many have each list.
    partly_cleared: HashMap<Arc<[IpAddr]>, usize>,
    /// The members that may share their addresses, by inode.
    pub(super) shared: HashMap<u64, Arc<Member>>,
    /// The inodes of the sockets that are no members, by key. The kernel must choose between those and ours.
    strangers: HashMap<SocketKey, Vec<u64>>,
    /// Why there is no telling whether there are strangers.
    cannot_list: Option<String>,
    /// The one member under another loader's program.
    pub(super) only_member: Option<Arc<Member>>,
}

fn without_scope(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip(), address.port())
}

fn shared_key(local: SocketAddr, peer: Option<SocketAddr>, device: u32) -> SocketKey {
    SocketKey::Shared { local: without_scope(local), peer: peer.map(without_scope), device }
}

/// `None` for a socket that has a port to itself at every address, which needs only the port's rule.
fn key_of(listener: &Listening, port: u16) -> Option<SocketKey> {
    if listener.reuse != Reuse::None {
        return Some(shared_key(
            (listener.local.ip(), port).into(),
            listener.peer,
            listener.device,
        ));
    }
    let local = SocketAddr::new(listener.local.ip().to_canonical(), port);
    match listener.peer {
        Some(peer) => Some(SocketKey::Connected {
            local,
            peer: (peer.ip().to_canonical(), peer.port()).into(),
        }),
        None if local.ip().is_unspecified() => None,
        None => Some(SocketKey::Bound(local)),
    }
}

/// The addresses that the program may take for a member.
fn class_of(member: &Member) -> Option<AddressClass> {
    let local = member.listener.local.ip().to_canonical();
    if !member.is_steered {
        None
    } else if partly_cleared(member).is_some() {
        Some(AddressClass::Cleared)
    } else if member.listener.cleared.contains(local) {
        Some(AddressClass::Local)
    } else {
        None
    }
}

fn partly_cleared(member: &Member) -> Option<&Arc<[IpAddr]>> {
    let Cleared::Only(addresses) = &member.listener.cleared else { return None };
    if member.listener.local.ip().to_canonical().is_unspecified() { Some(addresses) } else { None }
}

impl Steering {
    pub(super) fn new(target: SteeringTarget) -> Self {
        Self {
            target,
            host: None,
            partly_cleared: HashMap::new(),
            shared: HashMap::new(),
            strangers: HashMap::new(),
            cannot_list: None,
            only_member: None,
        }
    }

    /// Has the program follow `host`. After a failure it takes nothing, until a later call succeeds.
    pub(super) fn set_host(&mut self, mut host: Option<UdpHost>) -> Result<()> {
        if let Some(host) = &mut host {
            // An address that any wildcard member may not have goes through the kernel for all of those.
            let is_cleared = |address: &IpAddr| {
                self.partly_cleared.keys().all(|list| list.binary_search(address).is_ok())
            };
            host.cleared = host.local.iter().copied().filter(is_cleared).collect();
        }
        self.host = host;
        match &self.target {
            SteeringTarget::Program(program) => program.set_host(self.host.as_ref()),
            _ => self.update_map(),
        }
    }

    /// Follows `table`, in which `new` has taken the place of `old`.
    pub(super) fn replace(
        &mut self,
        table: &Table,
        old: Option<&Arc<Member>>,
        new: Option<&Arc<Member>>,
    ) -> Result<()> {
        let mut has_other_lists = false;
        if let Some(list) = new.and_then(|new| partly_cleared(new)) {
            let count = self.partly_cleared.entry(Arc::clone(list)).or_default();
            *count += 1;
            has_other_lists |= *count == 1;
        }
        if let Some(list) = old.and_then(|old| partly_cleared(old))
            && let Some(count) = self.partly_cleared.get_mut(list)
        {
            *count -= 1;
            if *count == 0 {
                self.partly_cleared.remove(list);
                has_other_lists = true;
            }
        }
        if let Some(old) = old {
            self.shared.remove(&old.listener.inode);
        }
        if let Some(new) = new.filter(|new| new.listener.reuse != Reuse::None) {
            self.shared.insert(new.listener.inode, Arc::clone(new));
            // It may have been listed before it was passed in.
            if let Some(key) = key_of(&new.listener, new.listener.local.port())
                && self.strangers.get(&key).is_some_and(|inodes| *inodes == [new.listener.inode])
            {
                self.strangers.remove(&key);
            }
        }
        if let SteeringTarget::Map { .. } = self.target {
            self.only_member = new.cloned();
            return self.update_map();
        }
        let mut result = Ok(());
        if has_other_lists {
            let host = self.host.take();
            result = self.set_host(host);
        }
        for member in old.into_iter().chain(new) {
            result = result.and(self.update_program(table, member));
        }
        result
    }

    /// Takes a list of the kernel's sockets on `ports`, or on all that matter. `was_member` knows those that have
    /// left since the list was made.
    pub(super) fn set_strangers(
        &mut self,
        table: &Table,
        ports: Option<&[u16]>,
        listed: Result<&[BoundSocket], &Error>,
        was_member: impl Fn(u64) -> bool,
    ) {
        let earlier_strangers = self.strangers.clone();
        let failure = listed.err().map(Error::to_string);
        let has_other_failure = self.cannot_list != failure;
        self.cannot_list = failure;
        // Such a list has no connected sockets.
        let is_listed = |key: &SocketKey| match (key, ports) {
            (SocketKey::Shared { local, peer, .. }, Some(ports)) => {
                peer.is_none() && ports.contains(&local.port())
            }
            _ => true,
        };
        self.strangers.retain(|key, _| !is_listed(key));
        for socket in listed.unwrap_or_default() {
            if !self.shared.contains_key(&socket.inode) && !was_member(socket.inode) {
                self.strangers
                    .entry(shared_key(socket.local, socket.peer, socket.device))
                    .or_default()
                    .push(socket.inode);
            }
        }
        let is_changed =
            |key| earlier_strangers.contains_key(&key) != self.strangers.contains_key(&key);
        if earlier_strangers != self.strangers || has_other_failure {
            for member in self.shared.values() {
                let key = key_of(&member.listener, member.listener.local.port());
                if has_other_failure || key.is_some_and(is_changed) {
                    // A key that cannot be added leaves its datagrams to the kernel.
                    let _ = self.update_program(table, member);
                }
            }
            let _ = self.update_map();
        }
    }

    /// Writes the entries for the ports and addresses of `member`, which may have left `table`.
    fn update_program(&self, table: &Table, member: &Member) -> Result<()> {
        let SteeringTarget::Program(program) = &self.target else { return Ok(()) };
        let mut result = Ok(());
        for port in member.listener.ports() {
            let members = table.port(port);
            if let Some(key) = key_of(&member.listener, port) {
                let written = if let Some(members) = members
                    && let Ok(Some(class)) = self.class_for(members, member, port)
                {
                    program.add_socket(&key, class, ban_list_for(members, member, port))
                } else {
                    program.remove_socket(&key)
                };
                result = result.and(written);
            }
            program.set_port(port, members.map(rule_for).unwrap_or_default());
        }
        result
    }

    /// The addresses that the program may take for all the members with the key of `member`. An error says why
    /// only the kernel can choose the socket.
    fn class_for(
        &self,
        members: &PortMembers,
        member: &Member,
        port: u16,
    ) -> Result<Option<AddressClass>, &str> {
        let key = key_of(&member.listener, port);
        let same =
            || members.like(member).iter().filter(|other| key_of(&other.listener, port) == key);
        let Some(first) = same().next() else { return Ok(None) };
        if first.listener.reuse != Reuse::None {
            let is_in_group = |other: &Arc<Member>| {
                let Listening { reuse, peer, only_v6, .. } = other.listener;
                reuse == Reuse::Port && peer.is_none() && only_v6 == first.listener.only_v6
            };
            if let Some(why) = &self.cannot_list {
                return Err(why);
            } else if key.is_some_and(|key| self.strangers.contains_key(&key)) {
                return Err(
                    "a socket with no fast path on this interface, or of another process, has the same address",
                );
            } else if same().count() > 1 && !same().all(is_in_group) {
                return Err(
                    "several sockets have the same address, and are no `SO_REUSEPORT` group",
                );
            }
        }
        let mut narrowest = AddressClass::Local;
        for other in same() {
            match class_of(other) {
                None => return Ok(None),
                Some(AddressClass::Cleared) => narrowest = AddressClass::Cleared,
                Some(AddressClass::Local) => {}
            }
        }
        Ok(Some(narrowest))
    }

    /// Why the kernel socket receives everything for `member`, whose settings would allow the fast path.
    pub(super) fn obstacle_of(&self, table: &Table, member: &Member) -> Option<String> {
        let port = member.listener.local.port();
        if let Some(address) = self.uncleared_under_other_loader() {
            return Some(format!(
                "the host's policy may touch datagrams for {address}, which another loader's program \
                 cannot tell from the others, so the kernel socket receives everything"
            ));
        }
        let why = self.class_for(table.port(port)?, member, port).err()?;
        Some(format!("{why}, so the kernel socket receives everything"))
    }

    /// An address of the only member that the host's policy keeps off the fast path, although it clears others.
    fn uncleared_under_other_loader(&self) -> Option<IpAddr> {
        let listener = &self.only_member.as_ref()?.listener;
        let Cleared::Only(_) = listener.cleared else { return None };
        let mut heard = self
            .host
            .as_ref()?
            .local
            .iter()
            .copied()
            .filter(|&address| listener.listens_on(address));
        heard.find(|&address| !listener.cleared.contains(address))
    }

    fn update_map(&mut self) -> Result<()> {
        let is_wanted = self.host.is_some()
            && self.only_member.as_ref().is_some_and(|member| member.is_steered)
            && self.strangers.is_empty()
            && self.uncleared_under_other_loader().is_none();
        let SteeringTarget::Map { map, sockets, is_registered } = &mut self.target else {
            return Ok(());
        };
        if *is_registered != is_wanted {
            for socket in sockets {
                if is_wanted {
                    map.register(&**socket)?;
                } else {
                    socket.leave_maps();
                }
            }
            *is_registered = is_wanted;
        }
        Ok(())
    }
}

/// The ban list that all the members with the key of `member` have. The program cannot tell those apart, so if
/// their lists differ it drops nothing, and each socket applies its own.
fn ban_list_for(members: &PortMembers, member: &Member, port: u16) -> BanListNumber {
    let key = key_of(&member.listener, port);
    let same = members.like(member).iter().filter(|other| key_of(&other.listener, port) == key);
    let mut numbers = same.map(|other| other.ban_list_number());
    match numbers.next() {
        Some(first) if numbers.all(|number| number == first) => first,
        _ => BanListNumber::NONE,
    }
}

fn rule_for(members: &PortMembers) -> PortRule {
    let wildcard_for = |is_ipv4| {
        let is_exclusive = |member: &&Arc<Member>| member.listener.reuse == Reuse::None;
        members.wildcards().iter().filter(is_exclusive).find(|member| member.takes(is_ipv4))
    };
    let ipv4 = wildcard_for(true);
    let ipv6 = wildcard_for(false);
    let ban_list_of = |member: Option<&Arc<Member>>| {
        member.map_or(BanListNumber::NONE, |member| member.ban_list_number())
    };
    PortRule {
        ipv4: ipv4.and_then(|member| class_of(member)),
        ipv6: ipv6.and_then(|member| class_of(member)),
        ban_lists: [ban_list_of(ipv4), ban_list_of(ipv6)],
        has_bound: members.bound > 0,
        has_connected: members.connected > 0,
        has_shared: members.shared > 0,
    }
}
