//! The XDP program of a process's UDP sockets on one interface, which is `bpf/udp.h`.
//!
//! It is loaded once. A bind, or a change of the host's settings, only writes to its maps.
//!
//! - `member`: loading the program and attaching it to one interface
//! - `table`: the memory that the process shares with the program, with a rule for each port
//! - `host`: the host's addresses, and changing them under traffic
//! - `key`: how the program knows a kernel socket
//! - `bans`: the sockets' ban lists

mod bans;
mod host;
mod key;
mod member;
mod table;
#[cfg(feature = "testing")]
#[cfg(test)]
mod tests;

use std::sync::Arc;

use libbpf_rs::{MapCore, MapFlags, MapHandle, Object};
use nix::errno::Errno;

use self::bans::BanLists;
pub(crate) use self::bans::{BanDrops, BanList, BanListNumber};
use self::host::InstalledHost;
pub(crate) use self::host::UdpHost;
pub(crate) use self::key::SocketKey;
use self::member::MemberProgram;
pub(crate) use self::member::UdpProgramSettings;
use self::table::SharedTable;
pub(crate) use self::table::{AddressClass, PortRule};
use super::attach::XdpLinks;
use super::held_queues::HeldQueues;
use super::load::libbpf::{errno_of, explain, find_map};
use super::maps::sets::SetTrie;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::filter::AddressSet;
use crate::lock::Lock;
use crate::queue::SocketInfo;
use crate::want::Fallback;

const OPERATION: &str = "update the XDP program of the UDP sockets";
/// In an entry for a socket, the number of its ban list lies above that of its class.
const BAN_LIST_SHIFT: u32 = 2;

/// The program, attached to one interface or to each member of a bond until this is dropped.
///
/// It passes everything until it has a host and a rule for some port. In a forked child no call changes
/// anything, since the maps are the parent's.
#[derive(Debug)]
pub(crate) struct UdpProgram {
    /// There is at least one.
    members: Vec<MemberProgram>,
    maps: SharedMaps,
    table: SharedTable,
    host: Lock<InstalledHost>,
    ban_lists: Lock<BanLists>,
    pub(crate) held_queues: HeldQueues,
}

/// The maps that the programs on a bond's members have in common.
#[derive(Debug)]
struct SharedMaps {
    table: MapHandle,
    local_ipv4: MapHandle,
    local_ipv6: MapHandle,
    suspects: MapHandle,
    tuples_ipv4: MapHandle,
    tuples_ipv6: MapHandle,
    shared_sockets: MapHandle,
    bans: Arc<SetTrie>,
    ban_drops: Arc<MapHandle>,
}

impl SharedMaps {
    fn of(object: &Object) -> libbpf_rs::Result<Self> {
        Ok(Self {
            table: find_map(object, "udp_table")?,
            local_ipv4: find_map(object, "udp_local_ipv4")?,
            local_ipv6: find_map(object, "udp_local_ipv6")?,
            suspects: find_map(object, "udp_suspects")?,
            tuples_ipv4: find_map(object, "udp_tuples_ipv4")?,
            tuples_ipv6: find_map(object, "udp_tuples_ipv6")?,
            shared_sockets: find_map(object, "udp_shared")?,
            bans: SetTrie::new(find_map(object, "udp_bans")?)?,
            ban_drops: Arc::new(find_map(object, "udp_ban_drops")?),
        })
    }

    fn all(&self) -> [&MapHandle; 9] {
        [
            &self.table,
            &self.local_ipv4,
            &self.local_ipv6,
            &self.suspects,
            &self.tuples_ipv4,
            &self.tuples_ipv6,
            &self.shared_sockets,
            &self.bans.map,
            &self.ban_drops,
        ]
    }
}

impl UdpProgram {
    /// `devices` are one interface, or the members of a bond if `settings` say so.
    pub(crate) fn attach(devices: &[Device], settings: &UdpProgramSettings) -> Result<Self> {
        let (first, maps) = MemberProgram::attach(devices[0].name(), settings, &[])?;
        let table = SharedTable::map(&maps.table, settings.is_on_bond_members)
            .map_err(|errno| Error::os(OPERATION, errno).on(devices[0].name()))?;
        let mut members = vec![first];
        for device in &devices[1..] {
            let (member, _) = MemberProgram::attach(device.name(), settings, &maps.all())?;
            members.push(member);
        }
        Ok(Self {
            members,
            maps,
            table,
            host: Lock::default(),
            ban_lists: Lock::default(),
            held_queues: HeldQueues::default(),
        })
    }

