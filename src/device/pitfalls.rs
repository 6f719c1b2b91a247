//! The settings of an interface that cost AF_XDP users their packets or their speed, and the commands
//! that mend them. Errors give the same remedies.

use super::drivers::Quirk;
use super::facts::{Device, ProgramMode};
use crate::sys::bpf::{self, Holder};

/// An Ethernet header and one VLAN tag.
pub(crate) const LINK_OVERHEAD: usize = 18;
/// No driver refuses XDP at or below this MTU.
pub(crate) const STANDARD_MTU: u32 = 1500;
/// What fits a frame of the default size.
const FRAME_MTU: u32 = 3840 - LINK_OVERHEAD as u32;

/// Something about an interface that can get in the way, from [`Device::pitfalls`].
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Pitfall {
    /// Its name in the output of [`xskit probe`](crate::manual::reference::tool#probe), such as
    /// `native_mtu`. Match on this, since the wording of the others may change.
    pub id: &'static str,
    /// What is in the way, in words.
    pub problem: String,
    /// What to do about it, with any command in backticks.
    pub remedy: String,
}

fn pitfall(id: &'static str, problem: impl Into<String>, remedy: impl Into<String>) -> Pitfall {
    Pitfall { id, problem: problem.into(), remedy: remedy.into() }
}

impl Device {
    /// What can get in the way here, by the interface's settings and by
    /// [what is known of its driver](crate::manual::reference::kernels#driver-quirks). Offloads have
    /// [a list of their own](Self::interfering_offloads).
    ///
    /// ```no_run
    /// for pitfall in xskit::Device::query("eth0")?.pitfalls() {
    ///     eprintln!("{}; {}", pitfall.problem, pitfall.remedy);
    /// }
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn pitfalls(&self) -> Vec<Pitfall> {
        let mut found = Vec::new();
        self.check_link(&mut found);
        self.check_mtu(&mut found);
        found.extend(self.native_obstacles());
        self.check_queues(&mut found);
        self.check_stacking(&mut found);
        self.check_driver(&mut found);
        found
    }

    /// The settings for which the driver is known to refuse a native program.
    pub(crate) fn native_obstacles(&self) -> Vec<Pitfall> {
        let (name, mtu, rx_queues) = (self.name(), self.mtu(), self.rx_queues());
        let mut found = Vec::new();
        if let Some(limit) = self.native_mtu_limit().filter(|&limit| mtu > limit) {
            let problem = format!("native mode needs an MTU of at most {limit}, and it is {mtu}");
            found.push(pitfall("native_mtu", problem, self.mtu_remedy(limit)));
        }
        if let Some(limit) = self.native_queue_limit()
            && (rx_queues > limit || rx_queues != self.tx_queues())
        {
            let problem = format!(
                "native mode needs as many RX as TX queues, and at most {limit}; it has {rx_queues} \
                 and {}",
                self.tx_queues()
            );
            found.push(pitfall("native_queues", problem, self.queues_remedy(limit.min(rx_queues))));
        }
        for offload in self.merging_offloads().into_iter().filter(|_| self.has(Quirk::RefusesLro)) {
            let problem = format!("native mode needs {offload} off");
            found.push(pitfall(
                "native_lro",
                problem,
                format!("run `ethtool -K {name} {offload} off`"),
            ));
        }
        found
    }

    pub(crate) fn mtu_remedy(&self, mtu: u32) -> String {
        // It is the peer's MTU that veth checks.
        let peer = if self.has(Quirk::IsPair) { " and the same at its peer" } else { "" };
        format!("run `ip link set {} mtu {mtu}`{peer}", self.name())
    }

    /// For an MTU that does not fit frames with `room` bytes. It keeps native mode in reach too.
    pub(crate) fn frame_mtu_remedy(&self, room: usize) -> String {
        let fitting = room.saturating_sub(LINK_OVERHEAD) as u32;
        self.mtu_remedy(fitting.min(self.native_mtu_limit().unwrap_or(u32::MAX)))
    }

    /// How to have `count` queues in each direction.
    pub(crate) fn queues_remedy(&self, count: u32) -> String {
        let channels = self.channels();
        let counts = match channels.combined {
            0 => format!("rx {count} tx {count}"),
            _ => {
                let separate = [("rx", channels.rx), ("tx", channels.tx)];
                let in_use = separate.into_iter().filter(|&(_, all)| all > channels.combined);
                in_use.fold(format!("combined {count}"), |all, (side, _)| format!("{all} {side} 0"))
            }
        };
        format!("run `ethtool -L {} {counts}`", self.name())
    }

