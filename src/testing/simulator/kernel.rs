//! What a test has the in-memory kernel do.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use super::driver::SimulatedDriver;
use super::pool::{BufferPool, IncomingPacket};
use crate::bind::steps::COPY_MODE_PIECES;
use crate::queue::SocketInfo;
use crate::ring::Producer;
use crate::sys::abi::Desc;
use crate::umem::Hints;

/// Stands in for the kernel behind the real queue types. It needs no privileges and makes no system
/// call for a packet, which suits unit tests and benchmarks of a packet handler.
///
/// Nothing happens by itself: the test delivers, transmits and completes. Like the kernel, it takes
/// fill addresses as they are, clears bit 0 of a completion, and can complete out of order. It can go
/// on using the frames of queues that were dropped, until it is dropped itself.
///
/// ```
/// use xskit::{SocketOptions, Umem, testing::MemoryKernel};
///
/// let umem = Umem::builder().frames(64).build()?;
/// let (mut kernel, (_fill, _comp, mut rx, mut tx)) = MemoryKernel::new(&umem, &SocketOptions::new())?;
/// let mut batch = umem.batch(8);
/// assert!(kernel.deliver(b"ping"));
/// rx.recv(&mut batch)?;
/// tx.send(&mut batch)?;
/// assert_eq!(kernel.transmit(8, |packet| assert_eq!(packet, b"ping")), 1);
/// # Ok::<(), xskit::Error>(())
/// ```
///
/// [With a profile](Self::with_profile) it plays a NIC's driver in zero-copy mode.
#[derive(Debug)]
pub struct MemoryKernel {
    pub(super) pool: BufferPool,
    pub(super) mode: SimulatedMode,
}

#[derive(Debug)]
pub(super) enum SimulatedMode {
    Copy(CopyMode),
    ZeroCopy(Box<SimulatedDriver>),
}

/// Where the program sends a packet.
#[derive(Clone, Copy)]
enum Recipient<'a> {
    Stack,
    First,
    Socket(&'a SocketInfo),
}

/// The kernel with no driver behind it, which sends and completes only when the test says so.
#[derive(Debug)]
pub(super) struct CopyMode {
    comp: Producer<u64>,
    /// Frames that were transmitted and not yet completed, oldest first.
    in_flight: VecDeque<u64>,
    /// Room for the descriptors of one packet, and for the bytes of one with several.
    descs: Vec<Desc>,
    joined: Vec<u8>,
}

impl CopyMode {
    pub(super) fn new(comp: Producer<u64>, frames: usize) -> Self {
        let descs = Vec::with_capacity(COPY_MODE_PIECES);
        Self { comp, in_flight: VecDeque::with_capacity(frames), descs, joined: Vec::new() }
    }

    fn complete(&mut self, index: usize) -> bool {
        if self.comp.free(1) == 0 {
            return false;
        }
        let Some(addr) = self.in_flight.remove(index) else { return false };
        self.comp.produce(1, |_, slots| slots[0] = addr & !1) == 1
    }
}

impl MemoryKernel {
    /// Receives `packet` for the first socket. False means that it was dropped: it is empty or too
    /// long, there is no frame for it, or the RX ring is full.
    pub fn deliver(&mut self, packet: &[u8]) -> bool {
        self.receive(Recipient::First, None, packet)
    }

    /// Like [`deliver`](Self::deliver), for the first socket or one that has
    /// [joined](crate::Socket::join) it. Also false for any other.
    pub fn deliver_to(&mut self, socket: &impl AsRef<SocketInfo>, packet: &[u8]) -> bool {
        self.receive(Recipient::Socket(socket.as_ref()), None, packet)
    }

    /// Like [`deliver`](Self::deliver), with `hints` as the bundled program would write them. Also
    /// false if the UMEM does not [keep hints](crate::umem::UmemBuilder::rx_hints).
    pub fn deliver_with_hints(&mut self, packet: &[u8], hints: Hints) -> bool {
        let bytes = hints.to_ne_bytes();
        self.pool.region.takes_metadata(&bytes, true)
            && self.receive(Recipient::First, Some(&bytes), packet)
    }

    /// Like [`deliver`](Self::deliver), with the bytes of a struct that your program would write.
    /// Also false if the UMEM does not [keep a struct](crate::umem::UmemBuilder::rx_metadata) of that size.
    pub fn deliver_with_metadata(&mut self, packet: &[u8], metadata: &[u8]) -> bool {
        self.pool.region.takes_metadata(metadata, false)
            && self.receive(Recipient::First, Some(metadata), packet)
    }

