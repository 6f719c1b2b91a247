//! The Internet checksum (RFC 1071).

use std::net::IpAddr;

use crate::simd;

/// A running one's-complement sum. Words are added in the machine's byte order, which needs no
/// swapping and yields the same two bytes (RFC 1071, section 2). Carries gather in the upper half.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Checksum(u64);

impl Checksum {
    /// The sum of a TCP or UDP pseudo-header. `addresses` has the source and then the destination.
    #[inline(always)]
    pub(crate) fn pseudo_header(addresses: &[u8], protocol: u8, len: usize) -> Self {
        Self::default().add(addresses).add_number(protocol.into()).add_number(len as u16)
    }

    /// Like [`pseudo_header`](Self::pseudo_header), from the addresses themselves.
    #[inline]
    pub(crate) fn between(addresses: [IpAddr; 2], protocol: u8, len: usize) -> Self {
        let mut sum = Self::pseudo_header(&[], protocol, len);
        for address in addresses {
            sum = match address {
                IpAddr::V4(v4) => sum.add(&v4.octets()),
                IpAddr::V6(v6) => sum.add(&v6.octets()),
            };
        }
        sum
    }

    /// Adds `bytes`, which must start at an even offset of the summed data.
    #[inline(always)]
    pub(crate) fn add(self, bytes: &[u8]) -> Self {
        let (words, rest) = bytes.as_chunks::<4>();
        let (pairs, rest) = rest.as_chunks::<2>();
        let pair = pairs.first().map_or(0, |&pair| u16::from_ne_bytes(pair));
        let last = rest.first().map_or(0, |&byte| u16::from_ne_bytes([byte, 0]));
        Self(self.0 + simd::sum(words) + u64::from(pair) + u64::from(last))
    }

    /// Adds `bytes`, which start at `offset` of the summed data, be it even or odd.
    pub(crate) fn add_at(self, offset: usize, bytes: &[u8]) -> Self {
        let [first, second] = Self::default().add(bytes).folded();
        // At an odd offset each byte falls in the other half of its word, and so does their sum.
        let word = if offset.is_multiple_of(2) { [first, second] } else { [second, first] };
        self.add(&word)
    }

    /// Adds a 16-bit field of a header.
    #[inline]
    pub(crate) fn add_number(self, number: u16) -> Self {
        Self(self.0 + u64::from(number.to_be()))
    }

    /// The sum itself, as a checksum field holds it before a NIC completes it.
    #[inline]
    pub(crate) fn folded(self) -> [u8; 2] {
        // From 64 bits to 32, and then to 16. Each carry goes back in at the bottom.
        let (half, carry) = (self.0 as u32).overflowing_add((self.0 >> 32) as u32);
        let half = half + u32::from(carry);
        let (quarter, carry) = (half as u16).overflowing_add((half >> 16) as u16);
        (quarter + u16::from(carry)).to_ne_bytes()
    }

    /// The checksum field, if it was summed as zero.
    #[inline]
    pub(crate) fn finish(self) -> [u8; 2] {
        (!u16::from_ne_bytes(self.folded())).to_ne_bytes()
    }

    /// Like [`finish`](Self::finish), with all ones in place of zero, which in UDP means no checksum.
    #[inline]
    pub(crate) fn finish_nonzero(self) -> [u8; 2] {
        if self.is_valid() { [0xff; 2] } else { self.finish() }
    }

    /// Whether what was summed, with its checksum field, is intact.
    #[inline]
    pub(crate) fn is_valid(self) -> bool {
        self.folded() == [0xff; 2]
    }
}

#[cfg(test)]
mod tests {
    use etherparse::checksum::Sum16BitWords;

    use super::Checksum;

    #[test]
    fn pieces_cut_anywhere_sum_as_etherparse_sums_the_whole() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut bytes = vec![rng.choice([0, 0xff]).unwrap(); rng.usize(..300)];
            if rng.bool() {
                rng.fill(&mut bytes);
            }
            let mut sum = Checksum::default();
            let mut offset = 0;
            while offset < bytes.len() {
                let end = rng.usize(offset..=bytes.len());
                sum = sum.add_at(offset, &bytes[offset..end]);
                offset = end;
            }
            let whole = Sum16BitWords::new().add_slice(&bytes);
            assert_eq!(sum.finish_nonzero(), whole.to_ones_complement_with_no_zero().to_ne_bytes());
        }
    }
}
