//! Finding out that a bind is sure to fail, without making it.
//!
//! A port attaches its program before it binds, and attaching resets many NICs. So it asks here first.
//! Each check gives the error that the bind would give, and lets the bind go ahead if there is any doubt.

use std::os::fd::AsFd;

use nix::errno::Errno;

use super::diagnose::{self, BindStep};
use super::options::{Directions, OPERATION, SocketOptions};
use super::sending;
use super::sizes::{self, RingSizes};
use crate::device::{Device, Features, Quirk};
use crate::error::Result;
use crate::sys::{abi, sock, xsk};
use crate::umem::{Census, Layout};
use crate::want::Want;

/// What the kernel offers to this thread's AF_XDP sockets, on any interface.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SocketSupport {
    /// Why no socket can be opened, if none can. The other fields then mean nothing.
    pub(crate) refusal: Option<Errno>,
    pub(crate) lacks_multi_buffer: bool,
    pub(crate) lacks_tx_budget: bool,
    pub(crate) lacks_xmit_batch: bool,
}

impl SocketSupport {
    pub(crate) const FULL: Self = Self {
        refusal: None,
        lacks_multi_buffer: false,
        lacks_tx_budget: false,
        lacks_xmit_batch: false,
    };

    /// Tries what `options` and `multi_buffer` require on a socket that is never bound.
    pub(crate) fn probe(options: &SocketOptions, multi_buffer: bool) -> Self {
        let mut support = Self::FULL;
        let socket = match xsk::socket() {
            Ok(socket) => socket,
            Err(errno) => return Self { refusal: Some(errno), ..support },
        };
        if multi_buffer {
            // The kernel checks the flags before it looks for the interface, and none has the index 0.
            let bound = xsk::bind(socket.as_fd(), 0, 0, libc::XDP_USE_SG, None);
            support.lacks_multi_buffer = bound == Err(Errno::EINVAL);
        }
        if let Some(budget) = options.tx_budget {
            // A kernel that has the option refuses it with EACCES, as the socket has no TX ring.
            let set =
                sock::set_option(socket.as_fd(), libc::SOL_XDP, abi::XDP_MAX_TX_SKB_BUDGET, budget);
            support.lacks_tx_budget = set == Err(Errno::ENOPROTOOPT);
        }
        if options.xmit_batch.is_some() {
            support.lacks_xmit_batch = !sending::kernel_has_xmit_batch();
        }
        support
    }

    pub(crate) fn check_socket_opens(&self) -> Result<()> {
        match self.refusal {
            Some(errno) => Err(diagnose::explain_socket(OPERATION, errno)),
            None => Ok(()),
        }
    }
}

/// The bind of a queue's first socket, and of those that join it, as a port means to make them.
pub(crate) struct Precheck<'a> {
    pub(crate) options: &'a SocketOptions,
    pub(crate) directions: Directions,
    pub(crate) device: &'a Device,
    /// `None` where the kernel does not tell.
    pub(crate) features: Option<Features>,
    pub(crate) layout: &'a Layout,
    pub(crate) support: &'a SocketSupport,
}

impl Precheck<'_> {
    /// `frames` is the best that the UMEM can look like by then. This says how many the bind takes at least.
    pub(crate) fn run(&self, frames: Census) -> Result<usize> {
        if self.directions.receives() && !self.options.drop_oversize {
            diagnose::check_mtu(self.device, self.layout)?;
        }
        if self.support.lacks_multi_buffer {
            let step = BindStep::Bind { zero_copy: false };
            return Err(diagnose::explain(step, Errno::EINVAL, self.device, self.layout));
        }
        if self.requires_zero_copy() {
            self.check_driver_has_zero_copy()?;
        }
        // Copy mode needs the fewest frames, and is what a preference falls back to.
        let driver = self.requires_zero_copy().then_some(self.device);
        let sizes = RingSizes::new(self.options, self.directions, frames, driver, &mut Vec::new())?;
        if self.directions.sends() {
            self.check_checksum_offload()?;
            if self.is_sure_to_copy() {
                self.check_sending_in_copy_mode(&sizes)?;
            }
        }
        Ok(sizes.fill_frames as usize)
    }

    fn requires_zero_copy(&self) -> bool {
        self.options.wants_zero_copy() == Want::Required
    }

    fn is_sure_to_copy(&self) -> bool {
        match self.options.wants_zero_copy() {
            Want::Never => true,
            Want::Required => false,
            Want::Preferred => self.options.forbids_native || self.driver_lacks_zero_copy(),
        }
    }

    /// The kernel goes by these same features.
    fn driver_lacks_zero_copy(&self) -> bool {
        let Some(features) = self.features else { return false };
        !features.zero_copy || (self.layout.multi_buffer && features.zero_copy_max_pieces <= 1)
    }

    fn check_driver_has_zero_copy(&self) -> Result<()> {
        // Some drivers withdraw all their features while a setting rules out native mode. They then refuse
        // the program, which resets nothing, and the error for that names the setting.
        let has_native = self.features.is_some_and(|features| features.native);
        if has_native && self.driver_lacks_zero_copy() {
            let errno = Errno::EOPNOTSUPP;
            return Err(diagnose::explain_zero_copy_bind(errno, self.device, self.layout));
        }
        Ok(())
    }

    fn check_checksum_offload(&self) -> Result<()> {
        if self.options.checksum_offload != Want::Required {
            return Ok(());
        }
        let driver_may_have_it = self
            .features
            .is_none_or(|features| sending::driver_offloads_checksums(self.device, &features));
        let works_in_zero_copy_mode = driver_may_have_it && !self.is_sure_to_copy();
        let works_in_copy_mode =
            !self.device.has(Quirk::SendsFromUmem) && !self.requires_zero_copy();
        if self.layout.has_tx_metadata() && (works_in_zero_copy_mode || works_in_copy_mode) {
            return Ok(());
        }
        let reason = sending::why_no_checksum_offload(self.device, self.layout, true);
        Err(sending::no_checksum_offload(reason))
    }

    fn check_sending_in_copy_mode(&self, sizes: &RingSizes) -> Result<()> {
        if self.support.lacks_tx_budget {
            let errno = Errno::ENOPROTOOPT;
            return Err(diagnose::explain(BindStep::TxBudget, errno, self.device, self.layout));
        }
        if self.support.lacks_xmit_batch {
            return Err(sending::no_xmit_batch());
        }
        if self.layout.multi_buffer {
            let slots = self.options.tx_ring.min(sizes.comp) as usize;
            let max_pieces = sending::copy_mode_pieces(self.device, self.layout).min(slots);
            sizes::check_completion_slots(sizes.comp, self.options.sharers as usize, max_pieces)?;
        }
        Ok(())
    }
}
