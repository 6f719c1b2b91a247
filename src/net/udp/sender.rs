//! Sending, through AF_XDP where it can be done and through the kernel socket otherwise.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::eventfd::EventFd;

use super::addressing::Departure;
use super::counters::{LaneCounts, count};
use super::datagrams::Datagrams;
use super::kernel::Kernel;
use super::pace::Burst;
use super::planner::{SendPlan, SendPlanner};
use super::settings::Settings;
use super::tx_half::TxHalf;
use crate::packet::udp::UDP_LEN;
use crate::umem::Batch;
use crate::wait::{Backoff, WaitSet};

/// Has the watcher's thread send what is left, as when a device is busy or down: a UDP socket has no
/// `flush`.
#[derive(Debug)]
pub(super) struct TxStall {
    pub(super) is_set: AtomicBool,
    /// Set while that thread does what may take seconds.
    pub(super) is_unattended: AtomicBool,
    pub(super) event: EventFd,
}

impl TxStall {
    #[inline]
    fn raise(&self) {
        if !self.is_set.load(Ordering::Relaxed) && !self.is_set.swap(true, Ordering::Relaxed) {
            let _ = self.event.write(1);
        }
    }
}

#[derive(Debug)]
pub(in crate::net) struct Sender {
    /// One on each of the socket's queues. Copies leave by an interface's first, and so stay in order.
    tx_halves: Vec<TxHalf>,
    /// There is one once there has been a TX half.
    pub(super) planner: Option<SendPlanner>,
    pub(super) settings: Settings,
    /// The TX half that packets were put in since the last flush.
    unflushed: Option<usize>,
    /// Since when those are held back for the rest of a burst, which is for `delay` at most.
    held_since: Option<Instant>,
    /// Whether any were since the watcher's thread last looked.
    has_held: bool,
    delay: Duration,
    burst: Arc<Burst>,
    /// Where `send_batch` gathers what it sends in place. `None` only meanwhile.
    staging: Option<Batch>,
    /// No event announces room in a TX ring, so after a refusal there is a growing pause until this.
    blocked_until: Option<Instant>,
    backoff: Backoff,
    /// It is empty, since a sender waits on a timer alone.
    pub(super) wait_set: Arc<WaitSet>,
    kernel: Arc<Kernel>,
    stall: Arc<TxStall>,
    counters: Arc<LaneCounts>,
}

pub(super) fn would_block<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

/// Whether the kernel has refused to cut a buffer into datagrams, and might still send each by itself.
/// Any other refusal, such as the firewall's, holds for them all.
#[cfg(feature = "quinn-0_11")]
fn cannot_segment(result: &io::Result<()>) -> bool {
    let errno = result.as_ref().err().and_then(io::Error::raw_os_error);
    matches!(errno, Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE))
}

impl Sender {
    pub(super) fn new(
        settings: Settings,
        staging: Batch,
        (delay, burst): (Duration, Arc<Burst>),
        kernel: Arc<Kernel>,
        stall: Arc<TxStall>,
        counters: Arc<LaneCounts>,
    ) -> Self {
        Self {
            tx_halves: Vec::new(),
            planner: None,
            settings,
            unflushed: None,
            held_since: None,
            has_held: false,
            delay,
            burst,
            staging: Some(staging),
            blocked_until: None,
            backoff: Backoff::default(),
            wait_set: WaitSet::new(Vec::new(), None),
            kernel,
            stall,
            counters,
        }
    }

    /// Has `change` add or remove TX halves.
    pub(super) fn change_tx_halves<T>(&mut self, change: impl FnOnce(&mut Vec<TxHalf>) -> T) -> T {
        let _ = self.flush();
        change(&mut self.tx_halves)
    }

    /// How long to wait before another try is worth it, if at all.
    pub(super) fn pause(&mut self) -> Option<Duration> {
        let left = self.blocked_until?.checked_duration_since(Instant::now());
        left.filter(|left| !left.is_zero())
    }

    /// Ends a call that has taken `sent` datagrams, and then met `result`. As with `sendmmsg`, an
    /// error shows only if it is about the first, or if those that were taken are lost too.
    #[inline]
    fn finish(&mut self, sent: usize, result: io::Result<()>) -> io::Result<usize> {
        if result.is_err() || !self.holds_back() {
            self.flush()?;
        }
        if sent > 0 {
            (self.backoff, self.blocked_until) = (Backoff::default(), None);
            return Ok(sent);
        }
        // Each of many waiting tasks comes here, and the pause is to grow only once.
        if would_block(&result) && self.pause().is_none() {
            self.blocked_until = Some(Instant::now() + self.backoff.next_pause());
        }
        result.map(|()| 0)
    }

