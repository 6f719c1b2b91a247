//! The sizes of a new socket's rings, and how many frames it starts with.

use super::options::{DEFAULT_RING, Directions, MAX_RING, OPERATION, SocketOptions};
use crate::device::{Device, Quirk};
use crate::error::{Error, ErrorKind, Result};
use crate::queue::{DeviceQueue, Receiving};
use crate::ring::RingMemory;
use crate::sys::ethtool::Rings;
use crate::umem::Census;
use crate::want::{Fallback, FallbackKind};

/// Frames beyond the RX ring and the driver's ring, for drivers that refill in bursts.
const FILL_MARGIN: u32 = 128;
/// The most frames that a driver refills in one piece: all of them or none.
const REFILL_BLOCK: u32 = 64;
/// Assumed where a driver does not tell the sizes of its rings.
const TYPICAL_RINGS: Rings = Rings { rx: 1024, tx: 1024 };

/// The settings with every default worked out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub(super) rx: Option<u32>,
    pub(super) tx: Option<u32>,
    pub(super) fill: u32,
    pub(super) comp: u32,
    pub(super) fill_frames: u32,
    /// How many of those the driver must be left with.
    driver_frames: u32,
}

impl Sizes {
    /// A socket that joins a queue has no fill or completion ring of its own.
    pub(super) fn to_join(options: &SocketOptions, to: Directions, queue: &DeviceQueue) -> Self {
        let first_rx = queue.registration().socket.rx.as_ref().map(RingMemory::size);
        let rx = to.receives().then(|| options.rx_ring.or(first_rx).unwrap_or(DEFAULT_RING));
        let tx = to.sends().then_some(options.tx_ring);
        Self { rx, tx, fill: 0, comp: 0, fill_frames: 0, driver_frames: 0 }
    }

    /// For the first socket of a device queue. `driver` is the device if its driver may get the frames,
    /// as it does not in copy mode.
    pub(super) fn new(
        options: &SocketOptions,
        to: Directions,
        frames: Census,
        driver: Option<&Device>,
        fallbacks: &mut Vec<Fallback>,
    ) -> Result<Self> {
        let SocketOptions { rx_ring, tx_ring, fill_ring, comp_ring, sharers, .. } = *options;
        let rings = driver.map(|device| device.rings().unwrap_or(TYPICAL_RINGS));
        let Rings { rx: driver_ring, tx: driver_tx_ring } = rings.unwrap_or(Rings { rx: 0, tx: 0 });
        let has = |quirk| driver.is_some_and(|device| device.has(quirk));
        let rx_rings = rx_ring.map(|slots| slots.saturating_mul(sharers).min(MAX_RING));
        let rx_wanted = if to.receives() { rx_rings.unwrap_or(DEFAULT_RING) } else { 0 };
        let fill_frames_of = |free: usize| {
            // A zero-copy socket takes over the queue's buffers even if it only sends.
            if rx_wanted + driver_ring == 0 {
                return 0;
            }
            let affordable = if to.sends() { free - free / 4 } else { free } as u32;
            let most = fill_ring.unwrap_or(MAX_RING).min(affordable).max(1);
            let beside =
                if has(Quirk::NeedsWholeRing) { rx_wanted.max(REFILL_BLOCK) } else { rx_wanted };
            options.fill_frames.unwrap_or((beside + driver_ring + FILL_MARGIN).min(most))
        };
        let Census { pool, user, kernel, lost } = frames;
        let fill_frames = fill_frames_of(pool);
        // One that only sends can wait for frames, unless there are none that could ever come.
        if pool < fill_frames as usize || pool + user + kernel == 0 {
            return Err(too_few_frames(frames, fill_frames.max(1)));
        }
        let driver_frames = if has(Quirk::NeedsWholeRing) {
            driver_ring + REFILL_BLOCK
        } else {
            driver_ring.min(fill_frames / 2)
        };
        if let Some(device) = driver.filter(|_| has(Quirk::NeedsWholeRing))
            && fill_frames < driver_frames + FILL_MARGIN
        {
            return Err(starves(device, fill_frames, driver_frames + FILL_MARGIN));
        }
        let usual = fill_frames_of(pool + user + kernel + lost);
        if fill_frames < usual {
            let reason =
                format!("it gets {fill_frames} of {usual} frames, as {}", describe(frames));
            fallbacks.push(Fallback::new(FallbackKind::Frames, reason));
        }

        // The RX rings must fill up before the driver runs out, or it would drop the kernel's packets too.
        let beyond_driver = fill_frames.saturating_sub(driver_ring).max(fill_frames / 8);
        let rx_default =
            DEFAULT_RING.min(1 << (beyond_driver.saturating_sub(1) / sharers).max(1).ilog2());
        // The kernel frees fill slots late, so a ring of just `fill_frames` would look full.
        let fill_default = (fill_frames + FILL_MARGIN).next_power_of_two().min(MAX_RING);
        let all_tx_slots = tx_ring.saturating_mul(sharers.next_power_of_two()).min(MAX_RING);
        let mut comp = comp_ring.unwrap_or(if to.sends() { all_tx_slots } else { 1 });
        if has(Quirk::LosesWhenFull) {
            comp = comp.min(1 << (driver_tx_ring / 2).max(1).ilog2());
        }
        // From joined sockets, a driver takes at once what both its own ring and the completion ring
        // have room for, and looks at one more. Some kernels put that in an array as long as this
        // socket's TX ring, unchecked.
        let tx = tx_ring.max(driver_tx_ring.next_power_of_two().min(comp.saturating_mul(2)));
        Ok(Self {
            rx: to.receives().then(|| rx_ring.unwrap_or(rx_default)),
            tx: to.sends().then_some(tx),
            fill: fill_ring.unwrap_or(fill_default),
            comp,
            fill_frames,
            driver_frames,
        })
    }

