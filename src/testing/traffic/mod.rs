//! Packets that are made ahead of time. `builder` makes them from a description, and `cursor` puts them in
//! batches.

mod builder;
mod cursor;

use std::fmt;
use std::sync::Arc;

pub use builder::TrafficBuilder;
pub use cursor::TrafficCursor;

use crate::error::{Error, Result};
use crate::packet::ETHERNET_LEN;

const OPERATION: &str = "make traffic";
/// The most bytes that one traffic stores.
const MAX_BYTES: usize = 256 << 20;
const MAX_PACKETS: usize = 1 << 22;
/// The longest IP packet, behind an Ethernet header with two tags.
const MAX_LEN: usize = 65_535 + 22;

/// A list of packets to send over and over, for a benchmark or a tester. Clones share the packets.
///
/// ```
/// use xskit::testing::Traffic;
///
/// let traffic = Traffic::builder()
///     .imix()
///     .sources([10, 0, 0, 1]..=[10, 0, 0, 120])
///     .destination_ports(53..=53)
///     .build()?;
/// assert_eq!(traffic.longest(), 1514);
/// assert!(traffic.packets().all(|packet| xskit::packet::udp::parse(&packet).is_ok()));
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone)]
pub struct Traffic(Arc<PacketList>);

/// Most of a made-up packet is zeros. So only its *head* is stored, which ends at the last other byte.
#[derive(Default)]
struct PacketList {
    heads: Vec<u8>,
    /// Never empty in a [`Traffic`].
    entries: Vec<Entry>,
    longest: usize,
    longest_head: usize,
}

#[derive(Clone, Copy)]
struct Entry {
    head_start: u32,
    head_len: u32,
    len: u32,
}

impl PacketList {
    fn push(&mut self, packet: &[u8]) -> Result<()> {
        let len = packet.len();
        if !(ETHERNET_LEN..=MAX_LEN).contains(&len) {
            let reason = format!("packet {} has {len} bytes", self.entries.len() + 1);
            let remedy = format!("give Ethernet frames of {ETHERNET_LEN} to {MAX_LEN} bytes");
            return Err(Error::invalid(OPERATION, reason, remedy));
        }
        let head_len = packet.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        if self.entries.len() == MAX_PACKETS || self.heads.len() + head_len > MAX_BYTES {
            let reason = format!("it has over {MAX_PACKETS} packets or {} MiB", MAX_BYTES >> 20);
            let remedy = format!("use the first {} packets at most", self.entries.len());
            return Err(Error::invalid(OPERATION, reason, remedy));
        }
        let head_start = self.heads.len() as u32;
        self.entries.push(Entry { head_start, head_len: head_len as u32, len: len as u32 });
        self.heads.extend_from_slice(&packet[..head_len]);
        self.longest = self.longest.max(len);
        self.longest_head = self.longest_head.max(head_len);
        Ok(())
    }

    fn finish(self) -> Result<Traffic> {
        if self.entries.is_empty() {
            return Err(Error::invalid(OPERATION, "there are no packets", "give at least one"));
        }
        Ok(Traffic(Arc::new(self)))
    }

    #[inline]
    fn head(&self, entry: Entry) -> &[u8] {
        &self.heads[entry.head_start as usize..][..entry.head_len as usize]
    }

    /// Replaces the contents of `buffer` with the whole packet.
    fn copy(&self, entry: Entry, buffer: &mut Vec<u8>) {
        buffer.clear();
        buffer.extend_from_slice(self.head(entry));
        buffer.resize(entry.len as usize, 0);
    }
}

impl Traffic {
    /// Starts from one UDP packet of 64 bytes, between addresses that are reserved for benchmarks.
    pub fn builder() -> TrafficBuilder {
        TrafficBuilder::default()
    }

    /// These Ethernet frames, in their order.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) for no packets, for over 4,194,304 packets
    /// or 256 MiB, or for a packet that is shorter than an Ethernet header or longer than IP allows.
    pub fn from_packets(packets: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Self> {
        let mut list = PacketList::default();
        for packet in packets {
            list.push(packet.as_ref())?;
        }
        list.finish()
    }

    /// The packets of a pcap or pcapng file, which may be compressed. Needs the `pcap` feature.
    ///
    /// A packet of `tcpdump -i any` or of a tunnel gets the builder's default Ethernet addresses. One that a
    /// snap length has cut is padded with zeros.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) if the file cannot be read to its end, or
    /// has a packet that Ethernet cannot carry; or as for [`from_packets`](Self::from_packets).
    #[cfg(feature = "pcap")]
    pub fn from_capture(path: impl AsRef<std::path::Path>) -> Result<Self> {
        use super::capture::{CaptureReader, FileKind};

        let path = path.as_ref();
        let in_file = |complaint: &dyn fmt::Display| {
            let complaint = complaint.to_string();
            // The reader's complaints end in their remedy, if they have one.
            let (reason, remedy) =
                complaint.split_once("; ").unwrap_or((&complaint, "filter it out of the capture"));
            Error::invalid(OPERATION, format!("{}: {reason}", path.display()), remedy)
        };
        let file = std::fs::File::open(path)
            .map_err(|error| in_file(&format!("{error}; check the path")))?;
        let file = std::io::BufReader::new(file);
        let mut reader =
            CaptureReader::new(file, FileKind::Regular).map_err(|error| in_file(&error))?;
        let macs = [builder::DESTINATION_MAC, builder::SOURCE_MAC];
        let mut list = PacketList::default();
        let mut frame = Vec::new();
        while let Some(packet) = reader.next_packet().map_err(|error| in_file(&error))? {
            let in_packet = |why: String| in_file(&format!("packet {}: {why}", packet.number));
            let len = packet.to_ethernet(macs, &mut frame).map_err(in_packet)?;
            if len > MAX_LEN {
                return Err(in_packet(format!("it has {len} bytes; capture with GRO and TSO off")));
            }
            frame.resize(len, 0);
            list.push(&frame)?;
        }
        if list.entries.is_empty() {
            return Err(in_file(&"it has no packets; give a capture that has some"));
        }
        list.finish()
    }

    /// Each packet once, without the frame check sequence.
    pub fn packets(&self) -> impl ExactSizeIterator<Item = Vec<u8>> + '_ {
        self.0.entries.iter().map(|&entry| self.packet(entry))
    }

    /// The first packet.
    pub fn first(&self) -> Vec<u8> {
        self.packet(self.0.entries[0])
    }

    /// The length of the longest packet, without the frame check sequence.
    pub fn longest(&self) -> usize {
        self.0.longest
    }

    /// A cursor at the first packet.
    pub fn cursor(&self) -> TrafficCursor {
        TrafficCursor::new(Arc::clone(&self.0))
    }

    fn packet(&self, entry: Entry) -> Vec<u8> {
        let mut packet = Vec::new();
        self.0.copy(entry, &mut packet);
        packet
    }
}

impl Default for Traffic {
    /// What the [builder](Self::builder) makes unless it is told otherwise.
    fn default() -> Self {
        Self::builder().build().expect("the defaults are valid")
    }
}

impl fmt::Debug for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Traffic");
        fields.field("packets", &self.0.entries.len());
        fields.field("longest", &self.0.longest);
        fields.finish()
    }
}
