//! The sockets of an interface as one smoltcp device.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time;
use smoltcp::wire::{ETHERNET_HEADER_LEN, EthernetAddress};

use super::inbox::{Inbox, RxToken};
use super::outbox::{Outbox, TxToken};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::socket::Socket;
use crate::sys::epoll::{Epoll, Trigger};
use crate::wait::{IdleTimer, Thread, Until, WaitSet};

const OPERATION: &str = "make a smoltcp device";
/// smoltcp's `poll` goes on for as long as the device has packets, which under a flood is for ever.
const PACKETS_PER_POLL: usize = 512;

/// The sockets of one interface as a [`smoltcp::phy::Device`].
///
/// It receives from every socket in turn, and sends through the first so that packets stay in
/// order. They leave in batches: **the last of a poll wait until** the next poll, or one of
/// [`wait`](Self::wait), [`prepare_to_sleep`](Self::prepare_to_sleep) and
/// [`flush_timeout`](Self::flush_timeout). These three also return the first error that came up
/// during a poll, since smoltcp's trait has no place for it.
///
/// With no free frame, or a full TX ring, it gives out no token, and received packets wait. It also ends
/// a poll after 512 packets, so that a flood cannot starve your code. The next wait then returns at once.
///
/// ```no_run
/// use smoltcp::iface::{Config, Interface, SocketSet};
/// use smoltcp::time::Instant;
/// use xskit::{Filter, Port, net::smoltcp::PortDevice};
///
/// let mut device = PortDevice::new(Port::builder("eth1", Filter::all()).open()?)?;
/// let mut stack = Interface::new(Config::new(device.mac().into()), &mut device, Instant::now());
/// let mut sockets = SocketSet::new(Vec::new());
/// loop {
///     stack.poll(Instant::now(), &mut device, &mut sockets);
///     device.wait(stack.poll_delay(Instant::now(), &sockets))?;
/// }
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct PortDevice {
    /// Never empty.
    sockets: Vec<Socket>,
    /// One for each socket, since each may have its own UMEM.
    inboxes: Vec<Inbox>,
    /// The inbox that is being read.
    current: usize,
    outbox: Outbox,
    /// Has every socket, so that the user waits on one descriptor.
    epoll: Arc<Epoll>,
    /// Has `epoll` alone.
    wait_set: Arc<WaitSet>,
    mac: EthernetAddress,
    /// With the Ethernet header. It fits both the MTU and the frames of every socket.
    max_packet_len: usize,
    /// Whether the last request for a frame to write in failed.
    starved: bool,
    /// How many packets it has given out since it last gave none.
    received_in_poll: usize,
    idle_timer: IdleTimer,
    /// The first error inside smoltcp's calls, which cannot return one.
    error: Option<Error>,
}

impl PortDevice {
    /// Takes charge of a [`Port`](crate::Port), or of any sockets of one interface. Call it in the
    /// network namespace of that interface, whose address and MTU it reads once.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no socket, if they are of
    /// different interfaces, or if the interface is not Ethernet. Otherwise as for
    /// [`Device::query`].
    pub fn new(sockets: impl IntoIterator<Item = Socket>) -> Result<Self> {
        let sockets: Vec<_> = sockets.into_iter().collect();
        let first = sockets.first().ok_or_else(|| {
            Error::invalid(OPERATION, "there is no socket", "pass a port, or at least one socket")
        })?;
        let mut device = Device::query(first.info().interface())?;
        // Sockets on a bond's members send and receive with the bond's address.
        if first.info().device_queue().location.bond_member.is_some()
            && let Some(bond) = device.master()?
        {
            device = bond;
        }
        let invalid = |reason, remedy| Error::invalid(OPERATION, reason, remedy).on(device.name());
        let mut interfaces = device.bindable_members()?;
        interfaces.push(device.clone());
        let is_on_device = |socket: &Socket| {
            interfaces.iter().any(|interface| socket.info().is_bound_to(interface))
        };
        if !sockets.iter().all(is_on_device) {
            return Err(invalid(
                "a socket is bound to another interface",
                "pass the sockets of one interface, in the network namespace that has it",
            ));
        }
        let mac = device
            .mac()
            .ok_or_else(|| invalid("it has no MAC address", "use an Ethernet interface"))?;

        let os = |errno| Error::os(OPERATION, errno).on(device.name());
        let epoll = Arc::new(Epoll::new().map_err(os)?);
        for socket in &sockets {
            epoll.add(socket, Trigger::Readable, 0).map_err(os)?;
        }
        let unfinished = device.has_unfinished_checksums();
        let link_limit = device.mtu() as usize + ETHERNET_HEADER_LEN;
        let frame_limits = sockets.iter().map(|socket| socket.umem().max_packet_len());
        Ok(Self {
            inboxes: sockets.iter().map(|socket| Inbox::new(socket, unfinished)).collect(),
            current: 0,
            outbox: Outbox::new(first),
            wait_set: WaitSet::of_other(Arc::<Epoll>::clone(&epoll)),
            epoll,
            mac: EthernetAddress(mac),
            max_packet_len: frame_limits.fold(link_limit, usize::min),
            starved: false,
            received_in_poll: 0,
            idle_timer: IdleTimer::default(),
            error: None,
            sockets,
        })
    }

