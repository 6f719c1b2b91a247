//! Finding the destinations for which the kernel has a path MTU or a redirect.
//!
//! It sends no notification of those, and its dump repeats each one for every route with the same
//! next hop. So this listens for the ICMP messages that make them, and asks the kernel what came of each.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use etherparse::LaxIpSlice;
use foldhash::HashSet;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, ipproto, recv, socket_with};

use super::ask::Asker;
use super::flow::{Flow, Hop, Metrics};
use super::parse::{self, FAMILIES, HEADER, request};
use super::rules::Rule;
use super::tables::{Change, Exception, Tables};
use crate::sys::netlink::{Dump, attribute};
use crate::sys::xsk;

/// A raw socket gets a message just before the kernel acts on it, so the question waits this long.
const SETTLING: Duration = Duration::from_millis(1);
/// The default of the kernel's `mtu_expires`.
const LIFE: Duration = Duration::from_secs(600);
/// About twice what the kernel holds for two IPv4 next hops.
const MOST: usize = 1 << 16;
/// How many messages are read in one turn, and how many exceptions are checked again each second.
const AT_ONCE: usize = 256;
/// How many flows to one destination the kernel is asked about, where rules tell them apart.
const MOST_VARIANTS: usize = 32;
/// `ICMP_FILTER` and `ICMPV6_FILTER`.
const FILTER: i32 = 1;
const UNREACHABLE: u8 = 3;
const FRAGMENTATION_NEEDED: u8 = 4;
const REDIRECT: u8 = 5;
const TOO_BIG_V6: u8 = 2;
const REDIRECT_V6: u8 = 137;

#[derive(Debug)]
pub(super) struct Exceptions {
    /// For IPv4, then IPv6. They need `CAP_NET_RAW`.
    sockets: [Option<OwnedFd>; 2],
    /// Flows that a message was about, and when, which the kernel has not been asked about yet.
    new: VecDeque<(Flow, Instant)>,
    /// One for each exception in the tables, in the order in which they are checked again.
    known: VecDeque<(Flow, Instant)>,
    destinations: HashSet<IpAddr>,
}

impl Exceptions {
    pub(super) fn new() -> io::Result<Self> {
        let open = |family, protocol| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            match socket_with(family, SocketType::RAW, flags, Some(protocol)) {
                Err(errno @ (rustix::io::Errno::MFILE | rustix::io::Errno::NFILE)) => Err(errno),
                opened => Ok(opened.ok()),
            }
        };
        let (v4, v6) = (
            open(AddressFamily::INET, ipproto::ICMP)?,
            open(AddressFamily::INET6, ipproto::ICMPV6)?,
        );
        // A set bit keeps that type out.
        let mut types = [u32::MAX; 8];
        for kind in [TOO_BIG_V6, REDIRECT_V6] {
            types[usize::from(kind / 32)] ^= 1 << (kind % 32);
        }
        if let Some(v6) = &v6 {
            xsk::set_mask(v6.as_fd(), libc::SOL_ICMPV6, FILTER, types)?;
        }
        if let Some(v4) = &v4 {
            xsk::set_mask(
                v4.as_fd(),
                libc::SOL_RAW,
                FILTER,
                [!(1 << UNREACHABLE | 1 << REDIRECT)],
            )?;
        }
        let (new, known, destinations) = Default::default();
        Ok(Self { sockets: [v4, v6], new, known, destinations })
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = &OwnedFd> {
        self.sockets.iter().flatten()
    }

    pub(super) fn hears_icmp(&self) -> bool {
        self.sockets().next().is_some()
    }

    pub(super) fn has_questions(&self) -> bool {
        !self.new.is_empty()
    }

    /// Takes note of the destinations from a [`dump`].
    pub(super) fn add(&mut self, destinations: HashSet<IpAddr>) {
        let long_ago = Instant::now() - SETTLING;
        for to in destinations {
            self.new.push_front((Flow::to(to), long_ago));
        }
    }

    /// Reads the waiting messages, and says whether there were any.
    pub(super) fn listen(&mut self) -> bool {
        let (mut buffer, mut heard) = ([0; 256], false);
        for (socket, is_ipv6) in self.sockets.iter().zip([false, true]) {
            for socket in socket.iter().cycle().take(AT_ONCE) {
                let Ok((len, _)) = recv(socket, &mut buffer, RecvFlags::empty()) else { break };
                let flow = subject(&buffer[..len], is_ipv6);
                self.new.extend(flow.map(|flow| (flow, Instant::now())));
                heard = true;
            }
        }
        heard
    }

