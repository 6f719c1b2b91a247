//! Attaching a loaded program in the best mode, and explaining a refusal.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;

use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::retry;
use crate::sys::bpf;
use crate::want::{Fallback, FallbackKind, Want};

const OPERATION: &str = "attach the XDP program";
/// The link of a process that has just died can outlast it for a moment.
const RELEASE_WAIT: Duration = Duration::from_millis(200);
/// No driver refuses XDP at or below this MTU.
const STANDARD_MTU: u32 = 1500;

#[derive(Debug)]
pub(super) struct Link {
    /// Closing it detaches the program.
    pub(super) fd: OwnedFd,
    pub(super) native: bool,
    pub(super) fallback: Option<Fallback>,
}

pub(super) fn attach(program: BorrowedFd<'_>, device: &Device, native: Want) -> Result<Link> {
    match native {
        Want::Never => link(program, device, false),
        Want::Required => link(program, device, true),
        Want::Preferred => link(program, device, true).or_else(|error| {
            if matches!(error.kind(), ErrorKind::Busy | ErrorKind::PermissionDenied) {
                return Err(error);
            }
            let why = format!("{}; {}", error.reason(), error.remedy());
            Ok(Link {
                fallback: Some(Fallback::new(FallbackKind::NativeXdp, why)),
                ..link(program, device, false)?
            })
        }),
    }
}

fn link(program: BorrowedFd<'_>, device: &Device, native: bool) -> Result<Link> {
    let flags = if native { bpf::XDP_FLAGS_DRV_MODE } else { bpf::XDP_FLAGS_SKB_MODE };
    let fd = retry::until(
        RELEASE_WAIT,
        || bpf::link_xdp(program, device.index(), flags),
        |linked| !matches!(linked, Err(Errno::EBUSY | Errno::EEXIST)),
    );
    let fd = fd.map_err(|errno| explain(errno, device, native).errno(errno))?;
    Ok(Link { fd, native, fallback: None })
}

fn explain(errno: Errno, device: &Device, native: bool) -> Error {
    let (name, mtu) = (device.name(), device.mtu());
    let driver = device.driver().unwrap_or("this device's");
    let error = |kind, reason: String, remedy: String| Error::new(kind, OPERATION, reason, remedy);
    // Drivers disagree on the errno for an MTU that is too large.
    let limit = device.quirks().native_mtu_limit;
    let mtu_suspect = limit.map_or(errno == Errno::EINVAL && mtu > STANDARD_MTU, |most| mtu > most);
    match errno {
        Errno::EBUSY | Errno::EEXIST => {
            let id = Device::query(name).ok().and_then(|device| device.program_id());
            let which = id.map_or_else(String::new, |id| format!(" (id {id})"));
            error(
                ErrorKind::Busy,
                format!("another XDP program{which} is attached, and xskit never replaces one"),
                format!("stop the process that owns it, or run `ip link set {name} xdp off`"),
            )
        }
        Errno::ERANGE | Errno::EINVAL | Errno::EOPNOTSUPP
            if native && (errno == Errno::ERANGE || mtu_suspect) =>
        {
            error(
                ErrorKind::MtuTooLarge,
                format!(
                    "the MTU of {mtu}, or a veth peer's, is too large for XDP in the {driver} driver"
                ),
                format!("run `ip link set {name} mtu {}`", limit.unwrap_or(STANDARD_MTU)),
            )
        }
        Errno::EOPNOTSUPP | Errno::EINVAL | Errno::ENOSPC | Errno::ENOMEM if native => error(
            ErrorKind::Unsupported,
            format!("the {driver} driver refused native XDP"),
            native_remedy(device),
        ),
        _ => Error::os(OPERATION, errno),
    }
}

fn native_remedy(device: &Device) -> String {
    if let Some(limit) = device.native_queue_limit() {
        return format!(
            "it needs half of its queues for XDP: run `ethtool -L {}` to use at most {limit}",
            device.name()
        );
    }
    let known = device.quirks().native_remedy;
    known.unwrap_or("use generic mode, or a NIC whose driver has XDP").to_owned()
}
