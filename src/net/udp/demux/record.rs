//! A datagram and its arrival as bytes, for forwarding to an older process.
//!
//! The layout is part of the protocol between processes. Numbers are little-endian.
//!
//! | Bytes | Field |
//! |---|---|
//! | 16, 2 | the source's address, with IPv4 mapped, and its port |
//! | 16, 2 | the same for the destination |
//! | 4 | the source's scope |
//! | 1, 1, 1 | the traffic class, the TTL, and flags |
//! | 2, any | the payload's length, and the payload |

use std::net::{SocketAddr, SocketAddrV6};

use crate::net::udp::addressing::{Arrival, Mapped};

pub(super) const HEADER_LEN: usize = 45;
const IS_IPV4: u8 = 1;
const TO_GROUP: u8 = 2;
const IS_OF_RANGE: u8 = 4;

pub(super) fn append(bytes: &mut Vec<u8>, payload: &[u8], arrival: &Arrival) {
    for address in [arrival.source, arrival.destination] {
        bytes.extend(Mapped::of(address.ip()).0.to_be_bytes());
        bytes.extend(address.port().to_le_bytes());
    }
    let (scope, mut flags) = match arrival.source {
        SocketAddr::V4(_) => (0, IS_IPV4),
        SocketAddr::V6(source) => (source.scope_id(), 0),
    };
    if arrival.to_group {
        flags |= TO_GROUP;
    }
    if arrival.is_of_range {
        flags |= IS_OF_RANGE;
    }
    bytes.extend(scope.to_le_bytes());
    bytes.extend([arrival.dscp << 2 | arrival.ecn as u8, arrival.ttl, flags]);
    bytes.extend((payload.len() as u16).to_le_bytes());
    bytes.extend_from_slice(payload);
}

/// Takes the first record off `bytes`. `None` if no whole one is left.
pub(super) fn take<'a>(bytes: &mut &'a [u8]) -> Option<(&'a [u8], Arrival)> {
    let source = take_address(bytes)?;
    let destination = take_address(bytes)?;
    let scope = u32::from_le_bytes(take_array(bytes)?);
    let [class, ttl, flags] = take_array(bytes)?;
    let len = u16::from_le_bytes(take_array(bytes)?);
    let payload = bytes.split_off(..len.into())?;

    let in_family = |(address, port): (Mapped, u16), scope| -> SocketAddr {
        if flags & IS_IPV4 == 0 {
            SocketAddrV6::new(address.ipv6(), port, 0, scope).into()
        } else {
            (address.ipv4(), port).into()
        }
    };
    let mut arrival = Arrival {
        source: in_family(source, scope),
        destination: in_family(destination, 0),
        ttl,
        to_group: flags & TO_GROUP != 0,
        is_of_range: flags & IS_OF_RANGE != 0,
        ..Arrival::BLANK
    };
    arrival.set_class(class);
    Some((payload, arrival))
}

fn take_address(bytes: &mut &[u8]) -> Option<(Mapped, u16)> {
    let address = u128::from_be_bytes(take_array(bytes)?);
    let port = u16::from_le_bytes(take_array(bytes)?);
    Some((Mapped(address), port))
}

fn take_array<const LEN: usize>(bytes: &mut &[u8]) -> Option<[u8; LEN]> {
    bytes.split_off(..LEN)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_comes_back_and_a_record_that_is_cut_short_gives_nothing() {
        let pairs = [
            ("192.0.2.1:1", "192.0.2.2:65535"),
            ("[::ffff:192.0.2.1]:258", "[::ffff:192.0.2.2]:2"),
            ("[fe80::1%7]:1", "[ff02::1]:2"),
        ];
        for (index, (source, destination)) in pairs.into_iter().enumerate() {
            let mut arrival = Arrival {
                source: source.parse().unwrap(),
                destination: destination.parse().unwrap(),
                ttl: 61,
                to_group: index == 2,
                is_of_range: index == 1,
                ..Arrival::BLANK
            };
            arrival.set_class(0xb9 + index as u8);
            let mut bytes = Vec::new();
            append(&mut bytes, b"payload", &arrival);
            assert_eq!(bytes.len(), HEADER_LEN + 7);
            for len in 0..bytes.len() {
                assert_eq!(take(&mut &bytes[..len]), None);
            }
            append(&mut bytes, b"", &arrival);
            let mut rest = &bytes[..];
            assert_eq!(take(&mut rest), Some((&b"payload"[..], arrival)));
            assert_eq!(take(&mut rest), Some((&b""[..], arrival)));
            assert!(rest.is_empty());
        }
    }
}
