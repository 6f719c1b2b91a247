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
    /// Match on this, since the wording of the others may change.
    pub kind: PitfallKind,
    /// What is in the way, in words.
    pub problem: String,
    /// What to do about it, with any command in backticks.
    pub remedy: String,
}

/// What a [`Pitfall`] is about.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum PitfallKind {
    /// The interface is down.
    Down,
    /// The interface has no carrier.
    NoCarrier,
    /// Another XDP program is attached.
    ProgramAttached,
    /// The interface does not carry Ethernet frames.
    NotEthernet,
    /// The interface is in promiscuous mode.
    Promiscuous,
    /// The MTU is more than a frame of the default size holds.
    FrameMtu,
    /// The MTU is, or may be, too large for native mode.
    NativeMtu,
    /// The numbers of queues rule out native mode.
    NativeQueues,
    /// An offload that merges packets rules out native mode.
    NativeLro,
    /// Native mode is only to be had on the interface below this one.
    NativeElsewhere,
    /// The numbers of RX and TX queues differ.
    UnevenQueues,
    /// The NIC spreads flows over several queues, and each must be read.
    SeveralQueues,
    /// The interface is a bond.
    Bond,
    /// The interface is a member of a bond or a bridge.
    HasMaster,
    /// The driver has a known fault.
    Driver,
    /// Packets can arrive with their checksums unfinished.
    UnfinishedChecksums,
    /// Attaching a program or binding a socket resets the link.
    LinkReset,
    /// The driver has zero-copy mode, but a port with the default settings gets copy mode.
    CopyMode,
    /// An interface beneath this one has more queues, and the packets of the extra ones come to queue 0.
    FoldedQueues,
}

impl PitfallKind {
    /// Its name in the output of [`xskit probe`](crate::manual::tool::commands#probe), such as
    /// `native_mtu`.
    pub fn id(self) -> &'static str {
        match self {
            Self::Down => "down",
            Self::NoCarrier => "no_carrier",
            Self::ProgramAttached => "program_attached",
            Self::NotEthernet => "not_ethernet",
            Self::Promiscuous => "promiscuous",
            Self::FrameMtu => "frame_mtu",
            Self::NativeMtu => "native_mtu",
            Self::NativeQueues => "native_queues",
            Self::NativeLro => "native_lro",
            Self::NativeElsewhere => "native_elsewhere",
            Self::UnevenQueues => "uneven_queues",
            Self::SeveralQueues => "several_queues",
            Self::Bond => "bond",
            Self::HasMaster => "has_master",
            Self::Driver => "driver",
            Self::UnfinishedChecksums => "unfinished_checksums",
            Self::LinkReset => "link_reset",
            Self::CopyMode => "copy_mode",
            Self::FoldedQueues => "folded_queues",
        }
    }
}

