//! What the sockets of an interface know about it, and the filter that follows from that.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use crossbeam_utils::atomic::AtomicCell;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::filter::{Action, Filter, Match};
use crate::net::udp::lock::unpoisoned;
use crate::net::udp::settings::Settings;
use crate::program::Program;

/// What a sender needs to know of the interface. It takes one copy for each call.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Snapshot {
    pub(crate) mac: [u8; 6],
    pub(crate) mtu: u32,
    /// Changes whenever a cached route may have become wrong.
    pub(crate) route_epoch: u32,
    /// Changes whenever a cached neighbour may have become wrong.
    pub(crate) neighbour_epoch: u32,
}

/// The interface's MAC address, and the host's IP addresses.
type Addressing = ([u8; 6], Vec<IpAddr>);

/// The part of an interface that the watcher's thread shares with the sockets.
#[derive(Debug)]
pub(crate) struct Link {
    /// For error messages only: the interface may have been renamed since.
    name: String,
    pub(crate) ifindex: u32,
    pub(crate) program: Arc<Program>,
    /// Only the watcher's thread writes this, so it can load, change and store with no lock.
    pub(crate) snapshot: AtomicCell<Snapshot>,
    /// The host's addresses that a packet on this interface may be for.
    addresses: RwLock<Vec<IpAddr>>,
    /// The socket in each slot.
    sockets: Mutex<BTreeMap<u8, Settings>>,
    /// Set when `sockets` has an entry that the filter lacks.
    has_new_socket: AtomicBool,
    /// What the program's filter was made for. It stays locked for the whole of an update, so that an
    /// older filter never replaces a newer one.
    installed: Mutex<Option<Addressing>>,
}

impl Link {
    pub(super) fn new(device: &Device, program: Arc<Program>) -> Self {
        let (mac, mtu) = (device.mac().unwrap_or_default(), device.mtu());
        Self {
            name: device.name().to_owned(),
            ifindex: device.index(),
            program,
            snapshot: AtomicCell::new(Snapshot { mac, mtu, ..Snapshot::default() }),
            addresses: RwLock::default(),
            sockets: Mutex::default(),
            has_new_socket: false.into(),
            installed: Mutex::default(),
        }
    }

    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        unpoisoned(self.addresses.read()).contains(&address)
    }

    /// From the next install on, the datagrams for `socket` go to `slot`.
    pub(super) fn assign(&self, slot: u8, socket: Settings) {
        unpoisoned(self.sockets.lock()).insert(slot, socket);
        self.has_new_socket.store(true, Ordering::Release);
    }

    /// The slot's rule stays until the next change. That is harmless: the program passes a packet to
    /// the kernel when its slot is empty.
    pub(super) fn forget(&self, slot: u8) {
        unpoisoned(self.sockets.lock()).remove(&slot);
    }

    /// Reads the host's addresses again, and has the filter follow them and the interface's own. It
    /// must run in the interface's network namespace.
    pub(super) fn update_filter(&self) -> Result<()> {
        self.read_addresses()?;
        let mut installed = unpoisoned(self.installed.lock());
        let is_current = !self.has_new_socket.load(Ordering::Acquire)
            && installed.as_ref() == Some(&self.addressing());
        if is_current { Ok(()) } else { self.install_under(&mut installed) }
    }

    /// Installs a filter that steers each socket's datagrams to its slot. Only a caller with
    /// capabilities gets it compiled, and the watcher's thread has none.
    pub(super) fn install(&self) -> Result<()> {
        let mut installed = unpoisoned(self.installed.lock());
        self.install_under(&mut installed)
    }

    fn addressing(&self) -> Addressing {
        (self.snapshot.load().mac, unpoisoned(self.addresses.read()).clone())
    }

    fn install_under(&self, installed: &mut Option<Addressing>) -> Result<()> {
        // After a failure, the next update tries again.
        *installed = None;
        self.has_new_socket.store(false, Ordering::Release);
        let wanted = self.addressing();
        let (mac, addresses) = &wanted;
        let ours = Match::destination_mac(*mac).and(Match::untagged());
        let plain = ours.and(Match::udp()).and(!Match::ip_options());
        // A packet with one of the host's own addresses as its source is likely forged. The kernel's
        // `accept_local` setting decides about it.
        let for_kernel = (!plain).or(Match::source(addresses.iter().copied()));
        let mut filter = Filter::none().rule(for_kernel, Action::Pass);
        for (&slot, socket) in unpoisoned(self.sockets.lock()).iter() {
            let heard = addresses.iter().copied().filter(|&address| socket.listens_on(address));
            let mut to_it =
                Match::destination_ports([socket.local.port()]).and(Match::destination(heard));
            if let Some(peer) = socket.peer {
                to_it = to_it
                    .and(Match::source_ports([peer.port()]))
                    .and(Match::source([peer.ip().to_canonical()]));
            }
            filter = filter.rule(to_it, Action::Slot(slot.into()));
        }
        self.program.set_filter(&filter)?;
        *installed = Some(wanted);
        Ok(())
    }

    /// Notes the addresses of every interface, since Linux accepts a packet for any of them on any
    /// interface. Loopback addresses are left out, and so are link-local ones of other links.
    pub(super) fn read_addresses(&self) -> Result<()> {
        // Held throughout, so that an older list never replaces a newer one.
        let _in_turn = unpoisoned(self.installed.lock());
        let failed = |errno| Error::os("list the host's addresses", errno).on(&self.name);
        let all = nix::ifaddrs::getifaddrs().map_err(failed)?.filter_map(|entry| {
            let address = entry.address?;
            let v6 =
                address.as_sockaddr_in6().filter(|v6| [0, self.ifindex].contains(&v6.scope_id()));
            v6.map(|v6| IpAddr::from(v6.ip())).or(address.as_sockaddr_in().map(|v4| v4.ip().into()))
        });
        let addresses = all.filter(|address| !address.is_loopback()).collect();
        *unpoisoned(self.addresses.write()) = addresses;
        Ok(())
    }
}
