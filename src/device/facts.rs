//! `Device`: what is known of an interface, wherever the facts came from.

use std::fmt::Debug;
use std::net::IpAddr;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;

use super::drivers::{DriverName, Quirk, QuirkRow};
use super::features::Features;
use super::stacking::Stacking;
use crate::error::{Error, ErrorKind, Result};
use crate::retry;
use crate::sys::ethtool::{Channels, Rings};
use crate::sys::process;

pub(super) const OPERATION: &str = "look up the interface";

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

/// What one query reads. The kernel fills this in for a real interface, and the simulator for a made-up one.
#[derive(Clone, Debug)]
pub(crate) struct Facts {
    pub(crate) name: String,
    pub(crate) index: u32,
    /// Identifies the network namespace of the query. `None` if the kernel would not say.
    pub(crate) namespace: Option<u64>,
    /// `IFF_*`.
    pub(crate) flags: u32,
    pub(crate) mtu: u32,
    pub(crate) max_mtu: u32,
    pub(crate) mac: Option<[u8; 6]>,
    /// Loopback is not, though it has an address of six bytes.
    pub(crate) is_ethernet: bool,
    /// As ethtool gives it.
    pub(crate) driver: Option<String>,
    pub(crate) channels: Channels,
    pub(crate) rings: Option<Rings>,
    pub(crate) stacking: Stacking,
    pub(crate) promiscuity: u32,
    /// The id of the attached XDP program, and where that runs.
    pub(crate) program: Option<(u32, ProgramMode)>,
    /// The size of the pages of the interface's kernel.
    pub(crate) page_size: u32,
}

/// The facts that are read each time they are needed, because they change or are slow to get.
pub(crate) trait LiveFacts: Debug + Send + Sync + RefUnwindSafe {
    /// See [`Device::features`].
    fn features(&self, device: &Device) -> Result<Option<Features>>;

    /// See [`Device::merging_offloads`].
    fn merging_offloads(&self, device: &Device) -> Vec<&'static str>;

    /// See [`Device::has_bounce_buffers`].
    fn has_bounce_buffers(&self) -> bool;

    /// See [`Device::is_used_by_host`].
    fn is_used_by_host(&self, device: &Device) -> bool;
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
    pub(super) facts: Facts,
    live: Arc<dyn LiveFacts>,
}

impl Device {
    pub(crate) fn from_facts(facts: Facts, live: Arc<dyn LiveFacts>) -> Self {
        Self { facts, live }
    }

    /// The interface's name.
    pub fn name(&self) -> &str {
        &self.facts.name
    }

    /// The interface's index.
    pub fn index(&self) -> u32 {
        self.facts.index
    }

    /// The largest payload of an Ethernet frame.
    pub fn mtu(&self) -> u32 {
        self.facts.mtu
    }

    /// The largest [MTU](Self::mtu) that the interface can be set to.
    pub fn max_mtu(&self) -> u32 {
        self.facts.max_mtu
    }

    /// The Ethernet address, if the interface has one.
    pub fn mac(&self) -> Option<[u8; 6]> {
        self.facts.mac
    }

    /// Whether its packets start with an Ethernet header, as filters and the header helpers expect. Those
    /// of a tun, WireGuard or IP tunnel interface do not.
    pub fn has_ethernet_header(&self) -> bool {
        self.is_ethernet() || self.is_loopback()
    }

    /// Whether a sender on the same machine can hand it packets whose TCP or UDP checksum is left for a
    /// NIC, as on virtio-net and any virtual interface. [Finish](crate::packet::finish_checksum) those before
    /// forwarding them.
    pub fn has_unfinished_checksums(&self) -> bool {
        self.has(Quirk::LeavesChecksums) || self.is_software() || self.is_loopback()
    }

    /// The driver's name, if it tells.
    pub fn driver(&self) -> Option<&str> {
        self.facts.driver.as_deref()
    }

