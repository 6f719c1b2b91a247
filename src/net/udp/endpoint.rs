//! What the sockets of one address and port share.

use std::io;
use std::sync::Mutex;

use crossbeam_utils::atomic::AtomicCell;

use super::interface::{Interface, Link, Slot};
use super::lock::unpoisoned;
use super::settings::Settings;
use crate::program::Fallbacks;

/// One bound address and port. With `bind_each_queue`, several `UdpSocket`s share it.
#[derive(Debug)]
pub(super) struct Endpoint {
    /// Reserves the port, and carries what AF_XDP does not. It never blocks.
    pub(super) kernel: std::net::UdpSocket,
    /// Follows `kernel`. Only [`Self::change`] writes it.
    pub(super) settings: AtomicCell<Settings>,
    /// Held for the whole of a change, so that two of them cannot undo each other.
    pub(super) changing: Mutex<()>,
    /// Whether a checksum that is just the sum of the pseudo-header is accepted.
    pub(super) unfinished_checksums: bool,
    pub(super) fallbacks: Fallbacks,
    pub(super) slot: Slot,
}

impl Endpoint {
    #[inline]
    pub(super) fn interface(&self) -> &Interface {
        &self.slot.interface
    }

    #[inline]
    pub(super) fn link(&self) -> &Link {
        &self.interface().link
    }

    /// Runs `change`, which must make the same change to the kernel socket and to the settings. If it
    /// fails, the settings stay as they were.
    pub(super) fn change(
        &self,
        change: impl FnOnce(&std::net::UdpSocket, &mut Settings) -> io::Result<()>,
    ) -> io::Result<()> {
        let _only_writer = unpoisoned(self.changing.lock());
        let mut settings = self.settings.load();
        change(&self.kernel, &mut settings).map(|()| self.settings.store(settings))
    }
}
