//! Start-up mistakes, found before the kernel reduces them to an errno or explained after.

use nix::errno::Errno;

use super::options::{Directions, OPERATION};
use crate::device::{Device, LINK_OVERHEAD, Quirk};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::process;
use crate::umem::Layout;

/// The kernel binds to an id that has only an RX or only a TX queue, and the missing direction then
/// moves no packet and gives no error.
pub(crate) fn check_queue(device: &Device, queue: u32, directions: Directions) -> Result<()> {
    let sides = [
        ("receive", directions.receives(), device.rx_queues()),
        ("transmit", directions.sends(), device.tx_queues()),
    ];
    for (side, used, count) in sides {
        // The kernel also cuts the id to 16 bits without complaint.
        if used && queue >= count.min(1 << 16) {
            // A port binds each receive queue, so it cannot choose another.
            let remedy = if queue < device.rx_queues() {
                device.queues_remedy(count) + ", or only receive"
            } else if queue < device.max_queues() {
                format!("choose a queue below {count}, or {}", device.queues_remedy(queue + 1))
            } else {
                format!("choose a queue below {count}")
            };
            return Err(Error::new(
                ErrorKind::NoSuchQueue,
                OPERATION,
                format!("the interface has {count} {side} queues"),
                remedy,
            ));
        }
    }
    Ok(())
}

pub(crate) fn check_mtu(device: &Device, layout: &Layout) -> Result<()> {
    let mtu = device.mtu() as usize;
    let room = layout.max_packet_len();
    if mtu + LINK_OVERHEAD <= room || layout.multi_buffer {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::MtuTooLarge,
        OPERATION,
        format!("the MTU is {mtu}, but a frame has room for packets of {room} bytes"),
        device.frame_mtu_remedy(room) + ", or use multi-buffer",
    ))
}

pub(super) fn no_zero_copy(device: &Device) -> String {
    format!("{} has no zero-copy mode in this kernel", device.the_driver())
}

/// The likely reason and its remedy, since drivers give `EINVAL` for whichever setting they dislike.
fn refused_zero_copy(device: &Device, layout: &Layout) -> (String, String) {
    // The kernel rounds the room down, and allows for two VLAN tags and the FCS.
    let room = layout.max_packet_len() / 128 * 128;
    let driver = device.the_driver();
    let mtu = device.mtu() as usize;
    let native_limit = device.native_mtu_limit().map_or(mtu, |limit| limit as usize);
    let most = room.saturating_sub(26).min(native_limit);
    if device.has(Quirk::NeedsRoomForMaxMtu) && device.max_mtu() as usize + LINK_OVERHEAD > room {
        (device.effect_of(Quirk::NeedsRoomForMaxMtu).to_owned(), "use copy mode".to_owned())
    } else if mtu > most {
        let reason = format!(
            "{driver} refused zero-copy mode with an MTU of {mtu} and {room} bytes of room in a frame"
        );
        (reason, device.mtu_remedy(most as u32) + ", or use copy mode")
    } else {
        let known = device.remedy_for(Quirk::NeedsHostSettings);
        let remedy = known.unwrap_or("look in the kernel log (`dmesg`) for its reason");
        (format!("{driver} refused zero-copy mode"), format!("{remedy}; or use copy mode"))
    }
}

pub(super) fn explain_socket(operation: &'static str, errno: Errno) -> Error {
    match errno {
        Errno::EPERM => Error::new(
            ErrorKind::PermissionDenied,
            operation,
            "an AF_XDP socket needs CAP_NET_RAW",
            "run as root, or grant it with `setcap cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep`",
        ),
        Errno::EAFNOSUPPORT => no_af_xdp(operation),
        _ => Error::os(operation, errno),
    }
    .errno(errno)
}

fn no_af_xdp(operation: &'static str) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        operation,
        "this kernel has no usable AF_XDP, or a sandbox hides it",
        "use Linux 5.11 or later with CONFIG_XDP_SOCKETS, and allow AF_XDP in the sandbox",
    )
}