    /// The number of receive queues in use.
    pub fn rx_queues(&self) -> u32 {
        self.facts.channels.rx
    }

    /// The number of transmit queues in use.
    pub fn tx_queues(&self) -> u32 {
        self.facts.channels.tx
    }

    /// The largest MTU at which the driver runs a program without multi-buffer. No driver reports
    /// this, so it is `None` unless xskit knows it for the driver and this size of pages.
    pub fn native_mtu_limit(&self) -> Option<u32> {
        let limit = self.known_as().native_mtu()?;
        // The larger limits are what fits a page of 4096 bytes.
        if limit == 1500 || self.page_size() == 4096 { Some(limit) } else { None }
    }

    /// The size of its kernel's pages.
    pub(crate) fn page_size(&self) -> u32 {
        self.facts.page_size
    }

    /// The most queues that may be in use when a native program attaches, for a driver that is
    /// known to need the others for XDP.
    pub fn native_queue_limit(&self) -> Option<u32> {
        if !self.has(Quirk::HalvesQueues) {
            return None;
        }
        let half = (self.max_queues() / 2).max(1);
        let needs_none = self.has(Quirk::WithdrawsNative)
            && self.rx_queues() > half
            && self.reports_native() == Some(true);
        if needs_none { None } else { Some(half) }
    }

    /// The number of slots in each of the NIC's own RX rings, if the driver tells. In zero-copy mode
    /// each slot holds a frame, so a UMEM that you size yourself needs that many more for each queue.
    pub fn rx_ring_size(&self) -> Option<u32> {
        self.rings().map(|rings| rings.rx)
    }

    /// Whether the interface is switched on.
    pub fn is_up(&self) -> bool {
        self.facts.flags & libc::IFF_UP as u32 != 0
    }

    /// Whether it is on and has a link.
    pub fn has_carrier(&self) -> bool {
        self.is_up() && self.facts.flags & libc::IFF_LOWER_UP as u32 != 0
    }

    /// The kernel's id of the attached XDP program, if there is one. A new filter is a new program.
    pub fn program_id(&self) -> Option<u32> {
        self.facts.program.map(|(id, _)| id)
    }

    /// Where the program of [`program_id`](Self::program_id) runs.
    pub fn program_mode(&self) -> Option<ProgramMode> {
        self.facts.program.map(|(_, mode)| mode)
    }

    /// How many users keep the interface in [promiscuous mode](Self::promiscuous).
    pub fn promiscuity(&self) -> u32 {
        self.facts.promiscuity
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
        self.live.features(self)
    }

    /// Whether the driver says that it has native mode now. `None` if the kernel does not tell.
    pub(crate) fn reports_native(&self) -> Option<bool> {
        let features = self.features().ok()??;
        Some(features.native && features.redirect)
    }

    /// Whether the host's own traffic may depend on it: it has an address or a master, or carries an
    /// interface that has.
    pub(crate) fn is_used_by_host(&self) -> bool {
        self.live.is_used_by_host(self)
    }

    /// The quirk by which a zero-copy bind would take the host's link down, if there is one.
    pub(crate) fn link_drop_at_bind(&self, is_under_program: bool) -> Option<Quirk> {
        let quirk = if self.has(Quirk::RestartsAtBind) {
            Quirk::RestartsAtBind
        } else if is_under_program && self.has(Quirk::DropsCarrierAtBind) {
            Quirk::DropsCarrierAtBind
        } else {
            return None;
        };
        self.is_used_by_host().then_some(quirk)
    }