    /// How to keep a native program from adding queues.
    pub(crate) fn spare_queues_remedy(&self) -> String {
        format!("to leave it none to add, {} before opening", self.queues_remedy(self.max_queues()))
    }

    /// How to be rid of the attached program.
    pub(crate) fn program_remedy(&self) -> String {
        let hook = match self.program_mode() {
            Some(ProgramMode::Generic) => "xdpgeneric",
            Some(ProgramMode::Offloaded) => "xdpoffload",
            _ => "xdpdrv",
        };
        let by_netlink = format!("run `ip link set {} {hook} off`", self.name());
        match self.program_id().map_or(Holder::Unknown, |id| bpf::holder_of(id, self.index())) {
            Holder::Link(id) => {
                format!("stop the process that holds it, or run `bpftool link detach id {id}`")
            }
            Holder::Device => by_netlink,
            Holder::Unknown => {
                format!("if `bpftool link` lists it, stop its process; otherwise {by_netlink}")
            }
        }
    }

    fn check_link(&self, found: &mut Vec<Pitfall>) {
        let name = self.name();
        if !self.is_up() {
            let remedy = format!("run `ip link set {name} up`");
            found.push(pitfall("down", "the interface is switched off", remedy));
        } else if !self.has_carrier() {
            let remedy = format!("check the cable and the other end; `ethtool {name}` has details");
            found.push(pitfall("no_carrier", "there is no link", remedy));
        }
        if let Some(id) = self.program_id() {
            found.push(pitfall(
                "program_attached",
                format!("XDP program {id} is attached, and xskit never replaces one"),
                self.program_remedy() + "; or register your sockets in its map with `SocketMap`",
            ));
        }
        if !self.has_ethernet_header() {
            found.push(pitfall(
                "not_ethernet",
                "its packets have no Ethernet header, and filters and header helpers expect one",
                "use the Ethernet interface beneath it",
            ));
        }
        if self.promiscuity() > 0 {
            found.push(pitfall(
                "promiscuous",
                "it is promiscuous now, so packets for other addresses may stop when tcpdump or \
                 whatever asked for that does",
                "hold a guard from `Device::promiscuous` or `Device::join_multicast`",
            ));
        }
    }

    fn check_mtu(&self, found: &mut Vec<Pitfall>) {
        let mtu = self.mtu();
        if mtu > FRAME_MTU {
            let problem = format!("the MTU of {mtu} allows packets that do not fit one frame");
            let remedy = self.frame_mtu_remedy(FRAME_MTU as usize + LINK_OVERHEAD);
            found.push(pitfall("frame_mtu", problem, remedy + ", or use multi-buffer"));
        }
        if self.native_mtu_limit().is_none() && mtu > STANDARD_MTU && self.claims_native() {
            let problem = format!("the driver may refuse native mode with an MTU of {mtu}");
            found.push(pitfall("native_mtu", problem, self.mtu_remedy(STANDARD_MTU)));
        }
    }

    fn check_queues(&self, found: &mut Vec<Pitfall>) {
        let (name, rx_queues, tx_queues) = (self.name(), self.rx_queues(), self.tx_queues());
        if tx_queues < rx_queues {
            let problem = format!("only {tx_queues} of its {rx_queues} queues can send");
            let remedy = self.queues_remedy(tx_queues) + ", or only receive";
            found.push(pitfall("uneven_queues", problem, remedy));
        }
        if rx_queues > 1 {
            let mut remedy = "bind them all, as a `Port` does".to_owned();
            if !self.is_software() {
                remedy += &format!(", or steer all to queue 0 with `ethtool -X {name} equal 1`");
            }
            let problem =
                format!("flows are spread over {rx_queues} queues, and a socket sees one");
            found.push(pitfall("several_queues", problem, remedy));
        }
    }

