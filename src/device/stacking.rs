//! How an interface stands to others: as a bond, as a member of one, as a bridge's port, or on a parent.

use nix::net::if_::{if_indextoname, if_nameindex};

use super::drivers::Quirk;
use super::facts::{Device, OPERATION};
use crate::error::Result;
use crate::sys::netlink::{self, LINK_HEADER, attribute, attribute_u32};

const IFLA_BOND_MODE: u16 = 1;
const IFLA_BOND_ARP_INTERVAL: u16 = 7;
const IFLA_BOND_SLAVE_STATE: u16 = 1;
const IFLA_BOND_SLAVE_MII_STATUS: u16 = 2;
const ACTIVE_BACKUP: u8 = 1;
const LACP: u8 = 4;

impl Device {
    /// The interfaces in this network namespace that are built on it, such as its VLANs and macvlans.
    ///
    /// # Errors
    ///
    /// As for [`features`](Self::features).
    pub fn children(&self) -> Result<Vec<Self>> {
        self.check_in_reach(OPERATION)?;
        let parent = LinkedInterface { index: self.index(), namespace: None };
        self.interfaces_where(|stacking| {
            // The ends of a pair name each other.
            let is_pair = matches!(stacking.kind.as_deref(), Some("veth" | "netkit"));
            stacking.link == Some(parent) && !is_pair
        })
    }

    /// The bond or the bridge that takes its packets.
    ///
    /// # Errors
    ///
    /// As for [`features`](Self::features).
    pub fn master(&self) -> Result<Option<Self>> {
        let Some(index) = self.facts.stacking.master else { return Ok(None) };
        self.check_in_reach(OPERATION)?;
        let name = if_indextoname(index).map_err(|errno| self.explain(OPERATION, errno))?;
        Self::query(&name.to_string_lossy()).map(Some)
    }

    /// The interfaces in this network namespace whose packets it gets: a parent, members, or a VF.
    pub(crate) fn lower_interfaces(&self) -> Vec<Self> {
        let stacking = &self.facts.stacking;
        let kind = stacking.kind.as_deref();
        if self.has(Quirk::PassesProgramDown) || matches!(kind, Some("bridge" | "team")) {
            let members = self.interfaces_where(|other| other.master == Some(self.index()));
            return members.unwrap_or_default();
        }
        // The ends of a pair name each other.
        let has_parent = !matches!(kind, None | Some("veth" | "netkit"));
        let Some(LinkedInterface { index, namespace: None }) = stacking.link.filter(|_| has_parent)
        else {
            return Vec::new();
        };
        let name = if_indextoname(index).ok().filter(|_| index != self.index());
        Vec::from_iter(name.and_then(|name| Self::query(&name.to_string_lossy()).ok()))
    }

    /// The members of a bond, if sockets on them can stand in for one on the bond. Otherwise none.
    pub(crate) fn bindable_members(&self) -> Result<Vec<Self>> {
        if !self.facts.stacking.can_be_bypassed {
            return Ok(Vec::new());
        }
        let members = self.interfaces_where(|stacking| stacking.master == Some(self.index()))?;
        // With `fail_over_mac` the members' addresses differ, and a failover changes them.
        if members.iter().any(|member| member.mac() != self.mac()) {
            return Ok(Vec::new());
        }
        Ok(members)
    }

    fn interfaces_where(&self, is_wanted: impl Fn(&Stacking) -> bool) -> Result<Vec<Self>> {
        let all = if_nameindex().map_err(|errno| self.explain(OPERATION, errno))?;
        let mut wanted = Vec::new();
        for entry in &all {
            if Stacking::query(entry.index()).is_some_and(|stacking| is_wanted(&stacking)) {
                wanted.push(Self::query(&entry.name().to_string_lossy())?);
            }
        }
        Ok(wanted)
    }
}

/// What the kernel says of an interface under `IFLA_LINKINFO` and `IFLA_MASTER`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stacking {
    /// Such as `veth` or `bond`. A NIC has none.
    pub(super) kind: Option<String>,
    /// The index of the bond or the bridge that takes its packets. A VRF leaves them, and is none.
    pub(super) master: Option<u32>,
    /// A VLAN's or a macvlan's parent, or a veth's other end.
    pub(super) link: Option<LinkedInterface>,
    /// Whether it is a bond that can do without seeing its members' packets, but for LACP's. Other
    /// modes rewrite or repeat them, and the ARP monitor would take a member for dead.
    pub(super) can_be_bypassed: bool,
    /// Whether it is a member that its bond sends and receives on now.
    is_active_member: bool,
}

/// An interface that another is tied to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LinkedInterface {
    pub(super) index: u32,
    /// The id of its network namespace, if that is another.
    pub(super) namespace: Option<i32>,
}

impl Stacking {
    pub(super) fn parse(list: &[u8]) -> Self {
        let info = |kind| attribute(attribute(list, libc::IFLA_LINKINFO)?, kind);
        let name = |kind| info(kind).map(|name| name.strip_suffix(b"\0").unwrap_or(name));
        let kind = name(libc::IFLA_INFO_KIND);
        let master_kind = name(libc::IFLA_INFO_SLAVE_KIND);
        // What these two attributes hold depends on the kind.
        let bond = info(libc::IFLA_INFO_DATA).filter(|_| kind == Some(b"bond"));
        let member = info(libc::IFLA_INFO_SLAVE_DATA).filter(|_| master_kind == Some(b"bond"));
        Self {
            kind: kind.map(|kind| String::from_utf8_lossy(kind).into_owned()),
            master: attribute_u32(list, libc::IFLA_MASTER).filter(|_| master_kind != Some(b"vrf")),
            link: attribute_u32(list, libc::IFLA_LINK).map(|index| LinkedInterface {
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
