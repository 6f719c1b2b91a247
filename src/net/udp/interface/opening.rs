//! Checking an interface's settings, and opening its port.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use nix::errno::Errno;

use super::rings;
use crate::device::{Device, LINK_OVERHEAD, STANDARD_MTU};
use crate::error::{Error, Result};
use crate::filter::Filter;
use crate::packet::ETHERNET_LEN;
use crate::port::{Mode, Port, PortBuilder, Steering};
use crate::program::{Links, Sharing, SocketMap};
use crate::sys::xsk;
use crate::umem::Umem;
use crate::want::{Fallback, FallbackKind, Want};

pub(crate) const OPERATION: &str = "bind a UDP socket";

/// Each queue has 64 keys in the socket map, and the first is for the `Port`'s own socket.
pub(super) const MAX_SOCKETS: u8 = 63;
/// The room in a frame of 4096 bytes, of which XDP reserves 256.
const FRAME_ROOM: usize = 3840;
/// The most frames of a queue, and so its greatest depth.
const MOST_FRAMES: u32 = 1 << 24;

/// What a socket wants of an interface. The first one there chooses all but the depth for the others.
#[derive(Clone, Debug, Default)]
pub(crate) struct InterfaceOptions {
    pub(crate) native: Want,
    pub(crate) zero_copy: Want,
    pub(crate) frames_per_queue: Option<u32>,
    pub(crate) queue_depth: Option<u32>,
    /// In order, each once. The default is all.
    pub(crate) queues: Option<Vec<u32>>,
    pub(crate) starts_chain: bool,
    /// That of a program which someone else attaches.
    pub(crate) map: Option<Arc<SocketMap>>,
}

impl InterfaceOptions {
    /// Refuses what can work on no interface.
    pub(crate) fn validate(&self) -> Result<()> {
        if let Some(depth) =
            self.queue_depth.filter(|&it| !it.is_power_of_two() || it > MOST_FRAMES)
        {
            let remedy = format!("choose a power of two up to {MOST_FRAMES}");
            return Err(Error::invalid(OPERATION, format!("queue_depth is {depth}"), remedy));
        }
        if let Some(frames) = self.frames_per_queue.filter(|it| !(1..=MOST_FRAMES).contains(it)) {
            let remedy = format!("choose 1 to {MOST_FRAMES}");
            return Err(Error::invalid(OPERATION, format!("frames_per_queue is {frames}"), remedy));
        }
        if self.queues.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid(
                OPERATION,
                "the list of queues is empty",
                "name at least one",
            ));
        }
        Ok(())
    }

    pub(super) fn sharing(&self, inherited: &Links) -> Sharing {
        Sharing {
            inherited: inherited.clone(),
            queues: self.queues.clone(),
            starts_chain: self.starts_chain,
        }
    }

    /// Fails unless the socket can join an interface that was opened with `first`.
    pub(super) fn check_beside(&self, first: &Self) -> Result<()> {
        let (reason, remedy) = if self.map.is_some() || first.map.is_some() {
            (
                "under another loader's program a process can have only one",
                "bind a range with `last_port`",
            )
        } else if self.queues.is_some() && self.queues != first.queues
            || self.starts_chain && !first.starts_chain
        {
            (
                "other sockets of this process have it open with other `queues` or no `start_chain`",
                "give all of them the same settings",
            )
        } else {
            return Ok(());
        };
        Err(Error::invalid(OPERATION, reason, remedy))
    }

    /// Fails if `mode` lacks what they require, or has what they forbid.
    pub(super) fn check_mode(&self, mode: Mode) -> Result<()> {
        let allows = |want, has| want != if has { Want::Never } else { Want::Required };
        if allows(self.native, mode >= Mode::Native)
            && allows(self.zero_copy, mode == Mode::ZeroCopy)
        {
            return Ok(());
        }
        let reason = format!("other sockets of this process have it open in {mode} mode");
        Err(Error::invalid(OPERATION, reason, "give all of them the same settings"))
    }

    /// The port takes no packets yet.
    pub(super) fn open(&self, device: &Device, inherited: &Links) -> Result<(Port, Vec<Fallback>)> {
        let (mut zero_copy, mut fallbacks) = (self.zero_copy, Vec::new());
        let has_long_packets = has_long_packets(device);
        // The NIC would put the host's own long packets in our frames too.
        if has_long_packets && zero_copy == Want::Preferred {
            let reason =
                format!("a packet may not fit a frame; {}", device.frame_mtu_remedy(FRAME_ROOM));
            fallbacks.push(Fallback::new(FallbackKind::ZeroCopy, reason));
            zero_copy = Want::Never;
        }
        let steering =
            self.map.clone().map_or_else(|| Steering::Bundled(Filter::none()), Steering::Map);
        let port =
            PortBuilder::new(device.name(), steering).native(self.native).zero_copy(zero_copy);
        let mut port = self.queues.clone().into_iter().fold(port, PortBuilder::queues);
        port.sharing = self.sharing(inherited);
        (port.spare_slots, port.for_host) = (MAX_SOCKETS.into(), Some(has_long_packets));
        // Each queue has a UMEM of its own, since the kernel keeps a record of every frame for each
        // queue that a UMEM serves.
        let port = port.open_sized(|port, queues| {
            let most =
                self.queue_depth.map_or(rings::most_default_frames(device, queues), |_| u32::MAX);
            let by_default = || Umem::builder().default_frames(queues).map(|it| it.min(most));
            let frames = self.frames_per_queue.map_or_else(by_default, Ok)?;
            Ok(port.options(rings::of_first(frames)).umem(Umem::builder().frames(frames)))
        })?;
        fallbacks.extend_from_slice(port.fallbacks());
        Ok((port, fallbacks))
    }
}

fn has_long_packets(device: &Device) -> bool {
    device.mtu() as usize + LINK_OVERHEAD > FRAME_ROOM
}

/// The longest packet that the filter may send to a socket.
///
/// A driver can give the program a packet in several buffers that would fit one frame. A kernel without
/// multi-buffer sockets drops such a packet when it is redirected, so there the driver's buffer is the limit.
pub(super) fn longest_packet(device: &Device, mode: Mode) -> usize {
    if mode < Mode::Native || !has_long_packets(device) || has_multi_buffer_sockets() {
        return FRAME_ROOM;
    }
    let mtu_of_one_buffer = device.native_mtu_limit().unwrap_or(STANDARD_MTU);
    FRAME_ROOM.min(mtu_of_one_buffer as usize + ETHERNET_LEN)
}

fn has_multi_buffer_sockets() -> bool {
    // The kernel checks the flags before it looks for the interface, and none has the index 0.
    let bind = |socket: OwnedFd| xsk::bind(socket.as_fd(), 0, 0, libc::XDP_USE_SG, None);
    xsk::socket().and_then(bind) == Err(Errno::ENODEV)
}
