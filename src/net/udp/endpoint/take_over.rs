//! Taking an address over from another process. `hand_over` is that process's side.
//!
//! Both processes have the same kernel sockets. Those carry the datagrams while neither has the queues, and
//! the old process reads them until the new one does. After that it ends, or goes on `draining`.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nix::sys::stat::fstat;
use socket2::{Protocol, SockRef};

use crate::error::{Error, ErrorKind, Result};
use crate::ipc::channel;
use crate::ipc::generations::{DrainBy, Generations};
use crate::ipc::take_over::{NoOffer, OPERATION, OldProcess, TakeOverOffer};
use crate::net::udp::kernel::Kernel;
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

pub(super) fn topic(address: SocketAddr, last_port: u16) -> String {
    let scope = if let SocketAddr::V6(v6) = address { v6.scope_id() } else { 0 };
    format!("udp/{}%{scope}/{}+{last_port}", address.ip(), address.port())
}

/// What a process that drains announces in place of its offer.
pub(super) fn draining_topic(address: SocketAddr, last_port: u16) -> String {
    format!("draining/{}", topic(address, last_port))
}

/// The process that offers the address of `socket`, if there is one. It goes on undisturbed.
pub(crate) fn find_offer(socket: &UdpSocket, wanted: WantedOffer) -> io::Result<Inheritance> {
    let address = socket.local_addr()?;
    let inode = |socket: &UdpSocket| fstat(socket).map(|file| file.st_ino);
    let is_the_same = |offered: &UdpSocket| inode(offered) == inode(socket);
    let port = address.port();
    let trusted_process = |topic: String| channel::trusted_process(&topic, wanted.other_user);
    let draining_process = || trusted_process(draining_topic(address, port));
    // If the newest process has just ended, one that drains is about to make the offer.
    let patience = if draining_process().is_some() { EXIT_WAIT } else { Duration::ZERO };
    let find = || find_with_sockets(address, port, wanted, is_the_same);
    let refusal = match retry::until(patience, find, |found| !matches!(found, Err(NoOffer::Nobody)))
    {
        Ok((inheritance, _sockets)) => return Ok(inheritance),
        Err(refusal) => refusal,
    };
    // Processes with state must not read one kernel socket unaware of each other. Any other can serve without
    // an offer, since it has the address already. So a stranger's refusal stops nobody.
    let has_state = wanted.drain_by.is_some() && trusted_process(topic(address, port)).is_some();
    match (refusal, draining_process()) {
        (NoOffer::Refused(error), draining) if has_state || draining.is_some() => Err(error.into()),
        (NoOffer::Nobody, Some(process)) => {
            let reason =
                format!("process {process} still drains {address}, and no process offers it");
            let remedy = "see whether that process is stopped or stuck";
            Err(Error::new(ErrorKind::Busy, OPERATION, reason, remedy).into())
        }
        _ => Ok(Inheritance::default()),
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