    /// Has the program follow `host`, or pass everything for `None`. Meanwhile it goes on taking what
    /// both the old and the new settings take, and takes nothing that neither does.
    ///
    /// After an error it passes everything until a later call succeeds.
    pub(crate) fn set_host(&self, host: Option<&UdpHost>) -> Result<()> {
        if self.table.is_inherited() {
            return Ok(());
        }
        let result = self.host.lock().change_to(host, &self.table, &self.maps);
        result.map_err(|error| self.locate(error))
    }

    /// Makes no system call.
    pub(crate) fn set_port(&self, port: u16, rule: PortRule) {
        self.table.set_rule(port, rule);
    }

    /// Takes this socket's datagrams if their destination is in `class`, while its port's rule has its
    /// kind of key. Those from a source on `ban_list` are dropped. It replaces an earlier entry for `key`.
    ///
    /// On a bond's members, a shared socket counts only if it is connected and bound to no device.
    pub(crate) fn add_socket(
        &self,
        key: &SocketKey,
        class: AddressClass,
        ban_list: BanListNumber,
    ) -> Result<()> {
        if self.table.is_inherited() {
            return Ok(());
        }
        let Some((map, bytes)) = key.place_in(&self.maps) else { return Ok(()) };
        let wanted = class.number() | ban_list.0 << BAN_LIST_SHIFT;
        let result = insert(map, &bytes, wanted, "sockets of this kind");
        result.map_err(|error| self.locate(error))
    }

    /// It is no error if `key` has no entry.
    pub(crate) fn remove_socket(&self, key: &SocketKey) -> Result<()> {
        if self.table.is_inherited() {
            return Ok(());
        }
        let Some((map, bytes)) = key.place_in(&self.maps) else { return Ok(()) };
        remove(map, &bytes).map_err(|error| self.locate(error))
    }

    /// The list that follows `set`. If the program does not have it yet, this takes a system call for each entry.
    pub(crate) fn ban_list(&self, set: &AddressSet) -> Result<Arc<BanList>> {
        let result = self.ban_lists.lock().find_or_load(set, &self.maps);
        result.map_err(|error| self.locate(error))
    }

    /// Frees some of what the lists take that no socket has any more. It never waits for a list that is loading.
    pub(crate) fn trim_ban_lists(&self) {
        if let Some(mut lists) = self.ban_lists.try_lock() {
            lists.trim();
        }
    }

    /// Whether this thread may use the maps. Before Linux 5.19 that can take capabilities.
    pub(crate) fn can_use_maps(&self) -> bool {
        self.maps.local_ipv4.lookup(&[0; 4], MapFlags::ANY).is_ok()
    }

    pub(crate) fn links(&self) -> XdpLinks {
        self.members.iter().map(MemberProgram::links).collect()
    }

    /// Whether a packet goes to the kernel if the NIC has stripped its tag.
    pub(crate) fn passes_stripped_tags(&self) -> bool {
        self.members.iter().all(|member| member.passes_stripped_tags)
    }

    /// Sends the datagrams that are taken on the queue of `socket` to it, until it closes.
    pub(crate) fn register(&self, socket: &SocketInfo) -> Result<()> {
        for member in &self.members {
            if socket.is_bound_to(&member.device) {
                return member.register(socket);
            }
        }
        let reason = "the interface of that name is another one now";
        Err(socket.locate(Error::new(ErrorKind::DeviceGone, OPERATION, reason, "open it again")))
    }

    /// Has packets come to this program, if they still go to the program of another process.
    pub(super) fn activate(&self) -> Result<()> {
        for member in &self.members {
            member.activate()?;
        }
        Ok(())
    }

    pub(super) fn is_native(&self) -> bool {
        self.members[0].mode.is_native
    }

    pub(super) fn fallbacks(&self) -> Vec<Fallback> {
        self.members[0].mode.fallbacks.clone()
    }

    fn locate(&self, error: Error) -> Error {
        error.on(self.members[0].device.name())
    }
}

/// `entries` says what the map holds, for the error if it is full.
fn insert(map: &MapHandle, key: &[u8], value: u8, entries: &str) -> Result<()> {
    let Err(error) = map.update(key, &[value], MapFlags::ANY) else { return Ok(()) };
    // A hash map and a trie differ in their errno.
    if matches!(errno_of(&error), Some(Errno::E2BIG | Errno::ENOSPC)) {
        let reason = format!("it has room for {} {entries}", map.max_entries());
        let remedy = "do with fewer, or without the fast path";
        return Err(Error::new(ErrorKind::ResourceLimit, OPERATION, reason, remedy));
    }
    Err(explain(OPERATION, &error))
}

fn remove(map: &MapHandle, key: &[u8]) -> Result<()> {
    match map.delete(key) {
        Err(error) if error.kind() != libbpf_rs::ErrorKind::NotFound => {
            Err(explain(OPERATION, &error))
        }
        _ => Ok(()),
    }
}
