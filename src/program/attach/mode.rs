//! Choosing between native and generic mode, and explaining a refusal to attach.

use std::time::Duration;

use nix::errno::Errno;

use super::{OPERATION, process_on};
use crate::device::{Device, PitfallKind, ProgramMode, Quirk, STANDARD_MTU};
use crate::error::{Error, ErrorKind, Result};
use crate::retry;
use crate::sys::bpf;
use crate::sys::bpf_program::Loaded;
use crate::want::{Fallback, FallbackKind, Want};

/// The link of a process that has just died can outlast it for a moment.
const RELEASE_WAIT: Duration = Duration::from_millis(200);

/// The mode that a program has come to run in, and what that mode costs.
#[derive(Debug)]
pub(in crate::program) struct AttachedMode {
    pub(in crate::program) is_native: bool,
    pub(in crate::program) fallbacks: Vec<Fallback>,
}

/// The kernel's flags for native or generic mode.
pub(super) fn flags(is_native: bool) -> u32 {
    if is_native { bpf::XDP_FLAGS_DRV_MODE } else { bpf::XDP_FLAGS_SKB_MODE }
}

/// For an interface with no program. `attach` makes the system call, with the [`flags`] of a mode.
pub(super) fn attach_in_best_mode<T>(
    device: &Device,
    native: Want,
    attach: impl Fn(u32) -> nix::Result<T>,
) -> Result<(T, AttachedMode)> {
    let why_not_native = match native {
        Want::Never => return attach_in_mode(device, false, attach),
        Want::Required => return attach_in_mode(device, true, attach),
        Want::Preferred if device.has(Quirk::PassesProgramDown) => {
            device.effect_of(Quirk::PassesProgramDown).to_owned()
        }
        Want::Preferred => match attach_in_mode(device, true, &attach) {
            Ok(attached) => return Ok(attached),
            // Generic mode would fail for the same reason.
            Err(error) if matches!(error.kind(), ErrorKind::Busy | ErrorKind::PermissionDenied) => {
                return Err(error);
            }
            Err(error) => format!("{}; {}", error.reason(), error.remedy()),
        },
    };
    let (attached, mut attached_mode) = attach_in_mode(device, false, attach)?;
    attached_mode.fallbacks.insert(0, Fallback::new(FallbackKind::NativeXdp, why_not_native));
    Ok((attached, attached_mode))
}

fn attach_in_mode<T>(
    device: &Device,
    is_native: bool,
    attach: impl Fn(u32) -> nix::Result<T>,
) -> Result<(T, AttachedMode)> {
    // A generic program makes the kernel switch off the offloads that merge packets.
    let offloads_before = if is_native { Vec::new() } else { device.merging_offloads() };
    let result = retry::until(
        RELEASE_WAIT,
        || attach(flags(is_native)),
        |result| !matches!(result, Err(Errno::EBUSY | Errno::EEXIST)),
    );
    let attached = result.map_err(|errno| explain(errno, device, is_native).errno(errno))?;

    let mut fallbacks = Vec::new();
    for offload in offloads_before {
        if !device.merging_offloads().contains(&offload) {
            let reason = format!(
                "generic mode switched {offload} off for good; to have it back, run \
                 `ethtool -K {} {offload} on` afterwards",
                device.name()
            );
            fallbacks.push(Fallback::new(FallbackKind::MergingOffloads, reason));
        }
    }
    if !is_native && device.does_own_gro() {
        let reason = "under a generic program the kernel merges none of the interface's packets, so \
                      the host's own TCP takes more CPU time";
        fallbacks.push(Fallback::new(FallbackKind::Gro, reason));
    }
    Ok((attached, AttachedMode { is_native, fallbacks }))
}

/// For a program that replaces the interface's program or runs under it, and so must have its mode.
pub(super) fn keep_present_mode(device: &Device, native: Want) -> Result<AttachedMode> {
    let is_native = Device::query(device.name())?.program_mode() == Some(ProgramMode::Native);
    let mode = if is_native { "native" } else { "generic" };
    let reason = format!("the program that is there already runs in {mode} mode");
    let fallbacks = match (native, is_native) {
        (Want::Never, true) | (Want::Required, false) => {
            let remedy = "allow that mode, or stop whatever else uses XDP on the interface first";
            return Err(Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy));
        }
        (Want::Preferred, false) => vec![Fallback::new(FallbackKind::NativeXdp, reason)],
        _ => Vec::new(),
    };
    Ok(AttachedMode { is_native, fallbacks })
}

fn explain(errno: Errno, device: &Device, is_native: bool) -> Error {
    match errno {
        Errno::EBUSY | Errno::EEXIST => explain_busy(device),
        Errno::ERANGE | Errno::EOPNOTSUPP | Errno::EINVAL | Errno::ENOSPC | Errno::ENOMEM
            if is_native =>
        {
            explain_refusal(errno, device)
        }
        _ => Error::os(OPERATION, errno),
    }
}

