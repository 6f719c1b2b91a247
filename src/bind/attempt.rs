//! The system calls of one bind, for a new socket, a passed one, or one that joins a device queue.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::errno::Errno;

use super::diagnose::{self, BindStep};
use super::mode::{self, ModeRequest};
use super::options::{Directions, SocketOptions};
use super::sending::TxSetup;
use super::sizes::{self, RingSizes};
use super::unbound::PassedSocket;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::queue::{
    Account, DeviceQueue, Location, Sending, SocketInfo, SocketQueues, UNWRITTEN, fill_from_pool,
};
use crate::retry;
use crate::ring::{Producer, RawSocket, RingMemory, SimulatedKernel};
use crate::sys::abi::RingKind;
use crate::sys::packet_socket::PacketSocket;
use crate::sys::process;
use crate::sys::xsk::{self, QueueAddress};
use crate::umem::{Framing, RELEASE_WAIT, Region, Registration, RingPeer};
use crate::want::{Fallback, FallbackKind};

/// One try at binding one socket.
pub(super) struct Attempt<'a> {
    pub(super) options: &'a SocketOptions,
    pub(super) device: &'a Device,
    pub(super) queue: u32,
    pub(super) region: &'a Arc<Region>,
    pub(super) directions: Directions,
    pub(super) request: ModeRequest,
    /// The socket to bind, instead of a new one.
    pub(super) passed: Option<&'a PassedSocket>,
    /// The device queue to join, instead of binding one.
    pub(super) joins: Option<&'a Arc<DeviceQueue>>,
}