/// For `umems` UMEMs of this `layout`, which together need more locked memory than `limit` bytes.
pub(crate) fn over_memlock_limit(layout: &Layout, umems: usize, limit: u64) -> Error {
    let subject =
        if umems == 1 { "the Umem".to_owned() } else { format!("each of its {umems} Umems") };
    let reason = format!(
        "{subject} needs {} KiB of locked memory, and the memlock limit, summed over all of this \
         user's sockets, is {} KiB",
        layout.bytes() / 1024,
        limit / 1024
    );
    let remedy =
        "use fewer frames, raise `ulimit -l` (LimitMEMLOCK= in systemd), or grant CAP_IPC_LOCK";
    Error::new(ErrorKind::ResourceLimit, OPERATION, reason, remedy).errno(Errno::ENOBUFS)
}

/// For a driver that answers a bind in zero-copy mode with `errno`.
pub(crate) fn explain_zero_copy_bind(errno: Errno, device: &Device, layout: &Layout) -> Error {
    explain(BindStep::Bind { zero_copy: true }, errno, device, layout)
}

/// The system call that failed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BindStep {
    Socket,
    Register,
    Rings,
    Bind { zero_copy: bool },
    TxBudget,
}

pub(super) fn explain(step: BindStep, errno: Errno, device: &Device, layout: &Layout) -> Error {
    let error = |kind, reason: &str, remedy: &str| Error::new(kind, OPERATION, reason, remedy);
    match (step, errno) {
        (BindStep::Socket, _) => explain_socket(OPERATION, errno),
        (BindStep::Rings, Errno::EOPNOTSUPP) => no_af_xdp(OPERATION),
        (BindStep::Register, Errno::ENOBUFS) => {
            over_memlock_limit(layout, 1, process::memlock_limit().unwrap_or(0))
        }
        (BindStep::Bind { .. }, Errno::EBUSY) => error(
            ErrorKind::Busy,
            "another AF_XDP socket is bound to this queue",
            "close it or choose another queue; `ss --xdp -p` shows its process",
        ),
        (BindStep::Bind { .. }, Errno::ENODEV) => error(
            ErrorKind::NoSuchDevice,
            "the interface has just vanished",
            "`ip link` lists them",
        ),
        (BindStep::Bind { zero_copy }, Errno::EOPNOTSUPP | Errno::EINVAL)
            if layout.multi_buffer =>
        {
            let reason = if zero_copy {
                format!("{} has no multi-buffer in zero-copy mode", device.the_driver())
            } else {
                "this kernel has no multi-buffer sockets".to_owned()
            };
            let remedy = "use copy mode on Linux 6.6 or later, or a single buffer";
            error(ErrorKind::Unsupported, &reason, remedy)
        }
        (BindStep::Bind { zero_copy: true }, Errno::EOPNOTSUPP) => error(
            ErrorKind::Unsupported,
            &no_zero_copy(device),
            "use copy mode, or a NIC whose driver has it",
        ),
        (BindStep::Bind { zero_copy: true }, Errno::EINVAL) => {
            let (reason, remedy) = refused_zero_copy(device, layout);
            error(ErrorKind::Unsupported, &reason, &remedy)
        }
        // Any failure to map memory for the NIC gives this, and copy mode maps none.
        (BindStep::Bind { zero_copy: true }, Errno::ENOMEM) => error(
            ErrorKind::Unsupported,
            &format!("{} could not map memory for zero-copy mode", device.the_driver()),
            "look in the kernel log (`dmesg`) for its reason; or use fewer frames, or copy mode",
        ),
        (BindStep::TxBudget, Errno::ENOPROTOOPT) => error(
            ErrorKind::Unsupported,
            "this kernel lacks XDP_MAX_TX_SKB_BUDGET, so a system call sends 32 packets at most",
            "use Linux 6.17 or later, or leave `SocketOptions::tx_budget` unset",
        ),
        _ => Error::os(OPERATION, errno),
    }
    .errno(errno)
}
