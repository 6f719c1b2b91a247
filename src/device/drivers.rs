//! What is known of each driver, and cannot be asked of it.
//!
//! The library acts on this table, `Device::pitfalls` reports from it, and a test keeps the manual's
//! copy equal to it. It follows the source of Linux 6.1, 6.12 and 7.3. A quirk is listed if any of
//! them has it, since no probe tells a mended driver from the others.

/// A way in which a driver departs from the usual. Its row of [`TABLE`] says how.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Quirk {
    SwapsInPlace,
    PassesProgramDown,
    RestartsAtBind,
    DropsCarrierAtBind,
    HalvesQueues,
    WithdrawsNative,
    HasFormatsWithoutXdp,
    GrowsQueues,
    RefusesLro,
    RefusesSrIov,
    RefusesHeaderSplit,
    NeedsHostSettings,
    IsPair,
    LeavesChecksums,
    SendsFromUmem,
    InventsCompletions,
    SendsInBatches,
    PostsBeforeFailing,
    UnmapsWithSync,
    NeedsWholeRing,
    LosesWhenFull,
    RoundsRoom,
    OverwritesTail,
    SendsWithoutProgram,
    DownWithoutProgram,
    ObeysStaleRequests,
    BatchesChecksums,
    NeedsLaunchQueue,
    NeedsMoreKicks,
    NeedsRoomForMaxMtu,
    NeedsPageFrames,
    SleepsWhenStarved,
    LosesRunts,
}

pub(super) struct QuirkRow {
    pub(super) quirk: Quirk,
    drivers: &'static [&'static str],
    pub(super) effect: &'static str,
    /// What xskit does about it.
    #[cfg_attr(not(test), expect(dead_code, reason = "only the manual shows it"))]
    handling: &'static str,
    /// What the user can do, where xskit cannot do all.
    pub(super) remedy: Option<&'static str>,
}

const fn row(
    quirk: Quirk,
    drivers: &'static [&'static str],
    effect: &'static str,
    handling: &'static str,
) -> QuirkRow {
    QuirkRow { quirk, drivers, effect, handling, remedy: None }
}

impl QuirkRow {
    const fn with_remedy(self, remedy: &'static str) -> Self {
        Self { remedy: Some(remedy), ..self }
    }
}

