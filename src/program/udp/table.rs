//! The `struct udp_table` of `bpf/udp.h`, which the process changes with plain stores.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use libbpf_rs::MapHandle;

use super::bans::BanListNumber;
use crate::sys::bpf_map::MappedValue;

// The words before the rules.
const LINK: usize = 0;
const EPOCH: usize = 1;
const IS_ON_BOND_MEMBERS: usize = 2;
const WORDS: usize = 3;

const PORTS: usize = 1 << 16;
/// The bytes are the rules, and then the wildcard sockets' ban lists for IPv4 and for IPv6.
const BYTES: usize = 3 * PORTS;

// The parts of a rule. Its lowest bits are the number of the class for IPv4.
const IPV6_SHIFT: u32 = 2;
const HAS_BOUND: u8 = 1 << 4;
const HAS_CONNECTED: u8 = 1 << 5;
const HAS_SHARED: u8 = 1 << 6;
const HAS_BANS: u8 = 1 << 7;

/// Which of the host's addresses a socket takes datagrams for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum AddressClass {
    /// Every local address.
    Local,
    /// The local addresses that the host's policy has cleared.
    Cleared,
}

impl AddressClass {
    /// The program takes a datagram if its address has at least the number that its socket has.
    pub(super) fn number(self) -> u8 {
        match self {
            Self::Local => 1,
            Self::Cleared => 2,
        }
    }
}

/// Which sockets the program takes a port's datagrams for. The default passes everything.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct PortRule {
    /// An exclusive wildcard socket takes the IPv4 datagrams for addresses of this class.
    pub(crate) ipv4: Option<AddressClass>,
    /// The same for IPv6.
    pub(crate) ipv6: Option<AddressClass>,
    /// Looks for a `SocketKey::Bound` by the packet's destination.
    pub(crate) has_bound: bool,
    /// Looks for a `SocketKey::Connected` by both of the packet's ends.
    pub(crate) has_connected: bool,
    /// Failing the others, asks the kernel which socket it would choose, and looks for a
    /// `SocketKey::Shared`.
    pub(crate) has_shared: bool,
    /// Those of the exclusive wildcard sockets, for IPv4 and for IPv6.
    pub(crate) ban_lists: [BanListNumber; 2],
}

impl PortRule {
    fn to_byte(self) -> u8 {
        let ipv4 = self.ipv4.map_or(0, AddressClass::number);
        let ipv6 = self.ipv6.map_or(0, AddressClass::number);
        let mut byte = ipv4 | ipv6 << IPV6_SHIFT;
        if self.has_bound {
            byte |= HAS_BOUND;
        }
        if self.has_connected {
            byte |= HAS_CONNECTED;
        }
        if self.has_shared {
            byte |= HAS_SHARED;
        }
        if self.ban_lists != [BanListNumber::NONE; 2] {
            byte |= HAS_BANS;
        }
        byte
    }
}

/// In a forked child, its methods do nothing.
#[derive(Debug)]
pub(super) struct SharedTable(MappedValue<WORDS, BYTES>);

impl SharedTable {
    pub(super) fn map(map: &MapHandle, is_on_bond_members: bool) -> nix::Result<Self> {
        let table = Self(MappedValue::new(map.as_fd())?);
        table.store(IS_ON_BOND_MEMBERS, is_on_bond_members.into());
        Ok(table)
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.0.get().is_none()
    }

    pub(super) fn set_rule(&self, port: u16, rule: PortRule) {
        let Some(value) = self.0.get() else { return };
        let at = usize::from(port.to_be());
        // These come first, so that a new rule never meets the lists of an earlier socket.
        let [ipv4_list, ipv6_list] = rule.ban_lists;
        value.bytes[PORTS + at].store(ipv4_list.0, Ordering::SeqCst);
        value.bytes[2 * PORTS + at].store(ipv6_list.0, Ordering::SeqCst);
        value.bytes[at].store(rule.to_byte(), Ordering::SeqCst);
    }

    /// Takes only packets to `mac`, whose IP packet is at most `longest`.
    pub(super) fn set_link(&self, mac: [u8; 6], longest: u16) {
        let mut word = u64::from(longest) << 48;
        for (at, half) in mac.as_chunks().0.iter().enumerate() {
            word |= u64::from(u16::from_ne_bytes(*half)) << (16 * at);
        }
        self.store(LINK, word);
    }

    pub(super) fn pass_everything(&self) {
        self.store(LINK, 0);
    }

    /// Passes each packet that the program is looking at just now.
    pub(super) fn start_epoch(&self) {
        if let Some(value) = self.0.get() {
            value.words[EPOCH].fetch_add(1, Ordering::SeqCst);
        }
    }

    fn store(&self, index: usize, word: u64) {
        if let Some(value) = self.0.get() {
            value.words[index].store(word, Ordering::SeqCst);
        }
    }
}
