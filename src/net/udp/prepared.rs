//! The second half of a bind, which may have to run on another thread.

use std::io;

use super::admission::Admission;
use super::config::{SocketCount, UdpConfig};
use super::endpoint::{Endpoint, Inheritance};
use super::kernel::Kernel;
use super::settings::{Setters, Settings};
use super::socket::Udp;

/// A bind that has its kernel sockets, and no fast path yet.
pub(super) struct PreparedBind {
    pub(super) kernel: Kernel,
    pub(super) config: UdpConfig,
    pub(super) settings: Settings,
    inheritance: Inheritance,
    /// Present if nothing slow is left to do.
    pub(super) admission: Option<Admission>,
}

impl PreparedBind {
    pub(super) fn new(
        kernel: Kernel,
        config: UdpConfig,
        inheritance: Inheritance,
    ) -> io::Result<Self> {
        let setters = if kernel.is_made_here {
            Setters::OnlyXskit
        } else {
            Setters::Anyone { default_ttl: None }
        };
        let settings =
            Settings::new(kernel.bound_to, kernel.last_port()).read(kernel.first(), setters)?;
        let mut admission = None;
        if inheritance.old.is_none() {
            admission = Admission::at_once(&kernel, &config, &settings);
        }
        Ok(Self { kernel, config, settings, inheritance, admission })
    }

    #[cfg(feature = "net")]
    pub(super) fn may_block(&self) -> bool {
        self.admission.is_none()
    }

    pub(super) fn finish<W: Default>(self) -> io::Result<Udp<W>> {
        Ok(self.finish_for(SocketCount::One)?.remove(0))
    }

    pub(super) fn finish_for<W: Default>(self, count: SocketCount) -> io::Result<Vec<Udp<W>>> {
        let Self { kernel, config, settings, inheritance, admission } = self;
        let admission = match admission {
            Some(admission) => admission,
            None => Admission::new(
                &kernel,
                &config,
                &settings,
                inheritance.old.as_ref(),
                &inheritance.links,
            )?,
        };
        let handles = Endpoint::open(kernel, config, settings, count, admission, inheritance)?;
        Ok(handles.into_iter().map(Udp::new).collect())
    }
}
