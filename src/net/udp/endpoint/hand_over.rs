//! Letting the next process take an address over, and ending without one.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::take_over::topic;
use super::{Endpoint, Phase};
use crate::diagnostics::trace;
use crate::error::Error;
use crate::ipc::channel::{Capability, Fault, Peer, Server};
use crate::ipc::forwarding;
use crate::ipc::take_over::NewProcess;
use crate::net::udp::demux::{Demux, Listing};
use crate::net::udp::inbox::Limit;
use crate::net::udp::kernel::Kernel;
use crate::net::udp::path::Path;
use crate::program::XdpLinks;
use crate::retry;

/// Lets other processes take over for as long as the server lives.
pub(super) fn offer(endpoint: &Arc<Endpoint>, kernel: &Kernel) -> io::Result<Server> {
    let topic = topic(kernel.bound_to, kernel.last_port());
    let endpoint = Arc::downgrade(endpoint);
    let serve = move |peer: &Peer| {
        if let Some(endpoint) = endpoint.upgrade() {
            serve_take_over(&endpoint, peer);
        }
    };
    let server = Server::start(&topic, 1, Capability::NetAdmin, serve);
    Ok(server.map_err(|error| Error::io("offer a socket for taking over", &error))?)
}

fn serve_take_over(endpoint: &Arc<Endpoint>, peer: &Peer) {
    let new_process = NewProcess(peer);
    let process = peer.process;
    let state = endpoint.state();
    match state.phase {
        Phase::Draining | Phase::Replaced => return,
        // One of the older processes receives now, and makes the offer.
        _ if endpoint.demux.as_ref().is_some_and(|demux| demux.has_left_older()) => return,
        Phase::TakingOver(_) => {
            new_process.put_off();
            return;
        }
        _ => {}
    }
    let links: XdpLinks = state.paths.iter().map(Path::links).collect();
    let address = state.settings.listener.local;
    let Some(kernel) = state.kernel.clone() else { return };
    drop(state);

    let sockets: Vec<_> = kernel.sockets.iter().map(AsFd::as_fd).collect();
    endpoint.set_offered(true);
    let offered = new_process.offer(&sockets, &links);
    drop(kernel);
    let Ok(forwarded) = offered.and_then(|()| endpoint.await_request(&new_process)) else {
        endpoint.set_offered(false);
        return;
    };
    drop(links);

    endpoint.tell("handing_over", format_args!("process {process} is taking over {address}"));
    // Older processes must not read the kernel socket beside a new one that knows nothing of them.
    let abandons_older = endpoint.demux.as_ref().filter(|_| forwarded.is_none());
    if let Some(demux) = abandons_older {
        demux.tell_older_to_end_with_this(true);
    }
    let kept = endpoint.let_go(Phase::HandingOver, &format!("process {process} is taking over"));
    if new_process.await_commit(&kept).is_ok() {
        endpoint.tell("replaced", format_args!("process {process} has taken over {address}"));
        endpoint.give_way(&new_process, forwarded);
    } else {
        if let Some(demux) = abandons_older {
            demux.tell_older_to_end_with_this(false);
        }
        if endpoint.resume("another process has tried to take over") {
            let message = format_args!("process {process} has given up, so this one goes on");
            trace::warn("take_over_failed", &endpoint.config.interfaces[0], message);
        }
    }
    endpoint.namespace.announce_news();
}

impl Endpoint {
    /// Notes whether another process may have the kernel sockets.
    fn set_offered(&self, is_offered: bool) {
        self.with_kernel(|kernel| kernel.set_offered(is_offered));
        if let Some(demux) = &self.demux {
            demux.set_has_successor(is_offered);
        }
    }

    /// Waits until the new process wants the queues. If it is going to forward to this one, this gives what will
    /// receive from it.
    fn await_request(
        &self,
        new_process: &NewProcess<'_>,
    ) -> Result<Option<forwarding::Receiver>, Fault> {
        let theirs = new_process.await_join()?;
        let agrees = self.config.drain_by().is_some_and(|ours| Some(ours as u8) == theirs);
        let Some(demux) = self.demux.as_ref().filter(|_| agrees) else {
            if theirs.is_some() {
                new_process.decline_join()?;
            }
            new_process.await_request()?;
            return Ok(None);
        };
        let (sender, receiver) = forwarding::pair()?;
        let generations = demux.generations(sender)?;
        if demux.has_left_older() {
            return Err(Fault::Gone);
        }
        new_process.send_generations(&demux.secret, &generations)?;
        // This process must keep no copy of its own sender.
        drop(generations);
        new_process.send_peers(&demux.list_peers(Listing::All))?;
        new_process.await_request_after_join()?;
        Ok(Some(receiver))
    }