    /// `driver` is the device if the bind got zero-copy mode.
    pub(super) fn receiving(&self, driver: Option<&Device>, multi_buffer: bool) -> Receiving {
        Receiving {
            fill_frames: self.fill_frames as usize,
            driver_frames: driver.map_or(0, |_| self.driver_frames as usize),
            overwrites_tail: multi_buffer && driver.is_some_and(|it| it.has(Quirk::OverwritesTail)),
        }
    }
}

fn starves(device: &Device, frames: u32, needed: u32) -> Error {
    let (driver, name) = (device.the_driver(), device.name());
    let reason =
        format!("{driver} can stall with {frames} frames to receive into, and needs {needed}");
    let remedy = format!(
        "give it more frames, which may need a higher `ulimit -l`; shrink its RX ring with \
         `ethtool -G {name}`; or use copy mode"
    );
    Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy)
}

fn describe(Census { pool, user, kernel, lost }: Census) -> String {
    format!(
        "the Umem has {pool} free: {user} are with the program, {kernel} with open sockets, and \
         {lost} are lost with closed ones"
    )
}

pub(super) fn too_few_frames(frames: Census, needed: u32) -> Error {
    let reason = format!("it needs {needed} frames, and {}", describe(frames));
    let remedy = if frames.lost > 0 {
        "close any duplicate of a closed socket's descriptor, or make a new Umem"
    } else {
        "give the Umem more frames, or lower `SocketOptions::fill_frames`"
    };
    Error::new(ErrorKind::OutOfFrames, OPERATION, reason, remedy)
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use super::*;
    use crate::device::Model;

    #[test]
    fn a_socket_that_only_sends_gives_mlx5_enough() {
        let device = Device::modelled(Model { driver: "mlx5_core", ..Model::default() });
        let (options, frames) =
            (SocketOptions::new(), Census { pool: 8192, user: 0, kernel: 0, lost: 0 });
        let sizes =
            Sizes::new(&options, Directions::Tx, frames, Some(&device), &mut vec![]).unwrap();
        assert_eq!(sizes.fill_frames, 512 + REFILL_BLOCK + FILL_MARGIN);
    }

    #[test]
    fn a_stalled_reader_leaves_the_driver_its_ring() {
        for (pool, driver_ring) in
            [(8192, 256), (8192, 511), (8192, 4096), (1536, 512), (1024, 256)]
        {
            let frames = Census { pool, user: 0, kernel: 0, lost: 0 };
            let rings = Rings { rx: driver_ring, tx: 256 };
            let device = Device::modelled(Model { rings, ..Model::default() });
            let sizes = Sizes::new(
                &SocketOptions::new(),
                Directions::Both,
                frames,
                Some(&device),
                &mut vec![],
            )
            .unwrap();
            assert!(sizes.fill_frames > sizes.rx.unwrap() + driver_ring, "{sizes:?}");
            assert!(sizes.fill_frames as usize <= pool - pool / 4, "{sizes:?}");
            assert!(sizes.fill > sizes.fill_frames, "{sizes:?}");
        }
    }
}
