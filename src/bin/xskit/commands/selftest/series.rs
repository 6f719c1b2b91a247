//! Numbered packets, and the account of those that arrive.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU32, Ordering};

use xskit::packet::udp::{self, Endpoint};

pub const PORT: u16 = 7777;
/// Ethernet's minimum, without the FCS.
pub const SHORTEST: usize = 60;
/// Ethernet, IPv4 and UDP.
const HEADERS: usize = 42;
/// From the range that is set aside for tests of network equipment.
const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(198, 18, 0, 1), Ipv4Addr::new(198, 18, 0, 2)];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PacketCounts {
    pub sent: usize,
    pub received: usize,
    /// Of the series' packets, or of any whose series cannot be told.
    pub damaged: usize,
    pub repeated: usize,
}

impl PacketCounts {
    pub fn add(&mut self, other: Self) {
        self.sent += other.sent;
        self.received += other.received;
        self.damaged += other.damaged;
        self.repeated += other.repeated;
    }
}

/// Packets from one end to the other, each byte of which follows from the series and its number.
#[derive(Debug)]
pub struct Series {
    id: u32,
    /// Of the sender and the receiver.
    macs: [[u8; 6]; 2],
    lens: Vec<usize>,
    has_arrived: Vec<bool>,
    pub counts: PacketCounts,
}

impl Series {
    pub fn new(macs: [[u8; 6]; 2], lens: Vec<usize>) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let has_arrived = vec![false; lens.len()];
        Self { id, macs, lens, has_arrived, counts: PacketCounts::default() }
    }

    pub fn len(&self) -> usize {
        self.lens.len()
    }

    pub fn packet(&self, number: usize) -> Vec<u8> {
        let label = [self.id, number as u32].map(u32::to_be_bytes);
        let mut payload = label.as_flattened().to_vec();
        // A long period, so that a piece in the wrong place shows.
        let filler = (0..).map(|at: usize| (at * 7 + at / 251 + number + self.id as usize) as u8);
        payload.extend(filler.take(self.lens[number] - HEADERS - payload.len()));
        // Each is a flow of its own, for RSS to spread them over the queues.
        let source_port = 1024 + (number % 60_000) as u16;
        let from = Endpoint { mac: self.macs[0], address: (ADDRESSES[0], source_port).into() };
        let to = Endpoint { mac: self.macs[1], address: (ADDRESSES[1], PORT).into() };
        udp::build(from, to, &payload).expect("an MTU allows no more than IPv4 does")
    }

    /// Counts `packet`, and says whether it is a new and intact one of this series.
    pub fn take(&mut self, packet: &[u8]) -> bool {
        let word = |at| Some(u32::from_be_bytes(*packet.get(HEADERS + at..)?.first_chunk()?));
        let (Some(id), Some(number)) = (word(0), word(4)) else {
            self.counts.damaged += 1;
            return false;
        };
        if id < self.id {
            // It is left over from an earlier series.
            return false;
        }
        let number = number as usize;
        if number >= self.len() || packet != self.packet(number) {
            self.counts.damaged += 1;
            return false;
        }
        if self.has_arrived[number] {
            self.counts.repeated += 1;
            return false;
        }
        self.has_arrived[number] = true;
        self.counts.received += 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_or_repeated_packet_counts_as_received() {
        let new_series = || Series::new([[2; 6], [4; 6]], vec![60, 1514]);
        let earlier = new_series();
        let mut series = new_series();
        let packet = series.packet(1);
        assert_eq!(packet.len(), 1514);
        for at in 0..packet.len() {
            let mut damaged = packet.clone();
            damaged[at] ^= 0x80;
            assert!(!series.take(&damaged), "byte {at}");
            assert!(!series.take(&packet[..at]), "cut at {at}");
        }
        assert!(!series.take(&earlier.packet(1)));
        assert!(series.take(&packet));
        assert!(!series.take(&packet));
        assert_eq!(
            series.counts,
            PacketCounts { sent: 0, received: 1, damaged: 2 * 1514, repeated: 1 }
        );
    }
}