    /// For a take-over that is final. With a receiver of what is `forwarded`, the endpoint drains.
    fn give_way(
        self: &Arc<Self>,
        new_process: &NewProcess<'_>,
        forwarded: Option<forwarding::Receiver>,
    ) {
        self.replaced.set();
        let mut is_draining = false;
        if let (Some(demux), Some(receiver)) = (&self.demux, forwarded) {
            self.set_reads_kernel(false);
            // If this fails, the new process has ended or gone on without them.
            let _ = new_process.send_peers(&demux.list_peers(Listing::SinceLast));
            is_draining = self.start_draining(receiver);
        }
        if !is_draining {
            let mut state = self.state();
            if state.kernel.is_some() {
                state.phase = Phase::Replaced;
            }
            drop(state);
            self.end();
        }
    }

    /// Leaves all queues to others, and gives the interfaces where other sockets of this process stay.
    fn let_go(&self, next: Phase, reason: &str) -> Vec<u32> {
        let mut state = self.state();
        if !matches!(state.phase, Phase::Drained | Phase::Replaced | Phase::Closed) {
            state.phase = next;
        }
        let given_up: Vec<_> =
            state.paths.iter_mut().filter_map(|path| path.give_up(reason)).collect();
        self.apply(&mut state);
        state.leaving += 1;
        drop(state);
        let mut kept = Vec::new();
        for joined in given_up {
            let index = joined.stack.index();
            // The program stays attached, and another process may bind the queues under it.
            let has_successor = self.config.is_replaceable || self.config.port.queues.is_some();
            if has_successor && let Some(program) = &joined.stack.program {
                program.held_queues.release();
            }
            if joined.leave() {
                kept.push(index);
            }
        }
        self.state().leaving -= 1;
        // Another thread may still be emptying the rings.
        retry::until(Duration::MAX, || self.state().leaving, |&threads| threads == 0);
        kept
    }

    /// Receives for the address again, and has the maintenance thread take the queues back. False if this
    /// process is ending anyway.
    pub(super) fn resume(&self, reason: &str) -> bool {
        self.set_offered(false);
        let mut state = self.state();
        let resumes = matches!(state.phase, Phase::HandingOver | Phase::Draining);
        if resumes {
            state.phase = Phase::Serving;
            for path in &mut state.paths {
                path.give_up(reason);
                path.is_awaited = true;
            }
            self.set_reads_kernel(true);
            self.publish(&mut state);
            self.namespace.announce_news();
        }
        resumes
    }

    /// Has receiving fail once the sockets have given what they hold.
    pub(super) fn end(&self) {
        let allowance = if let Some(demux) = &self.demux {
            // A socket that read on might find a datagram for one that has ended, or for a later process.
            self.set_reads_kernel(false);
            demux.leave_older();
            0
        } else {
            self.with_kernel(Kernel::most_waiting).unwrap_or(0)
        };
        for socket in &self.sockets {
            socket.receiver.lock().end(allowance, &socket.inbox);
        }
        self.ended.set();
    }

    pub(crate) fn drain(&self) {
        if self.is_inherited() {
            return;
        }
        let has_begun = !matches!(self.state().phase, Phase::TakingOver(_));
        self.let_go(Phase::Drained, "the socket was drained");
        // The thread first delivers what is on its way.
        let thread = self.state().draining_thread.take();
        drop(thread);
        if let Some(demux) = self.demux.as_ref().filter(|_| has_begun) {
            self.empty_kernel(demux);
        }
        self.end();
    }

    /// Gives what waits in the kernel sockets to its recipients, whatever their limits are.
    fn empty_kernel(&self, demux: &Demux) {
        let mut allowance = self.with_kernel(Kernel::most_waiting).unwrap_or(0);
        for socket in &self.sockets {
            socket.inbox.lock().limit = Limit::Datagrams(usize::MAX);
        }
        for socket in &self.sockets {
            socket.receiver.lock().empty_kernel(socket, demux, &mut allowance);
        }
    }
}