#[rustfmt::skip]
const TABLE: [QuirkRow; 33] = { use Quirk::*; [
    row(SwapsInPlace,
        &["ena", "i40e", "ice", "idpf", "igb", "ionic", "ixgbe", "ixgbevf", "mlx4_en", "mlx5_core",
          "mvneta", "mvpp2", "nfp", "sfc", "stmmac", "tun", "veth", "virtio_net", "vmxnet3"],
        "one XDP program replaces another with no reset, as it does not on bnxt_en, igc, mana or qede",
        "compiles a program for each filter, in native mode only on these"),
    row(PassesProgramDown, &["bond", "hv_netvsc"],
        "a native program runs on the members or the VF, whose packets no socket of this interface takes",
        "binds a bond's members, or chooses generic mode"),
    row(RestartsAtBind, &["ena"],
        "each zero-copy bind and each close restarts the whole device",
        "chooses copy mode if the host uses the interface")
        .with_remedy("require zero-copy mode if the host can bear a restart for each queue, or use an interface with no address"),
    row(DropsCarrierAtBind, &["gve", "ice"],
        "under a native program, each zero-copy bind and each close drops the carrier",
        "has a port bind before it attaches, and close after it detaches; where it cannot, as for a take-over, chooses copy mode if the host uses the interface")
        .with_remedy("for a replaceable port, or beside another program, require zero-copy mode if the host can bear a drop for each queue"),
    row(HalvesQueues, &["ena", "gve"],
        "a native program needs half of the queues for itself",
        "names the `ethtool -L` command"),
    row(WithdrawsNative, &["ena"],
        "it reports native mode only with queues to spare; Amazon's own driver needs none from 2.17 on",
        "goes by that report"),
    row(HasFormatsWithoutXdp, &["gve"],
        "some of its queue formats have no native mode, such as DQO on Linux 6.12",
        "advises no other setting where it reports none"),
    row(GrowsQueues, &["virtio_net"],
        "a native program can add a queue for each CPU, which cannot send, and where zero-copy mode can crash the kernel",
        "binds those too, in copy mode, and sends their packets through the kernel"),
    row(RefusesLro, &["gve", "hv_netvsc", "ixgbe", "mlx5_core"],
        "a native program is refused while the NIC merges packets",
        "names the `ethtool -K` command"),
    row(RefusesSrIov, &["ixgbe"],
        "a native program is refused while SR-IOV or DCB is on",
        "uses generic mode, and lists a fallback")
        .with_remedy("switch DCB off, and write 0 to the device's `sriov_numvfs` in sysfs"),
    row(RefusesHeaderSplit, &["bnxt_en", "gve"],
        "newer kernels refuse a native program while the NIC splits headers from data",
        "uses generic mode, and lists a fallback")
        .with_remedy("if `ethtool -g` shows TCP data split as on, switch `tcp-data-split` off with `ethtool -G`"),
    row(NeedsHostSettings, &["virtio_net"],
        "the hypervisor's settings can rule out native and zero-copy mode",
        "uses a slower mode, and lists a fallback")
        .with_remedy("on the host, switch off this NIC's GRO and checksum offloads, and give it `iommu_platform=on`"),
    row(IsPair, &["veth"],
        "a native program needs the peer's MTU and TX queues to fit, and the peer's offloads stay undone",
        "names the commands for the peer"),
    row(LeavesChecksums, &["virtio_net"],
        "as on any software interface, a sender on the same machine may leave TCP and UDP checksums unfinished",
        "accepts them in `net`"),
    row(SendsFromUmem, &["virtio_net"],
        "in copy mode its skbs point into the UMEM, and some kernels then ignore TX requests",
        "computes checksums itself, and allows fewer pieces"),
    row(InventsCompletions, &["ice"],
        "in zero-copy mode, packets that XDP redirects to it count as a socket's completions",
        "catches those for frames that were not sent, and discounts as many from then on")
        .with_remedy("use copy mode if anything redirects to it, since a frame can complete early and be sent garbled"),
    row(SendsInBatches, &["i40e", "ice", "igb", "virtio_net"],
        "with joined zero-copy senders it can overrun a kernel array that has the first TX ring's size",
        "makes that ring as large as the device's, or twice the completion ring"),
    row(PostsBeforeFailing, &["stmmac"],
        "without carrier, a zero-copy bind fails and leaves frames with the NIC",
        "waits for the carrier, or chooses copy mode"),
    row(UnmapsWithSync, &["ena", "virtio_net"],
        "under bounce buffers, as in a confidential VM, closing a zero-copy socket overwrites the UMEM",
        "chooses copy mode there"),
    row(NeedsWholeRing, &["mlx5_core"],
        "in zero-copy mode it can stop receiving for good with fewer frames than its RX ring holds",
        "gives a port's own UMEMs enough, and otherwise chooses copy mode"),
    row(LosesWhenFull, &["igc"],
        "in zero-copy mode it loses a packet and its frame whenever its TX ring fills",
        "keeps the completion ring, and so what is in flight, to half of that ring"),
    row(RoundsRoom, &["igb", "igc", "ixgbe"],
        "in zero-copy mode it rounds a frame's room down to whole KiB, and cuts or drops longer packets",
        "chooses copy mode if the MTU needs more"),
    row(OverwritesTail, &["i40e", "ice"],
        "with zero-copy multi-buffer, kernels before 2026 overwrite part of each packet that spans frames",
        "prefers copy mode, and otherwise fails on such a packet"),
    row(SendsWithoutProgram, &["virtio_net"],
        "unlike the others, it sends in zero-copy mode with no native program",
        "has `open_senders` attach one for the others, or choose copy mode"),
    row(DownWithoutProgram, &["mlx5_core"],
        "it reports a missing program as a link that is down",
        "looks for the program"),
    row(ObeysStaleRequests, &["igc", "mlx5_core", "stmmac"],
        "kernels before August 2026 take the bytes before a zero-copy packet for a TX request",
        "clears them"),
    row(BatchesChecksums, &["mlx5_core"],
        "in zero-copy mode it ignores a checksum request's offsets, and applies one request to a batch",
        "computes checksums itself"),
    row(NeedsLaunchQueue, &["igc", "stmmac"],
        "launch times do nothing until they are switched on for the queue",
        "passes them on")
        .with_remedy("give the queue an ETF qdisc with `offload`"),
    row(NeedsMoreKicks, &["gve"],
        "in zero-copy mode it stops at a full TX ring until the next kick",
        "answers `Kick::Again` while packets wait"),
    row(NeedsRoomForMaxMtu, &["gve"],
        "zero-copy mode needs room in a frame for the device's largest MTU, whichever is set",
        "chooses copy mode on a device that offers jumbo frames"),
    row(NeedsPageFrames, &["ena"],
        "zero-copy mode, which only Amazon's own driver has, needs frames of a whole page",
        "uses a slower mode, and lists a fallback"),
    row(SleepsWhenStarved, &["ena"],
        "without `need_wakeup` it stops receiving for good once it has run out of frames",
        "keeps that option on"),
    row(LosesRunts, &["i40e", "ice", "igb", "igc", "ixgbe"],
        "in zero-copy mode it does not pad a very short packet, and may not send it",
        "pads to 60 bytes"),
]};

