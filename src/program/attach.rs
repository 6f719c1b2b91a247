//! Attaching a loaded program in the best mode, and explaining a refusal.

use std::time::Duration;

use nix::errno::Errno;

use crate::channel::{Announcement, Name};
use crate::device::{Device, ProgramMode, Quirk, STANDARD_MTU};
use crate::error::{Error, ErrorKind, Result};
use crate::retry;
use crate::sys::bpf;
use crate::sys::bpf_program::Loaded;
use crate::want::{Fallback, FallbackKind, Want};

pub(super) const OPERATION: &str = "attach the XDP program";
/// The link of a process that has just died can outlast it for a moment.
const RELEASE_WAIT: Duration = Duration::from_millis(200);

/// Where a program has come to run.
#[derive(Debug)]
pub(super) struct Placed {
    pub(super) native: bool,
    pub(super) fallbacks: Vec<Fallback>,
}

pub(super) fn flags(native: bool) -> u32 {
    if native { bpf::XDP_FLAGS_DRV_MODE } else { bpf::XDP_FLAGS_SKB_MODE }
}

/// For an interface with no program. `attach` is given the flags of a mode.
pub(super) fn in_best_mode<T>(
    device: &Device,
    native: Want,
    attach: impl Fn(u32) -> nix::Result<T>,
) -> Result<(T, Placed)> {
    let why = match native {
        Want::Never => return in_mode(device, false, attach),
        Want::Required => return in_mode(device, true, attach),
        Want::Preferred if device.has(Quirk::PassesProgramDown) => {
            device.effect_of(Quirk::PassesProgramDown).to_owned()
        }
        Want::Preferred => match in_mode(device, true, &attach) {
            Err(error)
                if !matches!(error.kind(), ErrorKind::Busy | ErrorKind::PermissionDenied) =>
            {
                format!("{}; {}", error.reason(), error.remedy())
            }
            result => return result,
        },
    };
    let (attached, mut placed) = in_mode(device, false, attach)?;
    placed.fallbacks.insert(0, Fallback::new(FallbackKind::NativeXdp, why));
    Ok((attached, placed))
}

fn in_mode<T>(
    device: &Device,
    native: bool,
    attach: impl Fn(u32) -> nix::Result<T>,
) -> Result<(T, Placed)> {
    let mut merging = if native { Vec::new() } else { device.merging_offloads() };
    let attached = retry::until(
        RELEASE_WAIT,
        || attach(flags(native)),
        |attached| !matches!(attached, Err(Errno::EBUSY | Errno::EEXIST)),
    );
    let attached = attached.map_err(|errno| explain(errno, device, native).errno(errno))?;
    merging.retain(|offload| !device.merging_offloads().contains(offload));
    let switched_off = |offload| {
        let reason = format!(
            "generic mode switched {offload} off for good; to have it back, run \
             `ethtool -K {} {offload} on` afterwards",
            device.name()
        );
        Fallback::new(FallbackKind::MergingOffloads, reason)
    };
    Ok((attached, Placed { native, fallbacks: merging.into_iter().map(switched_off).collect() }))
}

/// For a program that takes the place of the interface's own, or runs under it, and so has its mode.
pub(super) fn in_present_mode(device: &Device, native: Want) -> Result<Placed> {
    let is_native = Device::query(device.name())?.program_mode() == Some(ProgramMode::Native);
    let mode = if is_native { "native" } else { "generic" };
    let reason = format!("the program that is there already runs in {mode} mode");
    if native == if is_native { Want::Never } else { Want::Required } {
        let remedy = "allow that mode, or stop whatever else uses XDP on the interface first";
        return Err(Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy));
    }
    let fallback = Fallback::new(FallbackKind::NativeXdp, reason);
    let fallback = (native == Want::Preferred && !is_native).then_some(fallback);
    Ok(Placed { native: is_native, fallbacks: fallback.into_iter().collect() })
}

fn topic(device: &Device) -> String {
    format!("program/{}", device.index())
}

/// Tells other processes that the program on `device` is xskit's. A sandbox may forbid that.
pub(super) fn announce(device: &Device) -> Option<Announcement> {
    Announcement::new(&topic(device)).ok()
}

/// A process that says it has attached the bundled program to `device`.
pub(crate) fn process_on(device: &Device) -> Option<u32> {
    Name::all(&topic(device)).ok()?.first().map(|name| name.process)
}

