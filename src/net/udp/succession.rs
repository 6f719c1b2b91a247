//! Taking an address over from another process, and handing it to the next.
//!
//! Both processes have the same kernel sockets. Those carry the datagrams while neither has the queues, and
//! the old process reads them until the new one does.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::net::{ipproto, sockopt};

use super::endpoint::Endpoint;
use super::kernel::Kernel;
use super::path::Path;
use super::state::Phase;
use crate::channel::{Capability, Peer, Server};
use crate::error::{Error, Result};
use crate::program::Links;
use crate::retry;
use crate::sys::xsk;
use crate::takeover::{OPERATION, Offer, Predecessor, Successor};
use crate::trace;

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
) -> Result<Offer<Vec<UdpSocket>>, Option<Error>> {
    let ports = address.port()..=last_port;
    let check = |(descriptor, port): (OwnedFd, u16)| {
        let is_udp = sockopt::socket_protocol(&descriptor) == Ok(Some(ipproto::UDP));
        // Anyone can have any port in a namespace of their own. Before Linux 5.14 there is no telling.
        let is_elsewhere = xsk::is_in_this_namespace(descriptor.as_fd()) == Ok(false);
        let socket = UdpSocket::from(descriptor);
        let is_here = |own: SocketAddr| {
            own.port() == port && own.is_ipv4() == address.is_ipv4()
            // Connecting gives a socket an address of its own.
            && (own.ip() == address.ip() || address.ip().is_unspecified())
        };
        (is_udp && !is_elsewhere && socket.local_addr().is_ok_and(is_here)).then_some(socket)
    };
    Predecessor::find(&topic(address, last_port), other_user, ports.len(), |descriptors| {
        let is_whole = descriptors.len() == ports.len();
        descriptors
            .into_iter()
            .zip(ports.clone())
            .map(check)
            .collect::<Option<_>>()
            .filter(|_| is_whole)
    })
}

/// The kernel sockets of the process that has these ports, or new ones if none has.
pub(super) fn take_or_bind(
    address: SocketAddr,
    last_port: u16,
    only_v6: Option<bool>,
    other_user: Option<u32>,
) -> io::Result<(Kernel, Option<(Predecessor, Links)>)> {
    let is_in_use = |result: &io::Result<_>| {
        result.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::AddrInUse)
    };
    let attempt = || {
        // While the ports are free, whatever anyone offers is beside the point.
        let failure = match Kernel::bind(address, last_port, only_v6) {
            Ok(kernel) => return Ok((kernel, None)),
            Err(error) => error,
        };
        let Offer { from, sockets, links } = find(address, last_port, other_user)
            .map_err(|refusal| refusal.map_or(failure, Into::into))?;
        if only_v6
            .zip(sockopt::ipv6_v6only(&sockets[0]).ok())
            .is_some_and(|(wanted, has)| wanted != has)
        {
            let reason =
                format!("the socket of process {} has the other `only_v6`", from.process());
            return Err(
                Error::invalid(OPERATION, reason, "stop that process first, this once").into()
            );
        }
        let mut kernel = Kernel::new(sockets)?;
        kernel.bound_to = address;
        Ok((kernel, Some((from, links))))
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
pub(super) fn offer(endpoint: &Arc<Endpoint>) -> io::Result<Server> {
    let (topic, endpoint) =
        (topic(endpoint.kernel.bound_to, endpoint.kernel.last_port()), Arc::downgrade(endpoint));
    let server =
        Server::start(&topic, 1, Capability::NetAdmin, move |peer| _ = hand_over(&endpoint, peer));
    Ok(server.map_err(|error| Error::io("offer a socket for taking over", &error))?)
}

fn hand_over(endpoint: &Weak<Endpoint>, peer: &Peer) -> Option<()> {
    let (endpoint, successor, process) = (endpoint.upgrade()?, Successor(peer), peer.process);
    let state = endpoint.state();
    match state.phase {
        Phase::Replaced => return None,
        Phase::TakingOver(_) => {
            successor.put_off();
            return None;
        }
        _ => {}
    }
    let (links, address): (Links, _) =
        (state.paths.iter().map(Path::links).collect(), state.settings.listener.local);
    drop(state);
    let sockets: Vec<_> = endpoint.kernel.sockets.iter().map(AsFd::as_fd).collect();
    successor.offer(&sockets, &links).and_then(|()| successor.await_request()).ok()?;
    drop(links);
    endpoint.tell("handing_over", format_args!("process {process} is taking over {address}"));
    let kept = endpoint.let_go(Phase::HandingOver, &format!("process {process} is taking over"));
    if successor.await_commit(&kept).is_ok() {
        endpoint.tell("replaced", format_args!("process {process} has taken over {address}"));
        endpoint.state().phase = Phase::Replaced;
        endpoint.end();
    } else if endpoint.resume() {
        let message = format_args!("process {process} has given up, so this one goes on");
        trace::warn("take_over_failed", &endpoint.choices.interfaces[0], message);
    }
    endpoint.news.write(1).ok().map(drop)
}

impl Endpoint {
    /// Leaves all queues to others, and gives the interfaces where other sockets of this process stay.
    fn let_go(&self, next: Phase, reason: &str) -> Vec<u32> {
        let _one_at_a_time = self.leaving.lock();
        let mut state = self.state();
        if !matches!(state.phase, Phase::Drained | Phase::Replaced) {
            state.phase = next;
        }
        let given_up: Vec<_> = state
            .paths
            .iter_mut()
            .filter_map(|it| Some((it.give_up(reason)?, it.sockets())))
            .collect();
        drop(state);
        let mut kept = Vec::new();
        for (slot, sockets) in given_up {
            kept.extend(slot.has_others().then_some(slot.interface.steering.index));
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
        self.lanes.iter().for_each(|lane| lane.receiver().sources.end(allowance));
    }

    pub(super) fn drain(&self) {
        if !self.is_inherited() {
            self.let_go(Phase::Drained, "the socket was drained");
            self.end();
        }
    }
}
