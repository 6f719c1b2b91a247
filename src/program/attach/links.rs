//! The BPF links that pass to the new process in a take-over, since detaching a program resets many NICs.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::device::Device;
use crate::sys::bpf_program;

/// XDP links. Each keeps its program attached for as long as any process holds it.
#[derive(Clone, Debug, Default)]
pub(crate) struct XdpLinks(Vec<Arc<OwnedFd>>);

impl XdpLinks {
    pub(super) fn one(link: &Arc<OwnedFd>) -> Self {
        Self(vec![Arc::clone(link)])
    }

    /// Takes what another process has sent. `None` if any descriptor is not an XDP link.
    pub(crate) fn received(descriptors: Vec<OwnedFd>) -> Option<Self> {
        let mut links = Vec::new();
        for fd in descriptors {
            bpf_program::interface_of(fd.as_fd())?;
            links.push(Arc::new(fd));
        }
        Some(Self(links))
    }

    /// The link that is attached to `device`.
    pub(crate) fn on(&self, device: &Device) -> Option<&Arc<OwnedFd>> {
        self.0.iter().find(|link| bpf_program::interface_of(link.as_fd()) == Some(device.index()))
    }

    pub(crate) fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.0.iter().map(AsFd::as_fd).collect()
    }
}

impl FromIterator<Self> for XdpLinks {
    fn from_iter<I: IntoIterator<Item = Self>>(lists: I) -> Self {
        Self(lists.into_iter().flat_map(|links| links.0).collect())
    }
}
