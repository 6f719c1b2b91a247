//! Promiscuous mode and multicast groups that undo themselves.

use nix::errno::Errno;

use super::facts::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::membership::{Addresses, MembershipSocket};
use crate::sys::process::OwningProcess;

/// Keeps an interface [promiscuous](Device::promiscuous) or in a
/// [multicast group](Device::join_multicast).
///
/// The effect ends when this is dropped, or when the process ends in any way. The kernel counts
/// users, so other guards and other programs keep theirs.
///
/// After a `fork`, dropping the child's copy changes nothing. If the parent ends without dropping
/// its own, the effect lasts until the child drops its copy, ends or calls `exec`.
#[derive(Debug)]
#[must_use = "the membership ends when this is dropped"]
pub struct Membership {
    member: MembershipSocket,
    owner: OwningProcess,
}

impl Device {
    /// Makes the NIC accept packets for any Ethernet address, while the guard lives.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::PermissionDenied`] without `CAP_NET_RAW`.
    /// - [`ErrorKind::Unsupported`] if the kernel has no packet sockets.
    /// - As for [`features`](Self::features), if the interface is out of reach.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// let promiscuous = xskit::Device::query("eth0")?.promiscuous()?;
    /// // Packets for other hosts now reach the XDP program.
    /// drop(promiscuous);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn promiscuous(&self) -> Result<Membership> {
        self.join("switch on promiscuous mode", Addresses::All)
    }

    /// Makes the NIC accept packets for the Ethernet multicast address `group`, while the guard
    /// lives. It sends no IGMP or MLD report, so a snooping switch learns nothing from it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if `group` is a unicast address or the interface has no Ethernet
    /// address, or as for [`promiscuous`](Self::promiscuous).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// // The Ethernet address of 224.0.0.251, which is mDNS.
    /// let _member = xskit::Device::query("eth0")?.join_multicast([0x01, 0x00, 0x5e, 0, 0, 0xfb])?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn join_multicast(&self, group: [u8; 6]) -> Result<Membership> {
        const OPERATION: &str = "join a multicast group";
        let invalid =
            |reason, remedy| Err(Error::invalid(OPERATION, reason, remedy).on(self.name()));
        if group[0] & 1 == 0 {
            return invalid(
                "the address is unicast, as its first byte is even",
                "give a multicast address, or use promiscuous mode",
            );
        }
        if self.mac().is_none() {
            return invalid("the interface has no Ethernet address", "use an Ethernet interface");
        }
        self.join(OPERATION, Addresses::Multicast(group))
    }

    fn join(&self, operation: &'static str, addresses: Addresses) -> Result<Membership> {
        self.check_in_reach(operation)?;
        let member = MembershipSocket::join(self.index(), addresses).map_err(|errno| {
            let (kind, reason, remedy) = match errno {
                Errno::EPERM => (
                    ErrorKind::PermissionDenied,
                    "it needs CAP_NET_RAW",
                    "grant it, or run as root",
                ),
                Errno::EAFNOSUPPORT => (
                    ErrorKind::Unsupported,
                    "packet sockets are not available",
                    "use a kernel with CONFIG_PACKET, and allow AF_PACKET in any sandbox",
                ),
                _ => return self.explain(operation, errno),
            };
            Error::new(kind, operation, reason, remedy).errno(errno).on(self.name())
        })?;
        Ok(Membership { member, owner: OwningProcess::current() })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // Closing alone would leave the membership to any forked child that still has the socket.
        if self.owner.is_current() {
            let _ = self.member.leave();
        }
    }
}
