//! Timing a handler on in-memory rings. The clock stops while the simulator plays the kernel.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::{Bench, OPERATION, Rig, Sample, check_fit};
use crate::bind::SocketOptions;
use crate::diagnostics::Counts;
use crate::error::{Error, ErrorKind, Result};
use crate::socket::Socket;
use crate::testing::simulator::KernelPlayer;
use crate::testing::{MemoryKernel, Profile, TrafficCursor};
use crate::umem::Batch;

/// The packets between two turns of the kernel.
const ROUND: u64 = 1024;
/// A driver may need a few turns to wake up and refill.
const MOST_IDLE_TURNS: u32 = 1000;

/// Whether the handler is given received packets, or makes its own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Receiver,
    Sender,
}

pub(super) struct MemoryRig<H> {
    handler: H,
    role: Role,
    socket: Socket,
    batch: Batch,
    stage: Arc<Mutex<KernelStage>>,
}

/// The kernel's side. It also gets a turn whenever the handler waits for it, as in `send_all`.
struct KernelStage {
    kernel: MemoryKernel,
    cursor: TrafficCursor,
    /// The time of the turns that it took while the handler's clock ran.
    time_in_waits: Duration,
    /// Turns in a row in which no packet moved.
    idle_turns: u32,
}

fn lock(stage: &Mutex<KernelStage>) -> MutexGuard<'_, KernelStage> {
    stage.lock().unwrap_or_else(PoisonError::into_inner)
}

impl KernelStage {
    /// Completes what has been sent, and delivers up to `packets`.
    fn take_turn(&mut self, packets: u64) -> Result<()> {
        let mut has_moved = self.kernel.complete_all() > 0;
        for _ in 0..packets {
            if !self.kernel.deliver(self.cursor.current()) {
                break;
            }
            self.cursor.skip(1);
            has_moved = true;
        }
        self.idle_turns = if has_moved { 0 } else { self.idle_turns + 1 };
        if self.idle_turns > MOST_IDLE_TURNS {
            return Err(Error::new(
                ErrorKind::TimedOut,
                OPERATION,
                "no packet moves any more",
                "have the handler send or drop the frames that it takes, and a sender send some in each call",
            ));
        }
        Ok(())
    }
}

impl KernelPlayer for Mutex<KernelStage> {
    fn play_for_waiter(&self) -> Result<()> {
        let start = Instant::now();
        let mut stage = lock(self);
        stage.take_turn(0)?;
        stage.time_in_waits += start.elapsed();
        Ok(())
    }
}

impl<H: FnMut(&mut Batch, &mut Socket) -> Result<()>> MemoryRig<H> {
    pub(super) fn new(
        bench: &Bench,
        profile: Option<&Profile>,
        role: Role,
        handler: H,
    ) -> Result<Self> {
        let umem = bench.umem_for(role).build()?;
        check_fit(&bench.traffic, &umem)?;
        let options = SocketOptions::new();
        let (kernel, queues) = match profile {
            Some(profile) => MemoryKernel::with_profile(profile, &umem, &options)?,
            None => MemoryKernel::new(&umem, &options)?,
        };
        let socket = Socket::new(queues)?;
        for fallback in socket.info().fallbacks() {
            eprintln!("{fallback}");
        }
        let stage = Arc::new_cyclic(|stage: &Weak<Mutex<KernelStage>>| {
            kernel.set_player(stage.clone());
            let cursor = bench.traffic.cursor();
            Mutex::new(KernelStage { kernel, cursor, time_in_waits: Duration::ZERO, idle_turns: 0 })
        });
        Ok(Self { handler, role, batch: umem.batch(bench.batch_size), socket, stage })
    }

    /// Handles what waits, as the executor would, and says how many packets that was.
    fn receive_round(&mut self) -> Result<u64> {
        let mut packets = 0;
        loop {
            let count = self.socket.try_recv(&mut self.batch)?;
            if count == 0 {
                return Ok(packets);
            }
            packets += count as u64;
            (self.handler)(&mut self.batch, &mut self.socket)?;
            if !self.batch.is_empty() {
                self.socket.recycle(&mut self.batch)?;
            }
        }
    }

    fn send_round(&mut self) -> Result<()> {
        for _ in 0..ROUND.div_ceil(self.batch.capacity() as u64) {
            (self.handler)(&mut self.batch, &mut self.socket)?;
        }
        Ok(())
    }
}

impl<H: FnMut(&mut Batch, &mut Socket) -> Result<()>> Rig for MemoryRig<H> {
    fn sample(&mut self, packets: u64) -> Result<Sample> {
        let mut sample = Sample::default();
        let sent_before = self.counts().tx_packets;
        let deliveries = if self.role == Role::Receiver { ROUND } else { 0 };
        while sample.packets < packets {
            lock(&self.stage).take_turn(deliveries)?;
            let start = Instant::now();
            match self.role {
                Role::Receiver => sample.packets += self.receive_round()?,
                Role::Sender => self.send_round()?,
            }
            sample.time += start.elapsed();
            if self.role == Role::Sender {
                sample.packets = self.counts().tx_packets - sent_before;
            }
        }
        let time_in_waits = std::mem::take(&mut lock(&self.stage).time_in_waits);
        sample.time = sample.time.saturating_sub(time_in_waits);
        Ok(sample)
    }

    fn counts(&self) -> Counts {
        self.socket.info().counters().read()
    }
}
