//! Sending as quinn does: one datagram, or a burst of like ones for one peer.
//!
//! In copy mode each packet of a TX ring costs the kernel a buffer, and a burst that it segments itself only one.
//! So bursts go through the kernel socket there. A single datagram costs less in the ring, if many share a kick.

use std::hash::BuildHasher;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use foldhash::fast::RandomState;

use super::{SendSettings, is_refusal, would_block};
use crate::net::udp::addressing::Departure;
use crate::net::udp::counters::count;
use crate::net::udp::endpoint::Handle;
use crate::net::udp::stack::{Enqueue, Rest};
use crate::port::Mode;

const PEER_SLOTS: usize = 4096;
/// No burst waits longer than this in a queueing discipline, unless the link is badly congested.
const BURST_MILLISECONDS: u32 = 250;

/// The peers that have lately been sent a burst through the kernel. A datagram from the ring could overtake that
/// burst, and QUIC would take that for a loss. Peers may share a slot.
#[derive(Debug)]
pub(in crate::net) struct RecentBursts {
    /// Until when, in milliseconds since `start`. They wrap around.
    ends: Box<[AtomicU32]>,
    start: Instant,
    hasher: RandomState,
}

impl RecentBursts {
    pub(in crate::net) fn new() -> Self {
        Self {
            ends: (0..PEER_SLOTS).map(|_| AtomicU32::new(0)).collect(),
            start: Instant::now(),
            hasher: RandomState::default(),
        }
    }

    /// Whether `count` datagrams may take the ring. If they are a burst, that is noted.
    fn allow_ring(&self, departure: &Departure, count: usize) -> bool {
        let hash = self.hasher.hash_one((departure.address, departure.port));
        let end = &self.ends[hash as usize % PEER_SLOTS];
        let now = self.start.elapsed().as_millis() as u32;
        if count > 1 {
            end.store(now.wrapping_add(BURST_MILLISECONDS), Relaxed);
            return false;
        }
        !(1..=BURST_MILLISECONDS).contains(&end.load(Relaxed).wrapping_sub(now))
    }
}

impl SendSettings {
    /// Kicks the socket's TX rings if that was put off, and says whether packets are left in any.
    fn kick_put_off(&self) -> bool {
        let mut is_left = false;
        for (stack, _) in &self.stacks {
            is_left |= stack.queue_for(self.queue).kick_put_off(stack);
        }
        is_left
    }
}

impl Handle {
    /// Sends what [`send_segments`](Self::send_segments) has left in the TX rings.
    pub(in crate::net) fn kick_put_off(&self) {
        if let Ok(sending) = self.sending() {
            sending.kick_put_off();
        }
    }

    /// Sends `contents` as datagrams of `segment` bytes, all or none, since quinn cannot be told of
    /// anything between. Any that fail once the first has gone are only counted.
    ///
    /// A caller with `bursts` lets the kick be put off. This says whether it is to call
    /// [`kick_put_off`](Self::kick_put_off) soon.
    pub(in crate::net) fn send_segments(
        &self,
        departure: Departure,
        contents: &[u8],
        segment: usize,
        bursts: Option<&RecentBursts>,
    ) -> io::Result<bool> {
        let sending = self.sending()?;
        let total = contents.len().div_ceil(segment);
        let datagram = |index: usize| {
            (departure, contents[index * segment..].chunks(segment).next().unwrap_or_default())
        };
        let takes_ring = sending.settings.is_bypassing
            || sending.stacks.iter().any(|(stack, _)| stack.mode == Mode::ZeroCopy)
            || bursts.is_some_and(|bursts| bursts.allow_ring(&departure, total));
        let mut rest =
            if takes_ring { self.first_choice(&sending) } else { Rest::ForKernel(total) };
        // The ring may have earlier datagrams for this peer.
        if !takes_ring && bursts.is_some() && sending.kick_put_off() {
            rest = Rest::Blocked;
        }
        let enqueue = if bursts.is_some() { Enqueue::AllWithLateKick } else { Enqueue::All };
        let mut done = 0;
        while let (0, Rest::On(interface)) = (done, rest)
            && let Some(stack) = sending.stack_on(interface)
        {
            let queue = stack.queue_for(sending.queue);
            (done, rest) = queue.send_copies(stack, &sending, total, enqueue, datagram)?;
        }
        let awaits_kick = done > 0 && bursts.is_some();
        let mut result = Ok(());
        if let (0, Rest::ForKernel(_), Ok(segment), 2..) =
            (done, rest, u16::try_from(segment), total)
        {
            result = self
                .send_via_kernel(&sending, 1, |_| (departure, contents), Some(segment))
                .map(drop);
            // With these the kernel has refused to cut the buffer, and might still send each datagram by itself.
            // Any other refusal, such as the firewall's, holds for them all.
            match result.as_ref().map_err(io::Error::raw_os_error) {
                Ok(()) => done = total,
                Err(Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE)) => result = Ok(()),
                Err(_) => {}
            }
        }
        while done < total && result.is_ok() {
            let (sent, ended) =
                self.send_each(&sending, rest, total - done, |index| datagram(done + index));
            done += sent;
            rest = Rest::None;
            if is_refusal(&ended) {
                count(&sending.counts.send_failed, 1);
                done += 1;
            } else {
                result = ended;
            }
        }
        self.socket.pause.follow(done > 0, &result);
        if done == 0 && would_block(&result) {
            return result.map(|()| false);
        }
        count(&sending.counts.send_failed, total - done);
        Ok(awaits_kick)
    }
}