fn pitfall(kind: PitfallKind, problem: impl Into<String>, remedy: impl Into<String>) -> Pitfall {
    Pitfall { kind, problem: problem.into(), remedy: remedy.into() }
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
        self.check_zero_copy(&mut found);
        self.check_driver(&mut found);
        found
    }

    /// The settings for which the driver is known to refuse a native program.
    pub(crate) fn native_obstacles(&self) -> Vec<Pitfall> {
        let mtu = self.mtu();
        let rx_queues = self.rx_queues();
        let mut found = Vec::new();
        if self.has(Quirk::HasFormatsWithoutXdp) && self.reports_native() == Some(false) {
            return found;
        }
        if let Some(limit) = self.native_mtu_limit()
            && mtu > limit
        {
            let problem = format!("native mode needs an MTU of at most {limit}, and it is {mtu}");
            found.push(pitfall(PitfallKind::NativeMtu, problem, self.mtu_remedy(limit)));
        }
        if let Some(limit) = self.native_queue_limit()
            && (rx_queues > limit || rx_queues != self.tx_queues())
        {
            let is_certain = !self.has(Quirk::WithdrawsNative) || self.reports_native().is_some();
            let needs = if is_certain { "needs" } else { "may need" };
            let problem = format!(
                "native mode {needs} as many RX as TX queues, and at most {limit}; it has \
                 {rx_queues} and {}",
                self.tx_queues()
            );
            found.push(pitfall(
                PitfallKind::NativeQueues,
                problem,
                self.queues_remedy(limit.min(rx_queues)),
            ));
        }
        if self.has(Quirk::RefusesLro) {
            for offload in self.merging_offloads() {
                let problem = format!("native mode needs {offload} off");
                let remedy = format!("run `ethtool -K {} {offload} off`", self.name());
                found.push(pitfall(PitfallKind::NativeLro, problem, remedy));
            }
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
        if channels.combined == 0 {
            return format!("run `ethtool -L {} rx {count} tx {count}`", self.name());
        }
        // Queues that serve one direction alone would come on top of the combined ones.
        let mut counts = format!("combined {count}");
        if channels.rx > channels.combined {
            counts += " rx 0";
        }
        if channels.tx > channels.combined {
            counts += " tx 0";
        }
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
                format!("stop the process that holds it, or run `bpftool link detach id {id:?}`")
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
            found.push(pitfall(PitfallKind::Down, "the interface is switched off", remedy));
        } else if !self.has_carrier() {
            let remedy = format!("check the cable and the other end; `ethtool {name}` has details");
            found.push(pitfall(PitfallKind::NoCarrier, "there is no link", remedy));
        }
        if let Some(id) = self.program_id() {
            found.push(pitfall(
                PitfallKind::ProgramAttached,
                format!("XDP program {id:?} is attached, and xskit never replaces one"),
                self.program_remedy() + "; or register your sockets in its map with `SocketMap`",
            ));
        }
        if !self.has_ethernet_header() {
            found.push(pitfall(
                PitfallKind::NotEthernet,
                "its packets have no Ethernet header, and filters and header helpers expect one",
                "use the Ethernet interface beneath it",
            ));
        }
        if self.promiscuity() > 0 {
            found.push(pitfall(
                PitfallKind::Promiscuous,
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
            found.push(pitfall(PitfallKind::FrameMtu, problem, remedy + ", or use multi-buffer"));
        }
        if self.native_mtu_limit().is_none() && mtu > STANDARD_MTU && self.claims_native() {
            let problem = format!("the driver may refuse native mode with an MTU of {mtu}");
            found.push(pitfall(PitfallKind::NativeMtu, problem, self.mtu_remedy(STANDARD_MTU)));
        }
    }

    fn check_queues(&self, found: &mut Vec<Pitfall>) {
        let name = self.name();
        let rx_queues = self.rx_queues();
        let tx_queues = self.tx_queues();
        if tx_queues < rx_queues {
            let problem = format!("only {tx_queues} of its {rx_queues} queues can send");
            let remedy = self.queues_remedy(tx_queues) + ", or only receive";
            found.push(pitfall(PitfallKind::UnevenQueues, problem, remedy));
        }
        if rx_queues > 1 {
            let mut remedy = "bind them all, as a `Port` does".to_owned();
            if !self.is_software() {
                remedy += &format!(", or steer all to queue 0 with `ethtool -X {name} equal 1`");
            }
            let problem =
                format!("flows are spread over {rx_queues} queues, and a socket sees one");
            found.push(pitfall(PitfallKind::SeveralQueues, problem, remedy));
        }
    }

    fn check_stacking(&self, found: &mut Vec<Pitfall>) {
        if self.is_bond() {
            found.push(pitfall(
                PitfallKind::Bond,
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
                PitfallKind::NativeElsewhere,
                self.effect_of(Quirk::PassesProgramDown),
                remedy,
            ));
        }
        found.extend(self.folded_queues());
        if let Ok(Some(master)) = self.master() {
            let master = master.name();
            found.push(pitfall(
                PitfallKind::HasMaster,
                format!("its packets belong to {master}, which has the addresses and the routes"),
                format!("bind {master}, unless you want this link's own packets"),
            ));
        }
    }

    /// A generic program sees the queue number that a packet got on the interface beneath.
    fn folded_queues(&self) -> Vec<Pitfall> {
        let own = self.rx_queues();
        let mut found = Vec::new();
        // With one queue, all packets are expected there, and the kernel does not warn.
        if own == 1 {
            return found;
        }
        for lower in self.lower_interfaces() {
            if lower.rx_queues() <= own {
                continue;
            }
            let problem = format!(
                "{} beneath it has {} queues, and it has {own}; in generic mode the packets of the \
                 others all come to queue 0, and the kernel logs a warning",
                lower.name(),
                lower.rx_queues()
            );
            found.push(pitfall(PitfallKind::FoldedQueues, problem, lower.queues_remedy(own)));
        }
        found
    }

    fn check_zero_copy(&self, found: &mut Vec<Pitfall>) {
        if !matches!(self.features(), Ok(Some(features)) if features.zero_copy) {
            return;
        }
        if self.has(Quirk::NeedsRoomForMaxMtu) && self.max_mtu() > FRAME_MTU {
            let effect = self.effect_of(Quirk::NeedsRoomForMaxMtu);
            let problem = format!("{effect}, and that is {}", self.max_mtu());
            found.push(pitfall(PitfallKind::CopyMode, problem, "accept copy mode"));
        } else if let Some(quirk) = self.link_drop_at_bind(false) {
            let problem = format!("the host uses it, and {}", self.effect_of(quirk));
            let remedy = self.remedy_for(quirk).unwrap_or_default();
            found.push(pitfall(PitfallKind::CopyMode, problem, remedy));
        }
    }

    fn check_driver(&self, found: &mut Vec<Pitfall>) {
        for row in self.rows() {
            // `check_zero_copy` names this one where it applies.
            if row.quirk == Quirk::RestartsAtBind {
                continue;
            }
            if let Some(remedy) = row.remedy {
                found.push(pitfall(PitfallKind::Driver, row.effect, remedy));
            }
        }
        if self.has_unfinished_checksums() {
            found.push(pitfall(
                PitfallKind::UnfinishedChecksums,
                "a sender on the same machine may leave TCP and UDP checksums unfinished",
                "call `packet::finish_checksum` before forwarding, or run `ethtool -K PEER tx off` at the sender",
            ));
        } else if self.claims_native() {
            found.push(pitfall(
                PitfallKind::LinkReset,
                "attaching or binding may drop the link for some seconds",
                "wait for it, as a `Port` does, with `Device::wait_for_carrier`",
            ));
        }
    }

    fn claims_native(&self) -> bool {
        self.reports_native() == Some(true)
    }
}

#[cfg(feature = "testing")]
#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::ethtool::Channels;
    use crate::testing::Model;

    fn nic(driver: &'static str) -> Model {
        Model { driver, ..Model::default() }
    }

    fn with_queues(model: Model, rx: u32, tx: u32, combined: u32) -> Model {
        Model { channels: Channels { rx, tx, combined, max: 8 }, ..model }
    }

    fn without_native(mut model: Model) -> Model {
        model.features.native = false;
        model
    }

    fn remedy(model: Model, kind: PitfallKind) -> String {
        let found = model.device().pitfalls().into_iter().find(|pitfall| pitfall.kind == kind);
        found.map(|pitfall| pitfall.remedy).unwrap_or_default()
    }

    #[test]
    fn a_fresh_aws_instance_is_told_both_of_its_commands() {
        // The kernel's own driver reports native mode only with at most half of its queues.
        let ena = |mtu, queues| {
            let model = with_queues(Model { mtu, ..nic("ena") }, queues, queues, queues);
            if queues > 4 { without_native(model) } else { model }
        };
        assert!(
            remedy(ena(9001, 8), PitfallKind::FrameMtu).contains("`ip link set memory mtu 3498`")
        );
        assert!(
            remedy(ena(9001, 8), PitfallKind::NativeQueues)
                .contains("`ethtool -L memory combined 4`")
        );
        for (mtu, queues, count) in [(3499, 4, 1), (3498, 5, 1), (3498, 4, 0)] {
            assert_eq!(ena(mtu, queues).device().native_obstacles().len(), count);
        }
    }

    #[test]
    fn an_ena_that_reports_native_mode_with_all_its_queues_keeps_them() {
        let device = with_queues(nic("ena"), 8, 8, 8).device();
        assert_eq!(device.native_queue_limit(), None);
        assert_eq!(device.native_obstacles(), []);
    }

    #[test]
    fn a_gve_without_native_mode_is_told_to_change_nothing() {
        let gve = with_queues(Model { mtu: 3000, merges: true, ..nic("gve") }, 8, 8, 0);
        assert_eq!(gve.device().native_obstacles().len(), 3);
        assert_eq!(without_native(gve).device().native_obstacles(), []);
    }

    #[test]
    fn copy_mode_is_foretold_only_where_a_port_would_choose_it() {
        let used = |driver| Model { is_used_by_host: true, ..nic(driver) };
        let foretold = |model| remedy(model, PitfallKind::CopyMode);
        assert!(foretold(used("ena")).contains("require zero-copy"));
        assert_eq!(foretold(nic("ena")), "");
        assert_eq!(foretold(used("ice")), "");
        assert_eq!(foretold(Model { max_mtu: 8896, ..nic("gve") }), "accept copy mode");
        assert_eq!(foretold(Model { max_mtu: 1500, ..nic("gve") }), "");
    }

    #[test]
    fn each_pitfall_is_named_only_where_it_applies() {
        let plain = nic("unheard_of");
        for (model, kind, words) in [
            (Model { has_carrier: false, ..plain }, PitfallKind::NoCarrier, "cable"),
            (Model { mtu: 3000, ..plain }, PitfallKind::NativeMtu, "mtu 1500`"),
            (Model { mtu: 1501, ..nic("igc") }, PitfallKind::NativeMtu, "mtu 1500`"),
            (Model { mtu: 3503, ..nic("bnxt_en") }, PitfallKind::NativeMtu, "mtu 3502`"),
            (Model { mtu: 9000, ..nic("mana") }, PitfallKind::FrameMtu, "mtu 3506`"),
            (Model { mtu: 9000, ..nic("st_mac100") }, PitfallKind::FrameMtu, "mtu 1500`"),
            (
                Model { merges: true, ..nic("mlx5_core") },
                PitfallKind::NativeLro,
                "-K memory lro off`",
            ),
            (
                Model { merges: true, ..nic("hv_netvsc") },
                PitfallKind::NativeLro,
                "-K memory lro off`",
            ),
            (with_queues(nic("gve"), 2, 3, 0), PitfallKind::NativeQueues, "memory rx 2 tx 2`"),
            (with_queues(nic("gve"), 8, 8, 0), PitfallKind::NativeQueues, "memory rx 4 tx 4`"),
            (with_queues(plain, 2, 1, 0), PitfallKind::UnevenQueues, "memory rx 1 tx 1`"),
            (with_queues(plain, 6, 4, 4), PitfallKind::UnevenQueues, "memory combined 4 rx 0`"),
            (with_queues(plain, 2, 2, 2), PitfallKind::SeveralQueues, "-X memory equal 1"),
            (nic("ice"), PitfallKind::Driver, "copy mode"),
            (nic("igc"), PitfallKind::Driver, "ETF"),
            (nic("virtio_net"), PitfallKind::Driver, "iommu_platform"),
            (nic("virtio_net"), PitfallKind::UnfinishedChecksums, "tx off"),
        ] {
            assert!(remedy(model, kind).contains(words), "{kind:?}: {}", remedy(model, kind));
            assert_eq!(remedy(Model { merges: true, ..plain }, kind), "", "{kind:?}");
        }
    }
}