    /// Receives up to `count` packets of `len` bytes without touching their frames, as a NIC does
    /// without the CPU, and says how many. They hold the UMEM's
    /// [template](crate::umem::UmemBuilder::template) or an earlier packet.
    pub fn deliver_unwritten(&mut self, count: usize, len: usize) -> usize {
        let region = &self.pool.region;
        let fits = (1..=region.layout.max_packet_len()).contains(&len);
        if fits && matches!(self.mode, SimulatedMode::Copy(_)) && !region.is_inherited() {
            return self.pool.deliver_run(count, len as u32);
        }
        let packet = IncomingPacket { len, bytes: None, metadata: None };
        (0..count).take_while(|_| self.arrive(Recipient::First, packet)).count()
    }

    /// Receives up to `count` packets that the program leaves to the kernel's stack, and says how many
    /// got there. In zero-copy mode they too need frames, so this shows a starved driver.
    pub fn pass(&mut self, count: usize) -> usize {
        let packet = IncomingPacket { len: 60, bytes: None, metadata: None };
        (0..count).take_while(|_| self.arrive(Recipient::Stack, packet)).count()
    }

    /// The UMEM takes `metadata`.
    fn receive(&mut self, to: Recipient<'_>, metadata: Option<&[u8]>, packet: &[u8]) -> bool {
        self.arrive(to, IncomingPacket { len: packet.len(), bytes: Some(packet), metadata })
    }

    fn arrive(&mut self, to: Recipient<'_>, packet: IncomingPacket<'_>) -> bool {
        if self.pool.region.is_inherited() || packet.len == 0 {
            return false;
        }
        // A poll forgets closed sockets, and so moves the others.
        if let Some((driver, pool)) = self.driver() {
            driver.poll_if_scheduled(pool);
        }
        let pool = &mut self.pool;
        let to = match to {
            Recipient::Stack => None,
            Recipient::First => Some(0),
            Recipient::Socket(socket) => match pool.position(socket) {
                None => return false,
                position => position,
            },
        };
        let to = match (&mut self.mode, to) {
            (SimulatedMode::ZeroCopy(driver), _) => return driver.receive(pool, to, packet),
            (SimulatedMode::Copy(_), None) => return true,
            (SimulatedMode::Copy(_), Some(to)) => to,
        };
        let layout = pool.region.layout;
        let mut bases = [0; COPY_MODE_PIECES];
        let pieces = packet.len.div_ceil(layout.max_packet_len());
        let max_pieces = if layout.multi_buffer { bases.len() } else { 1 };
        let fits =
            pieces <= max_pieces && pool.has_room(to, pieces) && pool.available(pieces) == pieces;
        if fits {
            bases[..pieces].fill_with(|| pool.alloc().expect("available"));
            // SAFETY: all of it was just checked.
            unsafe { pool.deliver(to, packet, &bases[..pieces], layout.max_packet_len()) };
        }
        fits
    }

    /// Sends up to `max` packets, shows each to `inspect`, and says how many. They are then
    /// [in flight](Self::in_flight).
    ///
    /// With a profile, the driver first polls once if it was kicked, and only what it has taken is sent.
    pub fn transmit(&mut self, max: usize, mut inspect: impl FnMut(&[u8])) -> usize {
        let pool = &mut self.pool;
        let mut count = 0;
        // The user's code runs only once the rings have moved on, in case it panics.
        match &mut self.mode {
            _ if pool.region.is_inherited() => {}
            SimulatedMode::ZeroCopy(driver) => {
                driver.poll_if_scheduled(pool);
                while count < max
                    && let Some(packet) = driver.send()
                {
                    inspect(packet);
                    count += 1;
                }
            }
            SimulatedMode::Copy(CopyMode { in_flight, descs, joined, .. }) => {
                pool.update_sockets();
                while count < max && pool.take_packet(COPY_MODE_PIECES, descs) {
                    in_flight.extend(descs.iter().map(|desc| desc.addr));
                    count += 1;
                    // SAFETY: completing takes the `&mut self` that this call has.
                    let bytes = |desc: &Desc| unsafe { pool.bytes(desc) };
                    if let [only] = &descs[..] {
                        inspect(bytes(only));
                    } else {
                        joined.clear();
                        for desc in descs.iter() {
                            joined.extend_from_slice(bytes(desc));
                        }
                        inspect(joined);
                    }
                }
            }
        }
        count
    }