    /// The offloads that are on now and have the NIC merge packets, by their names for `ethtool -K`.
    pub(crate) fn merging_offloads(&self) -> Vec<&'static str> {
        self.live.merging_offloads(self)
    }

    /// Whether the kernel gives the NIC copies of each page (swiotlb), as in a confidential VM.
    pub(crate) fn has_bounce_buffers(&self) -> bool {
        self.live.has_bounce_buffers()
    }

    /// The interface's IP addresses now.
    ///
    /// # Errors
    ///
    /// If netlink fails, for example for lack of descriptors.
    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        let all =
            nix::ifaddrs::getifaddrs().map_err(|e| Error::os(OPERATION, e).on(self.name()))?;
        let mut addresses = Vec::new();
        for entry in all {
            // An IPv4 address may carry a label such as `eth0:1`.
            if entry.interface_name.split(':').next() != Some(self.name()) {
                continue;
            }
            let Some(address) = entry.address else { continue };
            if let Some(v4) = address.as_sockaddr_in() {
                addresses.push(v4.ip().into());
            } else if let Some(v6) = address.as_sockaddr_in6() {
                addresses.push(v6.ip().into());
            }
        }
        Ok(addresses)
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
        let has_carrier = || Self::query(self.name()).map(|now| now.has_carrier());
        if retry::until(timeout, has_carrier, |found| !matches!(found, Ok(false)))? {
            return Ok(());
        }
        let reason = format!("there is still no carrier after {timeout:?}");
        let remedy = format!("run `ip link set {} up`, and check the other end", self.facts.name);
        Err(Error::new(ErrorKind::TimedOut, "wait for a link", reason, remedy).on(self.name()))
    }

    /// Fails unless the name and the index still mean this interface to the calling thread. In
    /// another namespace they may well mean a different one.
    pub(crate) fn check_in_reach(&self, operation: &'static str) -> Result<()> {
        if let Some(then) = self.namespace()
            && let Some(now) = process::network_namespace()
            && then != now
        {
            let reason = "it was queried in another network namespace than this thread's";
            let remedy = "make the call in the interface's namespace";
            let error = Error::new(ErrorKind::NoSuchDevice, operation, reason, remedy);
            return Err(error.on(self.name()));
        }
        match Self::query(self.name()) {
            Ok(now) if now.index() == self.facts.index => Ok(()),
            Err(error) if error.kind() != ErrorKind::NoSuchDevice => Err(error),
            _ => Err(self.explain(operation, Errno::ENODEV)),
        }
    }

    /// An error for `errno`, where `ENODEV` means that the interface has gone since the query.
    pub(super) fn explain(&self, operation: &'static str, errno: Errno) -> Error {
        if errno != Errno::ENODEV {
            return Error::os(operation, errno).on(self.name());
        }
        let reason = "it was deleted, renamed or moved since it was queried";
        Error::new(ErrorKind::DeviceGone, operation, reason, "query it again").on(self.name())
    }

    /// Tells apart interfaces of the same index in different network namespaces.
    pub(crate) fn namespace(&self) -> Option<u64> {
        self.facts.namespace
    }

    /// Whether its link type is Ethernet. Loopback's is not, though its packets have that header.
    pub(crate) fn is_ethernet(&self) -> bool {
        self.facts.is_ethernet
    }

    /// The name under which the table of quirks lists it.
    fn known_as(&self) -> DriverName<'_> {
        let name = self.facts.stacking.kind.as_deref().or(self.driver());
        DriverName::new(name.unwrap_or_default())
    }

    /// Its driver's rows of the table of quirks.
    pub(super) fn rows(&self) -> impl Iterator<Item = &'static QuirkRow> {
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
        self.facts.stacking.kind.is_some()
    }

    pub(crate) fn is_loopback(&self) -> bool {
        self.facts.flags & libc::IFF_LOOPBACK as u32 != 0
    }

    pub(crate) fn is_bond(&self) -> bool {
        self.facts.stacking.kind.as_deref() == Some("bond")
    }

    pub(super) fn channels(&self) -> Channels {
        self.facts.channels
    }

    /// The most queues that the driver offers.
    pub(crate) fn max_queues(&self) -> u32 {
        self.facts.channels.max
    }

    /// The sizes of the NIC's own rings. In zero-copy mode each slot holds a frame of the UMEM.
    pub(crate) fn rings(&self) -> Option<Rings> {
        self.facts.rings
    }
}
