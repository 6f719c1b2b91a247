//! The socket's side of a replay. No wait here outlasts Ctrl-C for long.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use xskit::socket::SendOnly;
use xskit::umem::Framing;
use xskit::{Batch, ErrorKind, Result, Socket};

use super::feed::PacketInfo;
use super::schedule::SendSchedule;
use crate::support::backlog::{BacklogConsumer, PAUSE};
use crate::support::interrupt::{Interrupt, TICK};

const BATCH: usize = 256;
/// A sleep overshoots by about this much, so the end of a pause is spent awake.
const SLACK: Duration = Duration::from_micros(100);
/// How long the packets in the ring may take after Ctrl-C.
const GRACE: Duration = Duration::from_secs(1);

pub struct ReplaySender<'a, F: Framing> {
    socket: &'a mut Socket<SendOnly, F>,
    batch: Batch<F>,
    interrupt: &'a Interrupt,
    /// The [`PacketInfo::position`] of the last packet.
    position: &'a AtomicU64,
    /// Packets that were put in the batch.
    queued: u64,
}

impl<'a, F: Framing> ReplaySender<'a, F> {
    pub fn new(
        socket: &'a mut Socket<SendOnly, F>,
        interrupt: &'a Interrupt,
        position: &'a AtomicU64,
    ) -> Self {
        Self { batch: socket.batch(BATCH), socket, interrupt, position, queued: 0 }
    }

    /// Sends until the backlog ends or the user interrupts, and says how many packets left.
    pub fn run(
        mut self,
        mut backlog: BacklogConsumer<PacketInfo>,
        schedule: &mut SendSchedule,
    ) -> Result<u64> {
        while !self.interrupt.is_set() {
            if backlog.has_ended() {
                // The last packets need not fill a batch.
                self.send()?;
                break;
            } else if backlog.is_empty() {
                self.await_packet(&backlog)?;
            } else if self.await_turn(schedule, &mut backlog)? {
                let (info, bytes) = backlog.pop().expect("it is not empty");
                if self.push(bytes)? {
                    self.position.store(info.position, Ordering::Relaxed);
                }
            }
        }
        if !self.flush()? {
            self.socket.flush_timeout(GRACE)?;
        }
        let unsent = self.batch.len() + self.socket.info().occupancy().tx;
        Ok(self.queued.saturating_sub(unsent as u64))
    }

    /// Sends what is in the batch, and waits until the backlog has a packet or has ended.
    fn await_packet(&mut self, backlog: &BacklogConsumer<PacketInfo>) -> Result<()> {
        while self.send()? && backlog.is_empty() && !backlog.has_ended() {
            thread::sleep(PAUSE);
        }
        Ok(())
    }

    /// Waits until the next packet is due. Earlier ones are sent first, so that they are not held up.
    /// This, and each method below, gives false if the user has interrupted.
    fn await_turn(
        &mut self,
        schedule: &mut SendSchedule,
        backlog: &mut BacklogConsumer<PacketInfo>,
    ) -> Result<bool> {
        while let Some(pause) = schedule.pause(self.queued, backlog) {
            if !self.batch.is_empty() {
                self.send()?;
            } else if pause > SLACK {
                thread::sleep((pause - SLACK).min(TICK));
            } else {
                thread::yield_now();
            }
            if self.interrupt.is_set() {
                break;
            }
        }
        Ok(!self.interrupt.is_set())
    }

    /// Adds `packet` to the batch, after making room or freeing frames if need be.
    fn push(&mut self, packet: &[u8]) -> Result<bool> {
        while let Err(error) = self.batch.push(packet) {
            let goes_on = match error.kind() {
                ErrorKind::BatchFull | ErrorKind::OutOfFrames if !self.batch.is_empty() => {
                    self.send()?
                }
                ErrorKind::OutOfFrames => self.flush()?,
                _ => return Err(error),
            };
            if !goes_on {
                return Ok(false);
            }
        }
        self.queued += 1;
        Ok(true)
    }

    fn send(&mut self) -> Result<bool> {
        loop {
            let is_done = self.socket.send_all_timeout(&mut self.batch, TICK)?;
            if self.interrupt.is_set() {
                return Ok(false);
            }
            if is_done {
                return Ok(true);
            }
        }
    }

    fn flush(&mut self) -> Result<bool> {
        loop {
            let is_done = self.socket.flush_timeout(TICK)?;
            if self.interrupt.is_set() {
                return Ok(false);
            }
            if is_done {
                return Ok(true);
            }
        }
    }
}
