//! Two namespaces joined by a virtual cable.

use std::os::fd::{AsFd, AsRawFd};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkInfo, LinkMessage,
};

use super::link::LINK_WAIT;
use super::{Link, Namespace};
use crate::error::Result;
use crate::retry;

/// A veth pair with each end in a private namespace, up and addressed, as is `lo` there. It touches nothing else on
/// the machine, so tests can run side by side. veth has generic and native mode, but no zero-copy.
///
/// ```no_run
/// use std::net::UdpSocket;
/// use xskit::{Filter, Port, testing::VethPair};
///
/// let veth = VethPair::builder().build()?;
/// let _inside = veth.near().namespace().enter()?;
/// let mut port = Port::builder(veth.near().name(), Filter::udp_port(7777)).open()?;
///
/// let client = veth.far().namespace().run(|| UdpSocket::bind("0.0.0.0:0"))??;
/// client.send_to(b"hello", (veth.near().ipv4(), 7777))?;
/// assert!(port.sockets_mut()[0].recv_one()?.ends_with(b"hello"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct VethPair {
    near: Link,
    far: Link,
}

/// Settings for a [`VethPair`].
#[derive(Clone, Debug)]
#[must_use]
pub struct VethBuilder {
    queues: u32,
    mtu: u32,
    ipv4: bool,
    ipv6: bool,
    unfinished_checksums: bool,
    near_end: Option<(Namespace, String)>,
    far_host: u8,
}

impl VethPair {
    /// Starts from one queue, an MTU of 1500, and IPv4 alone.
    pub fn builder() -> VethBuilder {
        VethBuilder {
            queues: 1,
            mtu: 1500,
            ipv4: true,
            ipv6: false,
            unfinished_checksums: true,
            near_end: None,
            far_host: 2,
        }
    }

    /// The end for the code under test.
    pub fn near(&self) -> &Link {
        &self.near
    }

    /// The end for its peer.
    pub fn far(&self) -> &Link {
        &self.far
    }
}

impl VethBuilder {
    /// The number of queues at each end.
    pub fn queues(mut self, queues: u32) -> Self {
        self.queues = queues;
        self
    }

    /// The MTU of both ends.
    pub fn mtu(mut self, mtu: u32) -> Self {
        self.mtu = mtu;
        self
    }

    /// Whether the ends get IPv4 addresses.
    pub fn ipv4(mut self, on: bool) -> Self {
        self.ipv4 = on;
        self
    }

    /// Whether the ends get IPv6 addresses. The kernel then sends a few packets of its own.
    pub fn ipv6(mut self, on: bool) -> Self {
        self.ipv6 = on;
        self
    }

    /// Whether the kernel leaves its TCP and UDP checksums for a NIC to finish, as on any veth by
    /// default. Switch it off to forward its packets, which the next kernel would otherwise discard.
    pub fn unfinished_checksums(mut self, on: bool) -> Self {
        self.unfinished_checksums = on;
        self
    }

    /// Puts the near end in `namespace` under `name`, so that code under test can have several links.
    pub fn near_end(mut self, namespace: &Namespace, name: &str) -> Self {
        self.near_end = Some((namespace.clone(), name.to_owned()));
        self
    }

    /// The last byte of the far end's addresses. The default is 2, and the near end has 1.
    pub fn far_host(mut self, host: u8) -> Self {
        self.far_host = host;
        self
    }

    /// Makes the namespaces and the pair.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::PermissionDenied`](crate::ErrorKind::PermissionDenied) without root, or what
    /// the kernel says to a bad setting or a missing veth module.
    pub fn build(&self) -> Result<VethPair> {
        let near = match &self.near_end {
            Some((namespace, name)) => Link::planned(namespace.clone(), name, 1),
            None => Link::planned(Namespace::new()?, "near0", 1),
        };
        let far = Link::planned(Namespace::new()?, "far0", self.far_host);
        let mut peer = self.describe(&far);
        peer.attributes.push(LinkAttribute::NetNsFd(far.namespace.as_fd().as_raw_fd()));
        let mut pair = self.describe(&near);
        pair.attributes.push(LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer))),
        ]));
        near.request(RouteNetlinkMessage::NewLink(pair), NLM_F_CREATE | NLM_F_EXCL)?;

        for end in [&near, &far] {
            if !self.ipv6 {
                end.set_ipv6(false)?;
            }
            if !self.unfinished_checksums {
                end.finish_checksums()?;
            }
            Link::planned(end.namespace.clone(), "lo", 0).set_up(true)?;
            end.set_up(true)?;
        }
        for (end, other) in [(&near, &far), (&far, &near)] {
            wait_until_running(end)?;
            if self.ipv4 {
                end.add_address(end.ipv4().into())?;
                end.set_neighbour(other.ipv4().into(), other.mac())?;
            }
            if self.ipv6 {
                end.add_address(end.ipv6().into())?;
                end.set_neighbour(other.ipv6().into(), other.mac())?;
            }
        }
        Ok(VethPair { near, far })
    }

    fn describe(&self, end: &Link) -> LinkMessage {
        let mut message = end.message();
        message.attributes.extend([
            LinkAttribute::Address(end.mac().to_vec()),
            LinkAttribute::Mtu(self.mtu),
            LinkAttribute::NumRxQueues(self.queues),
            LinkAttribute::NumTxQueues(self.queues),
        ]);
        message
    }
}

/// The kernel drops its own packets until it has noticed the carrier, which can take a second.
fn wait_until_running(end: &Link) -> Result<()> {
    retry::until(LINK_WAIT, || end.is_running(), |found| !matches!(found, Ok(false))).map(drop)
}
