//! QUIC connection ids that name the socket and the process which issued them.
//!
//! An id is a random nonce, its owner under a mask, and a tag. The mask is SipHash of the nonce, and the tag is SipHash
//! of both. Only the server's processes have the two keys. So to anyone else an id is random bytes, and two ids of
//! one connection have nothing in common.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{array, io};

use siphasher::sip::SipHasher24;

use crate::ipc::generations::Secret;
use crate::sys::random;

const NONCE_LEN: usize = 7;
/// The generation, and two bytes for the socket.
const OWNER_LEN: usize = 3;
/// It tells our ids from the ones that clients make up for their first packets, and from altered ones.
const TAG_LEN: usize = 2;
const TAGGED_LEN: usize = NONCE_LEN + OWNER_LEN;
pub(in crate::net) const CONNECTION_ID_LEN: usize = TAGGED_LEN + TAG_LEN;
const LONG_HEADER: u8 = 0x80;
/// RFC 9000, section 10.3.
const SHORTEST_RESET: usize = 21;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Owner {
    pub(super) generation: u8,
    pub(super) socket: u16,
}

/// It has keys, and so no `Debug`.
pub(super) struct ConnectionIds {
    masks: SipHasher24,
    tags: SipHasher24,
    /// Turns a count into nonces, with a key of this process alone.
    nonces: SipHasher24,
    issued: AtomicU64,
}

/// A packet's destination connection id, if that may be one of ours. The layout is that of RFC 8999, which
/// holds for every version of QUIC.
#[inline]
pub(super) fn destination_of(packet: &[u8]) -> Option<&[u8; CONNECTION_ID_LEN]> {
    match packet {
        [first, rest @ ..] if first & LONG_HEADER == 0 => rest.first_chunk(),
        [_, _, _, _, _, len, rest @ ..] if usize::from(*len) == CONNECTION_ID_LEN => {
            rest.first_chunk()
        }
        _ => None,
    }
}

/// For a packet that has none of our ids. A peer's stateless reset has random bytes in that place.
pub(super) fn may_be_reset(packet: &[u8]) -> bool {
    packet.len() >= SHORTEST_RESET && packet[0] & LONG_HEADER == 0
}

impl ConnectionIds {
    pub(super) fn new(secret: &Secret) -> io::Result<Self> {
        let (keys, _) = secret.0.as_chunks();
        Ok(Self {
            masks: SipHasher24::new_with_key(&keys[0]),
            tags: SipHasher24::new_with_key(&keys[1]),
            nonces: SipHasher24::new_with_key(&random::bytes()?),
            issued: AtomicU64::new(0),
        })
    }

    pub(super) fn issue(&self, owner: Owner) -> [u8; CONNECTION_ID_LEN] {
        let count = self.issued.fetch_add(1, Relaxed);
        let nonce = &self.nonces.hash(&count.to_le_bytes()).to_le_bytes()[..NONCE_LEN];
        let [low, high] = owner.socket.to_le_bytes();
        let mut id = [0; CONNECTION_ID_LEN];
        id[..NONCE_LEN].copy_from_slice(nonce);
        id[NONCE_LEN..TAGGED_LEN].copy_from_slice(&self.mask(nonce, [owner.generation, low, high]));
        let tag = self.tag(&id);
        id[TAGGED_LEN..].copy_from_slice(&tag);
        id
    }

    /// `None` for all but one in 65,536 of the ids that no generation has issued.
    #[inline]
    pub(super) fn owner_of(&self, id: &[u8; CONNECTION_ID_LEN]) -> Option<Owner> {
        let &[ref nonce @ .., first, second, third, tag_low, tag_high] = id;
        if [tag_low, tag_high] != self.tag(id) {
            return None;
        }
        let [generation, low, high] = self.mask(nonce, [first, second, third]);
        Some(Owner { generation, socket: u16::from_le_bytes([low, high]) })
    }

    /// It also takes the mask off.
    #[inline]
    fn mask(&self, nonce: &[u8], owner: [u8; OWNER_LEN]) -> [u8; OWNER_LEN] {
        let mask = self.masks.hash(nonce).to_le_bytes();
        array::from_fn(|index| owner[index] ^ mask[index])
    }

    #[inline]
    fn tag(&self, id: &[u8; CONNECTION_ID_LEN]) -> [u8; TAG_LEN] {
        (self.tags.hash(&id[..TAGGED_LEN]) as u16).to_le_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWNER: Owner = Owner { generation: 200, socket: 1000 };

    fn ids(byte: u8) -> ConnectionIds {
        ConnectionIds::new(&Secret(array::from_fn(|index| byte + index as u8))).unwrap()
    }

    #[test]
    fn another_process_reads_an_id_only_with_the_secret() {
        let issuing = ids(1);
        let mut read_by_stranger = 0;
        for _ in 0..1000 {
            let id = issuing.issue(OWNER);
            assert_eq!(ids(1).owner_of(&id), Some(OWNER));
            read_by_stranger += u32::from(ids(2).owner_of(&id).is_some());
        }
        assert!(read_by_stranger < 5, "{read_by_stranger}");
    }

    /// A later release must read the ids of this one, or its take-over would reset every connection.
    #[test]
    fn the_format_stays() {
        let id = [1, 2, 3, 4, 5, 6, 7, 211, 95, 58, 107, 209];
        assert_eq!(ids(1).owner_of(&id), Some(OWNER));
        for bit in 0..8 * CONNECTION_ID_LEN {
            let mut altered = id;
            altered[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(ids(1).owner_of(&altered), None);
        }
    }

    #[test]
    fn no_bit_is_the_same_in_the_ids_of_one_socket_more_often_than_by_chance() {
        const COUNT: u32 = 20_000;
        let ids = ids(1);
        let mut previous = ids.issue(OWNER);
        let mut changes = [0_u32; 8 * CONNECTION_ID_LEN];
        for _ in 0..COUNT {
            let id = ids.issue(OWNER);
            for (bit, count) in changes.iter_mut().enumerate() {
                *count += u32::from((id[bit / 8] ^ previous[bit / 8]) >> (bit % 8) & 1);
            }
            previous = id;
        }
        // That is seven standard deviations.
        assert!(changes.iter().all(|count| count.abs_diff(COUNT / 2) < 500), "{changes:?}");
    }

    #[test]
    fn the_id_is_found_in_both_forms_of_header_and_in_no_packet_that_is_cut_short() {
        let id = ids(1).issue(OWNER);
        let short = [&[0x40][..], &id].concat();
        let long = [&[0xc0, 0, 0, 0, 1, 12][..], &id].concat();
        for packet in [&short, &long] {
            assert_eq!(destination_of(packet), Some(&id));
            for len in 0..packet.len() {
                assert_eq!(destination_of(&packet[..len]), None);
            }
        }
        let longer_id = [&[0xc0, 0, 0, 0, 1, 13][..], &id, &[0]].concat();
        assert_eq!(destination_of(&longer_id), None);
    }
}
