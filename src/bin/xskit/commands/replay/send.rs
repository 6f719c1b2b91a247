//! The socket's side of a replay. No wait here outlasts Ctrl-C for long.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use xskit::{Batch, ErrorKind, Framing, Result, SendOnly, Socket};

use super::schedule::Schedule;
use super::source::PacketInfo;
use crate::support::backlog::{Consumer, PAUSE};
use crate::support::interrupt::Interrupt;
use crate::support::retry::{NO_PAUSE, TICK, retry};

const BATCH: usize = 256;
/// A sleep overshoots by about this much, so the end of a pause is spent awake.
const SLACK: Duration = Duration::from_micros(100);
/// How long the packets in the ring may take after Ctrl-C.
const GRACE: Duration = Duration::from_secs(1);

pub struct Sender<'a, F: Framing> {
    socket: &'a mut Socket<SendOnly, F>,
    batch: Batch<F>,
    interrupt: &'a Interrupt,
    /// The [`PacketInfo::position`] of the last packet.
    position: &'a AtomicU64,
    /// Packets that were put in the batch.
    queued: u64,
}

impl<'a, F: Framing> Sender<'a, F> {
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
        mut backlog: Consumer<PacketInfo>,
        schedule: &mut Schedule,
    ) -> Result<u64> {
        while !self.interrupt.is_set() {
            if !backlog.is_empty() {
                if self.await_turn(schedule, &mut backlog)?
                    && let Some((info, bytes)) = backlog.pop()
                    && self.push(bytes)?
                {
                    self.position.store(info.position, Ordering::Relaxed);
                }
            } else if !self.await_packet(&backlog)? || backlog.has_ended() {
                break;
            }
        }
        if !self.flush()? {
            self.socket.flush_timeout(GRACE)?;
        }
        let unsent = self.batch.len() + self.socket.info().occupancy().tx;
        Ok(self.queued.saturating_sub(unsent as u64))
    }

    /// Repeats `attempt` until it gives true. This, and each method below, gives false if the user
    /// has interrupted.
    fn until(
        &mut self,
        pause: Duration,
        mut attempt: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<bool> {
        let interrupt = self.interrupt;
        let attempt = || attempt(self).map(|is_done| is_done.then_some(())).transpose();
        retry(pause, attempt, || interrupt.is_set()).transpose()?;
        Ok(!interrupt.is_set())
    }

    /// Sends what is in the batch, and waits until the backlog has a packet or has ended.
    fn await_packet(&mut self, backlog: &Consumer<PacketInfo>) -> Result<bool> {
        self.until(PAUSE, |this| Ok(this.send()? && (!backlog.is_empty() || backlog.has_ended())))
    }

    /// Waits until the next packet is due. Earlier ones are sent first, so that they are not held up.
    fn await_turn(
        &mut self,
        schedule: &mut Schedule,
        backlog: &mut Consumer<PacketInfo>,
    ) -> Result<bool> {
        self.until(NO_PAUSE, |this| {
            let Some(pause) = schedule.pause(this.queued, backlog) else { return Ok(true) };
            if !this.batch.is_empty() {
                this.send()?;
            } else if pause > SLACK {
                thread::sleep((pause - SLACK).min(TICK));
            } else {
                thread::yield_now();
            }
            Ok(false)
        })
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
        self.until(NO_PAUSE, |this| this.socket.send_all_timeout(&mut this.batch, TICK))
    }

    fn flush(&mut self) -> Result<bool> {
        self.until(NO_PAUSE, |this| this.socket.flush_timeout(TICK))
    }
}