    fn check_stacking(&self, found: &mut Vec<Pitfall>) {
        if self.is_bond() {
            found.push(pitfall(
                "bond",
                "a bond has generic mode alone, though its members may have more",
                format!(
                    "open a `Port` on it, which binds the members where that gives zero-copy; \
                     `ip link show master {}` lists them",
                    self.name()
                ),
            ));
        } else if self.has(Quirk::PassesProgramDown) {
            let remedy = "accept generic mode, or bind the VF, which `ip link` shows beneath it";
            found.push(pitfall(
                "native_elsewhere",
                self.effect_of(Quirk::PassesProgramDown),
                remedy,
            ));
        }
        if let Ok(Some(master)) = self.master() {
            let master = master.name();
            found.push(pitfall(
                "has_master",
                format!("its packets belong to {master}, which has the addresses and the routes"),
                format!("bind {master}, unless you want this link's own packets"),
            ));
        }
    }

    fn check_driver(&self, found: &mut Vec<Pitfall>) {
        let advised = self.rows().filter_map(|row| Some((row.effect, row.remedy?)));
        found.extend(advised.map(|(effect, remedy)| pitfall("driver", effect, remedy)));
        if self.has(Quirk::LeavesChecksums) {
            found.push(pitfall(
                "unfinished_checksums",
                self.effect_of(Quirk::LeavesChecksums),
                "call `packet::finish_checksum` before forwarding, or run `ethtool -K PEER tx off` at the sender",
            ));
        } else if !self.is_software() && self.claims_native() {
            found.push(pitfall(
                "link_reset",
                "attaching or binding may drop the link for some seconds",
                "wait for it, as a `Port` does, with `Device::wait_for_carrier`",
            ));
        }
    }

    fn claims_native(&self) -> bool {
        self.features().is_ok_and(|has| has.is_some_and(|has| has.native && has.redirect))
    }
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use super::*;
    use crate::device::Model;
    use crate::sys::ethtool::Channels;

    fn nic(driver: &'static str) -> Model {
        Model { driver, ..Model::default() }
    }

    fn with_queues(model: Model, rx: u32, tx: u32, combined: u32) -> Model {
        Model { channels: Channels { rx, tx, combined, max: 8 }, ..model }
    }

    fn remedy(model: Model, id: &str) -> String {
        let found = Device::modelled(model).pitfalls().into_iter().find(|it| it.id == id);
        found.map(|pitfall| pitfall.remedy).unwrap_or_default()
    }

    #[test]
    fn a_fresh_aws_instance_is_told_both_of_its_commands() {
        let ena = |mtu, queues| with_queues(Model { mtu, ..nic("ena") }, queues, queues, queues);
        assert!(remedy(ena(9001, 8), "frame_mtu").contains("`ip link set memory mtu 3498`"));
        assert!(remedy(ena(9001, 8), "native_queues").contains("`ethtool -L memory combined 4`"));
        for (mtu, queues, count) in [(3499, 4, 1), (3498, 5, 1), (3498, 4, 0)] {
            assert_eq!(Device::modelled(ena(mtu, queues)).native_obstacles().len(), count);
        }
    }

    #[test]
    fn each_pitfall_is_named_only_where_it_applies() {
        let plain = nic("unheard_of");
        for (model, id, words) in [
            (Model { has_carrier: false, ..plain }, "no_carrier", "cable"),
            (Model { mtu: 3000, ..plain }, "native_mtu", "mtu 1500`"),
            (Model { mtu: 1501, ..nic("igc") }, "native_mtu", "mtu 1500`"),
            (Model { mtu: 9000, ..nic("st_mac100") }, "frame_mtu", "mtu 1500`"),
            (Model { merges: true, ..nic("mlx5_core") }, "native_lro", "-K memory lro off`"),
            (Model { merges: true, ..nic("hv_netvsc") }, "native_lro", "-K memory lro off`"),
            (with_queues(nic("gve"), 2, 3, 0), "native_queues", "memory rx 2 tx 2`"),
            (with_queues(nic("gve"), 8, 8, 0), "native_queues", "memory rx 4 tx 4`"),
            (with_queues(plain, 2, 1, 0), "uneven_queues", "memory rx 1 tx 1`"),
            (with_queues(plain, 6, 4, 4), "uneven_queues", "memory combined 4 rx 0`"),
            (with_queues(plain, 2, 2, 2), "several_queues", "-X memory equal 1"),
            (nic("ice"), "driver", "copy mode"),
            (nic("igc"), "driver", "ETF"),
            (nic("virtio_net"), "driver", "iommu_platform"),
            (nic("virtio_net"), "unfinished_checksums", "tx off"),
        ] {
            assert!(remedy(model, id).contains(words), "{id}: {}", remedy(model, id));
            assert_eq!(remedy(Model { merges: true, ..plain }, id), "", "{id}");
        }
    }
}
