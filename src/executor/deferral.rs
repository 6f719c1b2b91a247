//! Deferring an interface's interrupts for as long as a run lasts.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use crate::device::{Device, DeviceFiles};
use crate::queue::SocketInfo;
use crate::want::{Fallback, FallbackKind};

/// After this many empty polls in a row, the interrupt is unmasked again.
const EMPTY_POLLS: u128 = 2;

/// The interfaces whose interrupts are deferred, by index. Dropping it restores their settings.
#[derive(Debug, Default)]
pub(super) struct Deferrals(HashMap<u32, Saved>);

/// An interface's settings as they were, which are written back on drop.
#[derive(Debug)]
struct Saved {
    files: DeviceFiles,
    settings: Vec<(&'static str, String)>,
}

impl Deferrals {
    /// Has a timer poll the driver of `socket` every `interval` in place of its interrupt.
    pub(super) fn apply(&mut self, socket: &SocketInfo, interval: Duration) -> Option<Fallback> {
        let error = self.write(socket, interval).err()?;
        let (name, queue) = (socket.interface(), socket.queue());
        let reason = format!("the settings of {name} queue {queue} cannot be changed: {error}");
        Some(Fallback::new(FallbackKind::InterruptDeferral, reason))
    }

    fn write(&mut self, socket: &SocketInfo, interval: Duration) -> io::Result<()> {
        if self.0.contains_key(&socket.ifindex()) {
            return Ok(());
        }
        let device = Device::query(socket.interface())?;
        if !socket.is_bound_to(&device) {
            return Err(io::Error::other("the executor runs in another network namespace"));
        }
        let mut saved = Saved { files: DeviceFiles::open(&device)?, settings: Vec::new() };
        for (name, value) in
            [("napi_defer_hard_irqs", EMPTY_POLLS), ("gro_flush_timeout", interval.as_nanos())]
        {
            saved.settings.push((name, saved.files.read(name)?));
            saved.files.write(name, &value.to_string())?;
        }
        self.0.insert(socket.ifindex(), saved);
        Ok(())
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        for (name, value) in &self.settings {
            // A deleted interface has nothing to restore.
            let _ = self.files.write(name, value);
        }
    }
}
