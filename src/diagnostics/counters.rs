//! Counters that any thread can read, whoever has the sockets.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::want::Fallback;

/// Reads the counters of some sockets from any thread, while the executor or tokio has them. It keeps no
/// socket open, and afterwards gives the final counts.
///
/// A [`Port`](crate::Port::counters), a [socket](crate::queue::SocketInfo::counters) and a UDP socket each give
/// one. Collect several to add them up.
///
/// ```no_run
/// use xskit::{Filter, Port, executor::Executor};
///
/// let port = Port::builder("eth0", Filter::udp_port(7777)).open()?;
/// let counters = port.counters();
/// std::thread::spawn(move || loop {
///     let counts = counters.read();
///     println!("{} packets, {} dropped", counts.rx_packets, counts.drops.total());
///     std::thread::sleep(std::time::Duration::from_secs(1));
/// });
/// Executor::new().run(port, |_worker| |_batch, _socket| Ok(()))?;
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Counters(Vec<Arc<dyn CounterSource>>);

/// What [`Counters::read`] found. A UDP socket counts datagrams and their payloads, on both of its paths.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Counts {
    /// Packets that were taken from an RX ring.
    pub rx_packets: u64,
    /// Their bytes, from the Ethernet header on.
    pub rx_bytes: u64,
    /// Packets that were put in a TX ring.
    pub tx_packets: u64,
    /// Their bytes, from the Ethernet header on.
    pub tx_bytes: u64,
    /// Datagrams that came through a UDP socket's kernel socket; or packets for a port that went to the
    /// kernel, because their queue had no socket.
    pub rx_via_kernel: u64,
    /// Datagrams that left through a UDP socket's kernel socket.
    pub tx_via_kernel: u64,
    /// Datagrams that a UDP socket has forwarded to older processes, which still
    /// [serve their own peers](crate::manual::how_to::restarts#keeping-state).
    pub rx_forwarded: u64,
    /// Datagrams from peers for which a UDP socket's table of kept peers had no room.
    /// They were received all the same.
    pub rx_from_unkept_peers: u64,
    /// Times that a receiver which had run out of packets found some. Unless it spins, it woke up for each.
    pub wakeups: u64,
    /// System calls that had the kernel work on a TX or fill ring.
    pub kicks: u64,
    /// Times that the kernel found the fill ring empty. It counts them once for a device queue, and each
    /// socket there repeats the count.
    pub rx_fill_empty: u64,
    /// Fill addresses that the kernel rejected.
    pub rx_invalid: u64,
    /// Times that the kernel found the TX ring empty.
    pub tx_ring_empty: u64,
    /// Completions that a zero-copy driver reported for no frame, and that xskit discarded. Before each
    /// was caught, a frame may have been reused while the NIC still read it. The first socket of a device
    /// queue counts them, modulo 2^32.
    pub spurious_completions: u64,
    /// What was lost, by cause.
    pub drops: Drops,
}

/// Dropped packets by cause. In zero-copy mode the NIC counts further ones, which `ethtool -S` shows.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Drops {
    /// The fill ring was empty, or they did not fit a frame.
    pub rx_dropped: u64,
    /// The reader fell behind, so that the RX ring or a UDP socket's inbox was full.
    pub rx_ring_full: u64,
    /// The kernel socket refused them, or the device did during a copy-mode kick: it had no carrier, they
    /// were shorter than a header or over the MTU, or a veth peer was full. The kernel also sends while a
    /// thread waits on the socket, and does not report refusals then.
    pub tx_dropped: u64,
    /// The kernel rejected their descriptors.
    pub tx_invalid: u64,
    /// They were still in the TX ring when the executor's drain time ran out. With multi-buffer, each
    /// piece counts.
    pub tx_unsent: u64,
    /// A port's filter [dropped](crate::Action::Drop) them, or a UDP socket has banned their source.
    pub filtered: u64,
    /// A UDP socket found a bad header or length, or an impossible source address.
    pub malformed: u64,
    /// A UDP socket found a bad checksum.
    pub bad_checksum: u64,
    /// They failed `rp_filter`, or were not for the UDP socket that got them.
    pub rejected: u64,
    /// A UDP socket's kernel socket dropped them, mostly for a full buffer.
    pub kernel_socket: u64,
    /// They were for another process of the same UDP address, which was too far behind or could not be reached.
    pub not_forwarded: u64,
    /// They were for a port that [gets copies](crate::PortBuilder::open_copies), and came faster than the
    /// kernel could copy them, or were IPsec packets that it had yet to encrypt. Some of them may not have matched.
    pub not_copied: u64,
}

