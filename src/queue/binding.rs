//! Making a socket and binding it to a device queue.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::diagnose::{self, Step};
use super::fill::fill_from_pool;
use super::info::{Backend, Rings};
use super::options::{self, Directions, Sizes};
use super::{CompQueue, FillQueue, Queues, RxQueue, SocketInfo, SocketOptions, TxQueue};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::ring::{Consumer, Producer, RingMemory};
use crate::sys::abi::{self, RingKind};
use crate::sys::xsk;
use crate::umem::{Framing, Region, Umem};
use crate::want::{Fallback, Want};

/// A closed socket gives up its queue and its locked memory a little later, and until then looks
/// just like a live one.
const RELEASE_WAIT: Duration = Duration::from_millis(750);
const RETRY_PAUSE: Duration = Duration::from_millis(4);
/// Assumed where a driver does not tell the size of its ring.
const TYPICAL_DRIVER_RING: u32 = 1024;
/// The kernel doubles this, which covers what it charges for a packet of any size.
const SEND_BUFFER_PER_SLOT: u32 = 4096;

/// A device queue to bind a socket to, and that socket's settings.
///
/// Binding needs `CAP_NET_RAW`. Packets arrive only once the socket is
/// [registered](crate::Program::register) with an XDP program.
///
/// ```no_run
/// use xskit::{Binding, Umem};
///
/// let umem = Umem::builder().build()?;
/// let (fill, comp, rx, tx) = Binding::new("eth0", 0).rx_tx(&umem)?;
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Binding {
    interface: String,
    queue: u32,
    options: SocketOptions,
}

impl Binding {
    /// Queue number `queue` of `interface`, with the default options.
    pub fn new(interface: &str, queue: u32) -> Self {
        Self { interface: interface.to_owned(), queue, options: SocketOptions::default() }
    }

    /// Replaces the options.
    pub fn options(mut self, options: SocketOptions) -> Self {
        self.options = options;
        self
    }

    /// Binds a socket that receives and sends.
    ///
    /// If the queue is busy this retries for under a second, since a socket that has just closed
    /// keeps it for a moment.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] for a bad option, before any system call. Then
    /// [`NoSuchDevice`](ErrorKind::NoSuchDevice), [`NoSuchQueue`](ErrorKind::NoSuchQueue),
    /// [`MtuTooLarge`](ErrorKind::MtuTooLarge), [`OutOfFrames`](ErrorKind::OutOfFrames),
    /// [`PermissionDenied`](ErrorKind::PermissionDenied),
    /// [`ResourceLimit`](ErrorKind::ResourceLimit), [`Busy`](ErrorKind::Busy), or
    /// [`Unsupported`](ErrorKind::Unsupported) for a feature that was required.
    pub fn rx_tx<F: Framing>(&self, umem: &Umem<F>) -> Result<Queues<F>> {
        Ok(Ends::new(self.bind(&umem.region, Directions::Both)?).into_all())
    }

    /// Binds a socket that only receives.
    ///
    /// # Errors
    ///
    /// As for [`rx_tx`](Self::rx_tx).
    pub fn rx<F: Framing>(&self, umem: &Umem<F>) -> Result<(FillQueue<F>, RxQueue<F>)> {
        Ok(Ends::new(self.bind(&umem.region, Directions::Rx)?).receiving())
    }

    /// Binds a socket that only sends. It needs no XDP program, except with some zero-copy drivers.
    ///
    /// # Errors
    ///
    /// As for [`rx_tx`](Self::rx_tx).
    pub fn tx<F: Framing>(&self, umem: &Umem<F>) -> Result<(CompQueue<F>, TxQueue<F>)> {
        Ok(Ends::new(self.bind(&umem.region, Directions::Tx)?).sending())
    }

    fn bind(&self, region: &Arc<Region>, to: Directions) -> Result<SocketInfo> {
        self.bind_best_mode(region, to).map_err(|error| error.on_queue(&self.interface, self.queue))
    }

    fn bind_best_mode(&self, region: &Arc<Region>, to: Directions) -> Result<SocketInfo> {
        self.options.validate()?;
        region.check_process()?;
        let device = Device::query(&self.interface)?;
        diagnose::check_queue(&device, self.queue, to)?;
        if to.receives() && !self.options.drop_oversize {
            diagnose::check_mtu(&device, &region.layout)?;
        }
        let attempt = |zero_copy| Attempt { binding: self, device: &device, region, to, zero_copy };
        match self.options.zero_copy {
            Want::Never => attempt(false).retry(),
            Want::Required => attempt(true).retry(),
            Want::Preferred => attempt(true).retry().or_else(|error| {
                if !matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Other) {
                    return Err(error);
                }
                let mut info = attempt(false).retry()?;
                info.fallbacks.insert(0, Fallback::new("zero-copy", error.reason()));
                Ok(info)
            }),
        }
    }
}