fn explain(errno: Errno, device: &Device, native: bool) -> Error {
    match errno {
        Errno::EBUSY | Errno::EEXIST => explain_busy(device),
        Errno::ERANGE | Errno::EOPNOTSUPP | Errno::EINVAL | Errno::ENOSPC | Errno::ENOMEM
            if native =>
        {
            explain_refusal(errno, device)
        }
        _ => Error::os(OPERATION, errno),
    }
}

fn explain_busy(device: &Device) -> Error {
    let now = Device::query(device.name()).unwrap_or_else(|_| device.clone());
    // The kernel also refuses if a bond above has a program.
    let master = now.master().ok().flatten().filter(|_| now.program_id().is_none());
    let held = master.as_ref().unwrap_or(&now);
    let loaded = held.program_id().map(|id| (id, Loaded::by_id(id)));
    let mut which = match &loaded {
        Some((id, Ok(Loaded { name, .. }))) => format!(" ({name}, id {id})"),
        Some((id, Err(_))) => format!(" (id {id})"),
        None => String::new(),
    };
    let beside = if let Some(process) = process_on(held) {
        which += &format!(", of xskit in process {process},");
        "give each process queues of its own, or take over from it"
    } else if let Some((_, Err(Errno::EPERM))) = loaded {
        "if it is libxdp's dispatcher, run with CAP_SYS_ADMIN to join its chain"
    } else {
        "have it redirect to an XSKMAP and give xskit that `SocketMap`, or load it into libxdp's chain"
    };
    let reason = format!("another XDP program{which} is attached, and xskit never replaces one");
    Error::new(
        ErrorKind::Busy,
        OPERATION,
        reason,
        format!("{}; or {beside}", held.program_remedy()),
    )
}

/// Drivers disagree on their errnos, so this goes by the settings that they are known to refuse.
fn explain_refusal(errno: Errno, device: &Device) -> Error {
    let error = |kind, reason: String, remedy: String| Error::new(kind, OPERATION, reason, remedy);
    let (driver, mtu, limit) = (device.the_driver(), device.mtu(), device.native_mtu_limit());
    let known = device.native_obstacles();
    if let Some(first) = known.first() {
        let kind =
            if first.id == "native_mtu" { ErrorKind::MtuTooLarge } else { ErrorKind::Unsupported };
        let (problems, remedies): (Vec<_>, Vec<_>) =
            known.into_iter().map(|it| (it.problem, it.remedy)).unzip();
        return error(
            kind,
            format!("in {driver}, {}", problems.join("; ")),
            remedies.join(", and "),
        );
    }
    if errno == Errno::ERANGE || (errno == Errno::EINVAL && limit.is_none() && mtu > STANDARD_MTU) {
        let whose = if device.has(Quirk::IsPair) { "its peer's MTU" } else { "the MTU" };
        let remedy = device.mtu_remedy(limit.unwrap_or(STANDARD_MTU).min(mtu));
        return error(
            ErrorKind::MtuTooLarge,
            format!("{whose} is too large for XDP in {driver}"),
            remedy,
        );
    }
    let remedy = if device.has(Quirk::IsPair) {
        let queues = device.rx_queues();
        format!(
            "its peer has more TX queues than it has RX queues: run `ethtool -L PEER tx {queues}` there"
        )
    } else {
        let known = device.remedy_for(Quirk::NeedsHostSettings);
        known.unwrap_or("use generic mode, or a NIC whose driver has XDP").to_owned()
    };
    error(ErrorKind::Unsupported, format!("{driver} refused native XDP"), remedy)
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use super::*;
    use crate::device::Model;

    #[test]
    fn a_refusal_names_the_settings_that_the_driver_is_known_to_refuse() {
        let nic = |driver| Model { driver, ..Model::default() };
        let jumbo = |driver| Model { mtu: 9000, ..nic(driver) };
        for (model, words) in [
            (jumbo("igc"), "`ip link set memory mtu 1500`"),
            (jumbo("st_gmac"), "`ip link set memory mtu 1500`"),
            (Model { merges: true, ..nic("ixgbe") }, "`ethtool -K memory lro off`"),
            (Model { merges: true, ..jumbo("mlx5_core") }, "mtu 3498`, and run `ethtool -K"),
            // Its queues are few enough, so it must be a queue format with no XDP.
            (nic("gve"), "use generic mode"),
        ] {
            let error = explain(Errno::EOPNOTSUPP, &Device::modelled(model), true);
            assert!(error.remedy().contains(words), "{error}");
        }
    }
}
