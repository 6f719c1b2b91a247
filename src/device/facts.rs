//! `Device`, and the facts that one query reads.

use std::net::IpAddr;
use std::time::Duration;

use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use nix::errno::Errno;

use super::quirks::Quirks;
use crate::error::{Error, ErrorKind, Result};
use crate::retry;
use crate::sys::ethtool::Ethtool;
use crate::sys::netlink::{self, LINK_HEADER, attribute, attribute_u32};
use crate::sys::process;

pub(super) const OPERATION: &str = "look up the interface";
/// The attribute of `IFLA_XDP` that has the program's id in each mode. An offloaded program can be
/// attached beside another, and comes last because it is not the one that feeds sockets.
const PROGRAM_IDS: [(u16, ProgramMode); 3] =
    [(5, ProgramMode::Native), (6, ProgramMode::Generic), (7, ProgramMode::Offloaded)];

/// Where an attached XDP program runs.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum ProgramMode {
    /// In the network stack.
    Generic,
    /// In the driver, whether its sockets copy or not.
    Native,
    /// On the NIC itself.
    Offloaded,
}

/// What an interface looked like when it was queried.
///
/// The facts come from netlink and ethtool in the calling thread's network namespace, and need no
/// privileges. Methods that ask the kernel again must be called in that same namespace.
///
/// # Examples
///
/// ```no_run
/// let device = xskit::Device::query("eth0")?;
/// println!("{:?}: {} queues, MTU {}", device.driver(), device.rx_queues(), device.mtu());
/// if let Some(id) = device.program_id() {
///     println!("XDP program {id} is attached");
/// }
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Device {
    name: String,
    index: u32,
    /// Identifies the network namespace of the query. `None` if the kernel would not say.
    namespace: Option<u64>,
    /// `IFF_*`.
    flags: u32,
    mtu: u32,
    mac: Option<[u8; 6]>,
    driver: Option<String>,
    rx_queues: u32,
    tx_queues: u32,
    max_queues: u32,
    rx_ring_size: Option<u32>,
    promiscuity: u32,
    program: Option<(u32, ProgramMode)>,
}

impl Device {
    /// Reads the facts of the interface called `name`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NoSuchDevice`] if this network namespace has none by that name.
    pub fn query(name: &str) -> Result<Self> {
        let missing = || {
            let reason = "there is no such interface in this network namespace";
            Error::new(ErrorKind::NoSuchDevice, OPERATION, reason, "`ip link` lists them").on(name)
        };
        if name.is_empty() || name.len() >= libc::IFNAMSIZ || name.contains('\0') {
            return Err(missing());
        }
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::IfName(name.to_owned()));
        let answer =
            netlink::route(RouteNetlinkMessage::GetLink(request), 0).map_err(
                |error| match error.raw_os_error() {
                    Some(libc::ENODEV) => missing(),
                    _ => Error::io(OPERATION, &error).on(name),
                },
            )?;
        let (header, list) = answer.split_first_chunk::<LINK_HEADER>().ok_or_else(missing)?;
        // The second and third words of `struct ifinfomsg` are the index and the flags.
        let (words, _) = header.as_chunks::<4>();

