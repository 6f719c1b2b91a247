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
pub struct Tally {
    pub sent: usize,
    pub received: usize,
    /// Of the series' packets, or of any whose series cannot be told.
    pub damaged: usize,
    pub repeated: usize,
}

impl Tally {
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
    pub tally: Tally,
}

impl Series {
    pub fn new(macs: [[u8; 6]; 2], lens: Vec<usize>) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let (id, has_arrived) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), vec![false; lens.len()]);
        Self { id, macs, lens, has_arrived, tally: Tally::default() }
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
        let ports = [1024 + (number % 60_000) as u16, PORT];
        let [from, to] = [0, 1].map(|end| Endpoint {
            mac: self.macs[end],
            address: (ADDRESSES[end], ports[end]).into(),
        });
        udp::build(from, to, &payload).expect("an MTU allows no more than IPv4 does")
    }

    /// Counts `packet`, and says whether it is a new and intact one of this series.
    pub fn take(&mut self, packet: &[u8]) -> bool {
        let word = |at| Some(u32::from_be_bytes(*packet.get(HEADERS + at..)?.first_chunk()?));
        match word(0).zip(word(4).map(|number| number as usize)) {
            // A straggler.
            Some((id, _)) if id < self.id => {}
            Some((_, number)) if number < self.len() && packet == self.packet(number) => {
                let is_new = !std::mem::replace(&mut self.has_arrived[number], true);
                *if is_new { &mut self.tally.received } else { &mut self.tally.repeated } += 1;
                return is_new;
            }
            _ => self.tally.damaged += 1,
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_or_repeated_packet_counts_as_received() {
        let [earlier, mut series] = [(); 2].map(|()| Series::new([[2; 6], [4; 6]], vec![60, 1514]));
        let packet = series.packet(1);
        assert_eq!(packet.len(), 1514);
        for at in 0..packet.len() {
            let mut damaged = packet.clone();
            damaged[at] ^= 0x80;
            assert!(!series.take(&damaged) && !series.take(&packet[..at]), "byte {at}");
        }
        assert!(!series.take(&earlier.packet(1)) && series.take(&packet) && !series.take(&packet));
        assert_eq!(series.tally, Tally { sent: 0, received: 1, damaged: 2 * 1514, repeated: 1 });
    }
}
