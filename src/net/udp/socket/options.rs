//! The options of a socket.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::AsFd;

use libc::{IPPROTO_IP, IPPROTO_IPV6};
use socket2::SockRef;

use super::base::Udp;
use crate::net::udp::settings::Ttl;
use crate::sys::sock;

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
impl<W> Udp<W> {
    fn kernel(&self) -> &UdpSocket {
        self.handle.kernel.first()
    }

    fn options(&self) -> SockRef<'_> {
        SockRef::from(self.kernel())
    }

    /// Runs `change` on each kernel socket, and has the fast path follow.
    fn set(&self, change: impl Fn(SockRef<'_>) -> io::Result<()>) -> io::Result<()> {
        self.handle.endpoint.change(|socket, _| change(SockRef::from(socket)))
    }

    fn is_ipv6(&self) -> io::Result<bool> {
        Ok(self.local_addr()?.is_ipv6())
    }

    /// The TTL or hop limit of datagrams that have none [of their own](crate::net::Departure::ttl).
    pub fn ttl(&self) -> io::Result<u32> {
        if self.is_ipv6()? { self.options().unicast_hops_v6() } else { self.options().ttl_v4() }
    }

    /// Sets the [`ttl`](Self::ttl), from 1 to 255, for IPv4 and IPv6 alike.
    pub fn set_ttl(&self, hops: u32) -> io::Result<()> {
        self.handle.endpoint.change(|socket, settings| {
            let socket = SockRef::from(socket);
            // An IPv6 socket has the options of IPv4 too, for its IPv4 traffic.
            socket.set_ttl_v4(hops)?;
            if socket.local_addr()?.is_ipv6() {
                socket.set_unicast_hops_v6(hops)?;
            }
            settings.ttl = [hops.try_into().map_or(Ttl::OfRoute, Ttl::Own); 2];
            Ok(())
        })
    }

    /// The DSCP of datagrams that have none [of their own](crate::net::Departure::dscp).
    pub fn dscp(&self) -> io::Result<u8> {
        let class = if self.is_ipv6()? { self.tclass_v6()? } else { self.tos_v4()? };
        Ok(class as u8 >> 2)
    }

    /// Sets the [`dscp`](Self::dscp), from 0 to 63, for IPv4 and IPv6 alike. It clears the socket's ECN
    /// bits.
    pub fn set_dscp(&self, dscp: u8) -> io::Result<()> {
        if dscp > 63 {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a DSCP is from 0 to 63"));
        }
        let class = u32::from(dscp) << 2;
        self.set(|socket| {
            socket.set_tos_v4(class)?;
            if socket.local_addr()?.is_ipv6() {
                socket.set_tclass_v6(class)?;
            }
            Ok(())
        })
    }

    /// `IP_TOS`: the DSCP and the ECN bits, for IPv4.
    pub fn tos_v4(&self) -> io::Result<u32> {
        self.options().tos_v4()
    }

    /// Sets [`tos_v4`](Self::tos_v4).
    pub fn set_tos_v4(&self, tos: u32) -> io::Result<()> {
        self.set(|socket| socket.set_tos_v4(tos))
    }

    /// `IPV6_TCLASS`: the DSCP and the ECN bits, for IPv6.
    pub fn tclass_v6(&self) -> io::Result<u32> {
        self.options().tclass_v6()
    }

    /// Sets [`tclass_v6`](Self::tclass_v6).
    pub fn set_tclass_v6(&self, class: u32) -> io::Result<()> {
        self.set(|socket| socket.set_tclass_v6(class))
    }

    /// Whether datagrams have Don't Fragment set, and what becomes of one that is too long.
    pub fn mtu_discovery(&self) -> io::Result<MtuDiscovery> {
        use MtuDiscovery::*;
        let fd = self.kernel().as_fd();
        let value: u32 = if self.is_ipv6()? {
            sock::option(fd, IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER)?
        } else {
            sock::option(fd, IPPROTO_IP, libc::IP_MTU_DISCOVER)?
        };
        let known = [Dont, Want, Do, Probe, Interface, Omit].get(value as usize).copied();
        known.ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    /// Sets [`mtu_discovery`](Self::mtu_discovery), for IPv4 and IPv6 alike.
    pub fn set_mtu_discovery(&self, value: MtuDiscovery) -> io::Result<()> {
        let value = value as u32;
        self.set(|socket| {
            sock::set_option(socket.as_fd(), IPPROTO_IP, libc::IP_MTU_DISCOVER, value)?;
            if socket.local_addr()?.is_ipv6() {
                sock::set_option(socket.as_fd(), IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, value)?;
            }
            Ok(())
        })
    }

    /// Whether it is an IPv6 socket that [leaves IPv4 alone](crate::net::UdpBuilder::only_v6).
    pub fn only_v6(&self) -> io::Result<bool> {
        Ok(self.is_ipv6()? && self.options().only_v6()?)
    }

    /// `SO_BINDTODEVICE`: the name of the one interface that it uses, if it has one.
    pub fn device(&self) -> io::Result<Option<Vec<u8>>> {
        self.options().device()
    }

    /// Sets or clears the [`device`](Self::device).
    pub fn bind_device(&self, interface: Option<&[u8]>) -> io::Result<()> {
        self.set(|socket| socket.bind_device(interface))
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
        self.handle.endpoint.catch_up()?;
        let kept = self.handle.socket.inbox.lock().error.take();
        if kept.is_some() {
            return Ok(kept);
        }
        for socket in &self.handle.kernel.sockets {
            if let Some(error) = socket.take_error()? {
                return Ok(Some(error));
            }
        }
        Ok(None)
    }
}
