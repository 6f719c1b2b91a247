//! Changing the host's settings in the program's maps, under traffic.
//!
//! A change first *narrows* the maps to what both the old and the new settings take, and then *widens*
//! them to the new settings. So the maps are always within one or the other. A packet could still meet one
//! map before the narrowing and another after the widening. Hence a new epoch starts in between, and the
//! program passes a packet if the epoch has changed while it looked.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::table::{AddressClass, SharedTable};
use super::{SharedMaps, insert, remove};
use crate::error::Result;
use crate::filter::Prefix;

/// What the program depends on, besides the sockets.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct UdpHost {
    pub(crate) mac: [u8; 6],
    /// Of an IP packet. A longer one does not fit a frame, or was merged from several.
    pub(crate) longest: u16,
    /// The addresses for which the kernel would take a datagram here.
    pub(crate) local: Vec<IpAddr>,
    /// The addresses that the host's policy has cleared. Only those that are also `local` count.
    pub(crate) cleared: Vec<IpAddr>,
    /// IPv4 sources that are likely forged. The kernel decides, by `accept_local` among others.
    pub(crate) suspect: Vec<Prefix>,
}

/// The narrowest class of each local address.
type Addresses = BTreeMap<IpAddr, AddressClass>;
/// A key of the map `udp_suspects`.
type SuspectKey = [u8; 8];

impl UdpHost {
    fn addresses(&self) -> Addresses {
        let mut addresses = Addresses::new();
        for &address in &self.local {
            addresses.insert(address, AddressClass::Local);
        }
        for address in &self.cleared {
            if let Some(class) = addresses.get_mut(address) {
                *class = AddressClass::Cleared;
            }
        }
        addresses
    }

    fn suspect_keys(&self) -> BTreeSet<SuspectKey> {
        let mut keys = BTreeSet::new();
        for prefix in &self.suspect {
            let IpAddr::V4(address) = prefix.address() else { continue };
            let mut key = [0; 8];
            key[..4].copy_from_slice(&u32::from(prefix.bits()).to_ne_bytes());
            key[4..].copy_from_slice(&address.octets());
            keys.insert(key);
        }
        keys
    }
}

/// What the maps hold. It follows each write, and so is right after an error too.
#[derive(Debug, Default)]
pub(super) struct InstalledHost {
    /// `None` while the program passes everything.
    in_force: Option<UdpHost>,
    addresses: Addresses,
    suspects: BTreeSet<SuspectKey>,
}

impl InstalledHost {
    pub(super) fn change_to(
        &mut self,
        host: Option<&UdpHost>,
        table: &SharedTable,
        maps: &SharedMaps,
    ) -> Result<()> {
        if self.in_force.as_ref() == host {
            return Ok(());
        }
        let old = self.in_force.take();
        let Some(new) = host else {
            table.pass_everything();
            return Ok(());
        };
        match old {
            Some(old) if old.mac == new.mac => {
                table.set_link(new.mac, new.longest.min(old.longest))
            }
            _ => table.pass_everything(),
        }
        if let Err(error) = self.write_maps(new, table, maps) {
            table.pass_everything();
            return Err(error);
        }
        table.set_link(new.mac, new.longest);
        self.in_force = Some(new.clone());
        Ok(())
    }

    fn write_maps(&mut self, new: &UdpHost, table: &SharedTable, maps: &SharedMaps) -> Result<()> {
        let addresses = new.addresses();
        let suspects = new.suspect_keys();
        self.narrow(&addresses, &suspects, maps)?;
        table.start_epoch();
        self.widen(&addresses, &suspects, maps)
    }

    fn narrow(
        &mut self,
        addresses: &Addresses,
        suspects: &BTreeSet<SuspectKey>,
        maps: &SharedMaps,
    ) -> Result<()> {
        for (address, old_class) in self.addresses.clone() {
            let new_class = addresses.get(&address).copied();
            if new_class.is_none_or(|class| class.number() < old_class.number()) {
                self.set_address(address, new_class, maps)?;
            }
        }
        for key in suspects - &self.suspects {
            insert(&maps.suspects, &key, 0, "IPv4 prefixes of the host's own")?;
            self.suspects.insert(key);
        }
        Ok(())
    }

    fn widen(
        &mut self,
        addresses: &Addresses,
        suspects: &BTreeSet<SuspectKey>,
        maps: &SharedMaps,
    ) -> Result<()> {
        for (&address, class) in addresses {
            if self.addresses.get(&address) != Some(class) {
                self.set_address(address, Some(*class), maps)?;
            }
        }
        for key in &self.suspects - suspects {
            remove(&maps.suspects, &key)?;
            self.suspects.remove(&key);
        }
        Ok(())
    }

    /// With no `class`, the address is no longer local.
    fn set_address(
        &mut self,
        address: IpAddr,
        class: Option<AddressClass>,
        maps: &SharedMaps,
    ) -> Result<()> {
        let (map, key): (_, &[u8]) = match address {
            IpAddr::V4(v4) => (&maps.local_ipv4, &v4.octets()),
            IpAddr::V6(v6) => (&maps.local_ipv6, &v6.octets()),
        };
        if let Some(class) = class {
            insert(map, key, class.number(), "local addresses of each IP version")?;
            self.addresses.insert(address, class);
        } else {
            remove(map, key)?;
            self.addresses.remove(&address);
        }
        Ok(())
    }
}
