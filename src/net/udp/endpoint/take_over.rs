//! Taking an address over from another process, and letting the next take it over.
//!
//! Both processes have the same kernel sockets. Those carry the datagrams while neither has the queues, and
//! the old process reads them until the new one does. After that it ends, or goes on `draining`.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::stat::fstat;
use socket2::{Protocol, SockRef};

use super::{Endpoint, Phase};
use crate::diagnostics::trace;
use crate::error::{Error, Result};
use crate::ipc::channel::{Capability, Fault, Peer, Server};
use crate::ipc::forwarding;
use crate::ipc::generations::{DrainBy, Generations};
use crate::ipc::take_over::{NewProcess, NoOffer, OPERATION, OldProcess, TakeOverOffer};
use crate::net::udp::demux::Listing;
use crate::net::udp::inbox::Limit;
use crate::net::udp::kernel::Kernel;
use crate::net::udp::path::Path;
use crate::program::XdpLinks;
use crate::retry;
use crate::sys::sock;

/// How long a process that was killed may take to let go of its ports.
const EXIT_WAIT: Duration = Duration::from_secs(2);

/// What a new socket has from the process that it takes over from. The default is for one that does not.
#[derive(Debug, Default)]
pub(crate) struct Inheritance {
    pub(crate) old: Option<OldProcess>,
    /// Those of that process's programs.
    pub(crate) links: XdpLinks,
    /// Present if that process goes on serving.
    pub(crate) generations: Option<Generations>,
}

/// What a new socket asks of the process that it takes over from.
#[derive(Clone, Copy)]
pub(crate) struct WantedOffer {
    /// The user besides this process's own whose offer is taken.
    pub(crate) other_user: Option<u32>,
    pub(crate) drain_by: Option<DrainBy>,
}

fn topic(address: SocketAddr, last_port: u16) -> String {
    let scope = if let SocketAddr::V6(v6) = address { v6.scope_id() } else { 0 };
    format!("udp/{}%{scope}/{}+{last_port}", address.ip(), address.port())
}

/// The process that offers the address of `socket`, if there is one. It goes on undisturbed.
pub(crate) fn find_offer(socket: &UdpSocket, wanted: WantedOffer) -> io::Result<Inheritance> {
    let address = socket.local_addr()?;
    let inode = |socket: &UdpSocket| fstat(socket).map(|file| file.st_ino);
    let is_the_same = |offered: &UdpSocket| inode(offered) == inode(socket);
    match find_with_sockets(address, address.port(), wanted, is_the_same) {
        Ok((inheritance, _sockets)) => Ok(inheritance),
        // This process would get the datagrams of that one's peers.
        Err(NoOffer::Refused(error)) if wanted.drain_by.is_some() => Err(error.into()),
        // It has the address already, so it can serve without an offer.
        Err(_) => Ok(Inheritance::default()),
    }
}

/// The old process may drain only if the caller `will_read` its kernel socket for it.
fn find_with_sockets(
    address: SocketAddr,
    last_port: u16,
    wanted: WantedOffer,
    will_read: impl Fn(&UdpSocket) -> bool,
) -> Result<(Inheritance, Vec<UdpSocket>), NoOffer> {
    let ports = address.port()..=last_port;
    let check = |descriptors: Vec<OwnedFd>| {
        if descriptors.len() != ports.len() {
            return None;
        }
        let mut sockets = Vec::new();
        for (descriptor, port) in descriptors.into_iter().zip(ports.clone()) {
            let socket = UdpSocket::from(descriptor);
            if !is_udp_socket_at(&socket, address.ip(), port) {
                return None;
            }
            sockets.push(socket);
        }
        Some(sockets)
    };
    let join = |old: &OldProcess, sockets: Vec<UdpSocket>, deadline| {
        let generations = match wanted.drain_by {
            Some(drain_by) if will_read(&sockets[0]) => old.join(drain_by, deadline)?,
            _ => None,
        };
        Ok((sockets, generations))
    };
    let topic = topic(address, last_port);
    let (TakeOverOffer { from, links }, (sockets, generations)) =
        OldProcess::find(&topic, wanted.other_user, ports.len(), check, join)?;
    Ok((Inheritance { old: Some(from), links, generations }, sockets))
}

/// Whether what another process has sent is what it claims.
fn is_udp_socket_at(socket: &UdpSocket, address: IpAddr, port: u16) -> bool {
    if !matches!(SockRef::from(socket).protocol(), Ok(Some(Protocol::UDP))) {
        return false;
    }
    // Anyone can have any port in a namespace of their own. Before Linux 5.14 there is no telling.
    if sock::is_in_this_namespace(socket.as_fd()) == Ok(false) {
        return false;
    }
    let Ok(local) = socket.local_addr() else { return false };
    // Connecting gives a socket an address of its own.
    let has_address = local.ip() == address || address.is_unspecified();
    has_address && local.port() == port && local.is_ipv4() == address.is_ipv4()
}