    /// The address of the interface, for smoltcp's [`Config`](smoltcp::iface::Config).
    pub fn mac(&self) -> EthernetAddress {
        self.mac
    }

    /// The sockets, for their counters and memory.
    pub fn sockets(&self) -> &[Socket] {
        &self.sockets
    }

    /// Sends what smoltcp has written, and sleeps until it is time to poll again: a packet has come,
    /// or `timeout` is over. It goes on sending meanwhile, if the device was busy.
    ///
    /// `timeout` is what `Interface::poll_delay` returns. While smoltcp is short of a frame to write
    /// in, that would make the caller spin, so this pauses for up to 10 ms instead.
    ///
    /// # Errors
    ///
    /// As for [`prepare_to_sleep`](Self::prepare_to_sleep). A deleted device is reported within a
    /// second; one that is only down is waited for.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # use smoltcp::{iface::{Interface, SocketSet}, time::Instant};
    /// # fn example(mut device: xskit::net::smoltcp::PortDevice, mut stack: Interface, mut sockets: SocketSet) -> Result<(), Box<dyn std::error::Error>> {
    /// loop {
    ///     stack.poll(Instant::now(), &mut device, &mut sockets);
    ///     // Read and write smoltcp's sockets here.
    ///     device.wait(stack.poll_delay(Instant::now(), &sockets))?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn wait(&mut self, timeout: Option<time::Duration>) -> Result<()> {
        let mut thread = Thread::new(timeout.map_or(Duration::MAX, Into::into));
        loop {
            let pause = self.drive_rings()?;
            if self.starved {
                Thread::new(Duration::MAX).sleep(&self.wait_set, Until::Retry(pause))?;
                return Ok(());
            }
            if self.holds_packets() || !thread.sleep(&self.wait_set, Until::Packet(Some(pause)))? {
                return Ok(());
            }
        }
    }

    /// For an event loop of your own: sends what smoltcp has written, and says how long at most
    /// you may sleep on the [descriptor](AsFd) before you poll again. The time is short while there
    /// is work that no event will announce, such as packets that a busy device has not yet taken.
    ///
    /// # Errors
    ///
    /// The first error since one was last returned: as for [`Socket::try_recv`] and
    /// [`Socket::try_send`], or [`InvalidLength`](crate::ErrorKind::InvalidLength) if a packet did
    /// not fit its frame and was discarded.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # use smoltcp::{iface::{Interface, SocketSet}, time::Instant};
    /// # fn example(mut device: xskit::net::smoltcp::PortDevice, mut stack: Interface, mut sockets: SocketSet) -> Result<(), Box<dyn std::error::Error>> {
    /// use nix::poll::{PollFd, PollFlags, ppoll};
    /// use std::os::fd::AsFd;
    ///
    /// loop {
    ///     stack.poll(Instant::now(), &mut device, &mut sockets);
    ///     let limit = device.prepare_to_sleep()?;
    ///     let delay = stack.poll_delay(Instant::now(), &sockets);
    ///     let timeout = delay.map_or(limit, |delay| limit.min(delay.into()));
    ///     // Your other descriptors go in this list too.
    ///     ppoll(&mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)], Some(timeout.into()), None)?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn prepare_to_sleep(&mut self) -> Result<Duration> {
        let pause = self.drive_rings()?;
        if self.holds_packets() && !self.starved {
            return Ok(Duration::ZERO);
        }
        Ok(pause)
    }

    /// Waits until everything that smoltcp has written has left, and says whether that happened in
    /// time. Dropping the device tries only once, so flush first.
    ///
    /// # Errors
    ///
    /// As for [`prepare_to_sleep`](Self::prepare_to_sleep).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # use smoltcp::{iface::{Interface, SocketSet}, time::Instant};
    /// # fn example(mut device: xskit::net::smoltcp::PortDevice, mut stack: Interface, mut sockets: SocketSet) -> Result<(), Box<dyn std::error::Error>> {
    /// stack.poll(Instant::now(), &mut device, &mut sockets);
    /// if !device.flush_timeout(std::time::Duration::from_secs(1))? {
    ///     eprintln!("the last packets did not leave");
    /// }
    /// # Ok(()) }
    /// ```
    pub fn flush_timeout(&mut self, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        loop {
            self.drive_rings()?;
            let left = timeout.saturating_sub(start.elapsed());
            let flushed = self.sockets[0].flush_timeout(left)?;
            if self.outbox.is_empty() || left.is_zero() {
                return Ok(flushed && self.outbox.is_empty());
            }
        }
    }

    /// Sends, reaps, recycles and receives without waiting, and says how soon it must be called
    /// again.
    fn drive_rings(&mut self) -> Result<Duration> {
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        self.outbox.send(&mut self.sockets[0])?;
        self.sockets[0].kick_and_reap()?;
        for (socket, inbox) in self.sockets.iter_mut().zip(&mut self.inboxes) {
            inbox.recycle(socket)?;
            inbox.fetch(socket)?;
        }
        let has_work =
            self.starved || !self.outbox.is_empty() || self.sockets.iter().any(Socket::needs_timer);
        self.idle_timer.limit(self.sockets[0].info(), has_work, Instant::now())
    }

    /// Whether packets wait in an inbox. They have left the RX rings, so the descriptor does not
    /// report them.
    fn holds_packets(&self) -> bool {
        !self.inboxes.iter().all(Inbox::is_empty)
    }

    /// Makes an inbox with packets the current one. Each socket gets one batch a turn.
    fn find_packets(&mut self) -> Result<bool> {
        if !self.inboxes[self.current].is_empty() {
            return Ok(true);
        }
        self.inboxes[self.current].recycle(&mut self.sockets[self.current])?;
        self.outbox.send(&mut self.sockets[0])?;
        for _ in 0..self.sockets.len() {
            self.current = (self.current + 1) % self.sockets.len();
            self.inboxes[self.current].fetch(&mut self.sockets[self.current])?;
            if !self.inboxes[self.current].is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn reserve(&mut self) -> Result<bool> {
        self.starved = !self.outbox.reserve(&mut self.sockets[0])?;
        if !self.starved {
            self.idle_timer.reset();
        }
        Ok(!self.starved)
    }

    /// Runs `step`. An error counts as false, and is kept for a call that can return it.
    fn succeeds(&mut self, step: impl FnOnce(&mut Self) -> Result<bool>) -> bool {
        step(self).unwrap_or_else(|error| {
            self.error.get_or_insert(error);
            false
        })
    }
}

impl phy::Device for PortDevice {
    type RxToken<'a> = RxToken<'a>;
    type TxToken<'a> = TxToken<'a>;

    fn receive(&mut self, _: time::Instant) -> Option<(RxToken<'_>, TxToken<'_>)> {
        // smoltcp starts each poll with this call. The last poll may have been refused a frame, but
        // this one may not want any.
        self.starved = false;
        if self.received_in_poll == PACKETS_PER_POLL
            || !self.succeeds(|device| Ok(device.find_packets()? && device.reserve()?))
        {
            self.received_in_poll = 0;
            return None;
        }
        self.received_in_poll += 1;
        Some((self.inboxes[self.current].take()?, self.outbox.token(&mut self.error)))
    }

    fn transmit(&mut self, _: time::Instant) -> Option<TxToken<'_>> {
        if !self.succeeds(Self::reserve) {
            return None;
        }
        Some(self.outbox.token(&mut self.error))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = self.max_packet_len;
        capabilities
    }
}

/// Readable while any of the sockets is. Call [`PortDevice::prepare_to_sleep`] before each sleep.
impl AsFd for PortDevice {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Drop for PortDevice {
    fn drop(&mut self) {
        // A drop cannot report a failure; `flush_timeout` can.
        let _ = self.outbox.send(&mut self.sockets[0]);
    }
}