/// Something that a [`Counters`] reads: an AF_XDP socket, a port's program or a UDP socket.
pub(crate) trait CounterSource: Debug + Send + Sync + std::panic::RefUnwindSafe {
    /// Adds what it has counted so far.
    fn add_to(&self, counts: &mut Counts);

    /// The preferred features that it does without now.
    fn fallbacks(&self) -> Vec<Fallback> {
        Vec::new()
    }

    /// Adds the sources that count for it now, and may count for others too.
    fn add_shared_sources(&self, _sources: &mut Vec<Arc<dyn CounterSource>>) {}

    /// Whether packets wait in its RX ring.
    #[cfg(feature = "criterion-0_8")]
    fn has_unread_packets(&self) -> bool {
        false
    }
}

/// The packets of one direction. One thread at a time adds to them.
#[derive(Debug, Default)]
pub(crate) struct Traffic {
    packets: AtomicU64,
    bytes: AtomicU64,
}

impl Traffic {
    #[inline]
    pub(crate) fn add(&self, packets: usize, bytes: usize) {
        // With one writer, a load and a store do what a locked addition would, for less.
        self.packets.store(self.packets.load(Relaxed) + packets as u64, Relaxed);
        self.bytes.store(self.bytes.load(Relaxed) + bytes as u64, Relaxed);
    }
}

impl Counters {
    pub(crate) fn of(source: Arc<dyn CounterSource>) -> Self {
        Self(vec![source])
    }

    /// Reads the counters, with a system call for each AF_XDP socket. No socket's data path waits for that.
    pub fn read(&self) -> Counts {
        let mut counts = Counts::default();
        for source in self.sources() {
            source.add_to(&mut counts);
        }
        counts
    }

    /// Whether packets wait in the RX ring of any socket.
    #[cfg(feature = "criterion-0_8")]
    pub(crate) fn has_unread_packets(&self) -> bool {
        self.sources().iter().any(|source| source.has_unread_packets())
    }

    /// All that count for it now, each once.
    pub(super) fn sources(&self) -> Vec<Arc<dyn CounterSource>> {
        let mut shared = Vec::new();
        for source in &self.0 {
            source.add_shared_sources(&mut shared);
        }
        [self.0.clone(), each_once(shared)].concat()
    }

    /// The preferred features that the sockets do without now, and why.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        let mut all = Vec::new();
        for fallback in self.0.iter().flat_map(|source| source.fallbacks()) {
            if !all.contains(&fallback) {
                all.push(fallback);
            }
        }
        all
    }
}

/// Adds up several handles. A socket that is in more than one of them counts once.
impl FromIterator<Self> for Counters {
    fn from_iter<I: IntoIterator<Item = Self>>(each: I) -> Self {
        Self(each_once(each.into_iter().flat_map(|counters| counters.0).collect()))
    }
}

fn each_once(mut sources: Vec<Arc<dyn CounterSource>>) -> Vec<Arc<dyn CounterSource>> {
    sources.sort_by_key(|source| Arc::as_ptr(source).addr());
    sources.dedup_by(|one, other| Arc::ptr_eq(one, other));
    sources
}

impl Counts {
    pub(crate) fn add_traffic(&mut self, received: &Traffic, sent: &Traffic) {
        self.rx_packets += received.packets.load(Relaxed);
        self.rx_bytes += received.bytes.load(Relaxed);
        self.tx_packets += sent.packets.load(Relaxed);
        self.tx_bytes += sent.bytes.load(Relaxed);
    }
}

impl Drops {
    /// Each field, with its name.
    pub fn by_cause(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        [
            ("rx_dropped", self.rx_dropped),
            ("rx_ring_full", self.rx_ring_full),
            ("tx_dropped", self.tx_dropped),
            ("tx_invalid", self.tx_invalid),
            ("tx_unsent", self.tx_unsent),
            ("filtered", self.filtered),
            ("malformed", self.malformed),
            ("bad_checksum", self.bad_checksum),
            ("rejected", self.rejected),
            ("kernel_socket", self.kernel_socket),
            ("not_forwarded", self.not_forwarded),
            ("not_copied", self.not_copied),
        ]
        .into_iter()
    }

    /// The sum of all causes.
    pub fn total(&self) -> u64 {
        self.by_cause().map(|(_, count)| count).sum()
    }
}
