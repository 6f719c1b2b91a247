//! Finding the destinations for which the kernel has an exception: a path MTU or a redirect.
//!
//! The kernel sends no notification of an exception, and its dump repeats each one for every route with
//! the same next hop. So this listens for the ICMP messages that make exceptions, and asks the kernel
//! what came of each.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use etherparse::LaxIpSlice;
use foldhash::{HashMap, HashSet};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, ipproto, recv, socket_with};

use super::ask::RouteSocket;
use super::flow::{Flow, Hop, Metrics};
use super::message::{HEADER, RouteMessage};
use super::reach::ReachFinder;
use super::rules::FibRule;
use super::tables::{Exception, RoutingTables, TableChange};
use crate::host::ip_version::IpVersion;
use crate::host::links::parse_address;
use crate::sys::netlink::Dump;
use crate::sys::sock;

/// A raw socket gets a message just before the kernel acts on it, so the question waits this long.
const ASK_DELAY: Duration = Duration::from_millis(1);
/// The default of the kernel's `mtu_expires`.
const MTU_EXPIRES: Duration = Duration::from_secs(600);
/// About twice what the kernel holds for two IPv4 next hops.
const MOST_EXCEPTIONS: usize = 1 << 16;
/// How many messages are read at a time, and how many exceptions are checked again each second.
const AT_ONCE: usize = 256;
/// How many flows to one destination the kernel is asked about, where rules tell them apart.
const MOST_VARIANTS: usize = 32;
/// The socket option, which has the same number for ICMPv6.
const ICMP_FILTER: i32 = 1;
const UNREACHABLE: u8 = 3;
const FRAGMENTATION_NEEDED: u8 = 4;
const REDIRECT: u8 = 5;
const TOO_BIG_V6: u8 = 2;
const REDIRECT_V6: u8 = 137;

/// A flow that an ICMP message was about.
struct ReportedFlow {
    flow: Flow,
    heard_at: Instant,
}

pub(super) struct ExceptionTracker {
    /// Raw ICMP sockets. There are none without `CAP_NET_RAW`.
    sockets: Vec<(IpVersion, OwnedFd)>,
    /// The flows that the kernel has not been asked about yet, oldest first.
    unconfirmed: VecDeque<ReportedFlow>,
    /// One flow for each exception in the tables, in the order in which they are checked again.
    confirmed: VecDeque<ReportedFlow>,
    /// The destinations of `confirmed`, and when each was last heard of.
    destinations: HashMap<IpAddr, Instant>,
}