        let ethtool = Ethtool::open(name).map_err(|errno| Error::os(OPERATION, errno).on(name))?;
        // Netlink counts the queues allocated, ethtool those in use.
        let channels = ethtool.channels().ok().filter(|channels| channels.rx > 0);
        let allocated = |kind| attribute_u32(list, kind).unwrap_or(1);
        let rx_queues = channels.as_ref().map_or(allocated(libc::IFLA_NUM_RX_QUEUES), |c| c.rx);
        let tx_queues = channels.as_ref().map_or(allocated(libc::IFLA_NUM_TX_QUEUES), |c| c.tx);
        Ok(Self {
            name: name.to_owned(),
            index: u32::from_ne_bytes(words[1]),
            namespace: process::network_namespace(),
            flags: u32::from_ne_bytes(words[2]),
            mtu: attribute_u32(list, libc::IFLA_MTU).unwrap_or(0),
            mac: attribute(list, libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()),
            driver: ethtool.driver().ok(),
            rx_queues,
            tx_queues,
            max_queues: channels.map_or(rx_queues, |channels| channels.max),
            rx_ring_size: ethtool.rx_ring_size().ok().filter(|&size| size > 0),
            promiscuity: attribute_u32(list, libc::IFLA_PROMISCUITY).unwrap_or(0),
            program: attribute(list, libc::IFLA_XDP).and_then(|xdp| {
                PROGRAM_IDS.iter().find_map(|&(kind, mode)| Some((attribute_u32(xdp, kind)?, mode)))
            }),
        })
    }

    /// The interface's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The interface's index.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The largest payload of an Ethernet frame.
    pub fn mtu(&self) -> u32 {
        self.mtu
    }

    /// The Ethernet address, if the interface has one.
    pub fn mac(&self) -> Option<[u8; 6]> {
        self.mac
    }

    /// The driver's name, if it tells.
    pub fn driver(&self) -> Option<&str> {
        self.driver.as_deref()
    }

    /// The number of receive queues in use.
    pub fn rx_queues(&self) -> u32 {
        self.rx_queues
    }

    /// The number of transmit queues in use.
    pub fn tx_queues(&self) -> u32 {
        self.tx_queues
    }

    /// The largest MTU at which the driver runs a program without multi-buffer. No driver reports
    /// this, so it is `None` unless xskit knows the driver, and pages have 4096 bytes.
    pub fn native_mtu_limit(&self) -> Option<u32> {
        self.quirks().native_mtu_limit.filter(|_| process::page_size() == 4096)
    }

    /// The most queues that may be in use when a native program attaches, for a driver that is
    /// known to need the others for XDP.
    pub fn native_queue_limit(&self) -> Option<u32> {
        self.quirks().halves_queues.then(|| (self.max_queues / 2).max(1))
    }

    /// Whether the interface is switched on.
    pub fn is_up(&self) -> bool {
        self.flags & libc::IFF_UP as u32 != 0
    }

    /// Whether it is on and has a link.
    pub fn has_carrier(&self) -> bool {
        self.is_up() && self.flags & libc::IFF_LOWER_UP as u32 != 0
    }

    /// The kernel's id of the attached XDP program, if there is one. A new filter is a new program.
    pub fn program_id(&self) -> Option<u32> {
        self.program.map(|(id, _)| id)
    }

    /// Where the program of [`program_id`](Self::program_id) runs.
    pub fn program_mode(&self) -> Option<ProgramMode> {
        self.program.map(|(_, mode)| mode)
    }

    /// How many users keep the interface in [promiscuous mode](Self::promiscuous).
    pub fn promiscuity(&self) -> u32 {
        self.promiscuity
    }

    /// The interface's IP addresses now.
    ///
    /// # Errors
    ///
    /// If netlink fails, for example for lack of descriptors.
    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        let all = nix::ifaddrs::getifaddrs().map_err(|e| Error::os(OPERATION, e).on(&self.name))?;
        // An IPv4 address may carry a label such as `eth0:1`.
        let ours = all.filter(|entry| entry.interface_name.split(':').next() == Some(&self.name));
        let addresses = ours.filter_map(|entry| {
            let address = entry.address?;
            let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
            v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
        });
        Ok(addresses.collect())
    }

    /// Waits until the interface has a link. Many drivers drop it for a few seconds when a program
    /// is attached or a zero-copy socket binds.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::TimedOut`], or any error of [`query`](Self::query).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use std::time::Duration;
    ///
    /// xskit::Device::query("eth0")?.wait_for_carrier(Duration::from_secs(10))?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn wait_for_carrier(&self, timeout: Duration) -> Result<()> {
        let has_carrier = || Self::query(&self.name).map(|now| now.has_carrier());
        if retry::until(timeout, has_carrier, |found| !matches!(found, Ok(false)))? {
            return Ok(());
        }
        let reason = format!("there is still no carrier after {timeout:?}");
        let remedy = format!("run `ip link set {} up`, and check the other end", self.name);
        Err(Error::new(ErrorKind::TimedOut, "wait for a link", reason, remedy).on(&self.name))
    }

    /// Fails unless the name and the index still mean this interface to the calling thread. In
    /// another namespace they may well mean a different one.
    pub(super) fn check_in_reach(&self, operation: &'static str) -> Result<()> {
        if self.namespace.zip(process::network_namespace()).is_some_and(|(then, now)| then != now) {
            let reason = "it was queried in another network namespace than this thread's";
            let remedy = "make the call in the interface's namespace";
            let error = Error::new(ErrorKind::NoSuchDevice, operation, reason, remedy);
            return Err(error.on(&self.name));
        }
        match Self::query(&self.name) {
            Ok(now) if now.index == self.index => Ok(()),
            Err(error) if error.kind() != ErrorKind::NoSuchDevice => Err(error),
            _ => Err(self.explain(operation, Errno::ENODEV)),
        }
    }

    /// An error for `errno`, where `ENODEV` means that the interface has gone since the query.
    pub(super) fn explain(&self, operation: &'static str, errno: Errno) -> Error {
        if errno != Errno::ENODEV {
            return Error::os(operation, errno).on(&self.name);
        }
        let reason = "it was deleted, renamed or moved since it was queried";
        Error::new(ErrorKind::DeviceGone, operation, reason, "query it again").on(&self.name)
    }

    /// Tells apart interfaces of the same index in different network namespaces.
    pub(crate) fn namespace(&self) -> Option<u64> {
        self.namespace
    }

    pub(crate) fn quirks(&self) -> Quirks {
        self.driver().map(Quirks::of).unwrap_or_default()
    }

    /// The most queues that the driver offers.
    pub(crate) fn max_queues(&self) -> u32 {
        self.max_queues
    }

    /// How many frames the driver keeps for itself on each queue in zero-copy mode.
    pub(crate) fn rx_ring_size(&self) -> Option<u32> {
        self.rx_ring_size
    }
}
