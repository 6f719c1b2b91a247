//! Declining generic mode where it would cost the host its GRO.
//!
//! Under a generic program the kernel merges none of the interface's packets, and the host's own TCP
//! takes several times the CPU time. A UDP socket can go through the kernel instead, so by default it does.

use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::config::UdpConfig;
use crate::device::{Device, Quirk};
use crate::error::{Error, ErrorKind, Result};
use crate::program::{self, ATTACH_OPERATION};
use crate::want::Want;

const OPERATION: &str = "have the fast path without slowing the host";
/// Finding out takes loading a program, which a burst of binds should not repeat.
const MEMORY: Duration = Duration::from_secs(1);

impl UdpConfig {
    /// Whether the user has asked for generic mode, or for the fast path at any cost.
    pub(super) fn accepts_generic_mode(&self) -> bool {
        self.fast_path == Some(Want::Required) || self.port.native == Want::Never
    }

    /// Whether it would sooner go through the kernel than attach a generic program to `device`.
    pub(super) fn declines_generic_mode_on(&self, device: &Device) -> bool {
        let may_fall_back = self.port.native == Want::Preferred
            && self.port.zero_copy() != Want::Required
            && self.port.foreign_map().is_none();
        may_fall_back && !self.accepts_generic_mode() && would_lose_gro(device)
    }
}

/// A program that is there already has decided the mode, and has cost whatever that costs.
pub(super) fn would_lose_gro(device: &Device) -> bool {
    device.program_id().is_none() && device.does_own_gro()
}

/// Fails if `device` is known to have generic mode alone.
pub(super) fn check_has_native(device: &Device) -> Result<()> {
    if device.has(Quirk::PassesProgramDown) {
        return Err(declined(device, device.effect_of(Quirk::PassesProgramDown), None));
    }
    if device.reports_native() != Some(false) {
        return Ok(());
    }
    let refusal = program::explain_refusal(Errno::EOPNOTSUPP, device);
    Err(declined(device, refusal.reason(), Some(refusal.remedy())))
}

/// `error` comes from opening `device` with native mode required.
pub(super) fn decline_if_refused(device: &Device, error: Error) -> Error {
    let is_for_any_mode = matches!(error.kind(), ErrorKind::Busy | ErrorKind::PermissionDenied);
    if error.operation() != ATTACH_OPERATION || is_for_any_mode {
        return error;
    }
    declined(device, error.reason(), Some(error.remedy()))
}

fn declined(device: &Device, why_not_native: &str, remedy: Option<&str>) -> Error {
    let reason = format!(
        "{why_not_native}, and generic mode would switch GRO off for the host's own traffic"
    );
    let accept = "to accept that cost, bind with `fast_path(Want::Required)`";
    let remedy = remedy.map_or(accept.to_owned(), |remedy| format!("{remedy}; or, {accept}"));
    Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy).on(device.name())
}

pub(super) fn is_declined(error: &Error) -> bool {
    error.operation() == OPERATION
}

/// The last time that generic mode was declined in a network namespace.
#[derive(Debug, Default)]
pub(super) struct LastDeclined(Option<Declined>);

#[derive(Debug)]
struct Declined {
    at: Instant,
    interface: u32,
    reason: String,
    remedy: String,
}

impl LastDeclined {
    /// Calls `open`, unless it has just declined generic mode on `device`.
    pub(super) fn open<T>(
        &mut self,
        device: &Device,
        config: &UdpConfig,
        open: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(Declined { at, interface, reason, remedy }) = &self.0
            && *interface == device.index()
            && at.elapsed() < MEMORY
            && config.declines_generic_mode_on(device)
        {
            let error = Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy);
            return Err(error.on(device.name()));
        }
        let opened = open();
        if let Err(error) = &opened
            && is_declined(error)
        {
            self.0 = Some(Declined {
                at: Instant::now(),
                interface: device.index(),
                reason: error.reason().to_owned(),
                remedy: error.remedy().to_owned(),
            });
        }
        opened
    }
}