impl Attempt<'_> {
    /// `fallbacks` are those that were chosen before this try.
    pub(super) fn run<F: Framing>(&self, mut fallbacks: Vec<Fallback>) -> Result<SocketQueues<F>> {
        let address = QueueAddress::here(self.device.index(), self.queue);
        let sizes = self.sizes(&address, &mut fallbacks)?;
        let tx_packet_socket = self.tx_packet_socket(&mut fallbacks)?;
        let fd = match self.passed {
            Some(passed) => passed.take()?,
            None => xsk::socket().map_err(self.failed(BindStep::Socket))?,
        };
        let mut shared = self.registration_to_share(&address);
        let has_metadata = match &shared {
            Some(shared) => shared.has_metadata,
            None => self.register(fd.as_fd())?,
        };
        let (fill, comp) =
            self.fill_and_comp(fd.as_fd(), sizes).map_err(self.failed(BindStep::Rings))?;
        let socket =
            RawSocket::create(fd, sizes.rx, sizes.tx).map_err(self.failed(BindStep::Rings))?;
        let socket = Arc::new(socket);
        let set_up_sending = |zero_copy, fallbacks: &mut _| {
            self.set_up_sending(&socket, comp.size(), zero_copy, has_metadata, fallbacks)
        };
        // Before the bind where the mode is known, so that a refusal leaves the kernel no frames.
        let sending = match self.request.zero_copy() {
            Some(zero_copy) => Some(set_up_sending(zero_copy, &mut fallbacks)?),
            None => None,
        };

        // Some drivers never start receiving if they find the fill ring empty.
        // SAFETY: a socket that joins gets no fill frames, and otherwise the ring is new.
        let filled = unsafe { prefill(&fill, self.region, sizes.fill_frames) }?;
        if let Err(error) = self.bind(socket.as_fd(), &mut shared) {
            if self.joins.is_none() {
                // SAFETY: when a bind fails, the kernel has stopped the driver's use of the ring.
                unsafe { undo_prefill(&fill, self.region, self.driver(), &error) };
            }
            return Err(error);
        }

        let (device_queue, sending) = match (self.joins, sending) {
            // A socket that joins has the mode of its device queue, and so has set up its sending.
            (Some(device_queue), Some(sending)) => (Arc::clone(device_queue), sending),
            _ => {
                let granted = xsk::is_zero_copy(socket.as_fd());
                let registration = Registration {
                    socket: Arc::clone(&socket),
                    peer: RingPeer::Kernel(address),
                    zero_copy: granted != Ok(false),
                    need_wakeup: self.need_wakeup(),
                    has_metadata,
                };
                // From here on, an error closes the account, and so the frames come back.
                // SAFETY: the rings are this socket's, and only `prefill` has used them.
                let account = unsafe {
                    Account::open(Arc::clone(self.region), registration, fill.clone(), comp.clone())
                };
                // Opening it may have freed the frames of an earlier socket on this queue.
                // SAFETY: no queue uses the ring yet.
                let _ = unsafe { prefill(&fill, self.region, sizes.fill_frames - filled) };
                let zero_copy = self.confirm(granted)?;
                if self.request == ModeRequest::Either && !zero_copy {
                    fallbacks.push(mode::kernel_chose_copy(shared.is_some()));
                }
                let sending = match sending {
                    Some(sending) => sending,
                    None => set_up_sending(zero_copy, &mut fallbacks)?,
                };
                let driver = zero_copy.then_some(self.device);
                let receiving = sizes.receiving(driver, self.region.layout.multi_buffer);
                let location = self.location(tx_packet_socket);
                (DeviceQueue::new(account, location, receiving, sending), sending)
            }
        };
        let info = SocketInfo::new(device_queue, socket, sending, shared.is_some(), fallbacks);
        // SAFETY: this is the socket's only `SocketInfo`.
        Ok(unsafe { SocketQueues::new(info) })
    }

    fn failed(&self, step: BindStep) -> impl Fn(Errno) -> Error {
        move |errno| diagnose::explain(step, errno, self.device, &self.region.layout)
    }

    /// Repeats a system call while its error may be due to a socket that has just closed. Neither
    /// such error changes the socket, or reaches the driver.
    fn despite_closing_sockets<T>(&self, call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
        let fits_alone =
            || process::memlock_limit().is_some_and(|limit| self.region.layout.bytes() <= limit);
        retry::until(RELEASE_WAIT, call, |result| match result {
            Err(Errno::EBUSY) => false,
            Err(Errno::ENOBUFS) => !fits_alone(),
            _ => true,
        })
    }

    /// The device, if its driver may get the frames.
    fn driver(&self) -> Option<&Device> {
        (self.request != ModeRequest::Copy).then_some(self.device)
    }

    fn need_wakeup(&self) -> bool {
        self.options.needs_wakeup_on(self.device)
    }

    /// The interface's ordinary path, if a first socket is to send on a queue that only receives.
    fn tx_packet_socket(&self, fallbacks: &mut Vec<Fallback>) -> Result<Option<Arc<PacketSocket>>> {
        let Self { device, queue, .. } = *self;
        if self.joins.is_some() || !self.directions.sends() || !device.only_receives_on(queue) {
            return Ok(None);
        }
        let reason = format!(
            "the queues that a native program has added cannot send, so each of their packets takes a \
             system call; {}",
            device.spare_queues_remedy()
        );
        fallbacks.push(Fallback::new(FallbackKind::OwnTxRing, reason));
        let socket = PacketSocket::bind(device.index()).map_err(self.failed(BindStep::Socket))?;
        Ok(Some(Arc::new(socket)))
    }

    fn location(&self, tx_packet_socket: Option<Arc<PacketSocket>>) -> Location {
        Location {
            interface: self.device.name().to_owned(),
            ifindex: self.device.index(),
            namespace: self.device.namespace(),
            queue: self.queue,
            bond_member: self.options.bond_member.clone(),
            tx_packet_socket,
        }
    }

    fn sizes(&self, address: &QueueAddress, fallbacks: &mut Vec<Fallback>) -> Result<RingSizes> {
        if let Some(device_queue) = self.joins {
            return Ok(RingSizes::to_join(self.options, self.directions, device_queue));
        }
        // Counting also takes back the frames of closed sockets.
        let mut frames = self.region.census();
        // Where no probe can show that the last socket here was released, this bind will.
        let awaited = self.region.accounts().freed_by_bind(address).min(frames.lost);
        if self.passed.is_some() && frames.pool > 0 {
            frames.pool += awaited;
            frames.lost -= awaited;
        }
        RingSizes::new(self.options, self.directions, frames, self.driver(), fallbacks)
    }

    /// Sharing a registration pins and maps the memory once, but passes on its mode and flags. So it
    /// must be one that has those which are wanted here.
    fn registration_to_share(&self, address: &QueueAddress) -> Option<Registration> {
        if let Some(device_queue) = self.joins {
            return Some(device_queue.registration().clone());
        }
        let suits = |other: &&Registration| {
            let RingPeer::Kernel(other_address) = &other.peer else { return false };
            let has_mode = match self.request.zero_copy() {
                Some(wanted) => wanted == other.zero_copy,
                // A mode that works on another device may not work on this one.
                None => other_address.may_share_device(address),
            };
            // Sharing with a socket on the same queue would join it, where the bind should be refused.
            has_mode && other.need_wakeup == self.need_wakeup() && !other_address.may_be(address)
        };
        self.region.accounts().registrations().find(suits).cloned()
    }

    /// Says whether the kernel took the UMEM with room for TX requests.
    fn register(&self, fd: BorrowedFd<'_>) -> Result<bool> {
        self.despite_closing_sockets(|| self.region.register(fd))
            .map_err(self.failed(BindStep::Register))
    }

    fn fill_and_comp(
        &self,
        fd: BorrowedFd<'_>,
        sizes: RingSizes,
    ) -> nix::Result<(RingMemory<u64>, RingMemory<u64>)> {
        if let Some(device_queue) = self.joins {
            return Ok((device_queue.fill().clone(), device_queue.comp().clone()));
        }
        let fill = RingMemory::create(fd, RingKind::Fill, sizes.fill)?;
        let mut comp = RingMemory::create(fd, RingKind::Comp, sizes.comp)?;
        // SAFETY: the ring is new, and its socket is not bound.
        unsafe { comp.fill_with(UNWRITTEN) };
        Ok((fill, comp))
    }

    fn set_up_sending(
        &self,
        socket: &RawSocket,
        completion_slots: u32,
        zero_copy: bool,
        has_metadata: bool,
        fallbacks: &mut Vec<Fallback>,
    ) -> Result<Sending> {
        let Some(tx) = &socket.tx else { return Ok(Sending::default()) };
        let setup = TxSetup {
            fd: socket.as_fd(),
            slots: tx.size(),
            completion_slots,
            options: self.options,
            device: self.device,
            layout: &self.region.layout,
            zero_copy,
            has_metadata,
        };
        let mut sending = setup.run(fallbacks)?;
        if let Some(device_queue) = self.joins {
            let first = device_queue.sending;
            // Timestamps are read from the completion ring only if the first socket could ask for them.
            if !first.offloads.timestamp {
                sending.offloads.timestamp = false;
            }
            if first.shares_tx_ring {
                sending.max_pieces = sending.max_pieces.min(first.max_pieces);
                let reason = "before Linux 6.17, joined sockets must share one in copy mode";
                fallbacks.push(Fallback::new(FallbackKind::OwnTxRing, reason));
            }
            if self.region.layout.multi_buffer {
                check_room_for_sender(device_queue, sending.max_pieces)?;
            }
        }
        Ok(sending)
    }

    /// Leaves `shared` as the registration that the socket has ended up sharing.
    fn bind(&self, fd: BorrowedFd<'_>, shared: &mut Option<Registration>) -> Result<()> {
        let mut flags = self.request.bind_flag();
        if self.need_wakeup() {
            flags |= libc::XDP_USE_NEED_WAKEUP;
        }
        if self.region.layout.multi_buffer {
            flags |= libc::XDP_USE_SG;
        }
        let bind = |shared: Option<&Registration>| {
            let shared = shared.map(|shared| shared.socket.as_fd());
            self.despite_closing_sockets(|| {
                xsk::bind(fd, self.device.index(), self.queue, flags, shared)
            })
        };
        let bound = match bind(shared.as_ref()) {
            // The other socket's device is gone, and the kernel shares only with a bound socket.
            Err(Errno::EBADF) if shared.is_some() && self.joins.is_none() => {
                *shared = None;
                self.register(fd)?;
                bind(None)
            }
            bound => bound,
        };
        bound.map_err(
            self.failed(BindStep::Bind { zero_copy: self.request == ModeRequest::ZeroCopy }),
        )
    }

    /// Checks the mode that the kernel `granted` against the one that was asked for.
    fn confirm(&self, granted: nix::Result<bool>) -> Result<bool> {
        let granted = granted.map_err(self.failed(BindStep::Rings))?;
        match self.request.zero_copy() {
            Some(zero_copy) if zero_copy != granted => {
                Err(self.failed(BindStep::Bind { zero_copy })(Errno::EOPNOTSUPP))
            }
            _ => Ok(granted),
        }
    }
}