/// Names the program that is in the way, and says how to run beside it.
fn explain_busy(device: &Device) -> Error {
    let mut occupied = Device::query(device.name()).unwrap_or_else(|_| device.clone());
    // The kernel also refuses if a bond above has a program.
    if occupied.program_id().is_none()
        && let Ok(Some(master)) = occupied.master()
    {
        occupied = master;
    }

    let mut which = String::new();
    let mut may_inspect = true;
    if let Some(id) = occupied.program_id() {
        match Loaded::by_id(id) {
            Ok(program) => which = format!(" ({}, id {id})", program.name),
            Err(errno) => {
                which = format!(" (id {id})");
                may_inspect = errno != Errno::EPERM;
            }
        }
    }
    let how_to_share = if let Some(process) = process_on(&occupied) {
        which += &format!(", of xskit in process {process},");
        "give each process queues of its own, or take over from it"
    } else if may_inspect {
        "have it redirect to an XSKMAP and give xskit that `SocketMap`, or load it into libxdp's chain"
    } else {
        "if it is libxdp's dispatcher, run with CAP_SYS_ADMIN to join its chain"
    };
    let reason = format!("another XDP program{which} is attached, and xskit never replaces one");
    let remedy = format!("{}; or {how_to_share}", occupied.program_remedy());
    Error::new(ErrorKind::Busy, OPERATION, reason, remedy)
}

/// Says why the driver refused native mode. Drivers disagree on their errnos, so this goes by the
/// settings that they are known to refuse.
pub(crate) fn explain_refusal(errno: Errno, device: &Device) -> Error {
    let driver = device.the_driver();
    let obstacles = device.native_obstacles();
    if let Some(first) = obstacles.first() {
        let kind = match first.kind {
            PitfallKind::NativeMtu => ErrorKind::MtuTooLarge,
            _ => ErrorKind::Unsupported,
        };
        let mut problems = Vec::new();
        let mut remedies = Vec::new();
        for obstacle in obstacles {
            problems.push(obstacle.problem);
            remedies.push(obstacle.remedy);
        }
        let reason = format!("in {driver}, {}", problems.join("; "));
        return Error::new(kind, OPERATION, reason, remedies.join(", and "));
    }

    let mtu = device.mtu();
    let mtu_limit = device.native_mtu_limit();
    let may_exceed_unknown_limit = mtu_limit.is_none() && mtu > STANDARD_MTU;
    if errno == Errno::ERANGE || (errno == Errno::EINVAL && may_exceed_unknown_limit) {
        let whose = if device.has(Quirk::IsPair) { "its peer's MTU" } else { "the MTU" };
        let reason = format!("{whose} is too large for XDP in {driver}");
        let remedy = device.mtu_remedy(mtu_limit.unwrap_or(STANDARD_MTU).min(mtu));
        return Error::new(ErrorKind::MtuTooLarge, OPERATION, reason, remedy);
    }

    let lacks_xdp =
        device.has(Quirk::HasFormatsWithoutXdp) && device.reports_native() == Some(false);
    let remedy = if lacks_xdp {
        "this kernel has no XDP for its queue format; use generic mode, or a newer kernel"
            .to_owned()
    } else if device.has(Quirk::IsPair) {
        let queues = device.rx_queues();
        format!(
            "its peer has more TX queues than it has RX queues: run `ethtool -L PEER tx {queues}` there"
        )
    } else {
        let unseen = [Quirk::NeedsHostSettings, Quirk::RefusesSrIov, Quirk::RefusesHeaderSplit];
        let known = unseen.into_iter().find_map(|quirk| device.remedy_for(quirk));
        known.unwrap_or("use generic mode, or a NIC whose driver has XDP").to_owned()
    };
    Error::new(ErrorKind::Unsupported, OPERATION, format!("{driver} refused native XDP"), remedy)
}

#[cfg(feature = "testing")]
#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Model;

    #[test]
    fn a_refusal_names_the_settings_that_the_driver_is_known_to_refuse() {
        let nic = |driver| Model { driver, ..Model::default() };
        let jumbo = |driver| Model { mtu: 9000, ..nic(driver) };
        let mut dqo = jumbo("gve");
        dqo.channels.rx = 8;
        dqo.features.native = false;
        for (model, words) in [
            (jumbo("igc"), "`ip link set memory mtu 1500`"),
            (jumbo("st_gmac"), "`ip link set memory mtu 1500`"),
            (Model { merges: true, ..nic("ixgbe") }, "`ethtool -K memory lro off`"),
            (Model { merges: true, ..jumbo("mlx5_core") }, "mtu 3498`, and run `ethtool -K"),
            (jumbo("bnxt_en"), "`ip link set memory mtu 3502`"),
            (jumbo("mana"), "`ip link set memory mtu 3506`"),
            (nic("ixgbe"), "`sriov_numvfs`"),
            (nic("gve"), "`tcp-data-split`"),
            (dqo, "a newer kernel"),
            (nic("unheard_of"), "use generic mode"),
        ] {
            let error = explain(Errno::EOPNOTSUPP, &model.device(), true);
            assert!(error.remedy().contains(words), "{error}");
        }
    }
}