    /// Asks about the new flows that have waited long enough, and with `again` about some known ones.
    pub(super) fn ask(&mut self, asker: &Asker, tables: &Tables, again: bool) -> Vec<Change> {
        let old = self.known.drain(..if again { self.known.len().min(AT_ONCE) } else { 0 });
        let old: Vec<_> = old.collect();
        old.iter().for_each(|(flow, _)| _ = self.destinations.remove(&flow.destination));
        let settled = self.new.partition_point(|(_, heard)| heard.elapsed() >= SETTLING);
        let (mut changes, new) = (Vec::new(), self.new.drain(..settled).collect::<Vec<_>>());
        for (flow, heard) in old.into_iter().chain(new) {
            let to = flow.destination;
            let found = difference(asker, tables, &flow, heard);
            if found.is_some() && self.destinations.insert(to) {
                self.known.push_back((flow, heard));
            }
            // Another flow to the same destination may have made the one that is known.
            let stays = found.is_none() && self.destinations.contains(&to);
            if !stays && found.as_ref() != tables.exceptions.get(&to) {
                changes.push(Change::Exception(to, found));
            }
        }
        for (Flow { destination, .. }, _) in
            self.known.drain(..self.known.len().saturating_sub(MOST))
        {
            self.destinations.remove(&destination);
            changes.push(Change::Exception(destination, None));
        }
        changes
    }
}

/// The destinations for which the kernel has an exception now. It is slow with a large table.
pub(super) fn dump() -> io::Result<HashSet<IpAddr>> {
    let mut destinations = HashSet::default();
    for family in FAMILIES {
        let mut header = request::<HEADER>(family);
        header[8..].copy_from_slice(&libc::RTM_F_CLONED.to_ne_bytes());
        Dump::start(libc::RTM_GETROUTE, &header)?.read_all(|message| {
            let list = message.body.get(HEADER..).unwrap_or_default();
            destinations.extend(attribute(list, libc::RTA_DST).and_then(parse::address));
        })?;
    }
    Ok(destinations)
}

/// The exception that the kernel confirms for the destination of `flow`. A raw socket also gets the
/// messages that the kernel then discards, so having heard one proves nothing.
fn difference(asker: &Asker, tables: &Tables, flow: &Flow, heard: Instant) -> Option<Exception> {
    let mut flow = *flow;
    flow.source = flow.source.filter(|source| tables.host.addresses.contains(source));
    if tables.rules_for(flow.destination).iter().all(Rule::is_standard) {
        return compare(asker, tables, &flow);
    }
    // An exception belongs to one next hop, and rules may send other flows to others.
    let has_exception = match variants(tables, flow) {
        Some(all) => all.iter().any(|variant| compare(asker, tables, variant).is_some()),
        None if heard.elapsed() < LIFE => true,
        None => compare(asker, tables, &flow).is_some(),
    };
    has_exception.then_some(Exception::Other)
}

/// The flows between the addresses of `flow` that the rules tell apart. The message does not say which
/// socket it was about. `None` if they are too many, or a rule is beyond the copy.
fn variants(tables: &Tables, flow: Flow) -> Option<Vec<Flow>> {
    let mut all = vec![flow];
    for rule in tables.rules_for(flow.destination) {
        for index in 0..all.len() {
            let Some(example) = rule.example(all[index], &tables.host) else { continue };
            if !rule.is_understood || all.len() > MOST_VARIANTS {
                return None;
            }
            if !all.contains(&example) {
                all.push(example);
            }
        }
    }
    Some(all)
}

/// How the kernel's answer differs from that of the copy's routes.
fn compare(asker: &Asker, tables: &Tables, flow: &Flow) -> Option<Exception> {
    let ours = tables.lookup_in_routes(flow).transpose().ok()?;
    let theirs = asker.ask_about_routed(flow).ok()?;
    let mtu = theirs.metrics.mtu;
    match ours {
        // There is nothing to compare with, as for a route with several next hops.
        None => mtu.map(|_| Exception::Other),
        Some(ours) if ours == theirs => None,
        Some(ours) if theirs == (Hop { metrics: Metrics { mtu, ..ours.metrics }, ..ours }) => {
            mtu.map(Exception::Mtu)
        }
        Some(_) => Some(Exception::Other),
    }
}

/// The flow that an ICMP message is about. One of IPv4 comes with its IP header.
fn subject(packet: &[u8], is_ipv6: bool) -> Option<Flow> {
    let message =
        if is_ipv6 { packet } else { LaxIpSlice::from_slice(packet).ok()?.0.payload().payload };
    let quoted = match (is_ipv6, message.split_first_chunk::<8>()?) {
        (true, ([REDIRECT_V6, ..], rest)) => {
            return parse::address(rest.get(16..32)?).map(Flow::to);
        }
        (true, ([TOO_BIG_V6, ..], quoted)) => quoted,
        (false, ([UNREACHABLE, FRAGMENTATION_NEEDED, ..] | [REDIRECT, ..], quoted)) => quoted,
        _ => return None,
    };
    let (ip, _) = LaxIpSlice::from_slice(quoted).ok()?;
    Some(Flow::to(ip.destination_addr()).source(ip.source_addr()))
}
