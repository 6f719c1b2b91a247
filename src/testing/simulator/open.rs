//! Binding sockets to the in-memory kernel, with the choices that a real bind makes.

use std::os::fd::AsFd;
use std::sync::Arc;

use nix::errno::Errno;

use super::driver::SimulatedDriver;
use super::kernel::{CopyMode, MemoryKernel, SimulatedMode};
use super::pool::BufferPool;
use super::profile::{Behaviour, Profile};
use super::syscalls::new_socket;
use crate::bind::steps::{self, COPY_MODE_PIECES, ModeRequest, RingSizes, TxSetup};
use crate::bind::{Directions, SocketOptions};
use crate::device::{Device, LINK_OVERHEAD};
use crate::error::{Error, Result};
use crate::queue::{
    Account, DeviceQueue, Location, Queues, Sending, SocketInfo, SocketQueues, UNWRITTEN,
};
use crate::ring::{Producer, RingMemory};
use crate::umem::{Framing, Registration, RingPeer, Umem};
use crate::want::Fallback;

fn failed(errno: Errno) -> Error {
    Error::os("make in-memory rings", errno)
}

/// Plays the driver's part in a zero-copy bind.
fn start_driver(driver: &mut SimulatedDriver, pool: &mut BufferPool) -> nix::Result<()> {
    let profile = driver.profile;
    let layout = pool.region.layout;
    // These refusals come before the driver touches a frame.
    if layout.multi_buffer && profile.max_pieces == 1 {
        return Err(Errno::EOPNOTSUPP);
    }
    if profile.has(Behaviour::NeedsPageFrames) && layout.frame_size != 4096 {
        return Err(Errno::EINVAL);
    }
    let longest_packet = profile.max_mtu as usize + LINK_OVERHEAD;
    if profile.has(Behaviour::NeedsRoomForMaxMtu) && longest_packet > layout.max_packet_len() {
        return Err(Errno::EINVAL);
    }

    // Its first poll posts frames to the NIC.
    driver.update_refusal(pool);
    driver.interrupt(pool);
    if let Some(errno) = profile.bind_error {
        return Err(errno);
    }
    if profile.has(Behaviour::PostsThenNeedsCarrier) && !profile.has_carrier {
        return Err(Errno::ENETDOWN);
    }
    Ok(())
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
    /// [falls back](crate::queue::SocketInfo::fallbacks) to copy mode, the profile has no further effect.
    ///
    /// ```
    /// use xskit::{Socket, SocketOptions, Umem, testing::{MemoryKernel, Profile}};
    ///
    /// for profile in Profile::ALL {
    ///     // Under a memlock limit the default is fewer frames than some drivers need.
    ///     let umem = Umem::builder().frames(8192).build()?;
    ///     let (mut kernel, queues) = MemoryKernel::with_profile(profile, &umem, &SocketOptions::new())?;
    ///     let mut socket = Socket::new(queues)?;
    ///     let mut batch = umem.batch(64);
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
        let device = profile.model().device();
        let region = &umem.region;
        options.validate()?;
        region.check_process()?;
        if !options.drop_oversize {
            steps::check_mtu(&device, &region.layout)?;
        }
        steps::bind_in_best_mode(options, (&device, 0), region, None, |request, fallback| {
            let nic = (request == ModeRequest::ZeroCopy).then_some((profile, &device));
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
        let region = &umem.region;
        let device = nic.map(|(_, device)| device);
        let need_wakeup = device.is_some_and(|device| options.needs_wakeup_on(device));
        let sizes =
            RingSizes::new(options, Directions::Both, region.census(), device, &mut fallbacks)?;
        let fill = RingMemory::anonymous(sizes.fill, first_index).map_err(failed)?;
        let mut comp = RingMemory::anonymous(sizes.comp, first_index).map_err(failed)?;
        let socket = new_socket(sizes.rx, sizes.tx, first_index).map_err(failed)?;
        let slots = sizes.tx.unwrap_or(0);
        let has_metadata = region.layout.has_tx_metadata();
        let sending = match device {
            Some(device) => TxSetup {
                fd: socket.as_fd(),
                slots,
                completion_slots: sizes.comp,
                options,
                device,
                layout: &region.layout,
                zero_copy: true,
                has_metadata,
            }
            .run(&mut fallbacks)?,
            None => {
                let max_pieces = COPY_MODE_PIECES.min(slots.min(sizes.comp) as usize);
                Sending { max_pieces, ..Sending::default() }
            }
        };
        // SAFETY: the rings are new, and nothing else uses them yet.
        unsafe {
            comp.fill_with(UNWRITTEN);
            steps::prefill(&fill, region, sizes.fill_frames)?;
        }
        // SAFETY: the rings are new, and get only frames of `region`.
        let mut pool = unsafe { BufferPool::new(Arc::clone(region), fill.clone(), &socket) };
        let mode = match nic {
            Some((&profile, device)) => {
                // SAFETY: `comp` is new, and the queues get its other end, in zero-copy mode.
                let mut driver = unsafe {
                    SimulatedDriver::new(profile, need_wakeup, fill.clone(), comp.clone())
                };
                if let Err(errno) = start_driver(&mut driver, &mut pool) {
                    let error = steps::explain_zero_copy_bind(errno, device, &region.layout);
                    // SAFETY: the ring started at 0, and the pool that reads it ends here.
                    unsafe { steps::undo_prefill(&fill, region, Some(device), &error) };
                    return Err(error);
                }
                SimulatedMode::ZeroCopy(Box::new(driver))
            }
            None => {
                // SAFETY: `comp` is new, and the queues get its other end.
                let completions = unsafe { Producer::new(comp.clone()) };
                SimulatedMode::Copy(CopyMode::new(completions, umem.frames()))
            }
        };
        let registration = Registration {
            socket: Arc::clone(&socket),
            peer: RingPeer::Memory(pool.syscalls.clone()),
            zero_copy: nic.is_some(),
            need_wakeup,
            has_metadata,
        };
        // SAFETY: the rings are this socket's, and only `prefill` has given them frames.
        let account = unsafe { Account::open(Arc::clone(region), registration, fill, comp) };
        let location = Location {
            interface: "memory".to_owned(),
            ifindex: 0,
            namespace: None,
            queue: 0,
            bond_member: None,
            tx_packet_socket: None,
        };
        let receiving = sizes.receiving(device, F::MULTI);
        let device_queue = DeviceQueue::new(account, location, receiving, sending);
        let info = SocketInfo::new(device_queue, socket, sending, false, fallbacks);
        // SAFETY: this is the socket's only `SocketInfo`.
        let queues = unsafe { SocketQueues::new(info) };
        Ok((Self { pool, mode }, queues.into_all()))
    }
}