impl ExceptionTracker {
    pub(super) fn new() -> io::Result<Self> {
        let mut sockets = Vec::new();
        for version in IpVersion::BOTH {
            if let Some(socket) = open_icmp_socket(version)? {
                sockets.push((version, socket));
            }
        }
        Ok(Self {
            sockets,
            unconfirmed: VecDeque::new(),
            confirmed: VecDeque::new(),
            destinations: HashMap::default(),
        })
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = &OwnedFd> {
        self.sockets.iter().map(|(_, socket)| socket)
    }

    pub(super) fn hears_icmp(&self) -> bool {
        !self.sockets.is_empty()
    }

    pub(super) fn has_unconfirmed(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    /// Takes note of the destinations from a [`dump`], which can be asked about at once.
    pub(super) fn add(&mut self, destinations: HashSet<IpAddr>) {
        let heard_at = Instant::now() - ASK_DELAY;
        for destination in destinations {
            self.unconfirmed.push_front(ReportedFlow { flow: Flow::to(destination), heard_at });
        }
    }

    /// Reads the waiting ICMP messages, and says whether there were any.
    pub(super) fn read_icmp(&mut self) -> bool {
        let mut buffer = [0; 256];
        let mut has_heard = false;
        for (version, socket) in &self.sockets {
            for _ in 0..AT_ONCE {
                let Ok((len, _)) = recv(socket, &mut buffer, RecvFlags::empty()) else { break };
                has_heard = true;
                if let Some(flow) = flow_of_icmp(&buffer[..len], *version) {
                    self.unconfirmed.push_back(ReportedFlow { flow, heard_at: Instant::now() });
                }
            }
        }
        has_heard
    }

    /// Asks the kernel about the unconfirmed flows that have waited long enough, and with `recheck` about
    /// some confirmed ones too. It gives the changes that bring `tables` in line.
    pub(super) fn ask(
        &mut self,
        kernel: &RouteSocket,
        tables: &RoutingTables,
        recheck: bool,
    ) -> Vec<TableChange> {
        let mut due = Vec::new();
        if recheck {
            let count = self.confirmed.len().min(AT_ONCE);
            for mut reported in self.confirmed.drain(..count) {
                if let Some(last_heard_at) = self.destinations.remove(&reported.flow.destination) {
                    reported.heard_at = last_heard_at;
                }
                due.push(reported);
            }
        }
        let ready = self.unconfirmed.partition_point(|flow| flow.heard_at.elapsed() >= ASK_DELAY);
        due.extend(self.unconfirmed.drain(..ready));

        let mut changes = Vec::new();
        for reported in due {
            let destination = reported.flow.destination;
            let exception = confirm(kernel, tables, &reported);
            if exception.is_some() {
                if self.destinations.insert(destination, reported.heard_at).is_none() {
                    self.confirmed.push_back(reported);
                }
            } else if self.destinations.contains_key(&destination) {
                // Another flow to the same destination has made the exception that is known.
                continue;
            }
            if exception.as_ref() != tables.exceptions.get(&destination) {
                changes.push(TableChange::Exception(destination, exception));
            }
        }

        let excess = self.confirmed.len().saturating_sub(MOST_EXCEPTIONS);
        for reported in self.confirmed.drain(..excess) {
            self.destinations.remove(&reported.flow.destination);
            changes.push(TableChange::Exception(reported.flow.destination, None));
        }
        changes
    }
}

/// A socket for just the messages that make exceptions. `None` if the process may not have one, or the
/// kernel lacks this IP version.
fn open_icmp_socket(version: IpVersion) -> io::Result<Option<OwnedFd>> {
    let (family, protocol) = match version {
        IpVersion::V4 => (AddressFamily::INET, ipproto::ICMP),
        IpVersion::V6 => (AddressFamily::INET6, ipproto::ICMPV6),
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = match socket_with(family, SocketType::RAW, flags, Some(protocol)) {
        Ok(socket) => socket,
        Err(errno @ (Errno::MFILE | Errno::NFILE)) => return Err(errno.into()),
        Err(_) => return Ok(None),
    };
    // A set bit keeps that type of message out.
    match version {
        IpVersion::V4 => {
            let blocked = [!(1 << UNREACHABLE | 1 << REDIRECT)];
            sock::set_option(socket.as_fd(), libc::SOL_RAW, ICMP_FILTER, blocked)?;
        }
        IpVersion::V6 => {
            let mut blocked = [u32::MAX; 8];
            for kind in [TOO_BIG_V6, REDIRECT_V6] {
                blocked[usize::from(kind / 32)] ^= 1 << (kind % 32);
            }
            sock::set_option(socket.as_fd(), libc::SOL_ICMPV6, ICMP_FILTER, blocked)?;
        }
    }
    Ok(Some(socket))
}

/// The destinations for which the kernel has an exception now. It is slow with a large table.
pub(super) fn dump() -> io::Result<HashSet<IpAddr>> {
    let mut destinations = HashSet::default();
    for version in IpVersion::BOTH {
        let mut header = [0; HEADER];
        header[0] = version.family();
        header[8..].copy_from_slice(&libc::RTM_F_CLONED.to_ne_bytes());
        Dump::start(libc::RTM_GETROUTE, &header)?.read_all(|message| {
            if let Some(exception) = RouteMessage::parse(message.body)
                && let Some(destination) = exception.address(libc::RTA_DST)
            {
                destinations.insert(destination);
            }
        })?;
    }
    Ok(destinations)
}

/// The exception that the kernel confirms for the flow's destination. A raw socket also gets the
/// messages that the kernel then discards, so having heard one proves nothing.
fn confirm(
    kernel: &RouteSocket,
    tables: &RoutingTables,
    reported: &ReportedFlow,
) -> Option<Exception> {
    let mut flow = reported.flow;
    flow.source = flow.source.filter(|source| tables.host.addresses.contains(source));
    // An exception belongs to one next hop. Rules may send other flows to other next hops, and so may a
    // route that has several, of which the kernel cannot be asked about each.
    let has_several_hops = |flow: &Flow| tables.group_of(flow).is_some();
    if tables.rules_for(flow.destination).iter().all(FibRule::is_standard)
        && !has_several_hops(&flow)
    {
        return compare(kernel, tables, &flow);
    }
    let has_exception = match variants(tables, flow) {
        Some(flows) if !flows.iter().any(has_several_hops) => {
            flows.iter().any(|flow| compare(kernel, tables, flow).is_some())
        }
        _ if reported.heard_at.elapsed() < MTU_EXPIRES => true,
        _ => compare(kernel, tables, &flow).is_some(),
    };
    if has_exception { Some(Exception::Other) } else { None }
}

/// The flows between the addresses of `flow` that the rules tell apart, since an ICMP message does not
/// say which socket it was about. `None` if they are too many, or a rule is not understood.
fn variants(tables: &RoutingTables, flow: Flow) -> Option<Vec<Flow>> {
    let mut flows = vec![flow];
    for rule in tables.rules_for(flow.destination) {
        for index in 0..flows.len() {
            let Some(example) = rule.example(flows[index], &tables.host) else { continue };
            if !rule.is_understood || flows.len() > MOST_VARIANTS {
                return None;
            }
            if !flows.contains(&example) {
                flows.push(example);
            }
        }
    }
    Some(flows)
}

/// How the kernel's answer differs from the answer of the copy's routes.
fn compare(kernel: &RouteSocket, tables: &RoutingTables, flow: &Flow) -> Option<Exception> {
    let ours = match tables.lookup_in_routes(flow, &mut ReachFinder::idle()) {
        Some(Ok(hop)) => hop,
        Some(Err(_)) => return None,
        // There is nothing to compare with, as for a route with a `tos`.
        None => {
            let theirs = kernel.ask_about_routed(flow).ok()?;
            return theirs.metrics.mtu.map(|_| Exception::Other);
        }
    };
    let theirs = kernel.ask_about_routed(flow).ok()?;
    let mtu = theirs.metrics.mtu;
    let ours_with_their_mtu = Hop { metrics: Metrics { mtu, ..ours.metrics }, ..ours };
    if theirs == ours {
        None
    } else if theirs == ours_with_their_mtu {
        mtu.map(Exception::Mtu)
    } else {
        Some(Exception::Other)
    }
}

/// The flow that an ICMP message is about. A raw socket of IPv4 gives the IP header too.
fn flow_of_icmp(packet: &[u8], version: IpVersion) -> Option<Flow> {
    let message = match version {
        IpVersion::V4 => {
            let (ip, _) = LaxIpSlice::from_slice(packet).ok()?;
            ip.payload().payload
        }
        IpVersion::V6 => packet,
    };
    let (&[kind, code, ..], body) = message.split_first_chunk::<8>()?;
    match (version, kind, code) {
        (IpVersion::V4, UNREACHABLE, FRAGMENTATION_NEEDED)
        | (IpVersion::V4, REDIRECT, _)
        | (IpVersion::V6, TOO_BIG_V6, _) => {
            let (quoted, _) = LaxIpSlice::from_slice(body).ok()?;
            Some(Flow::to(quoted.destination_addr()).source(quoted.source_addr()))
        }
        // The better next hop comes first, and then the destination.
        (IpVersion::V6, REDIRECT_V6, _) => parse_address(body.get(16..32)?).map(Flow::to),
        _ => None,
    }
}
