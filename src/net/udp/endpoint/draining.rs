//! Serving on after a take-over, with the datagrams that the newest process forwards.
//!
//! The sockets leave the kernel socket to that process, but still send through it. A thread puts what is
//! forwarded in their inboxes. If every later process ends, this one receives for the address again.

use std::mem;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::take_over::draining_topic;
use super::{Endpoint, Phase, hand_over};
use crate::diagnostics::trace;
use crate::ipc::channel::{Capability, Server};
use crate::ipc::forwarding::{Received, Receiver};
use crate::ipc::generations::DrainBy;
use crate::sys::thread::{BackgroundThread, ThreadControl};

/// How often the thread looks whether the draining is over.
const INTERVAL: Duration = Duration::from_millis(100);

/// Why no more is forwarded.
#[derive(PartialEq)]
enum Outcome {
    /// The peers have fallen silent, the deadline has passed, or the newest process forwards nothing.
    Finished,
    NoSuccessor,
}

impl Endpoint {
    /// For a take-over that is final. False if the endpoint has ended meanwhile, or can have no thread.
    pub(super) fn start_draining(self: &Arc<Self>, receiver: Receiver) -> bool {
        let mut state = self.state();
        if !matches!(state.phase, Phase::HandingOver) {
            return false;
        }
        let receiver = Arc::new(receiver);
        let wake = {
            let receiver = Arc::clone(&receiver);
            move || receiver.shut_down()
        };
        let endpoint = Arc::downgrade(self);
        let work = move |control: &ThreadControl| run(&endpoint, &receiver, control);
        let Ok(thread) = BackgroundThread::spawn("xskit-draining", wake, work) else {
            return false;
        };
        let earlier = state.draining_thread.replace(thread);
        state.phase = Phase::Draining;
        drop(state);
        drop(earlier);
        true
    }

    /// Once this has switched it off, no read of the kernel socket is under way.
    pub(super) fn set_reads_kernel(&self, reads: bool) {
        for socket in &self.sockets {
            socket.receiver.lock().set_reads_kernel(reads, &socket.inbox);
        }
    }

    /// A process that is stopped would keep whoever finds its offer waiting. So it only announces that it drains.
    fn withdraw_offer(&self) {
        let mut state = self.state();
        let Some(kernel) = &state.kernel else { return };
        let topic = draining_topic(kernel.bound_to, kernel.last_port());
        let announcement = Server::start(&topic, 1, Capability::NetAdmin, |_| {}).ok();
        let offer = mem::replace(&mut state.take_over_server, announcement);
        drop(state);
        drop(offer);
    }

    fn withdraw_announcement(&self) {
        let announcement = self.state().take_over_server.take();
        drop(announcement);
    }

    /// Puts the offer in the announcement's place. It says whether that is done, or no longer needed.
    fn offer_again(self: &Arc<Self>) -> bool {
        let mut state = self.state();
        let Some(kernel) = &state.kernel else { return true };
        let Ok(offer) = hand_over::offer(self, kernel) else { return false };
        let announcement = state.take_over_server.replace(offer);
        drop(state);
        drop(announcement);
        true
    }

    /// QUIC's connections end when the user closes them.
    fn has_drained(&self, since: Instant) -> bool {
        let Some(demux) = &self.demux else { return true };
        self.config.drain_by() == Some(DrainBy::Peer)
            && (since.elapsed() >= self.config.drain_deadline || !demux.has_own_peers())
    }

    fn finish_draining(&self) {
        let mut state = self.state();
        if matches!(state.phase, Phase::Draining) {
            state.phase = Phase::Replaced;
            drop(state);
            self.end();
        }
    }
}

fn run(endpoint: &Weak<Endpoint>, receiver: &Receiver, control: &ThreadControl) {
    if let Some(endpoint) = endpoint.upgrade() {
        endpoint.withdraw_offer();
    }
    let outcome = deliver_until_closed(endpoint, receiver);
    let Some(endpoint) = endpoint.upgrade() else { return };
    if control.must_stop() {
        endpoint.withdraw_announcement();
    } else if outcome == Outcome::Finished {
        endpoint.withdraw_announcement();
        endpoint.finish_draining();
    } else if endpoint.resume("the process that took over has ended") {
        let message = format_args!("every later process has ended, so this one goes on");
        trace::warn("resumed", &endpoint.config.interfaces[0], message);
        // It fails for lack of descriptors or threads.
        while !endpoint.offer_again() && !control.must_stop() {
            std::thread::sleep(INTERVAL);
        }
    }
}

/// It holds the endpoint only for a message, so that the endpoint can close.
fn deliver_until_closed(endpoint: &Weak<Endpoint>, receiver: &Receiver) -> Outcome {
    let mut buffer = Receiver::buffer();
    let start = Instant::now();
    let mut last_look = start;
    let mut has_drained = false;
    let mut ends_at_close = false;
    loop {
        let received = receiver.receive(&mut buffer, INTERVAL);
        let Some(endpoint) = endpoint.upgrade() else { return Outcome::Finished };
        match (received, &endpoint.demux) {
            (Received::Closed, _) if has_drained || ends_at_close => return Outcome::Finished,
            (Received::Closed, _) => return Outcome::NoSuccessor,
            (Received::EndAtClose(ends), _) => ends_at_close = ends,
            (Received::Datagrams(records), Some(demux)) => demux.deliver_forwarded(records),
            _ => {}
        }
        if last_look.elapsed() >= INTERVAL {
            last_look = Instant::now();
            if endpoint.has_drained(start) {
                // What is on its way still comes. The newest process keeps the rest for itself.
                receiver.shut_down();
                has_drained = true;
            }
        }
    }
}
