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
/// Frames that a driver keeps beyond its own share when the deepest RX ring is full.
const HOST_MARGIN: u32 = 64;
/// Assumed where a driver does not tell the sizes of its rings.
const TYPICAL_RINGS: Rings = Rings { rx: 1024, tx: 1024 };

/// The settings with every default worked out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RingSizes {
    pub(crate) rx: Option<u32>,
    pub(crate) tx: Option<u32>,
    pub(crate) fill: u32,
    pub(crate) comp: u32,
    pub(crate) fill_frames: u32,
    /// How many of those the driver must be left with.
    driver_frames: u32,
}

impl RingSizes {
    /// A socket that joins a queue has no fill or completion ring of its own.
    pub(super) fn to_join(
        options: &SocketOptions,
        directions: Directions,
        queue: &DeviceQueue,
    ) -> Self {
        let first_rx = queue.registration().socket.rx.as_ref().map(RingMemory::size);
        let rx = options.rx_ring.or(first_rx).unwrap_or(DEFAULT_RING);
        Self {
            rx: directions.receives().then_some(rx),
            tx: directions.sends().then_some(options.tx_ring),
            fill: 0,
            comp: 0,
            fill_frames: 0,
            driver_frames: 0,
        }
    }

    /// For the first socket of a device queue. `driver` is the device if its driver may get the frames,
    /// as it does not in copy mode.
    pub(crate) fn new(
        options: &SocketOptions,
        directions: Directions,
        frames: Census,
        driver: Option<&Device>,
        fallbacks: &mut Vec<Fallback>,
    ) -> Result<Self> {
        let nic_rings = match driver {
            Some(device) => device.rings().unwrap_or(TYPICAL_RINGS),
            None => Rings { rx: 0, tx: 0 },
        };
        let sizer = RingSizer { options, directions, driver, nic_rings };

        let fill_frames = sizer.fill_frames(frames.pool);
        let within_reach = frames.pool + frames.user + frames.kernel;
        // A socket that only sends can wait for frames, unless there are none that could ever come.
        if frames.pool < fill_frames as usize || within_reach == 0 {
            return Err(too_few_frames(frames, fill_frames.max(1)));
        }
        let driver_frames = sizer.driver_frames(fill_frames)?;
        let usual = sizer.fill_frames(within_reach + frames.lost);
        if fill_frames < usual {
            let reason =
                format!("it gets {fill_frames} of {usual} frames, as {}", describe(frames));
            fallbacks.push(Fallback::new(FallbackKind::Frames, reason));
        }

        let comp = sizer.comp_ring();
        Ok(Self {
            rx: directions.receives().then_some(sizer.rx_ring(fill_frames, driver_frames)),
            tx: directions.sends().then_some(sizer.tx_ring(comp)),
            fill: sizer.fill_ring(fill_frames),
            comp,
            fill_frames,
            driver_frames,
        })
    }

    /// `driver` is the device if the bind got zero-copy mode.
    pub(crate) fn receiving(&self, driver: Option<&Device>, multi_buffer: bool) -> Receiving {
        Receiving {
            fill_frames: self.fill_frames as usize,
            driver_frames: driver.map_or(0, |_| self.driver_frames as usize),
            overwrites_tail: multi_buffer
                && driver.is_some_and(|device| device.has(Quirk::OverwritesTail)),
        }
    }
}

/// Works out each size for the first socket of a device queue.
struct RingSizer<'a> {
    options: &'a SocketOptions,
    directions: Directions,
    /// `None` in copy mode.
    driver: Option<&'a Device>,
    /// Zero in copy mode, where the NIC's rings hold no frame of the UMEM.
    nic_rings: Rings,
}