/// The kernel sockets of the process that has these ports, or new ones if none has.
pub(crate) fn take_or_bind(
    address: SocketAddr,
    last_port: u16,
    only_v6: Option<bool>,
    wanted: WantedOffer,
) -> io::Result<(Kernel, Inheritance)> {
    let is_in_use = |result: &io::Result<_>| {
        result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    let attempt = || {
        // While the ports are free, whatever anyone offers is beside the point.
        let failure = match Kernel::bind(address, last_port, only_v6) {
            Ok(kernel) => return Ok((kernel, Inheritance::default())),
            Err(error) => error,
        };
        let (inheritance, sockets) = match find_with_sockets(address, last_port, wanted, |_| true) {
            Ok(found) => found,
            Err(NoOffer::Nobody) => return Err(failure),
            Err(NoOffer::Refused(error)) => return Err(error.into()),
        };
        if let (Some(only_v6), Some(old)) = (only_v6, &inheritance.old)
            && SockRef::from(&sockets[0]).only_v6().is_ok_and(|has| has != only_v6)
        {
            let reason = format!("the socket of process {} has the other `only_v6`", old.process());
            let error = Error::invalid(OPERATION, reason, "stop that process first, this once");
            return Err(error.into());
        }
        let mut kernel = Kernel::adopt(sockets)?;
        kernel.bound_to = address;
        Ok((kernel, inheritance))
    };
    let result = retry::until(EXIT_WAIT, attempt, |result| !is_in_use(result));
    if !is_in_use(&result) {
        return result;
    }
    let reason =
        match result.as_ref().err().and_then(|error| error.get_ref()?.downcast_ref::<Error>()) {
            Some(of_range) => format!("{}, and no process offers the range", of_range.reason()),
            None => format!("{address} is in use, and no process offers it"),
        };
    let remedy = "its owner must bind the same address and ports with `replaceable(true)`; `ss -ulpn` names it";
    Err(io::Error::new(io::ErrorKind::AddrInUse, Error::invalid(OPERATION, reason, remedy)))
}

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
        Phase::Drained if endpoint.demux.as_ref().is_some_and(|demux| demux.ever_had_older()) => {
            return;
        }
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
    let joined = offered.and_then(|()| endpoint.answer_join(&new_process));
    let Ok(forwarded) =
        joined.and_then(|forwarded| new_process.await_request().map(|()| forwarded))
    else {
        endpoint.set_offered(false);
        return;
    };
    drop(links);

    endpoint.tell("handing_over", format_args!("process {process} is taking over {address}"));
    let kept = endpoint.let_go(Phase::HandingOver, &format!("process {process} is taking over"));
    if new_process.await_commit(&kept).is_ok() {
        endpoint.tell("replaced", format_args!("process {process} has taken over {address}"));
        endpoint.give_way(&new_process, forwarded);
    } else if endpoint.resume("another process has tried to take over") {
        let message = format_args!("process {process} has given up, so this one goes on");
        trace::warn("take_over_failed", &endpoint.config.interfaces[0], message);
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

    /// If the new process is going to forward to this one, this gives what will receive from it.
    fn answer_join(
        &self,
        new_process: &NewProcess<'_>,
    ) -> Result<Option<forwarding::Receiver>, Fault> {
        let Some(theirs) = new_process.await_join()? else { return Ok(None) };
        let agrees = self.config.drain_by().is_some_and(|ours| ours as u8 == theirs);
        let Some(demux) = self.demux.as_ref().filter(|_| agrees) else {
            new_process.decline_join()?;
            return Ok(None);
        };
        let (sender, receiver) = forwarding::pair()?;
        new_process.send_generations(&demux.secret, &demux.generations(sender)?)?;
        new_process.send_peers(&demux.list_peers(Listing::All))?;
        Ok(Some(receiver))
    }

    /// For a take-over that is final. With a receiver of what is `forwarded`, the endpoint drains.
    fn give_way(
        self: &Arc<Self>,
        new_process: &NewProcess<'_>,
        forwarded: Option<forwarding::Receiver>,
    ) {
        let will_forward = forwarded.is_some();
        let is_draining = forwarded.is_some_and(|receiver| self.start_draining(receiver));
        self.replaced.set();
        if let Some(demux) = &self.demux {
            if will_forward {
                // If this fails, the new process has ended or gone on without them.
                let _ = new_process.send_peers(&demux.list_peers(Listing::SinceLast));
            } else {
                demux.end_older();
            }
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
        let mut allowance = self.with_kernel(Kernel::most_waiting).unwrap_or(0);
        if let Some(demux) = &self.demux {
            // A socket that read on might find a datagram for one that has ended, or for a later process.
            self.set_reads_kernel(false);
            allowance = 0;
            demux.leave_older();
        }
        for socket in &self.sockets {
            socket.receiver.lock().end(allowance, &socket.inbox);
        }
        self.ended.set();
    }

    pub(crate) fn drain(&self) {
        if self.is_inherited() {
            return;
        }
        self.let_go(Phase::Drained, "the socket was drained");
        // The thread first delivers what is on its way.
        let thread = self.state().draining_thread.take();
        drop(thread);
        if let Some(demux) = &self.demux {
            let most = self.with_kernel(Kernel::most_waiting).unwrap_or(0);
            for socket in &self.sockets {
                socket.inbox.lock().limit = Limit::Datagrams(usize::MAX);
            }
            for socket in &self.sockets {
                socket.receiver.lock().empty_kernel(socket, demux, most);
            }
        }
        self.end();
    }
}
