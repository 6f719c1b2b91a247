//! The options of a socket.

use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;

use libc::{IPPROTO_IP, IPPROTO_IPV6};
use nix::sys::socket::{getsockopt, setsockopt, sockopt};

use super::base::Udp;
use crate::net::udp::settings::Ttl;
use crate::net::udp::waiting::Waiting;
use crate::sys::xsk;

/// Whether datagrams have Don't Fragment set, and what becomes of one that is too long. These are the
/// values of `IP_MTU_DISCOVER` in `ip(7)`.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum MtuDiscovery {
    /// It is clear, and a datagram over the path's MTU is fragmented.
    Dont,
    /// It is set unless the route's MTU is locked, and a datagram over the path's MTU is fragmented.
    /// The usual default.
    Want,
    /// It is set, and a datagram over the path's MTU is refused.
    Do,
    /// It is set, and only a datagram over the interface's MTU is refused.
    Probe,
    /// It is clear, and a datagram over the interface's MTU is refused.
    Interface,
    /// It is clear, and only a datagram over the interface's MTU is fragmented. DNS servers use this
    /// against forged ICMP messages.
    Omit,
}

/// Each holds on both paths, for every port and for all the sockets of one
/// [`bind_each_queue`](crate::net::UdpBuilder::bind_each_queue). They fail as on an ordinary socket.
/// Set any others through [`AsFd`].
#[allow(clippy::missing_errors_doc, reason = "the block says it for all")]
impl<W: Waiting> Udp<W> {
    fn kernel(&self) -> &UdpSocket {
        self.endpoint.kernel.first()
    }

    fn set(&self, change: impl Fn(&UdpSocket) -> io::Result<()>) -> io::Result<()> {
        self.endpoint.change(|socket, _| change(socket))
    }

    fn number(&self, level: i32, name: i32) -> io::Result<u32> {
        Ok(xsk::get(self.kernel().as_fd(), level, name)?)
    }

    fn set_number(&self, level: i32, name: i32, value: u32) -> io::Result<()> {
        self.set(|socket| Ok(xsk::set_u32(socket.as_fd(), level, name, value)?))
    }

    /// Of an option that IPv4 and IPv6 each have, that of the socket's own family.
    fn number_of(&self, [v4, v6]: [i32; 2]) -> io::Result<u32> {
        if self.local_addr()?.is_ipv4() {
            self.number(IPPROTO_IP, v4)
        } else {
            self.number(IPPROTO_IPV6, v6)
        }
    }

    /// The TTL or hop limit of datagrams that have none [of their own](crate::net::Departure::ttl).
    pub fn ttl(&self) -> io::Result<u32> {
        self.number_of([libc::IP_TTL, libc::IPV6_UNICAST_HOPS])
    }

    /// Sets the [`ttl`](Self::ttl), from 1 to 255, for IPv4 and IPv6 alike.
    pub fn set_ttl(&self, hops: u32) -> io::Result<()> {
        self.endpoint.change(|socket, settings| {
            set_both(socket, [libc::IP_TTL, libc::IPV6_UNICAST_HOPS], hops)?;
            settings.ttl = [hops.try_into().map_or(Ttl::OfRoute, Ttl::Own); 2];
            Ok(())
        })
    }

    /// The DSCP of datagrams that have none [of their own](crate::net::Departure::dscp).
    pub fn dscp(&self) -> io::Result<u8> {
        self.number_of([libc::IP_TOS, libc::IPV6_TCLASS]).map(|class| class as u8 >> 2)
    }

    /// Sets the [`dscp`](Self::dscp), from 0 to 63, for IPv4 and IPv6 alike. It clears the socket's ECN
    /// bits.
    pub fn set_dscp(&self, dscp: u8) -> io::Result<()> {
        if dscp > 63 {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a DSCP is from 0 to 63"));
        }
        self.set(|socket| set_both(socket, [libc::IP_TOS, libc::IPV6_TCLASS], u32::from(dscp) << 2))
    }

    /// `IP_TOS`: the DSCP and the ECN bits, for IPv4.
    pub fn tos_v4(&self) -> io::Result<u32> {
        self.number(IPPROTO_IP, libc::IP_TOS)
    }

    /// Sets [`tos_v4`](Self::tos_v4).
    pub fn set_tos_v4(&self, tos: u32) -> io::Result<()> {
        self.set_number(IPPROTO_IP, libc::IP_TOS, tos)
    }

    /// `IPV6_TCLASS`: the DSCP and the ECN bits, for IPv6.
    pub fn tclass_v6(&self) -> io::Result<u32> {
        self.number(IPPROTO_IPV6, libc::IPV6_TCLASS)
    }

    /// Sets [`tclass_v6`](Self::tclass_v6).
    pub fn set_tclass_v6(&self, class: u32) -> io::Result<()> {
        self.set_number(IPPROTO_IPV6, libc::IPV6_TCLASS, class)
    }