/// Binding in one mode. Each try needs a new socket, because a failed bind spoils the old one.
struct Attempt<'a> {
    binding: &'a Binding,
    device: &'a Device,
    region: &'a Arc<Region>,
    to: Directions,
    zero_copy: bool,
}

impl Attempt<'_> {
    fn retry(&self) -> Result<SocketInfo> {
        if self.zero_copy {
            diagnose::check_zero_copy(self.device, &self.region.layout)?;
        }
        let start = Instant::now();
        loop {
            match self.once() {
                Err(error) if self.may_pass(&error) && start.elapsed() < RELEASE_WAIT => {
                    thread::sleep(RETRY_PAUSE);
                }
                result => return result,
            }
        }
    }

    fn may_pass(&self, error: &Error) -> bool {
        let fits_alone = || {
            crate::sys::process::memlock_limit()
                .is_some_and(|limit| self.region.layout.bytes() <= limit)
        };
        error.kind() == ErrorKind::Busy
            || (error.raw_os_error() == Some(libc::ENOBUFS) && fits_alone())
    }

    fn failed(&self, step: Step) -> impl Fn(Errno) -> Error {
        move |errno| diagnose::explain(step, errno, self.device, &self.region.layout)
    }

    fn once(&self) -> Result<SocketInfo> {
        let options = &self.binding.options;
        let driver_ring = self.device.rx_ring_size().unwrap_or(TYPICAL_DRIVER_RING);
        let driver_ring = if self.zero_copy { driver_ring } else { 0 };
        let sizes = options.sizes(self.to, self.region.census(), driver_ring)?;

        let fd = xsk::socket().map_err(self.failed(Step::Socket))?;
        self.region.register(fd.as_fd()).map_err(self.failed(Step::Register))?;
        let rings = create_rings(fd.as_fd(), sizes).map_err(self.failed(Step::Rings))?;
        let mut fallbacks = Vec::new();
        let backend = if self.zero_copy {
            Backend::ZeroCopy { need_wakeup: options.need_wakeup }
        } else {
            Backend::Copy { tx_budget: self.batch_copy_sends(&fd, sizes, &mut fallbacks)? }
        };

        // Some drivers never start receiving if they find the fill ring empty.
        prefill(&rings, self.region, sizes.fill_frames)?;
        let mode = if self.zero_copy { abi::XDP_ZEROCOPY } else { abi::XDP_COPY };
        let flags = mode | if options.need_wakeup { abi::XDP_USE_NEED_WAKEUP } else { 0 };
        if let Err(errno) = xsk::bind(fd.as_fd(), self.device.index(), self.binding.queue, flags) {
            // SAFETY: after a failed bind, the kernel is taken to have stopped the driver's use of it.
            unsafe { take_back_fill(&rings, self.region) };
            return Err(self.failed(Step::Bind { zero_copy: self.zero_copy })(errno));
        }
        let info = SocketInfo {
            rings,
            fd,
            region: Arc::clone(self.region),
            backend,
            needs_padding: self.zero_copy && self.device.driver() == Some("igb"),
            interface: self.device.name().to_owned(),
            ifindex: self.device.index(),
            namespace: self.device.namespace(),
            queue: self.binding.queue,
            fill_frames: sizes.fill_frames as usize,
            fallbacks,
            tx_dropped: 0.into(),
            prefers_busy_poll: false.into(),
        };
        self.confirm_mode(&info)?;
        Ok(info)
    }

    fn confirm_mode(&self, info: &SocketInfo) -> Result<()> {
        let granted: u32 = xsk::get(info.as_fd(), libc::SOL_XDP, abi::XDP_OPTIONS)
            .map_err(self.failed(Step::Rings))?;
        if self.zero_copy == (granted & abi::XDP_OPTIONS_ZEROCOPY != 0) {
            return Ok(());
        }
        Err(self.failed(Step::Bind { zero_copy: self.zero_copy })(Errno::EOPNOTSUPP))
    }

    /// Lets one kick send as much of the ring as the kernel allows, and says how much that is.
    fn batch_copy_sends(
        &self,
        fd: &OwnedFd,
        sizes: Sizes,
        notes: &mut Vec<Fallback>,
    ) -> Result<u32> {
        let Some(slots) = sizes.tx.filter(|&slots| slots >= abi::DEFAULT_TX_BUDGET) else {
            return Ok(abi::DEFAULT_TX_BUDGET);
        };
        let bytes = slots.saturating_mul(SEND_BUFFER_PER_SLOT).min(1 << 29);
        // Without CAP_NET_ADMIN the plain option gives as much as `net.core.wmem_max` allows.
        xsk::set_u32(fd.as_fd(), libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, bytes)
            .or_else(|_| xsk::set_u32(fd.as_fd(), libc::SOL_SOCKET, libc::SO_SNDBUF, bytes))
            .map_err(self.failed(Step::Rings))?;

        let required = self.binding.options.tx_budget;
        let budget = required.unwrap_or(slots);
        let raised = xsk::set_u32(fd.as_fd(), libc::SOL_XDP, abi::XDP_MAX_TX_SKB_BUDGET, budget);
        match raised.map_err(self.failed(Step::TxBudget)) {
            Ok(()) => Ok(budget),
            Err(error) if required.is_some() => Err(error),
            Err(error) => {
                notes.push(Fallback::new("TX budget", error.reason()));
                Ok(abi::DEFAULT_TX_BUDGET)
            }
        }
    }
}

