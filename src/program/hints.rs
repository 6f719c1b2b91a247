//! Whether this kernel and device can deliver metadata, and why not.

use libbpf_rs::btf::types::Func;
use libbpf_rs::libbpf_sys::{BPF_CALL, BPF_FUNC_xdp_adjust_meta, BPF_JMP, bpf_insn};
use libbpf_rs::{Btf, ProgramType};

use crate::device::{Device, Features};
use crate::error::{Error, ErrorKind, Result};
use crate::filter::Hints;
use crate::umem::Hint;
use crate::want::{Fallback, FallbackKind, Want};

const OPERATION: &str = "ask for hints";

/// A hint that a kernel function fetches from the driver.
struct FromDriver {
    hint: Hint,
    missing: FallbackKind,
    function: &'static str,
    since: &'static str,
    offered: fn(&Features) -> Option<bool>,
}

static FROM_DRIVER: [FromDriver; 3] = [
    FromDriver {
        hint: Hint::Hash,
        missing: FallbackKind::RxHash,
        function: "bpf_xdp_metadata_rx_hash",
        since: "6.3",
        offered: |features| features.rx_hash,
    },
    FromDriver {
        hint: Hint::Timestamp,
        missing: FallbackKind::RxTimestamp,
        function: "bpf_xdp_metadata_rx_timestamp",
        since: "6.3",
        offered: |features| features.rx_timestamp,
    },
    FromDriver {
        hint: Hint::Vlan,
        missing: FallbackKind::RxVlanTag,
        function: "bpf_xdp_metadata_rx_vlan_tag",
        since: "6.8",
        offered: |features| features.rx_vlan,
    },
];

/// The hints that a program is to write.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Wanted(u8);

impl Wanted {
    pub(super) fn new(hints: impl IntoIterator<Item = Hint>) -> Self {
        Self(hints.into_iter().fold(0, |bits, hint| bits | hint.bit()))
    }

    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }

    fn of_driver(self) -> impl Iterator<Item = &'static FromDriver> {
        FROM_DRIVER.iter().filter(move |one| self.0 & one.hint.bit() != 0)
    }

    /// Whether any hint comes from the driver. The program must then be bound to its device and attached in native mode.
    pub(super) fn needs_driver(self) -> bool {
        self.of_driver().next().is_some()
    }

    /// The function in `bpf/hints.bpf.c` that asks the driver for just these hints.
    pub(super) fn entry(self) -> String {
        format!("xskit_hints_{}", Self::new(self.of_driver().map(|one| one.hint)).0)
    }

    /// Refuses what could not be loaded. Otherwise it finds the kernel's functions, and lists the
    /// hints that will always be `None`.
    pub(super) fn check(self, device: &Device, native: Want) -> Result<(Hints, Vec<Fallback>)> {
        if self.is_empty() {
            return Ok(Default::default());
        }
        if self.needs_driver() && native == Want::Never {
            let reason = "the hash, the timestamp and the VLAN tag need native mode";
            return Err(Error::invalid(
                OPERATION,
                reason,
                "allow it, or ask only for `Hint::Headers` and `Hint::Arrival`",
            ));
        }
        super::libbpf::check_capabilities()?;
        crate::sys::bpf::keep_memlock_limit();
        check_helper(OPERATION)?;
        let found = self.find_functions()?;
        let Some(features) = device.features()? else { return Ok((found, Vec::new())) };
        let driver = device.the_driver();
        if self.needs_driver() && !features.native {
            let reason = format!("{driver} has no native XDP, and so gives no hints");
            return Err(unsupported(reason, "ask only for `Hint::Headers` and `Hint::Arrival`"));
        }
        let missing = self.of_driver().filter(|one| (one.offered)(&features) == Some(false));
        let fallback =
            |one: &FromDriver| Fallback::new(one.missing, format!("{driver} does not report it"));
        Ok((found, missing.map(fallback).collect()))
    }

    fn find_functions(self) -> Result<Hints> {
        let kernel = Btf::from_vmlinux().map_err(|error| {
            let reason = format!("the kernel's BTF cannot be read: {error:#}");
            unsupported(reason, "use a kernel with CONFIG_DEBUG_INFO_BTF, and mount /sys")
        })?;
        let wants = |hint: Hint| self.0 & hint.bit() != 0;
        let [hash, timestamp, vlan] = FROM_DRIVER.each_ref().map(|one| {
            let FromDriver { hint, function, since, .. } = one;
            let find = || match kernel.type_by_name::<Func<'_>>(function) {
                Some(found) => Ok(found.type_id().into()),
                None => Err(unsupported(
                    format!("this kernel has no `{function}`"),
                    format!("use Linux {since} or later, or do without `Hint::{hint:?}`"),
                )),
            };
            wants(*hint).then(find).transpose()
        });
        let (headers, arrival) = (wants(Hint::Headers), wants(Hint::Arrival));
        Ok(Hints {
            hash: hash?,
            timestamp: timestamp?,
            vlan: vlan?,
            headers,
            arrival,
            untagged_only: None,
        })
    }
}

/// The kernel function that tells of a stripped tag, if the driver of `device` has it.
pub(crate) fn tag_function(device: &Device) -> Option<u32> {
    device.features().ok()?.filter(|has| has.native && has.rx_vlan == Some(true))?;
    Wanted::new([Hint::Vlan]).find_functions().ok()?.vlan
}

fn unsupported(reason: String, remedy: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy)
}

pub(super) fn writes_metadata(instructions: &[bpf_insn]) -> bool {
    instructions.iter().any(|instruction| {
        u32::from(instruction.code) == BPF_JMP | BPF_CALL
            && instruction.src_reg() == 0
            && instruction.imm == BPF_FUNC_xdp_adjust_meta as i32
    })
}

/// Fails if the kernel forbids `bpf_xdp_adjust_meta`, which a failed load would show only in the
/// verifier's log. If the probe itself cannot run, the real load decides.
pub(super) fn check_helper(operation: &'static str) -> Result<()> {
    if !matches!(ProgramType::Xdp.is_helper_supported(BPF_FUNC_xdp_adjust_meta), Ok(false)) {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Unsupported,
        operation,
        "this kernel refuses `bpf_xdp_adjust_meta`, which hints and RX metadata need",
        "do without them here, or use a kernel that allows the helper, such as a distribution's own",
    ))
}
