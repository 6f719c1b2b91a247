//! Offloads that change or hide packets before a socket sees them.

use std::fmt;

use super::drivers::Quirk;
use super::facts::Device;
use crate::error::Result;
use crate::sys::ethtool::Ethtool;

/// The kernel's name for an offload, the name that `ethtool -K` takes, and what it does.
type KnownOffload = (&'static str, &'static str, &'static str);

const MERGES_DATAGRAMS: &str = "GRO merges UDP datagrams too, and a generic program on an interface above this one takes several for one";

const RECEIVING: &[KnownOffload] = &[
    ("rx-vlan-hw-parse", "rxvlan", "VLAN tags are stripped before XDP sees them"),
    (
        "rx-vlan-stag-hw-parse",
        "rx-vlan-stag-hw-parse",
        "802.1ad tags are stripped before XDP sees them",
    ),
    ("rx-vlan-filter", "rx-vlan-filter", "the NIC drops VLANs that the kernel has not joined"),
    (
        "rx-gro",
        "gro",
        "packets can be merged before a generic program on an interface above this one, such as a bond or a bridge, sees them",
    ),
    ("rx-udp-gro-forwarding", "rx-udp-gro-forwarding", MERGES_DATAGRAMS),
    ("rx-gro-list", "rx-gro-list", MERGES_DATAGRAMS),
    ("rx-lro", "lro", "the NIC merges packets, and the driver may refuse a native program"),
    (
        "rx-gro-hw",
        "rx-gro-hw",
        "the NIC merges packets, and the driver may refuse a native program",
    ),
];

/// A NIC does this work on the way out. On veth nothing does, so the other end sees it undone.
const SENDING_ON_VETH: &[KnownOffload] = &[
    (
        "tx-checksum-ip-generic",
        "tx",
        "the kernel's packets reach the other end with unfinished checksums",
    ),
    ("tx-tcp-segmentation", "tso", "the kernel's TCP segments can reach the other end merged"),
    (
        "tx-udp-segmentation",
        "tx-udp-segmentation",
        "the kernel's UDP datagrams can reach the other end merged",
    ),
];

/// The offloads that strip VLAN tags, each with the one at a veth's peer that has the same effect.
const TAGS_ON_VETH: [(&str, &str); 2] =
    [("rxvlan", "txvlan"), ("rx-vlan-stag-hw-parse", "tx-vlan-stag-hw-insert")];

/// An offload that is on and can get in the way, from [`Device::interfering_offloads`].
///
/// The `Display` form has its name, effect and remedy on one line.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Offload {
    /// Its name for `ethtool -K`, such as `rxvlan`.
    pub name: &'static str,
    /// What it does to packets, in words.
    pub effect: &'static str,
    /// The command that switches it off, or `None` if the driver keeps it on. `PEER` in it stands for
    /// the other end of a veth pair.
    pub remedy: Option<String>,
}

impl fmt::Display for Offload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is on: {}; ", self.name, self.effect)?;
        match &self.remedy {
            Some(command) => write!(f, "run `{command}`"),
            None => f.write_str("the driver cannot switch it off"),
        }
    }
}

impl Device {
    /// The offloads that are on now and can change or hide packets. Whether one matters depends on
    /// the traffic, so opening a port leaves them as they are.
    ///
    /// On veth, unfinished checksums and merged packets come from the sender: ask the other end too.
    ///
    /// # Errors
    ///
    /// As for [`features`](Self::features).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// for offload in xskit::Device::query("eth0")?.interfering_offloads()? {
    ///     eprintln!("{offload}");
    /// }
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn interfering_offloads(&self) -> Result<Vec<Offload>> {
        const OPERATION: &str = "read the offloads";
        self.check_in_reach(OPERATION)?;
        let active = Ethtool::open(self.name())
            .and_then(|ethtool| ethtool.active_features())
            .map_err(|errno| self.explain(OPERATION, errno))?;
        let is_pair = self.has(Quirk::IsPair);
        let sending = if is_pair { SENDING_ON_VETH } else { &[] };
        let mut found = Vec::new();
        for &(kernel_name, name, effect) in RECEIVING.iter().chain(sending) {
            let Some(feature) = active.iter().find(|feature| feature.name == kernel_name) else {
                continue;
            };
            let mut offload = Offload { name, effect, remedy: None };
            let tag_offload = TAGS_ON_VETH.iter().find(|(here, _)| *here == name);
            if is_pair && let Some((_, at_peer)) = tag_offload {
                // veth strips nothing. It is the sender that leaves the tag out of the packet's bytes.
                offload.effect =
                    "the peer keeps VLAN tags beside its packets, where XDP does not see them";
                offload.remedy = Some(format!("ethtool -K PEER {at_peer} off"));
            } else if feature.changeable {
                offload.remedy = Some(format!("ethtool -K {} {name} off", self.name()));
            }
            found.push(offload);
        }
        Ok(found)
    }

    /// Whether GRO is on, and is done for this interface and not for one beneath it.
    pub(crate) fn does_own_gro(&self) -> bool {
        let is_nic = self.is_ethernet() && !self.is_software();
        let has_own_napi = is_nic || self.has(Quirk::IsPair);
        let offloads = || self.interfering_offloads().unwrap_or_default();
        has_own_napi && offloads().iter().any(|offload| offload.name == "gro")
    }

    /// An interface beneath this one that merges UDP datagrams, and the offloads with which it does.
    #[cfg(feature = "udp")]
    pub(crate) fn merges_datagrams_below(&self) -> Option<(Self, Vec<&'static str>)> {
        for lower in self.lower_interfaces() {
            let mut merging = Vec::new();
            for offload in lower.interfering_offloads().unwrap_or_default() {
                if offload.effect == MERGES_DATAGRAMS {
                    merging.push(offload.name);
                }
            }
            if !merging.is_empty() && lower.does_own_gro() {
                return Some((lower, merging));
            }
            if let Some(found) = lower.merges_datagrams_below() {
                return Some(found);
            }
        }
        None
    }
}
