//! How an interface stands to others: as a bond, as a member of one, as a bridge's port, or on a parent.

use nix::net::if_::if_nameindex;

use crate::sys::netlink::{self, LINK_HEADER, attribute, attribute_u32};

const IFLA_BOND_MODE: u16 = 1;
const IFLA_BOND_ARP_INTERVAL: u16 = 7;
const IFLA_BOND_SLAVE_STATE: u16 = 1;
const IFLA_BOND_SLAVE_MII_STATUS: u16 = 2;
const ACTIVE_BACKUP: u8 = 1;
const LACP: u8 = 4;

/// What the kernel says of an interface under `IFLA_LINKINFO` and `IFLA_MASTER`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stacking {
    /// Such as `veth` or `bond`. A NIC has none.
    pub(super) kind: Option<String>,
    /// The index of the bond or the bridge that takes its packets. A VRF leaves them, and is none.
    pub(super) master: Option<u32>,
    /// A VLAN's or a macvlan's parent, or a veth's other end.
    pub(super) link: Option<Linked>,
    /// Whether it is a bond that can do without seeing its members' packets, but for LACP's. Other
    /// modes rewrite or repeat them, and the ARP monitor would take a member for dead.
    pub(super) can_be_bypassed: bool,
    /// Whether it is a member that its bond sends and receives on now.
    is_active_member: bool,
}

/// An interface that another is tied to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Linked {
    pub(super) index: u32,
    /// The id of its network namespace, if that is another.
    pub(super) namespace: Option<i32>,
}

impl Stacking {
    pub(super) fn parse(list: &[u8]) -> Self {
        let info = |kind| attribute(attribute(list, libc::IFLA_LINKINFO)?, kind);
        let name = |kind| info(kind).map(|name| name.strip_suffix(b"\0").unwrap_or(name));
        let (kind, master_kind) = (name(libc::IFLA_INFO_KIND), name(libc::IFLA_INFO_SLAVE_KIND));
        let bond = info(libc::IFLA_INFO_DATA).filter(|_| kind == Some(b"bond"));
        let member = info(libc::IFLA_INFO_SLAVE_DATA).filter(|_| master_kind == Some(b"bond"));
        Self {
            kind: kind.map(|kind| String::from_utf8_lossy(kind).into_owned()),
            master: attribute_u32(list, libc::IFLA_MASTER).filter(|_| master_kind != Some(b"vrf")),
            link: attribute_u32(list, libc::IFLA_LINK).map(|index| Linked {
                index,
                namespace: attribute_u32(list, libc::IFLA_LINK_NETNSID).map(u32::cast_signed),
            }),
            can_be_bypassed: bond.is_some_and(|bond| {
                matches!(attribute(bond, IFLA_BOND_MODE), Some([ACTIVE_BACKUP | LACP]))
                    && attribute_u32(bond, IFLA_BOND_ARP_INTERVAL) == Some(0)
            }),
            // Both `BOND_STATE_ACTIVE` and `BOND_LINK_UP` are 0.
            is_active_member: member.is_some_and(|member| {
                [IFLA_BOND_SLAVE_STATE, IFLA_BOND_SLAVE_MII_STATUS]
                    .iter()
                    .all(|&kind| attribute(member, kind) == Some(&[0]))
            }),
        }
    }

    pub(crate) fn is_active_member_of(&self, bond: u32) -> bool {
        self.is_active_member && self.master == Some(bond)
    }

    /// Asks in this thread's network namespace. `None` if there is no such interface, or no answer.
    pub(crate) fn query(index: u32) -> Option<Self> {
        let answer = netlink::link(index, None).ok()?;
        answer.get(LINK_HEADER..).map(Self::parse)
    }
}

/// The names of the interfaces whose master has the index `master`.
pub(super) fn members_of(master: u32) -> nix::Result<Vec<String>> {
    names_where(|stacking| stacking.master == Some(master))
}

/// The names of the interfaces that are built on the one with the index `parent`, such as its VLANs.
pub(super) fn children_of(parent: u32) -> nix::Result<Vec<String>> {
    let parent = Linked { index: parent, namespace: None };
    names_where(|stacking| {
        // The ends of a pair name each other.
        let is_pair = matches!(stacking.kind.as_deref(), Some("veth" | "netkit"));
        stacking.link == Some(parent) && !is_pair
    })
}

fn names_where(is_wanted: impl Fn(&Stacking) -> bool) -> nix::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in &if_nameindex()? {
        if Stacking::query(entry.index()).is_some_and(|stacking| is_wanted(&stacking)) {
            names.push(entry.name().to_string_lossy().into_owned());
        }
    }
    Ok(names)
}