impl RingSizer<'_> {
    fn driver_has(&self, quirk: Quirk) -> bool {
        self.driver.is_some_and(|device| device.has(quirk))
    }

    /// How many frames the kernel gets for receiving, if the pool has `free`.
    fn fill_frames(&self, free: usize) -> u32 {
        let mut for_sockets = match self.options.rx_ring {
            _ if !self.directions.receives() => 0,
            Some(slots) => slots.saturating_mul(self.options.sharers).min(MAX_RING),
            None if self.options.has_deepest_rx_ring => MAX_RING,
            None => DEFAULT_RING,
        };
        // A zero-copy socket supplies the queue's buffers even if it only sends.
        if for_sockets + self.nic_rings.rx == 0 {
            return 0;
        }
        if let Some(frames) = self.options.fill_frames {
            return frames;
        }
        if self.driver_has(Quirk::NeedsWholeRing) {
            for_sockets = for_sockets.max(REFILL_BLOCK);
        }
        // A quarter of the pool stays for sending.
        let affordable = if self.directions.sends() { free - free / 4 } else { free } as u32;
        let most = self.options.fill_ring.unwrap_or(MAX_RING).min(affordable).max(1);
        (for_sockets + self.nic_rings.rx + FILL_MARGIN).min(most)
    }

    /// How many of the `fill_frames` the driver must be left with.
    fn driver_frames(&self, fill_frames: u32) -> Result<u32> {
        match self.driver {
            Some(device) if device.has(Quirk::NeedsWholeRing) => {
                let driver_frames = self.nic_rings.rx + REFILL_BLOCK;
                let needed = driver_frames + FILL_MARGIN;
                if fill_frames < needed {
                    return Err(starves(device, fill_frames, needed));
                }
                Ok(driver_frames)
            }
            _ => Ok(self.nic_rings.rx.min(fill_frames / 2)),
        }
    }

    fn rx_ring(&self, fill_frames: u32, driver_frames: u32) -> u32 {
        if let Some(slots) = self.options.rx_ring {
            return slots;
        }
        if self.options.has_deepest_rx_ring {
            return self.deepest_rx_ring(fill_frames, driver_frames);
        }
        // The RX rings must fill up before the driver runs out, or it would drop the kernel's packets too.
        let beyond_driver = fill_frames.saturating_sub(self.nic_rings.rx).max(fill_frames / 8);
        let for_each_socket = beyond_driver.saturating_sub(1) / self.options.sharers;
        DEFAULT_RING.min(power_of_two_within(for_each_socket))
    }

    fn deepest_rx_ring(&self, fill_frames: u32, driver_frames: u32) -> u32 {
        // In copy mode the host's own traffic needs no frames, so the ring may hold all of them.
        if self.driver.is_none() {
            return fill_frames.next_power_of_two();
        }
        let spare = fill_frames - driver_frames;
        power_of_two_within(spare - HOST_MARGIN.min(spare / 2))
    }

    fn fill_ring(&self, fill_frames: u32) -> u32 {
        // The kernel frees fill slots late, so a ring of just `fill_frames` would look full.
        let default = (fill_frames + FILL_MARGIN).next_power_of_two().min(MAX_RING);
        self.options.fill_ring.unwrap_or(default)
    }

    fn comp_ring(&self) -> u32 {
        let senders = self.options.sharers.next_power_of_two();
        let all_tx_slots = self.options.tx_ring.saturating_mul(senders).min(MAX_RING);
        let default = if self.directions.sends() { all_tx_slots } else { 1 };
        let slots = self.options.comp_ring.unwrap_or(default);
        if self.driver_has(Quirk::LosesWhenFull) {
            return slots.min(power_of_two_within(self.nic_rings.tx / 2));
        }
        slots
    }

    fn tx_ring(&self, comp_ring: u32) -> u32 {
        // From joined sockets, a driver takes at once what both its own ring and the completion ring
        // have room for, and looks at one more. Some kernels put that in an array as long as this
        // socket's TX ring, unchecked.
        let taken_at_once = self.nic_rings.tx.next_power_of_two().min(comp_ring.saturating_mul(2));
        self.options.tx_ring.max(taken_at_once)
    }
}

/// How many frames a UMEM needs for a queue of `device` to get a full fill ring in zero-copy mode.
pub(crate) fn frames_for_zero_copy(device: &Device) -> u32 {
    let nic_ring = device.rings().unwrap_or(TYPICAL_RINGS).rx;
    let fill_frames = DEFAULT_RING + nic_ring + FILL_MARGIN;
    // A quarter of the pool stays for sending.
    fill_frames.div_ceil(3) * 4
}

/// The largest power of two that is at most `limit`, or 1 if that is 0.
fn power_of_two_within(limit: u32) -> u32 {
    1 << limit.max(1).ilog2()
}

/// The kernel reserves a completion slot for each piece as it takes it. Every multi-buffer sender can be
/// halfway through a packet, and with too few `slots` none of them could ever finish.
pub(super) fn check_completion_slots(slots: u32, senders: usize, max_pieces: usize) -> Result<()> {
    let needed = senders * max_pieces;
    if needed <= slots as usize {
        return Ok(());
    }
    let reason = format!("its multi-buffer senders need {needed} completion slots");
    Err(Error::invalid(OPERATION, reason, "raise the first socket's `comp_ring`"))
}

fn starves(device: &Device, frames: u32, needed: u32) -> Error {
    let driver = device.the_driver();
    let name = device.name();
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

#[cfg(feature = "testing")]
#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Model;

    #[test]
    fn a_socket_that_only_sends_gives_mlx5_enough() {
        let device = Model { driver: "mlx5_core", ..Model::default() }.device();
        let options = SocketOptions::new();
        let frames = Census { pool: 8192, user: 0, kernel: 0, lost: 0 };
        let sizes =
            RingSizes::new(&options, Directions::Tx, frames, Some(&device), &mut vec![]).unwrap();
        assert_eq!(sizes.fill_frames, 512 + REFILL_BLOCK + FILL_MARGIN);
    }

    #[test]
    fn the_deepest_rx_ring_holds_every_frame_that_the_host_can_spare() {
        let depth = |fill_frames, driver: Option<&Device>| {
            let mut options = SocketOptions::new().fill_frames(fill_frames);
            options.has_deepest_rx_ring = true;
            let frames = Census { pool: 8192, user: 0, kernel: 0, lost: 0 };
            let sizes = RingSizes::new(&options, Directions::Both, frames, driver, &mut vec![]);
            sizes.unwrap().rx.unwrap()
        };
        let device = Model { rings: Rings { rx: 512, tx: 256 }, ..Model::default() }.device();
        assert_eq!(depth(6144, None), 8192);
        assert_eq!(depth(4096 + 512 + HOST_MARGIN, Some(&device)), 4096);
        assert_eq!(depth(4095 + 512 + HOST_MARGIN, Some(&device)), 2048);
        assert_eq!(depth(1, Some(&device)), 1);
    }

    #[test]
    fn a_stalled_reader_leaves_the_driver_its_ring() {
        for (pool, driver_ring) in
            [(8192, 256), (8192, 511), (8192, 4096), (1536, 512), (1024, 256)]
        {
            let frames = Census { pool, user: 0, kernel: 0, lost: 0 };
            let rings = Rings { rx: driver_ring, tx: 256 };
            let device = Model { rings, ..Model::default() }.device();
            let sizes = RingSizes::new(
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
