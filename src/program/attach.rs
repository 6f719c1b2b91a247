//! Attaching a loaded program in the best mode, and explaining a refusal.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;

use crate::device::{Device, Quirk, STANDARD_MTU};
use crate::error::{Error, ErrorKind, Result};
use crate::retry;
use crate::sys::bpf;
use crate::want::{Fallback, FallbackKind, Want};

const OPERATION: &str = "attach the XDP program";
/// The link of a process that has just died can outlast it for a moment.
const RELEASE_WAIT: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(super) struct Link {
    /// Closing it detaches the program.
    pub(super) fd: OwnedFd,
    pub(super) native: bool,
    pub(super) fallbacks: Vec<Fallback>,
}

pub(super) fn attach(program: BorrowedFd<'_>, device: &Device, native: Want) -> Result<Link> {
    let why = match native {
        Want::Never => return link(program, device, false),
        Want::Required => return link(program, device, true),
        Want::Preferred if device.has(Quirk::PassesProgramDown) => {
            device.effect_of(Quirk::PassesProgramDown).to_owned()
        }
        Want::Preferred => match link(program, device, true) {
            Err(error)
                if !matches!(error.kind(), ErrorKind::Busy | ErrorKind::PermissionDenied) =>
            {
                format!("{}; {}", error.reason(), error.remedy())
            }
            result => return result,
        },
    };
    let mut link = link(program, device, false)?;
    link.fallbacks.insert(0, Fallback::new(FallbackKind::NativeXdp, why));
    Ok(link)
}

fn link(program: BorrowedFd<'_>, device: &Device, native: bool) -> Result<Link> {
    let flags = if native { bpf::XDP_FLAGS_DRV_MODE } else { bpf::XDP_FLAGS_SKB_MODE };
    let mut merging = if native { Vec::new() } else { device.merging_offloads() };
    let fd = retry::until(
        RELEASE_WAIT,
        || bpf::link_xdp(program, device.index(), flags),
        |linked| !matches!(linked, Err(Errno::EBUSY | Errno::EEXIST)),
    );
    let fd = fd.map_err(|errno| explain(errno, device, native).errno(errno))?;
    merging.retain(|offload| !device.merging_offloads().contains(offload));
    let switched_off = |offload| {
        let reason = format!(
            "generic mode switched {offload} off for good; to have it back, run \
             `ethtool -K {} {offload} on` afterwards",
            device.name()
        );
        Fallback::new(FallbackKind::MergingOffloads, reason)
    };
    Ok(Link { fd, native, fallbacks: merging.into_iter().map(switched_off).collect() })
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
    let which = held.program_id().map_or_else(String::new, |id| format!(" (id {id})"));
    let reason = format!("another XDP program{which} is attached, and xskit never replaces one");
    Error::new(ErrorKind::Busy, OPERATION, reason, held.program_remedy())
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
