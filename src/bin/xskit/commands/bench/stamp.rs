//! What the tester writes at the start of each datagram, and the clock that it reads for that.

use std::time::{Duration, Instant};

use xskit::filter::{Bits, Layer};
use xskit::packet::checksum;
use xskit::{Action, Filter, Match};

/// It just fits an IPv4 packet of 64 bytes.
pub const STAMP_LEN: usize = 18;
/// Holds a stamp's place in the traffic. It adds nothing to an Internet checksum, and neither does a stamp. So
/// stamping a packet leaves its UDP checksum right.
pub const PLACEHOLDER: [u8; STAMP_LEN] = [0xff; STAMP_LEN];
/// A stamp has one byte for its sender.
pub const MOST_SENDERS: usize = 256;
const UDP_HEADER: usize = 8;
const NUMBER_BITS: u32 = 48;
/// With ticks of this length, a stamp's 32 bits of time last for 68 seconds.
const TICK_NANOS: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    /// Random for each process. The filter matches it.
    pub run: u32,
    /// Tells the stragglers of an earlier trial apart.
    pub trial: u8,
    pub sender: u8,
    /// Each sender counts from 0 in each trial.
    pub number: u64,
    /// The low bits of the [`Clock`] when it was sent.
    pub time: u32,
}

impl Stamp {
    /// Does nothing to a packet that has no room for it.
    #[inline]
    pub fn write(self, packet: &mut [u8]) {
        let Some(start) = payload_start(packet) else { return };
        let Some(place) = packet.get_mut(start..start + STAMP_LEN) else { return };
        let mut bytes = [0; STAMP_LEN];
        bytes[..4].copy_from_slice(&self.run.to_be_bytes());
        bytes[4..12].copy_from_slice(&self.number.to_be_bytes());
        // These two take the place of the number's top bytes.
        bytes[4] = self.trial;
        bytes[5] = self.sender;
        bytes[12..16].copy_from_slice(&self.time.to_be_bytes());
        let check = checksum(&bytes[..16]);
        bytes[16..].copy_from_slice(&check);
        place.copy_from_slice(&bytes);
    }

    /// `None` if the packet is cut short, or its stamp has been changed.
    #[inline]
    pub fn read(packet: &[u8]) -> Option<Self> {
        let bytes: &[u8; STAMP_LEN] = packet.get(payload_start(packet)?..)?.first_chunk()?;
        if checksum(bytes) != [0, 0] {
            return None;
        }
        let number = u64::from_be_bytes(*bytes[4..].first_chunk()?);
        Some(Self {
            run: u32::from_be_bytes(*bytes.first_chunk()?),
            trial: bytes[4],
            sender: bytes[5],
            number: number % (1 << NUMBER_BITS),
            time: u32::from_be_bytes(*bytes[12..].first_chunk()?),
        })
    }
}

/// Takes the packets with a stamp of `run`, whatever has become of their addresses and tags.
pub fn filter(run: u32) -> Filter {
    let first_word = Bits::u32(Layer::Transport, UDP_HEADER as u16);
    Filter::none().rule(Match::udp().and(Match::equals(first_word, run)), Action::Socket)
}

/// Where the payload of a UDP packet starts. A general parser would cost more than all the rest of stamping.
#[inline]
fn payload_start(packet: &[u8]) -> Option<usize> {
    const HOP_BY_HOP: u8 = 0;
    const ROUTING: u8 = 43;
    const DESTINATION_OPTIONS: u8 = 60;
    let mut at = 12;
    while let [0x81, 0x00] | [0x88, 0xa8] = packet.get(at..at + 2)? {
        at += 4;
    }
    at += 2;
    let first_byte = *packet.get(at)?;
    if first_byte >> 4 == 4 {
        return Some(at + usize::from(first_byte & 0xf) * 4 + UDP_HEADER);
    }
    let mut next_header = *packet.get(at + 6)?;
    at += 40;
    while let HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS = next_header {
        next_header = *packet.get(at)?;
        at += (usize::from(*packet.get(at + 1)?) + 1) * 8;
    }
    Some(at + UDP_HEADER)
}

/// Counts ticks from when it was made. The senders and the receivers share one.
#[derive(Clone, Copy, Debug)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    #[inline]
    pub fn now(self) -> u64 {
        ticks_in(self.0.elapsed())
    }
}

pub fn ticks_in(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX) / TICK_NANOS
}

pub fn time_of(ticks: u64) -> Duration {
    Duration::from_nanos(ticks * TICK_NANOS)
}

#[cfg(test)]
mod tests {
    use xskit::packet::ip::Editor;
    use xskit::testing::Traffic;

    use super::*;

    const STAMP: Stamp = Stamp { run: 7, trial: 200, sender: 255, number: (1 << 48) - 1, time: 9 };

    fn blank(builder: xskit::testing::TrafficBuilder) -> Vec<u8> {
        builder.payload(&PLACEHOLDER).build().unwrap().first()
    }

    #[test]
    fn stamping_again_and_again_keeps_the_checksums_right() {
        let mut rng = fastrand::Rng::with_seed(1);
        for builder in [Traffic::builder(), Traffic::builder().ipv6().size(201)] {
            let mut packet = blank(builder);
            for _ in 0..100_000 {
                let stamp = Stamp { number: rng.u64(..1 << 48), time: rng.u32(..), ..STAMP };
                stamp.write(&mut packet);
                assert_eq!(Stamp::read(&packet), Some(stamp));
                assert!(Editor::new(&mut packet).unwrap().has_valid_checksums());
            }
        }
    }

    #[test]
    fn a_stamp_is_found_behind_what_a_device_adds() {
        let mut packet = blank(Traffic::builder().ipv6().vlans(5..=5));
        STAMP.write(&mut packet);
        packet[24] = 60;
        packet.splice(58..58, [17, 0, 1, 4, 0, 0, 0, 0]);
        packet.splice(12..12, [0x88, 0xa8, 0, 7]);
        assert_eq!(Stamp::read(&packet), Some(STAMP));
    }

    #[test]
    fn a_stamp_that_is_cut_or_changed_is_not_read() {
        let mut packet = blank(Traffic::builder());
        STAMP.write(&mut packet);
        assert_eq!(packet.len(), 60);
        for len in 0..packet.len() {
            assert_eq!(Stamp::read(&packet[..len]), None);
        }
        for bit in 42 * 8..60 * 8 {
            let mut changed = packet.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Stamp::read(&changed), None);
        }
    }
}