fn create_rings(fd: BorrowedFd<'_>, sizes: Sizes) -> nix::Result<Rings> {
    Ok(Rings {
        fill: RingMemory::create(fd, RingKind::Fill, sizes.fill)?,
        comp: RingMemory::create(fd, RingKind::Comp, sizes.comp)?,
        rx: sizes.rx.map(|size| RingMemory::create(fd, RingKind::Rx, size)).transpose()?,
        tx: sizes.tx.map(|size| RingMemory::create(fd, RingKind::Tx, size)).transpose()?,
    })
}

/// Puts `frames` in the fill ring of a socket that nobody else has seen yet.
pub(super) fn prefill(rings: &Rings, region: &Region, frames: u32) -> Result<()> {
    // SAFETY: the `FillQueue` is made only after this producer is gone.
    let mut ring = unsafe { Producer::new(rings.fill.clone()) };
    // Another thread may have taken some since they were counted; the socket makes that up later.
    if frames > 0 && fill_from_pool(&mut ring, region, frames as usize) == 0 {
        return Err(options::too_few_frames(region.census(), frames));
    }
    Ok(())
}

/// # Safety
///
/// The kernel is not using the fill ring or its frames, and never will.
unsafe fn take_back_fill(rings: &Rings, region: &Region) {
    region.write_off(rings.fill.consumed() as usize);
    // SAFETY: with the kernel out of the way we are the only consumer, and own what we take.
    unsafe {
        Consumer::new(rings.fill.clone())
            .consume(usize::MAX, |_, addrs| region.release(addrs.iter().copied()));
    }
}

/// Hands out our end of each ring of a new socket. Its methods consume it, so each end exists once.
pub(super) struct Ends(Arc<SocketInfo>);

impl Ends {
    pub(super) fn new(info: SocketInfo) -> Self {
        Self(info.share())
    }

    pub(super) fn into_all<F: Framing>(self) -> Queues<F> {
        // The two sides share no ring.
        let (fill, rx) = Self(Arc::clone(&self.0)).receiving();
        let (comp, tx) = self.sending();
        (fill, comp, rx, tx)
    }

    fn receiving<F: Framing>(self) -> (FillQueue<F>, RxQueue<F>) {
        let Rings { fill, rx, .. } = &self.0.rings;
        let rx = rx.clone().expect("bound to receive");
        // SAFETY: these are the only ends on our side, since `self` is consumed.
        let (fill, rx) = unsafe { (Producer::new(fill.clone()), Consumer::new(rx)) };
        (FillQueue::new(fill, Arc::clone(&self.0)), RxQueue::new(rx, self.0))
    }

    fn sending<F: Framing>(self) -> (CompQueue<F>, TxQueue<F>) {
        let Rings { comp, tx, .. } = &self.0.rings;
        let tx = tx.clone().expect("bound to send");
        // SAFETY: as in `receiving`.
        let (comp, tx) = unsafe { (Consumer::new(comp.clone()), Producer::new(tx)) };
        (CompQueue::new(comp, Arc::clone(&self.0)), TxQueue::new(tx, self.0))
    }
}