    /// How many packets were transmitted and not yet completed. Without a profile, each piece of a
    /// packet counts, and completes, by itself.
    pub fn in_flight(&self) -> usize {
        match &self.mode {
            SimulatedMode::Copy(copy_mode) => copy_mode.in_flight.len(),
            SimulatedMode::ZeroCopy(driver) => driver.in_flight(),
        }
    }

    /// Completes the packet at position `index` among those in flight, where 0 is the oldest. False
    /// means that there is none, or that the completion ring is full.
    ///
    /// A driver keeps the order. So with a profile this is the NIC's interrupt, whatever `index` is: the
    /// driver polls once, and completes as many as it would.
    pub fn complete(&mut self, index: usize) -> bool {
        match &mut self.mode {
            _ if self.pool.region.is_inherited() => false,
            SimulatedMode::Copy(copy_mode) => copy_mode.complete(index),
            SimulatedMode::ZeroCopy(driver) => {
                let before = driver.completed();
                if driver.has_sent() {
                    driver.interrupt(&mut self.pool);
                }
                driver.completed() != before
            }
        }
    }

    /// Completes what is in flight and then what is in the TX rings, unseen and in order, as far as
    /// the completion ring has room and a driver is awake. It says how many frames.
    pub fn complete_all(&mut self) -> usize {
        let pool = &mut self.pool;
        let mut count = 0;
        match &mut self.mode {
            _ if pool.region.is_inherited() => {}
            SimulatedMode::ZeroCopy(driver) => loop {
                let before = driver.completed();
                driver.poll_if_scheduled(pool);
                while driver.send().is_some() {}
                let has_sent = driver.has_sent();
                if has_sent {
                    driver.interrupt(pool);
                }
                count += driver.completed().wrapping_sub(before) as usize;
                if !has_sent || !driver.profile.has_carrier {
                    break;
                }
            },
            SimulatedMode::Copy(copy_mode) => loop {
                while copy_mode.complete(0) {
                    count += 1;
                }
                if !copy_mode.in_flight.is_empty() {
                    break;
                }
                if pool.has_one_socket() && !pool.region.layout.multi_buffer {
                    return count + pool.complete_run(&mut copy_mode.comp);
                }
                pool.update_sockets();
                if !pool.take_packet(copy_mode.comp.free(COPY_MODE_PIECES), &mut copy_mode.descs) {
                    break;
                }
                copy_mode.in_flight.extend(copy_mode.descs.iter().map(|desc| desc.addr));
            },
        }
        count
    }

    fn driver(&mut self) -> Option<(&mut SimulatedDriver, &mut BufferPool)> {
        match &mut self.mode {
            SimulatedMode::ZeroCopy(driver) if !self.pool.region.is_inherited() => {
                Some((driver, &mut self.pool))
            }
            _ => None,
        }
    }

    /// Has XDP redirect up to `count` packets from another interface to this one, and says how many found
    /// room in the NIC's TX ring. [`transmit`](Self::transmit) does not show them. Only in zero-copy mode
    /// does that concern a socket, so otherwise this does nothing.
    #[doc(hidden)]
    pub fn redirect(&mut self, count: usize) -> usize {
        self.driver().map_or(0, |(driver, _)| driver.redirect(count))
    }

    /// Plugs or unplugs the cable of a profile in zero-copy mode. Otherwise it does nothing.
    pub fn set_carrier(&mut self, has_carrier: bool) {
        if let Some((driver, pool)) = self.driver() {
            driver.profile.has_carrier = has_carrier;
            driver.update_refusal(pool);
        }
    }

    /// Attaches or detaches the native program. It is attached at first.
    #[doc(hidden)]
    pub fn set_program(&mut self, is_attached: bool) {
        if let Some((driver, pool)) = self.driver() {
            pool.syscalls.has_program.store(is_attached, SeqCst);
            driver.update_refusal(pool);
        }
    }

    /// Has `player` called whenever a sender would wait for this kernel. The first player stays.
    #[cfg(feature = "criterion-0_8")]
    pub(crate) fn set_player(&self, player: std::sync::Weak<dyn super::KernelPlayer>) {
        let _ = self.pool.syscalls.player.set(player);
    }

    /// What the driver has got wrong so far that a real one would keep quiet about, in words. With
    /// xskit's defaults it should stay empty.
    pub fn faults(&self) -> &[&'static str] {
        if let SimulatedMode::ZeroCopy(driver) = &self.mode { &driver.faults } else { &[] }
    }
}
