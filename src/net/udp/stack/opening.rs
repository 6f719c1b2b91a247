//! Checking an interface's settings, and opening its port.

use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;

use crate::bind::SocketOptions;
use crate::device::{Device, LINK_OVERHEAD, STANDARD_MTU};
use crate::error::{Error, Result};
use crate::net::udp::config::UdpConfig;
use crate::net::udp::{OPERATION, generic_mode};
use crate::packet::ETHERNET_LEN;
use crate::port::{self, FrameLimit, Mode, Port, UdpRings};
use crate::program::{Sharing, XdpLinks};
use crate::sys::xsk::{self, QueueAddress, QueueState};
use crate::umem::Umem;
use crate::want::{Fallback, FallbackKind, Want};

/// An interface with more queues than this gets fewer frames for each, since its traffic spreads over them.
const FEW_QUEUES: usize = 8;
const FRAMES_AMONG_MANY: u32 = 2560;
/// The room in a frame of 4096 bytes, of which XDP reserves 256.
const FRAME_ROOM: usize = 3840;
/// The most frames of a queue, and so its greatest depth.
const MOST_FRAMES: u32 = 1 << 24;

impl UdpConfig {
    /// Refuses what can work on no interface.
    pub(crate) fn validate(&self) -> Result<()> {
        if let Some(depth) = self.queue_depth
            && (!depth.is_power_of_two() || depth > MOST_FRAMES)
        {
            let remedy = format!("choose a power of two up to {MOST_FRAMES}");
            return Err(Error::invalid(OPERATION, format!("queue_depth is {depth}"), remedy));
        }
        if let Some(frames) = self.frames_per_queue
            && !(1..=MOST_FRAMES).contains(&frames)
        {
            let remedy = format!("choose 1 to {MOST_FRAMES}");
            return Err(Error::invalid(OPERATION, format!("frames_per_queue is {frames}"), remedy));
        }
        if self.port.queues.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid(
                OPERATION,
                "the list of queues is empty",
                "name at least one",
            ));
        }
        Ok(())
    }

    /// A UDP socket that names its queues leaves the others to further processes.
    fn sharing(&self, inherited: &XdpLinks) -> Sharing {
        Sharing {
            inherited: inherited.clone(),
            queues: self.port.queues.clone(),
            starts_chain: self.port.sharing.starts_chain,
        }
    }

    /// Fails unless the socket can join an interface that was opened in `mode`, for `first`.
    pub(crate) fn check_beside(&self, first: &Self, mode: Mode) -> Result<()> {
        let wanted = &self.port;
        let first = &first.port;
        if wanted.foreign_map().is_some() || first.foreign_map().is_some() {
            let reason = "under another loader's program a process can have only one";
            return Err(Error::invalid(OPERATION, reason, "bind a range with `last_port`"));
        }
        let has_other_queues = wanted.queues.is_some() && wanted.queues != first.queues;
        let lacks_chain = wanted.sharing.starts_chain && !first.sharing.starts_chain;
        if has_other_queues || lacks_chain {
            let reason = "other sockets of this process have it open with other `queues` or no `start_chain`";
            return Err(Error::invalid(OPERATION, reason, "give all of them the same settings"));
        }
        if wanted.defers_interrupts && wanted.deferral() != first.deferral() {
            let reason =
                "other sockets of this process have it open without that `defer_interrupts`";
            return Err(Error::invalid(OPERATION, reason, "give all of them the same settings"));
        }
        let allows = |want, has: bool| match want {
            Want::Preferred => true,
            Want::Required => has,
            Want::Never => !has,
        };
        if allows(self.port.native, mode >= Mode::Native)
            && allows(self.port.zero_copy(), mode == Mode::ZeroCopy)
        {
            return Ok(());
        }
        let reason = format!("other sockets of this process have it open in {mode} mode");
        Err(Error::invalid(OPERATION, reason, "give all of them the same settings"))
    }

    /// Whether it would open an interface just as `other` would.
    pub(crate) fn opens_like(&self, other: &Self) -> bool {
        let choices = |config: &Self| {
            let port = &config.port;
            let memory = (config.frames_per_queue, config.queue_depth.is_some());
            (
                port.native,
                port.zero_copy(),
                port.sharing.starts_chain,
                port.foreign_map().is_some(),
                port.deferral(),
                config.accepts_generic_mode(),
                memory,
            )
        };
        choices(self) == choices(other) && self.port.queues == other.port.queues
    }

    /// Whether opening `device` has a chance. Trying in vain could reset the NIC.
    pub(crate) fn finds_room_on(&self, device: &Device, inherited: &XdpLinks) -> bool {
        let is_free = |device: &Device| {
            let state = |queue| xsk::probe_queue(&QueueAddress::here(device.index(), queue));
            let queues =
                self.port.queues.clone().unwrap_or_else(|| (0..device.rx_queues()).collect());
            (self.port.foreign_map().is_some() || self.sharing(inherited).finds_room_on(device))
                && queues.into_iter().all(|queue| state(queue) != QueueState::Bound)
        };
        is_free(device) && device.bindable_members().iter().flatten().all(is_free)
    }

    /// The port takes no packets yet.
    pub(super) fn open_port(
        &self,
        device: &Device,
        inherited: &XdpLinks,
    ) -> Result<(Port, Vec<Fallback>)> {
        if !device.is_ethernet() {
            let remedy = "name the NIC; datagrams on other interfaces are delivered too";
            return Err(Error::invalid(OPERATION, "it is not an Ethernet interface", remedy));
        }
        let mut config = self.port.clone();
        let declines_generic_mode = self.declines_generic_mode_on(device);
        if declines_generic_mode {
            generic_mode::check_has_native(device)?;
            config.native = Want::Required;
        }
        let mut fallbacks = Vec::new();
        let has_long_packets = has_long_packets(device);
        // The NIC would put the host's own long packets in our frames too.
        if has_long_packets && config.zero_copy() == Want::Preferred {
            let reason =
                format!("a packet may not fit a frame; {}", device.frame_mtu_remedy(FRAME_ROOM));
            fallbacks.push(Fallback::new(FallbackKind::ZeroCopy, reason));
            config.set_zero_copy(Want::Never);
        }
        config.sharing = self.sharing(inherited);
        config.set_options(SocketOptions::new().drop_oversize(true));
        // Each queue has a UMEM of its own, since the kernel keeps a record of every frame for each
        // queue that a UMEM serves.
        let mut frame_limit = None;
        if let Some(frames) = self.frames_per_queue {
            config.umem = Umem::builder().frames(frames);
        } else if self.queue_depth.is_none() {
            let for_driver = device.rings().map_or(0, |rings| rings.rx).saturating_mul(4) / 3;
            frame_limit = Some(FrameLimit {
                above_queues: FEW_QUEUES,
                frames: FRAMES_AMONG_MANY + for_driver,
            });
        }
        config.udp =
            Some(UdpRings { has_long_packets, frame_limit, is_replaceable: self.is_replaceable });
        let port: Port = match port::open_port(device.name(), &config) {
            Err(error) if declines_generic_mode => {
                return Err(generic_mode::decline_if_refused(device, error));
            }
            opened => opened?,
        };
        fallbacks.extend(port.fallbacks());
        Ok((port, fallbacks))
    }
}

fn has_long_packets(device: &Device) -> bool {
    device.mtu() as usize + LINK_OVERHEAD > FRAME_ROOM
}

/// The longest packet that the program may send to a socket.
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