    /// Whether datagrams have Don't Fragment set, and what becomes of one that is too long.
    pub fn mtu_discovery(&self) -> io::Result<MtuDiscovery> {
        use MtuDiscovery::*;
        let value = self.number_of([libc::IP_MTU_DISCOVER, libc::IPV6_MTU_DISCOVER])? as usize;
        let known = [Dont, Want, Do, Probe, Interface, Omit].get(value).copied();
        known.ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    /// Sets [`mtu_discovery`](Self::mtu_discovery), for IPv4 and IPv6 alike.
    pub fn set_mtu_discovery(&self, value: MtuDiscovery) -> io::Result<()> {
        self.set(|it| set_both(it, [libc::IP_MTU_DISCOVER, libc::IPV6_MTU_DISCOVER], value as u32))
    }

    /// Whether it is an IPv6 socket that [leaves IPv4 alone](crate::net::UdpBuilder::only_v6).
    pub fn only_v6(&self) -> io::Result<bool> {
        Ok(self.local_addr()?.is_ipv6() && self.number(IPPROTO_IPV6, libc::IPV6_V6ONLY)? != 0)
    }

    /// `SO_BINDTODEVICE`: the name of the one interface that it uses, if it has one.
    pub fn device(&self) -> io::Result<Option<Vec<u8>>> {
        let name = getsockopt(self.kernel(), sockopt::BindToDevice)?;
        Ok(Some(name.into_encoded_bytes()).filter(|name| !name.is_empty()))
    }

    /// Sets or clears the [`device`](Self::device).
    pub fn bind_device(&self, interface: Option<&[u8]>) -> io::Result<()> {
        let name = OsString::from_vec(interface.unwrap_or_default().to_vec());
        self.set(|it| Ok(setsockopt(it, sockopt::BindToDevice, &name)?))
    }

    /// `SO_BROADCAST`: whether it may send to a broadcast address.
    pub fn broadcast(&self) -> io::Result<bool> {
        self.kernel().broadcast()
    }

    /// Sets [`broadcast`](Self::broadcast).
    pub fn set_broadcast(&self, on: bool) -> io::Result<()> {
        self.set(|socket| socket.set_broadcast(on))
    }

    /// `IP_MULTICAST_LOOP`: whether this host hears what it sends to a group.
    pub fn multicast_loop_v4(&self) -> io::Result<bool> {
        self.kernel().multicast_loop_v4()
    }

    /// Sets [`multicast_loop_v4`](Self::multicast_loop_v4).
    pub fn set_multicast_loop_v4(&self, on: bool) -> io::Result<()> {
        self.set(|socket| socket.set_multicast_loop_v4(on))
    }

    /// `IPV6_MULTICAST_LOOP`: whether this host hears what it sends to a group.
    pub fn multicast_loop_v6(&self) -> io::Result<bool> {
        self.kernel().multicast_loop_v6()
    }

    /// Sets [`multicast_loop_v6`](Self::multicast_loop_v6).
    pub fn set_multicast_loop_v6(&self, on: bool) -> io::Result<()> {
        self.set(|socket| socket.set_multicast_loop_v6(on))
    }

    /// `IP_MULTICAST_TTL`: the TTL of datagrams to a group.
    pub fn multicast_ttl_v4(&self) -> io::Result<u32> {
        self.kernel().multicast_ttl_v4()
    }

    /// Sets [`multicast_ttl_v4`](Self::multicast_ttl_v4).
    pub fn set_multicast_ttl_v4(&self, hops: u32) -> io::Result<()> {
        self.set(|socket| socket.set_multicast_ttl_v4(hops))
    }

    /// Joins `group` on the interface that has this address.
    pub fn join_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.set(|socket| socket.join_multicast_v4(&group, &interface))
    }

    /// Undoes [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.set(|socket| socket.leave_multicast_v4(&group, &interface))
    }

    /// Joins `group` on the interface with this index.
    pub fn join_multicast_v6(&self, group: &Ipv6Addr, interface: u32) -> io::Result<()> {
        self.set(|socket| socket.join_multicast_v6(group, interface))
    }

    /// Undoes [`join_multicast_v6`](Self::join_multicast_v6).
    pub fn leave_multicast_v6(&self, group: &Ipv6Addr, interface: u32) -> io::Result<()> {
        self.set(|socket| socket.leave_multicast_v6(group, interface))
    }

    /// `SO_ERROR`: takes the error that the next call would otherwise give, such as one from ICMP.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        let kept = self.receiver()?.sources.error.take();
        let mut errors = self.endpoint.kernel.sockets.iter().map(UdpSocket::take_error);
        kept.map(Ok).or_else(|| errors.find_map(Result::transpose)).transpose()
    }
}

/// An IPv6 socket has the option of IPv4 too, for its IPv4 traffic.
fn set_both(socket: &UdpSocket, [v4, v6]: [i32; 2], value: u32) -> io::Result<()> {
    xsk::set_u32(socket.as_fd(), IPPROTO_IP, v4, value)?;
    if socket.local_addr()?.is_ipv6() {
        xsk::set_u32(socket.as_fd(), IPPROTO_IPV6, v6, value)?;
    }
    Ok(())
}
