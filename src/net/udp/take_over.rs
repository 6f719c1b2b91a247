//! Taking an address over from another process, and letting the next take it over.
//!
//! Both processes have the same kernel sockets. Those carry the datagrams while neither has the queues, and
//! the old process reads them until the new one does.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use socket2::{Protocol, SockRef};

use super::endpoint::LocalEndpoint;
use super::kernel::Kernel;
use super::path::Path;
use super::state::Phase;
use crate::diagnostics::trace;
use crate::error::{Error, Result};
use crate::ipc::channel::{Capability, Peer, Server};
use crate::ipc::take_over::{NewProcess, NoOffer, OPERATION, OldProcess, TakeOverOffer};
use crate::program::XdpLinks;
use crate::retry;
use crate::sys::sock;

/// How long a process that was killed may take to let go of its ports.
const EXIT_WAIT: Duration = Duration::from_secs(2);

fn topic(address: SocketAddr, last_port: u16) -> String {
    let scope = if let SocketAddr::V6(v6) = address { v6.scope_id() } else { 0 };
    format!("udp/{}%{scope}/{}+{last_port}", address.ip(), address.port())
}

/// The process that offers these ports, if there is one. It goes on undisturbed.
pub(super) fn find(
    address: SocketAddr,
    last_port: u16,
    other_user: Option<u32>,
) -> Result<TakeOverOffer, NoOffer> {
    let (offer, _sockets) = find_with_sockets(address, last_port, other_user)?;
    Ok(offer)
}

fn find_with_sockets(
    address: SocketAddr,
    last_port: u16,
    other_user: Option<u32>,
) -> Result<(TakeOverOffer, Vec<UdpSocket>), NoOffer> {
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
    OldProcess::find(&topic(address, last_port), other_user, ports.len(), check)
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
pub(super) fn take_or_bind(
    address: SocketAddr,
    last_port: u16,
    only_v6: Option<bool>,
    other_user: Option<u32>,
) -> io::Result<(Kernel, Option<(OldProcess, XdpLinks)>)> {
    let is_in_use = |result: &io::Result<_>| {
        result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    let attempt = || {
        // While the ports are free, whatever anyone offers is beside the point.
        let failure = match Kernel::bind(address, last_port, only_v6) {
            Ok(kernel) => return Ok((kernel, None)),
            Err(error) => error,
        };
        let (offer, sockets) = match find_with_sockets(address, last_port, other_user) {
            Ok(found) => found,
            Err(NoOffer::Nobody) => return Err(failure),
            Err(NoOffer::Refused(error)) => return Err(error.into()),
        };
        if let Some(wanted) = only_v6
            && SockRef::from(&sockets[0]).only_v6().is_ok_and(|has| has != wanted)
        {
            let reason =
                format!("the socket of process {} has the other `only_v6`", offer.from.process());
            let error = Error::invalid(OPERATION, reason, "stop that process first, this once");
            return Err(error.into());
        }
        let mut kernel = Kernel::new(sockets)?;
        kernel.bound_to = address;
        Ok((kernel, Some((offer.from, offer.links))))
    };
    let result = retry::until(EXIT_WAIT, attempt, |result| !is_in_use(result));
    if !is_in_use(&result) {
        return result;
    }
    let reason = format!("{address} is in use, and no process offers it");
    let remedy = "its owner must bind the same address and ports with `replaceable(true)`; `ss -ulpn` names it";
    Err(io::Error::new(io::ErrorKind::AddrInUse, Error::invalid(OPERATION, reason, remedy)))
}

/// Lets other processes take over for as long as the server lives.
pub(super) fn offer(endpoint: &Arc<LocalEndpoint>) -> io::Result<Server> {
    let topic = topic(endpoint.kernel.bound_to, endpoint.kernel.last_port());
    let endpoint = Arc::downgrade(endpoint);
    let serve = move |peer: &Peer| {
        if let Some(endpoint) = endpoint.upgrade() {
            serve_take_over(&endpoint, peer);
        }
    };
    let server = Server::start(&topic, 1, Capability::NetAdmin, serve);
    Ok(server.map_err(|error| Error::io("offer a socket for taking over", &error))?)
}

fn serve_take_over(endpoint: &LocalEndpoint, peer: &Peer) {
    let new_process = NewProcess(peer);
    let process = peer.process;
    let state = endpoint.state();
    match state.phase {
        Phase::Replaced => return,
        Phase::TakingOver(_) => {
            new_process.put_off();
            return;
        }
        _ => {}
    }
    let links: XdpLinks = state.paths.iter().map(Path::links).collect();
    let address = state.settings.listener.local;
    drop(state);

    let sockets: Vec<_> = endpoint.kernel.sockets.iter().map(AsFd::as_fd).collect();
    if new_process.offer(&sockets, &links).is_err() || new_process.await_request().is_err() {
        return;
    }
    drop(links);

    endpoint.tell("handing_over", format_args!("process {process} is taking over {address}"));
    let kept = endpoint.let_go(Phase::HandingOver, &format!("process {process} is taking over"));
    if new_process.await_commit(&kept).is_ok() {
        endpoint.tell("replaced", format_args!("process {process} has taken over {address}"));
        endpoint.state().phase = Phase::Replaced;
        endpoint.end();
    } else if endpoint.resume() {
        let message = format_args!("process {process} has given up, so this one goes on");
        trace::warn("take_over_failed", &endpoint.config.interfaces[0], message);
    }
    let _ = endpoint.news.write(1);
}

impl LocalEndpoint {
    /// Leaves all queues to others, and gives the interfaces where other sockets of this process stay.
    fn let_go(&self, next: Phase, reason: &str) -> Vec<u32> {
        let _one_at_a_time = self.leaving.lock();
        let mut state = self.state();
        if !matches!(state.phase, Phase::Drained | Phase::Replaced) {
            state.phase = next;
        }
        let mut given_up = Vec::new();
        for path in &mut state.paths {
            if let Some(slot) = path.give_up(reason) {
                given_up.push((slot, path.sockets()));
            }
        }
        drop(state);
        let mut kept = Vec::new();
        for (slot, sockets) in given_up {
            if slot.has_others() {
                kept.push(slot.interface.steering.index);
            }
            self.leave(slot, sockets);
        }
        kept
    }

    /// Has the watcher take the queues back. False if this process is ending anyway.
    fn resume(&self) -> bool {
        let mut state = self.state();
        let resumes = matches!(state.phase, Phase::HandingOver);
        if resumes {
            state.phase = Phase::Serving;
            for path in &mut state.paths {
                path.give_up("another process has tried to take over");
                path.try_soon();
            }
        }
        resumes
    }

    fn end(&self) {
        let allowance = self.kernel.most_waiting();
        for lane in &self.lanes {
            lane.receiver().sources.end(allowance);
        }
    }

    pub(super) fn drain(&self) {
        if !self.is_inherited() {
            self.let_go(Phase::Drained, "the socket was drained");
            self.end();
        }
    }
}
