//! Choosing between zero-copy and copy mode. This is the one place that does.

use super::diagnose;
use super::options::{OPERATION, SocketOptions};
use super::unbound::PassedSocket;
use crate::device::{Device, LINK_OVERHEAD, ProgramMode, Quirk};
use crate::error::{Error, ErrorKind, Result};
use crate::umem::Region;
use crate::want::{Fallback, FallbackKind, Want};

/// What one bind asks of the kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ModeRequest {
    Copy,
    ZeroCopy,
    /// Zero-copy mode if the driver takes it, and otherwise copy mode, within the same bind.
    Either,
}

impl ModeRequest {
    pub(super) fn bind_flag(self) -> u16 {
        match self {
            Self::Copy => libc::XDP_COPY,
            Self::ZeroCopy => libc::XDP_ZEROCOPY,
            Self::Either => 0,
        }
    }

    /// Whether a bind that succeeds is in zero-copy mode, if that is known beforehand.
    pub(super) fn zero_copy(self) -> Option<bool> {
        (self != Self::Either).then_some(self == Self::ZeroCopy)
    }
}

/// Has `bind` make a socket in the best mode that `options` allow. It is told why, if that is a
/// fallback.
///
/// A failed bind uses up its socket. Ours can be replaced, so zero-copy mode is tried by itself, and
/// the kernel's errno explains a refusal. A socket that was `passed` in has just one bind.
pub(crate) fn bind_in_best_mode<T>(
    options: &SocketOptions,
    (device, queue): (&Device, u32),
    region: &Region,
    passed: Option<&PassedSocket>,
    bind: impl Fn(ModeRequest, Option<Fallback>) -> Result<T>,
) -> Result<T> {
    let can_retry = |error: &Error| {
        matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Other)
            && passed.is_none_or(PassedSocket::is_unused)
    };
    let reason = match options.wants_zero_copy() {
        Want::Never => return bind(ModeRequest::Copy, None),
        Want::Required => {
            return check_zero_copy_is_safe(device, queue, region)
                .and_then(|()| bind(ModeRequest::ZeroCopy, None));
        }
        Want::Preferred => match known_obstacle(options, device, queue, region, passed.is_some()) {
            Some(reason) => reason,
            None => match bind(passed.map_or(ModeRequest::ZeroCopy, |_| ModeRequest::Either), None)
            {
                Err(error) if can_retry(&error) => error.reason().to_owned(),
                result => return result,
            },
        },
    };
    bind(ModeRequest::Copy, Some(Fallback::new(FallbackKind::ZeroCopy, reason)))
}

/// Why the kernel answered [`ModeRequest::Either`] with copy mode.
pub(super) fn kernel_chose_copy(shares_registration: bool) -> Fallback {
    let reason = if shares_registration {
        "it shares the Umem of a socket in copy mode"
    } else {
        "the driver lacks it, or refused these settings"
    };
    Fallback::new(FallbackKind::ZeroCopy, reason)
}

/// How much a program must want to run in the driver, for sockets with `options`. `None` if `native`
/// rules out the zero-copy mode that they require.
pub(crate) fn native_for(options: &SocketOptions, native: Want) -> Option<Want> {
    match (options.wants_zero_copy(), native) {
        (Want::Required, Want::Never) => None,
        (Want::Required, _) => Some(Want::Required),
        _ => Some(native),
    }
}

