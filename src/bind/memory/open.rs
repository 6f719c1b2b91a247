//! Binding sockets to the in-memory kernel, with the choices that a real bind makes.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, PoisonError};

use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::driver::Driver;
use super::kernel::{MemoryKernel, Mode, Plain};
use super::pool::Pool;
use super::profile::{Habit, Profile};
use crate::bind::attempt::{check_completion_slots, prefill, undo_prefill};
use crate::bind::diagnose::{self, Step};
use crate::bind::mode::{self, Request};
use crate::bind::options::{Directions, SocketOptions};
use crate::bind::sending::{COPY_MODE_PIECES, Sender};
use crate::bind::sizes::Sizes;
use crate::device::{Device, LINK_OVERHEAD};
use crate::error::{Error, Result};
use crate::queue::{Account, DeviceQueue, Ends, Location, Queues, Sending, SocketInfo, UNWRITTEN};
use crate::ring::{Producer, RawSocket, RingMemory};
use crate::umem::{Framing, Layout, Registration, RingPeer, Umem};
use crate::want::Fallback;

fn failed(errno: Errno) -> Error {
    Error::os("make in-memory rings", errno)
}

fn socket(Sizes { rx, tx, .. }: Sizes, first_index: u32) -> nix::Result<Arc<RawSocket>> {
    let ring =
        |slots: Option<u32>| slots.map(|it| RingMemory::anonymous(it, first_index)).transpose();
    let fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?.into();
    let socket = RawSocket { rx: ring(rx)?, tx: ring(tx)?, fd };
    socket.tx.iter().for_each(|tx| tx.set_needs_wakeup(true));
    Ok(Arc::new(socket))
}

/// What the driver answers a zero-copy bind with before it touches a frame, if that is an error.
fn refusal(profile: &Profile, layout: &Layout) -> Option<Errno> {
    let mtu = if profile.has(Habit::NeedsRoomForMaxMtu) { profile.max_mtu } else { 0 };
    if layout.multi_buffer && profile.max_pieces == 1 {
        return Some(Errno::EOPNOTSUPP);
    }
    let is_odd = profile.has(Habit::NeedsPageFrames) && layout.frame_size != 4096;
    (is_odd || mtu as usize + LINK_OVERHEAD > layout.max_packet_len()).then_some(Errno::EINVAL)
}

impl MemoryKernel {
    /// Makes rings of the sizes in `options`, with the fill ring filled as a bind would.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) for a bad option, or
    /// [`ErrorKind::OutOfFrames`](crate::ErrorKind::OutOfFrames).
    pub fn new<F: Framing>(umem: &Umem<F>, options: &SocketOptions) -> Result<(Self, Queues<F>)> {
        Self::starting_at(0, umem, options)
    }

    /// Like [`new`](Self::new), with ring indices that start at `first_index`, for testing their
    /// wrap at 2^32.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    #[doc(hidden)]
    pub fn starting_at<F: Framing>(
        first_index: u32,
        umem: &Umem<F>,
        options: &SocketOptions,
    ) -> Result<(Self, Queues<F>)> {
        options.validate()?;
        umem.region.check_process()?;
        Self::bind(first_index, umem, options, None, Vec::new())
    }

