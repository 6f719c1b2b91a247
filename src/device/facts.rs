//! `Device`, and the facts that one query reads.

use std::net::IpAddr;
use std::time::Duration;

use nix::errno::Errno;
use nix::net::if_::if_indextoname;

use super::drivers::{Driver, Quirk, Row};
use super::features::Features;
use super::model::Model;
use super::stacking::{self, Stacking};
use crate::error::{Error, ErrorKind, Result};
use crate::retry;
use crate::sys::ethtool::{Channels, Ethtool, Rings};
use crate::sys::netlink::{self, LINK_HEADER, attribute, attribute_u32};
use crate::sys::process;

pub(super) const OPERATION: &str = "look up the interface";
const IFLA_MAX_MTU: u16 = 51;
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
    /// Loopback is not, though it has an address of six bytes.
    pub(crate) is_ethernet: bool,
    driver: Option<String>,
    max_mtu: u32,
    channels: Channels,
    rings: Option<Rings>,
    pub(super) stacking: Stacking,
    /// Answers in the kernel's place, if there is no real interface.
    pub(super) model: Option<Model>,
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
        let answer = netlink::link(0, Some(name)).map_err(|error| match error.raw_os_error() {
            Some(libc::ENODEV) => missing(),
            _ => Error::io(OPERATION, &error).on(name),
        })?;
        let (header, list) = answer.split_first_chunk::<LINK_HEADER>().ok_or_else(missing)?;
        // The second and third words of `struct ifinfomsg` are the index and the flags.
        let (words, _) = header.as_chunks::<4>();

        let ethtool = Ethtool::open(name).map_err(|errno| Error::os(OPERATION, errno).on(name))?;
        // Netlink counts the queues allocated, ethtool those in use.
        let channels = ethtool.channels().ok().filter(|channels| channels.rx > 0);
        let allocated = |kind| attribute_u32(list, kind).unwrap_or(1);
        let (rx, tx) = (allocated(libc::IFLA_NUM_RX_QUEUES), allocated(libc::IFLA_NUM_TX_QUEUES));
        Ok(Self {
            name: name.to_owned(),
            index: u32::from_ne_bytes(words[1]),
            namespace: process::network_namespace(),
            flags: u32::from_ne_bytes(words[2]),
            mtu: attribute_u32(list, libc::IFLA_MTU).unwrap_or(0),
            mac: attribute(list, libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()),
            is_ethernet: header[2..4] == libc::ARPHRD_ETHER.to_ne_bytes(),
            driver: ethtool.driver().ok(),
            max_mtu: attribute_u32(list, IFLA_MAX_MTU).filter(|&most| most > 0).unwrap_or(65_535),
            channels: channels.unwrap_or(Channels { rx, tx, combined: 0, max: rx }),
            rings: ethtool.rings().ok().filter(|rings| rings.rx > 0),
            stacking: Stacking::parse(list),
            model: None,
            promiscuity: attribute_u32(list, libc::IFLA_PROMISCUITY).unwrap_or(0),
            program: attribute(list, libc::IFLA_XDP).and_then(|xdp| {
                PROGRAM_IDS.iter().find_map(|&(kind, mode)| Some((attribute_u32(xdp, kind)?, mode)))
            }),
        })
    }

    #[cfg(feature = "testing")]
    pub(crate) fn modelled(model: Model) -> Self {
        let carrier = if model.has_carrier { libc::IFF_LOWER_UP } else { 0 };
        Self {
            name: "memory".to_owned(),
            index: 0,
            namespace: None,
            flags: (libc::IFF_UP | carrier) as u32,
            mtu: model.mtu,
            mac: Some([2, 0, 0, 0, 0, 1]),
            is_ethernet: true,
            driver: Some(model.driver.to_owned()),
            max_mtu: model.max_mtu,
            channels: model.channels,
            rings: Some(model.rings),
            stacking: Stacking::default(),
            model: Some(model),
            promiscuity: 0,
            program: None,
        }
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

    /// The largest [MTU](Self::mtu) that the interface can be set to.
    pub fn max_mtu(&self) -> u32 {
        self.max_mtu
    }

    /// The Ethernet address, if the interface has one.
    pub fn mac(&self) -> Option<[u8; 6]> {
        self.mac
    }

    /// Whether its packets start with an Ethernet header, as filters and the header helpers expect. Those
    /// of a tun, WireGuard or IP tunnel interface do not.
    pub fn has_ethernet_header(&self) -> bool {
        self.is_ethernet || self.flags & libc::IFF_LOOPBACK as u32 != 0
    }

    /// Whether a sender on the same machine can hand it packets whose TCP or UDP checksum is left for a
    /// NIC, as on veth and virtio-net. [Finish](crate::packet::finish_checksum) those before forwarding them.
    pub fn has_unfinished_checksums(&self) -> bool {
        self.has(Quirk::LeavesChecksums)
    }

    /// The driver's name, if it tells.
    pub fn driver(&self) -> Option<&str> {
        self.driver.as_deref()
    }

    /// The number of receive queues in use.
    pub fn rx_queues(&self) -> u32 {
        self.channels.rx
    }

    /// The number of transmit queues in use.
    pub fn tx_queues(&self) -> u32 {
        self.channels.tx
    }

    /// The largest MTU at which the driver runs a program without multi-buffer. No driver reports
    /// this, so it is `None` unless xskit knows it for the driver and this size of pages.
    pub fn native_mtu_limit(&self) -> Option<u32> {
        // The larger limits are what fits a page.
        self.known_as().native_mtu().filter(|&limit| limit == 1500 || self.page_size() == 4096)
    }

    /// The size of its kernel's pages. A model is the same on any machine.
    pub(crate) fn page_size(&self) -> u32 {
        if self.is_modelled() { 4096 } else { process::page_size() }
    }

    /// The most queues that may be in use when a native program attaches, for a driver that is
    /// known to need the others for XDP.
    pub fn native_queue_limit(&self) -> Option<u32> {
        self.has(Quirk::HalvesQueues).then(|| (self.max_queues() / 2).max(1))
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

    /// What the driver can do now, or `None` if the kernel cannot tell, as before Linux 6.3.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::DeviceGone`](crate::ErrorKind::DeviceGone) if the interface was deleted,
    ///   renamed or moved since the query.
    /// - [`ErrorKind::NoSuchDevice`](crate::ErrorKind::NoSuchDevice) if this thread is in another
    ///   network namespace.
    /// - If netlink fails, for example for lack of descriptors.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// match xskit::Device::query("eth0")?.features()? {
    ///     Some(features) => println!("native: {}, zero-copy: {}", features.native, features.zero_copy),
    ///     None => println!("only an attempt will tell"),
    /// }
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn features(&self) -> Result<Option<Features>> {
        const OPERATION: &str = "read the XDP features";
        if let Some(model) = &self.model {
            return Ok(Some(model.features));
        }
        self.check_in_reach(OPERATION)?;
        let list = netlink::netdev(self.index()).map_err(|error| {
            self.explain(OPERATION, error.raw_os_error().map_or(Errno::EIO, Errno::from_raw))
        })?;
        Ok(list.and_then(|list| Features::parse(&list)))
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

    pub(super) fn is_modelled(&self) -> bool {
        self.model.is_some()
    }

    fn known_as(&self) -> Driver<'_> {
        Driver::named(self.stacking.kind.as_deref().or(self.driver()).unwrap_or_default())
    }

    /// Its driver's rows of the table of quirks.
    pub(super) fn rows(&self) -> impl Iterator<Item = &'static Row> {
        self.known_as().rows()
    }

    pub(crate) fn has(&self, quirk: Quirk) -> bool {
        self.rows().any(|row| row.quirk == quirk)
    }

    /// What a quirk that it has does, in words.
    pub(crate) fn effect_of(&self, quirk: Quirk) -> &'static str {
        self.rows().find(|row| row.quirk == quirk).map_or("", |row| row.effect)
    }

    /// What the user can do about `quirk`, if the driver has it.
    pub(crate) fn remedy_for(&self, quirk: Quirk) -> Option<&'static str> {
        self.rows().find(|row| row.quirk == quirk)?.remedy
    }

    /// The subject of a sentence about its driver.
    pub(crate) fn the_driver(&self) -> String {
        self.driver().map_or("its driver".to_owned(), |driver| format!("the {driver} driver"))
    }

    /// Whether `ip link add` made it, so that it has no link to negotiate and no RSS.
    pub(crate) fn is_software(&self) -> bool {
        self.stacking.kind.is_some()
    }

    pub(crate) fn is_bond(&self) -> bool {
        self.stacking.kind.as_deref() == Some("bond")
    }

    /// The interfaces in this network namespace that are built on it, such as its VLANs and macvlans.
    ///
    /// # Errors
    ///
    /// As for [`features`](Self::features).
    pub fn children(&self) -> Result<Vec<Self>> {
        self.check_in_reach(OPERATION)?;
        let names = stacking::children_of(self.index);
        let names = names.map_err(|errno| self.explain(OPERATION, errno))?;
        names.iter().map(|name| Self::query(name)).collect()
    }

    /// The bond or the bridge that takes its packets.
    ///
    /// # Errors
    ///
    /// As for [`features`](Self::features).
    pub fn master(&self) -> Result<Option<Self>> {
        let Some(index) = self.stacking.master else { return Ok(None) };
        self.check_in_reach(OPERATION)?;
        let name = if_indextoname(index).map_err(|errno| self.explain(OPERATION, errno))?;
        Self::query(&name.to_string_lossy()).map(Some)
    }

    /// The members of a bond, if sockets on them can stand in for one on the bond. Otherwise none.
    pub(crate) fn bindable_members(&self) -> Result<Vec<Self>> {
        if !self.stacking.can_be_bypassed {
            return Ok(Vec::new());
        }
        let names = stacking::members_of(self.index).map_err(|it| self.explain(OPERATION, it))?;
        let members = names.iter().map(|name| Self::query(name)).collect::<Result<Vec<_>>>()?;
        // With `fail_over_mac` they differ, and a failover changes addresses.
        Ok(if members.iter().all(|member| member.mac == self.mac) { members } else { Vec::new() })
    }

    pub(super) fn channels(&self) -> Channels {
        self.channels
    }

    /// The most queues that the driver offers.
    pub(crate) fn max_queues(&self) -> u32 {
        self.channels.max
    }

    /// The sizes of the NIC's own rings. In zero-copy mode each slot holds a frame of the UMEM.
    pub(crate) fn rings(&self) -> Option<Rings> {
        self.rings
    }
}