/// The largest MTU at which each runs a single-buffer program, with 4096-byte pages.
const NATIVE_MTUS: [(&str, u32); 12] = [
    ("bnxt_en", 3502),
    ("ena", 3498),
    ("gve", 2032),
    ("i40e", 3046),
    ("ice", 3046),
    ("igc", 1500),
    ("ixgbe", 3050),
    ("mana", 3506),
    ("mlx5_core", 3498),
    ("stmmac", 1500),
    ("veth", 3506),
    ("virtio_net", 3506),
];

/// A driver, by its name in the tables.
#[derive(Clone, Copy)]
pub(super) struct DriverName<'a>(&'a str);

impl<'a> DriverName<'a> {
    /// `name` is a software device's kind, or else what ethtool says.
    pub(super) fn new(name: &'a str) -> Self {
        Self(if matches!(name, "st_gmac" | "st_mac100" | "st_xgmac") { "stmmac" } else { name })
    }

    pub(super) fn rows(self) -> impl Iterator<Item = &'static QuirkRow> {
        let table: &'static [QuirkRow] = &TABLE;
        table.iter().filter(move |row| row.drivers.contains(&self.0))
    }

    pub(super) fn native_mtu(self) -> Option<u32> {
        NATIVE_MTUS.iter().find(|(name, _)| *name == self.0).map(|&(_, mtu)| mtu)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sentence(text: &str) -> String {
        format!("{}{}.", text[..1].to_uppercase(), &text[1..])
    }

    #[test]
    fn the_manual_has_these_tables() {
        let quirks = TABLE.iter().map(|row| {
            let effect = sentence(row.effect);
            let handling = sentence(row.handling);
            let remedy =
                row.remedy.map(|remedy| format!(" **You:** {remedy}.")).unwrap_or_default();
            format!("| {} | {effect} | {handling}{remedy} |\n", row.drivers.join(", "))
        });
        let mtus = NATIVE_MTUS.map(|(name, mtu)| format!("{name} {mtu}")).join(", ");
        let manual = include_str!("../../docs/reference/kernels.md");
        for expected in [quirks.collect(), mtus] {
            assert!(manual.contains(&expected), "kernels.md should have:\n{expected}");
        }
    }
}