/// Fails unless the completion ring of `device_queue` can serve one more multi-buffer sender.
fn check_room_for_sender(device_queue: &DeviceQueue, max_pieces: usize) -> Result<()> {
    let senders = device_queue.senders() + 1;
    sizes::check_completion_slots(device_queue.comp().size(), senders, max_pieces)
}

/// Puts up to `frames` from the pool in a fill ring, and says how many. Finding none is an error.
///
/// # Safety
///
/// Unless `frames` is 0, nothing else produces into `fill`, which is for `region`.
pub(crate) unsafe fn prefill(fill: &RingMemory<u64>, region: &Region, frames: u32) -> Result<u32> {
    if frames == 0 {
        return Ok(0);
    }
    // SAFETY: passed on to the caller.
    let mut ring = unsafe { Producer::new(fill.clone()) };
    // Another thread may have taken some since they were counted; the socket makes that up later.
    match fill_from_pool(&mut ring, region, frames as usize) {
        0 => Err(sizes::too_few_frames(region.census(), frames)),
        filled => Ok(filled as u32),
    }
}

/// Returns the frames in a new fill ring to the pool after a bind has failed with `error`, and writes
/// off any that `driver` may have left with its NIC.
///
/// # Safety
///
/// The kernel is not using the ring, whose indices started at 0, and never will.
pub(crate) unsafe fn undo_prefill(
    fill: &RingMemory<u64>,
    region: &Region,
    driver: Option<&Device>,
    error: &Error,
) {
    // The consumer index lags, so it does not show all that a driver has posted.
    let came_before_posting = [libc::EBUSY, libc::EOPNOTSUPP, libc::EINVAL, libc::ENODEV]
        .iter()
        .any(|&errno| error.raw_os_error() == Some(errno));
    let posted = match driver {
        Some(device) if !came_before_posting => device.rings().map_or(u32::MAX, |rings| rings.rx),
        _ => 0,
    };
    let taken = fill.consumed();
    let kept = taken.saturating_add(posted).min(fill.produced());
    // SAFETY: with the kernel out of the way, nothing else uses the ring, and the frames from `kept`
    // on are ours.
    unsafe {
        region.accounts().write_off(fill.copy_slots(0, kept));
        region.return_to_pool(fill.copy_slots(kept, fill.produced()).into_iter());
        // A duplicate of the descriptor could keep the socket alive, so it must find the ring empty.
        // The kernel remembers its own consumer index, and only the producer index can move back.
        fill.empty_at(taken);
    }
}

/// Binds one more socket to a device queue of the simulator.
pub(super) fn join_simulated<F: Framing>(
    kernel: &dyn SimulatedKernel,
    member: &SocketInfo,
    options: &SocketOptions,
    directions: Directions,
) -> Result<SocketQueues<F>> {
    let device_queue = member.device_queue();
    let sizes = RingSizes::to_join(options, directions, device_queue);
    let mut sending = Sending::default();
    if let Some(tx_slots) = sizes.tx {
        sending = device_queue.sending;
        sending.max_pieces = sending.max_pieces.min(tx_slots as usize);
        if F::MULTI {
            check_room_for_sender(device_queue, sending.max_pieces)?;
        }
    }
    let socket = kernel
        .join(sizes.rx, sizes.tx)
        .map_err(|errno| Error::os("make in-memory rings", errno))?;
    let info = SocketInfo::new(Arc::clone(device_queue), socket, sending, true, Vec::new());
    // SAFETY: the socket is new, so this is its only `SocketInfo`.
    Ok(unsafe { SocketQueues::new(info) })
}
