//! Datagrams through the kernel sockets, with their control messages.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;

use libc::{IPPROTO_IP, IPPROTO_IPV6};
use nix::errno::Errno;

use super::sockets::Kernel;
use crate::net::udp::addressing::{Arrival, Departure};
use crate::net::udp::settings::Settings;
use crate::sys::messages::{self, Controls, Incoming, MOST_MESSAGES, Outgoing};

const UDP_SEGMENT: i32 = 103;

impl Kernel {
    /// Writes how a datagram came that the socket with this index has received.
    #[inline]
    pub(super) fn describe(&self, index: usize, message: &Incoming<'_>, arrival: &mut Arrival) {
        let source = message.source;
        let port = self.first_port + index as u16;
        arrival.source = source;
        arrival.destination = (source.ip(), port).into();
        arrival.is_of_range = self.sockets.len() > 1;
        for (level, name, value) in message.controls() {
            let number = || value.first_chunk().map_or(0, |&bytes| i32::from_ne_bytes(bytes)) as u8;
            match (level, name) {
                (IPPROTO_IP, libc::IP_PKTINFO) => {
                    // `struct in_pktinfo` has the interface, the host's own address and the destination.
                    let &[_, own, to] = value.as_chunks::<4>().0 else { continue };
                    let address = Ipv4Addr::from(to);
                    let address = if source.is_ipv4() {
                        address.into()
                    } else {
                        address.to_ipv6_mapped().into()
                    };
                    arrival.destination.set_ip(address);
                    // They differ for a broadcast or a group. The host's own is 0 for a datagram that came
                    // before the option was set.
                    arrival.to_group |= own != to;
                }
                (IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    let Some(&to) = value.first_chunk::<16>() else { continue };
                    arrival.destination.set_ip(Ipv6Addr::from(to).into());
                    arrival.to_group |= Ipv6Addr::from(to).is_multicast();
                }
                (IPPROTO_IP, libc::IP_TOS) => {
                    arrival.set_class(value.first().copied().unwrap_or(0))
                }
                (IPPROTO_IPV6, libc::IPV6_TCLASS) => arrival.set_class(number()),
                (IPPROTO_IP, libc::IP_TTL) | (IPPROTO_IPV6, libc::IPV6_HOPLIMIT) => {
                    arrival.ttl = number()
                }
                _ => {}
            }
        }
    }

    /// Sends datagrams from the front with one system call, and says how many and their bytes. It fails only if
    /// the first cannot be sent. With a `segment`, the kernel cuts each payload into datagrams that long.
    #[inline]
    pub(crate) fn send<'a>(
        &self,
        settings: &Settings,
        count: usize,
        datagram: impl Fn(usize) -> (Departure, &'a [u8]),
        segment: Option<u16>,
    ) -> io::Result<(usize, usize)> {
        let (first, payload) = datagram(0);
        let port = first.fields.source_port;
        let index = port.map_or(0, |port| port.wrapping_sub(self.first_port));
        let socket = self.sockets.get(usize::from(index)).ok_or(Errno::EADDRNOTAVAIL)?;
        let message = outgoing(settings, &first, payload, segment)?;
        if count == 1 {
            messages::send_one(socket.as_fd(), &message)?;
            return Ok((1, payload.len()));
        }
        // A datagram for another port, or one that cannot be sent, is left to be the first of the next call.
        let rest = (1..count.min(MOST_MESSAGES)).map_while(|index| {
            let (departure, payload) = datagram(index);
            if departure.fields.source_port != port {
                return None;
            }
            outgoing(settings, &departure, payload, segment).ok()
        });
        Ok(messages::send_many(socket.as_fd(), [message].into_iter().chain(rest))?)
    }
}

#[inline(always)]
fn outgoing<'a>(
    settings: &Settings,
    departure: &Departure,
    payload: &'a [u8],
    segment: Option<u16>,
) -> nix::Result<Outgoing<'a>> {
    let Departure { address, fields, is_to_peer, .. } = *departure;
    let is_ipv4 = address.canonical().is_ipv4();
    let mut controls = Controls::default();
    match fields.source() {
        Some(source) if source.is_ipv4() != is_ipv4 => return Err(Errno::EINVAL),
        Some(source) => controls.add_source(source),
        None => {}
    }
    let (level, class_name, ttl_name, socket_class) = match is_ipv4 {
        true => (IPPROTO_IP, libc::IP_TOS, libc::IP_TTL, settings.class[0]),
        false => (IPPROTO_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT, settings.class[1]),
    };
    let class = fields.class(socket_class);
    if class != socket_class {
        controls.add(level, class_name, &i32::from(class).to_ne_bytes());
    }
    if let Some(ttl) = fields.ttl {
        controls.add(level, ttl_name, &i32::from(ttl).to_ne_bytes());
    }
    if let Some(len) = segment {
        controls.add(libc::IPPROTO_UDP, UDP_SEGMENT, &len.to_ne_bytes());
    }
    let to = if is_to_peer { None } else { Some(departure.destination().into()) };
    Ok(Outgoing { payload, to, controls })
}