    /// Whether the packets can wait for further replies. The next receive that finds the burst over
    /// sends them, and so does the watcher's thread.
    #[inline]
    fn holds_back(&mut self) -> bool {
        if self.unflushed.is_none()
            || !self.burst.goes_on.load(Ordering::Relaxed)
            || self.stall.is_unattended.load(Ordering::Relaxed)
        {
            return false;
        }
        let now = Instant::now();
        self.has_held = true;
        self.burst.has_held_replies.store(true, Ordering::Relaxed);
        self.stall.raise();
        now - *self.held_since.get_or_insert(now) < self.delay
    }

    /// Copies and sends datagrams from the front of `datagrams`, and says how many.
    #[inline]
    pub(in crate::net) fn send<'a>(
        &mut self,
        mut datagrams: impl Iterator<Item = (Departure, &'a [u8])>,
    ) -> io::Result<usize> {
        let mut sent = 0;
        let result = datagrams.try_for_each(|(departure, payload)| {
            let plan = self.plan(&departure, payload.len());
            self.put(plan, &departure, payload).map(|()| sent += 1)
        });
        self.finish(sent, result)
    }

    /// Sends the marked datagrams, and discards the others. With `WouldBlock`, some are left.
    #[inline]
    pub(super) fn send_batch(&mut self, batch: &mut Datagrams) -> io::Result<()> {
        let Datagrams { frames, notes, spill } = batch;
        let home = self
            .tx_halves
            .iter()
            .position(|half| half.shares_umem_with(frames) && half.is_active());
        let mut in_place = home.map(|at| (self.tx_halves[at].interface, self.tx_halves[at].room()));
        // How many datagrams at the front are dealt with. One that failed has been counted.
        let mut done = 0;
        let mut is_blocked = false;
        if let (true, Some(note)) = (frames.is_empty(), notes.first()) {
            let payload = &spill.buffer[..spill.len];
            is_blocked = note.departure.is_some_and(|departure| {
                let plan = self.plan(&departure, payload.len());
                would_block(&self.put(plan, &departure, payload))
            });
            done = usize::from(!is_blocked);
        }
        let mut staging = self.staging.take().expect("no call is under way");
        staging.clear_for(frames.region());
        let moved = frames.move_if(&mut staging, |packet| {
            let Some(departure) = notes[done].departure.as_ref().filter(|_| !is_blocked) else {
                done += usize::from(!is_blocked);
                return false;
            };
            let is_moved = match (self.plan(departure, packet.len() - UDP_LEN), &mut in_place) {
                (Some(plan), Some((interface, 0))) if plan.interface == *interface => {
                    is_blocked = true;
                    false
                }
                (Some(SendPlan { interface: to, headers }), Some((interface, room)))
                    if to == *interface && packet.grow_front(headers.len() - UDP_LEN).is_ok() =>
                {
                    headers.write(packet);
                    self.counters.sent.add(1, packet.len() - headers.len());
                    *room -= 1;
                    true
                }
                (plan, _) => {
                    is_blocked = would_block(&self.put(plan, departure, &packet[UDP_LEN..]));
                    false
                }
            };
            done += usize::from(!is_blocked);
            is_moved
        });
        let mut left_behind = 0..done.saturating_sub(staging.len());
        frames.retain_mut(|_| left_behind.next().is_none());
        notes.drain(..done);
        let result = moved.map_err(io::Error::from).and_then(|_| {
            let Some(home) = home else { return Ok(()) };
            self.switch_to(home)?;
            self.tx_halves[home].outbox.append(&mut staging)?;
            Ok(())
        });
        count_lost(&self.counters, &mut staging);
        self.staging = Some(staging);
        let blocked = || if is_blocked { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) };
        self.finish(done, result.and(blocked())).and_then(|_| blocked())
    }

    /// Sends `contents` as datagrams of `segment` bytes, all or none, since quinn cannot be told of
    /// anything between. Any that fail once the first has gone are only counted.
    #[cfg(feature = "quinn-0_11")]
    pub(in crate::net) fn send_segments(
        &mut self,
        departure: Departure,
        contents: &[u8],
        segment: usize,
    ) -> io::Result<()> {
        let datagrams = contents.chunks(segment).map(|payload| (departure, payload));
        let wanted = datagrams.len();
        let prefers_fast_path =
            self.settings.is_bypassing || self.tx_halves.iter().any(TxHalf::is_zero_copy);
        let plan = prefers_fast_path.then(|| self.plan(&departure, segment.min(contents.len())));
        match plan.flatten().and_then(|plan| self.tx_half_on(plan.interface)) {
            Some(at) if self.tx_halves[at].room() < wanted => {
                let result = self.switch_to(at).and(Err(io::ErrorKind::WouldBlock.into()));
                return self.finish(0, result).map(drop);
            }
            Some(_) => {}
            // In copy mode each packet costs the kernel a buffer, and its own segmentation only one.
            // Single datagrams go that way too, or they would overtake the others.
            None => {
                let segment = u16::try_from(segment).ok().filter(|_| wanted > 1);
                let result = self.kernel.send(&departure, self.settings.class, contents, segment);
                if segment.is_none() || !cannot_segment(&result) {
                    let sent = if result.is_ok() { wanted } else { 0 };
                    if !would_block(&result) {
                        count(&self.counters.send_failed, wanted - sent);
                    }
                    count(&self.counters.sent_via_kernel, sent);
                    self.counters.sent.add(sent, if result.is_ok() { contents.len() } else { 0 });
                    return self.finish(sent, result).map(drop);
                }
            }
        }
        let mut sent = 0;
        for (departure, payload) in datagrams {
            let plan = self.plan(&departure, payload.len());
            let result = self.put_uncounted(plan, &departure, payload);
            if sent == 0 && would_block(&result) {
                return self.finish(0, result).map(drop);
            }
            sent += usize::from(result.is_ok());
        }
        count(&self.counters.send_failed, wanted - sent);
        self.finish(sent, Ok(())).map(drop)
    }

    #[inline]
    fn plan(&mut self, departure: &Departure, len: usize) -> Option<SendPlan> {
        if self.kernel.has_error() {
            return None;
        }
        self.planner.as_mut()?.plan(&self.settings, departure, len)
    }

    #[inline]
    fn tx_half_on(&self, interface: u32) -> Option<usize> {
        let first = |is_good: fn(&TxHalf) -> bool| {
            self.tx_halves.iter().position(|half| half.interface == interface && is_good(half))
        };
        first(TxHalf::is_active).or_else(|| first(|_| true))
    }

    /// Copies a datagram to an outbox, or else sends it through the kernel after the earlier ones.
    #[inline]
    fn put(
        &mut self,
        plan: Option<SendPlan>,
        departure: &Departure,
        payload: &[u8],
    ) -> io::Result<()> {
        let result = self.put_uncounted(plan, departure, payload);
        if result.is_err() && !would_block(&result) {
            count(&self.counters.send_failed, 1);
        }
        result
    }

    #[inline]
    fn put_uncounted(
        &mut self,
        plan: Option<SendPlan>,
        departure: &Departure,
        payload: &[u8],
    ) -> io::Result<()> {
        if let Some(SendPlan { interface, headers }) = plan
            && let Some(at) = self.tx_half_on(interface)
        {
            self.switch_to(at)?;
            if self.tx_halves[at].room() == 0 {
                self.flush()?;
                self.unflushed = Some(at);
            }
            if self.tx_halves[at].room() == 0 {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            // A wait for a frame might never end, since the caller's own batches may hold them all.
            if self.tx_halves[at].copy(&headers, payload)? {
                self.counters.sent.add(1, payload.len());
                return Ok(());
            }
        }
        self.flush()?;
        self.kernel.send(departure, self.settings.class, payload, None)?;
        count(&self.counters.sent_via_kernel, 1);
        self.counters.sent.add(1, payload.len());
        // A refusal from this host itself has come already.
        if self.settings.listener.peer.is_some() {
            self.kernel.may_have_error.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    #[inline]
    fn switch_to(&mut self, tx_half: usize) -> io::Result<()> {
        let flushed = if self.unflushed == Some(tx_half) { Ok(()) } else { self.flush() };
        self.unflushed = Some(tx_half);
        flushed
    }

    #[inline]
    pub(super) fn flush(&mut self) -> io::Result<()> {
        if self.held_since.take().is_some() {
            self.burst.has_held_replies.store(false, Ordering::Relaxed);
        }
        let Some(tx_half) = self.unflushed.take().map(|at| &mut self.tx_halves[at]) else {
            return Ok(());
        };
        let is_stalled =
            tx_half.flush().inspect_err(|_| count_lost(&self.counters, &mut tx_half.outbox))?;
        if is_stalled {
            self.stall.raise();
        }
        Ok(())
    }

    /// For the watcher's thread. It says whether that is to come again soon.
    pub(super) fn go_on(&mut self) -> bool {
        let _ = self.flush();
        let stalled = self.tx_halves.iter_mut().filter_map(|half| half.flush().ok());
        stalled.fold(std::mem::take(&mut self.has_held), |any, is_stalled| any | is_stalled)
    }
}

#[inline]
fn count_lost(counters: &LaneCounts, packets: &mut Batch) {
    if !packets.is_empty() {
        count(&counters.send_failed, packets.len());
        packets.clear();
    }
}