/// Why zero-copy mode is not worth trying, as far as that is known without a bind.
fn known_obstacle(
    options: &SocketOptions,
    device: &Device,
    queue: u32,
    region: &Region,
    is_passed: bool,
) -> Option<String> {
    // Where the kernel does not tell, the bind will.
    let features = device.features().ok().flatten();
    let has_checksums = region.layout.has_tx_metadata()
        && features.is_some_and(|features| features.tx_checksum)
        && !device.has(Quirk::BatchesChecksums);
    let spans_frames = device.mtu() as usize + LINK_OVERHEAD > region.layout.max_packet_len();
    if options.forbids_native || device.program_mode() == Some(ProgramMode::Generic) {
        Some("it needs native XDP".to_owned())
    } else if features.is_some_and(|features| !features.zero_copy) {
        Some(diagnose::no_zero_copy(device))
    } else if let Err(error) = check_zero_copy_is_safe(device, queue, region) {
        Some(error.reason().to_owned())
    } else if let Some(quirk) = device.link_drop_at_bind(device.program_id().is_some()) {
        let effect = device.effect_of(quirk);
        Some(format!("the host uses the interface, and {effect}; require it to accept that"))
    } else if region.layout.multi_buffer && spans_frames && device.has(Quirk::OverwritesTail) {
        // A mended kernel shows only in the first packet that spans frames, so it can be required.
        Some(device.effect_of(Quirk::OverwritesTail).to_owned())
    } else if options.checksum_offload == Want::Required && !has_checksums {
        Some("checksum offload is required, which it lacks".to_owned())
    } else if is_passed && (options.tx_budget.is_some() || options.xmit_batch.is_some()) {
        // A kernel may refuse them, and that should come out before the bind gives it frames.
        Some("on a passed socket, `tx_budget` and `xmit_batch` choose copy mode".to_owned())
    } else {
        None
    }
}

/// Refuses zero-copy mode where it would lose or damage packets, the UMEM or the kernel.
pub(crate) fn check_zero_copy_is_safe(device: &Device, queue: u32, region: &Region) -> Result<()> {
    let layout = &region.layout;
    let driver = device.the_driver();
    let unsupported = |reason: &str, remedy: &str| {
        Err(Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy))
    };
    if region.has_frames_across_pages() {
        if !region.has_explicit_huge_pages() {
            return unsupported(
                "with this stride, frames cross pages, which a NIC cannot follow",
                "leave `UmemBuilder::stride` unset, or use explicit huge pages or copy mode",
            );
        }
        if !device.sees_physical_addresses() {
            return unsupported(
                "with this stride, frames cross pages, which an IOMMU or bounce buffers may part",
                "leave `UmemBuilder::stride` unset, or use copy mode",
            );
        }
    }
    if device.has(Quirk::UnmapsWithSync) && device.has_bounce_buffers() {
        return unsupported(device.effect_of(Quirk::UnmapsWithSync), "use copy mode");
    }
    // The queue goes with the program, and the driver then keeps a pointer to the freed pool.
    if device.only_receives_on(queue) {
        return unsupported(
            "on a queue that a native program has added, zero-copy mode can crash the kernel",
            &format!("use copy mode; or, {}", device.spare_queues_remedy()),
        );
    }
    if device.has(Quirk::PostsBeforeFailing) && device.is_up() && !device.has_carrier() {
        let remedy = "call `Device::wait_for_carrier` first, or use copy mode";
        return unsupported(device.effect_of(Quirk::PostsBeforeFailing), remedy);
    }
    if device.has(Quirk::NeedsPageFrames) && layout.frame_size != device.page_size() {
        let remedy = format!("use {}-byte frames, or copy mode", device.page_size());
        return unsupported(device.effect_of(Quirk::NeedsPageFrames), &remedy);
    }
    let longest_packet = device.max_mtu() as usize + libc::ETH_HLEN as usize;
    if device.has(Quirk::NeedsRoomForMaxMtu) && longest_packet > layout.max_packet_len() {
        return unsupported(device.effect_of(Quirk::NeedsRoomForMaxMtu), "use copy mode");
    }
    // The kernel's own packets use these frames too, so this holds even for a socket that only sends.
    let room = layout.max_packet_len() / 1024 * 1024;
    if device.has(Quirk::RoundsRoom) && device.mtu() as usize + LINK_OVERHEAD > room {
        return unsupported(
            &format!("{driver} would cut or drop packets over {room} bytes"),
            "use 4096-byte frames, a lower MTU, or copy mode",
        );
    }
    Ok(())
}
