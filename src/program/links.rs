//! The BPF links that one process hands to the next, since detaching a program resets many NICs.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::device::Device;
use crate::sys::bpf_program;

/// XDP links. Each keeps its program attached for as long as any process holds it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Links(Vec<Arc<OwnedFd>>);

impl Links {
    pub(super) fn one(link: &Arc<OwnedFd>) -> Self {
        Self(vec![Arc::clone(link)])
    }

    /// `None` if any is something else.
    pub(crate) fn received(descriptors: Vec<OwnedFd>) -> Option<Self> {
        let check = |fd: OwnedFd| bpf_program::interface_of(fd.as_fd()).map(|_| Arc::new(fd));
        descriptors.into_iter().map(check).collect::<Option<_>>().map(Self)
    }

    pub(crate) fn on(&self, device: &Device) -> Option<&Arc<OwnedFd>> {
        self.0.iter().find(|link| bpf_program::interface_of(link.as_fd()) == Some(device.index()))
    }

    pub(crate) fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.0.iter().map(AsFd::as_fd).collect()
    }
}

impl FromIterator<Self> for Links {
    fn from_iter<I: IntoIterator<Item = Self>>(each: I) -> Self {
        Self(each.into_iter().flat_map(|links| links.0).collect())
    }
}
