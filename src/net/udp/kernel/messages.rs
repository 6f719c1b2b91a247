//! Datagrams through the kernel sockets, with their control messages.

use std::io::{self, IoSliceMut};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg};

use super::sockets::Kernel;
use crate::net::udp::addressing::{Arrival, Departure};
use crate::sys::control::{self, Controls};

const UDP_SEGMENT: i32 = 103;

impl Kernel {
    pub(super) fn recv(&self, index: u16, buffer: &mut [u8]) -> io::Result<(usize, Arrival)> {
        /// Room for control messages, aligned as `struct cmsghdr` must be. The user may have asked for
        /// more of them.
        #[repr(align(8))]
        struct Control([u8; 512]);
        let mut parts = [IoSliceMut::new(buffer)];
        let mut control = Control([0; 512]);
        let fd = self.sockets[usize::from(index)].as_raw_fd();
        let flags = MsgFlags::MSG_DONTWAIT;
        let message = recvmsg::<SockaddrStorage>(fd, &mut parts, Some(&mut control.0), flags)?;
        let source = message.address.and_then(|address| {
            let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
            v4.or(address.as_sockaddr_in6().map(|&v6| v6.into()))
        });
        let source = source.ok_or(io::ErrorKind::InvalidData)?;
        let mut arrival = Arrival::new(source, (source.ip(), self.first_port + index).into(), 0, 0);
        arrival.is_of_range = self.sockets.len() > 1;
        for control in message.cmsgs().into_iter().flatten() {
            match control {
                ControlMessageOwned::Ipv4PacketInfo(info) => {
                    let to = Ipv4Addr::from(info.ipi_addr.s_addr.to_ne_bytes());
                    arrival.destination.set_ip(if source.is_ipv4() {
                        to.into()
                    } else {
                        to.to_ipv6_mapped().into()
                    });
                    // `ipi_spec_dst` is the host's own address, so they differ for a broadcast or a
                    // group. It is 0 for a datagram that came before the option was set.
                    arrival.to_group |= info.ipi_addr.s_addr != info.ipi_spec_dst.s_addr;
                }
                ControlMessageOwned::Ipv6PacketInfo(info) => {
                    arrival.destination.set_ip(Ipv6Addr::from(info.ipi6_addr.s6_addr).into());
                    arrival.to_group |= arrival.destination.ip().is_multicast();
                }
                ControlMessageOwned::Ipv4Tos(class) => arrival.set_class(class),
                ControlMessageOwned::Ipv6TClass(class) => arrival.set_class(class as u8),
                ControlMessageOwned::Ipv4Ttl(hops) | ControlMessageOwned::Ipv6HopLimit(hops) => {
                    arrival.ttl = hops as u8
                }
                _ => {}
            }
        }
        Ok((message.bytes, arrival))
    }

    /// `class` is the socket's own. With a `segment`, the kernel cuts `payload` into datagrams that long.
    pub(crate) fn send(
        &self,
        departure: &Departure,
        class: [u8; 2],
        payload: &[u8],
        segment: Option<u16>,
    ) -> io::Result<()> {
        let index = departure.source_port.map_or(0, |port| port.wrapping_sub(self.first_port));
        let socket = self.sockets.get(usize::from(index)).ok_or(Errno::EADDRNOTAVAIL)?;
        let is_ipv4 = departure.destination.ip().to_canonical().is_ipv4();
        let mut controls = Controls::default();
        match departure.source.map(|source| source.to_canonical()) {
            Some(source) if source.is_unspecified() => {}
            Some(source) if source.is_ipv4() != is_ipv4 => return Err(Errno::EINVAL.into()),
            Some(source) => controls.add_source(source),
            None => {}
        }
        let (level, class_name, ttl_name) = match is_ipv4 {
            true => (libc::IPPROTO_IP, libc::IP_TOS, libc::IP_TTL),
            false => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT),
        };
        let socket_class = if is_ipv4 { class[0] } else { class[1] };
        let class = departure.class(socket_class);
        if class != socket_class {
            controls.add(level, class_name, &i32::from(class).to_ne_bytes());
        }
        if let Some(ttl) = departure.ttl {
            controls.add(level, ttl_name, &i32::from(ttl).to_ne_bytes());
        }
        if let Some(len) = segment {
            controls.add(libc::IPPROTO_UDP, UDP_SEGMENT, &len.to_ne_bytes());
        }
        let to = if departure.is_to_peer { None } else { Some(departure.destination) };
        Ok(control::send(socket.as_fd(), payload, to, &controls)?)
    }
}