    /// Like [`new`](Self::new), but plays the driver of `profile` in zero-copy mode, so that you can try
    /// your loop on a NIC that you lack. It sends only once it is kicked, and receives only into frames that
    /// it has taken.
    ///
    /// xskit chooses ring sizes and the mode as it would on that NIC. If it
    /// [falls back](crate::SocketInfo::fallbacks) to copy mode, the profile has no further effect.
    ///
    /// ```
    /// use xskit::{Socket, SocketOptions, Umem, testing::{MemoryKernel, Profile}};
    ///
    /// for profile in Profile::ALL {
    ///     // Under a memlock limit the default is fewer frames than some drivers need.
    ///     let umem = Umem::builder().frames(8192).build()?;
    ///     let (mut kernel, queues) = MemoryKernel::with_profile(profile, &umem, &SocketOptions::new())?;
    ///     let (mut socket, mut batch) = (Socket::new(queues)?, umem.batch(64));
    ///     for _ in 0..10_000 {
    ///         assert!(kernel.deliver(&[0; 60]), "{profile} has run out of frames");
    ///         socket.recv(&mut batch)?;
    ///         socket.send_all_timeout(&mut batch, std::time::Duration::ZERO)?;
    ///         assert_eq!(kernel.complete_all(), 1);
    ///     }
    ///     assert!(socket.info().is_zero_copy() && kernel.faults().is_empty());
    /// }
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Binding::rx_tx`](crate::Binding::rx_tx).
    pub fn with_profile<F: Framing>(
        profile: &Profile,
        umem: &Umem<F>,
        options: &SocketOptions,
    ) -> Result<(Self, Queues<F>)> {
        let (device, region) = (Device::modelled(profile.model()), &umem.region);
        options.validate()?;
        region.check_process()?;
        if !options.drop_oversize {
            diagnose::check_mtu(&device, &region.layout)?;
        }
        mode::bind_in_best_mode(options, (&device, 0), region, None, |request, fallback| {
            let nic = (request == Request::ZeroCopy).then_some((profile, &device));
            Self::bind(0, umem, options, nic, fallback.into_iter().collect())
        })
    }

    /// With a `nic`, `first_index` is 0.
    fn bind<F: Framing>(
        first_index: u32,
        umem: &Umem<F>,
        options: &SocketOptions,
        nic: Option<(&Profile, &Device)>,
        mut fallbacks: Vec<Fallback>,
    ) -> Result<(Self, Queues<F>)> {
        let (region, device) = (&umem.region, nic.map(|(_, device)| device));
        let need_wakeup = device.is_some_and(|device| options.needs_wakeup_on(device));
        let sizes = Sizes::new(options, Directions::Both, region.census(), device, &mut fallbacks)?;
        let fill = RingMemory::anonymous(sizes.fill, first_index).map_err(failed)?;
        let mut comp = RingMemory::anonymous(sizes.comp, first_index).map_err(failed)?;
        let socket = socket(sizes, first_index).map_err(failed)?;
        let (slots, has_metadata) = (sizes.tx.unwrap_or(0), region.layout.has_tx_metadata());
        let sending = match device {
            Some(device) => Sender {
                fd: socket.as_fd(),
                slots,
                completion_slots: sizes.comp,
                options,
                device,
                layout: &region.layout,
                zero_copy: true,
                has_metadata,
            }
            .set_up(&mut fallbacks)?,
            None => {
                let max_pieces = COPY_MODE_PIECES.min(slots.min(sizes.comp) as usize);
                Sending { max_pieces, ..Sending::default() }
            }
        };
        // SAFETY: the rings are new and go together, and the queues get the opposite end of each.
        let (mut pool, mut mode) = unsafe {
            comp.fill_with(UNWRITTEN);
            prefill(&fill, region, sizes.fill_frames)?;
            let mode = match nic {
                Some((&profile, _)) => {
                    let driver = Driver::new(profile, need_wakeup, fill.clone(), comp.clone());
                    Mode::ZeroCopy(Box::new(driver))
                }
                None => Mode::Plain(Plain::new(Producer::new(comp.clone()), umem.frames())),
            };
            (Pool::new(Arc::clone(region), fill.clone(), &socket), mode)
        };
        if let (Mode::ZeroCopy(driver), Some((profile, device))) = (&mut mode, nic) {
            let errno = refusal(profile, &region.layout).or_else(|| {
                driver.update_refusal(&pool);
                driver.interrupt(&mut pool);
                let is_unplugged =
                    profile.has(Habit::PostsThenNeedsCarrier) && !profile.has_carrier;
                profile.bind_error.or(is_unplugged.then_some(Errno::ENETDOWN))
            });
            if let Some(errno) = errno {
                let step = Step::Bind { zero_copy: true };
                let error = diagnose::explain(step, errno, device, &region.layout);
                // SAFETY: the ring started at 0, and the pool that reads it ends here.
                unsafe { undo_prefill(&fill, region, Some(device), &error) };
                return Err(error);
            }
        }
        let registration = Registration {
            socket: Arc::clone(&socket),
            peer: RingPeer::Memory(Arc::clone(&pool.stand_in)),
            zero_copy: nic.is_some(),
            need_wakeup,
            has_metadata,
        };
        // SAFETY: the rings are this socket's, and only `prefill` has given them frames.
        let account = unsafe { Account::open(Arc::clone(region), registration, fill, comp) };
        let interface = "memory".to_owned();
        let location = Location {
            interface,
            ifindex: 0,
            namespace: None,
            queue: 0,
            bond_member: None,
            other_tx: None,
        };
        let receiving = sizes.receiving(device, F::MULTI);
        let device_queue = DeviceQueue::new(account, location, receiving, sending);
        let info = SocketInfo::new(device_queue, socket, sending, false, fallbacks);
        // SAFETY: this is the socket's only `SocketInfo`.
        Ok((Self { pool, mode }, unsafe { Ends::new(info) }.into_all()))
    }
}

/// Binds one more socket to the in-memory device queue of `member`.
pub(in crate::bind) fn join<F: Framing>(
    member: &SocketInfo,
    options: &SocketOptions,
    directions: Directions,
) -> Result<Ends<F>> {
    let device_queue = member.device_queue();
    let socket = socket(Sizes::to_join(options, directions, device_queue), 0).map_err(failed)?;
    let mut sending = Sending::default();
    if let Some(tx) = &socket.tx {
        sending = device_queue.sending;
        sending.max_pieces = sending.max_pieces.min(tx.size() as usize);
        if F::MULTI {
            check_completion_slots(device_queue, sending.max_pieces)?;
        }
    }
    let info =
        SocketInfo::new(Arc::clone(device_queue), Arc::clone(&socket), sending, true, Vec::new());
    if let Some(stand_in) = device_queue.stand_in() {
        stand_in
            .joined
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(Arc::downgrade(&socket));
        stand_in.has_joined.store(true, SeqCst);
    }
    // SAFETY: this is the socket's only `SocketInfo`.
    Ok(unsafe { Ends::new(info) })
}
