//! Where packets come in on one queue, and how they become datagrams.

use std::hint::black_box;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::Arc;

use super::addressing::Arrival;
use super::counters::{LaneCounts, count};
use super::datagrams::{Datagrams, Note};
use super::settings::Listening;
use super::wire::{self, BadPacket};
use crate::host::route::{Flow, RouteReader};
use crate::packet::ip::UDP;
use crate::packet::udp::UDP_LEN;
use crate::socket::{RecvOnly, Socket};

const CACHE_LINE: usize = 64;

#[derive(Debug)]
pub(super) struct RxHalf {
    pub(super) socket: Socket<RecvOnly>,
    /// The index that routes name, which for a bond's member is that of the bond.
    pub(super) interface: u32,
    /// Whether a checksum that is just the sum of the pseudo-header is accepted.
    unfinished_checksums: bool,
    /// Whether the fill ring may need a call even though no packet waits.
    was_used: bool,
    /// How many of the waiting packets came before the socket had its present peer.
    pub(super) admitted: usize,
}

impl RxHalf {
    pub(super) fn new(
        socket: Socket<RecvOnly>,
        interface: u32,
        unfinished_checksums: bool,
    ) -> Self {
        Self { socket, interface, unfinished_checksums, was_used: true, admitted: 0 }
    }

    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.was_used || self.socket.info.is_readable()
    }

    /// Takes back the frames of `batch`, if they are of this queue.
    #[inline]
    pub(super) fn recycle(&mut self, batch: &mut Datagrams) {
        if !batch.frames.is_empty() && Arc::ptr_eq(&self.socket.info.region, batch.frames.region())
        {
            let _ = self.socket.recycle(&mut batch.frames);
        }
    }

    /// Receives into the empty `batch`, and drops what the kernel would. It says how many packets
    /// there were.
    #[inline]
    pub(super) fn recv(
        &mut self,
        batch: &mut Datagrams,
        listener: &Listening,
        routes: &RouteReader,
        counters: &LaneCounts,
    ) -> usize {
        batch.frames.clear_for(&self.socket.info.region);
        // The only error left is that the device is gone, which the watcher's thread deals with.
        let _ = self.socket.try_recv(&mut batch.frames);
        let packets = batch.frames.len();
        self.was_used = packets > 0 || self.socket.lacks_frames();
        if packets == 0 {
            return 0;
        }
        // Another core or the NIC wrote them. Reads that do not depend on each other miss the cache
        // together.
        let lines = batch.frames.iter().flat_map(|packet| packet.iter().step_by(CACHE_LINE));
        black_box(lines.fold(0, |all, byte| all | byte));
        let tables = routes.tables();
        let link = tables.link_that_may_refuse(self.interface);
        let is_refused = |arrival: &Arrival| {
            let Some(link) = link else { return false };
            let flow = Flow::to(arrival.destination.ip())
                .source(arrival.source.ip())
                .transport(UDP, arrival.source.port(), arrival.destination.port())
                .dscp(arrival.dscp)
                .arrived_on(self.interface);
            routes.refuses(&tables, link, &flow)
        };
        let mut bytes = 0;
        batch.frames.retain_mut(|packet| {
            let is_admitted = self.admitted > 0;
            self.admitted -= usize::from(is_admitted);
            let counter = match wire::read(packet, self.unfinished_checksums) {
                Err(BadPacket::Malformed) => &counters.malformed,
                Err(BadPacket::BadChecksum) => &counters.bad_checksum,
                Ok((arrival, _)) if is_refused(&arrival) => &counters.rejected,
                // The filter takes a moment to follow a `connect`, and another loader's may take anything.
                Ok((arrival, _)) if !is_admitted && is_stranger(listener, &arrival) => {
                    &counters.rejected
                }
                Ok((arrival, udp)) => {
                    bytes += udp.len() - UDP_LEN;
                    // Neither can fail: the range lies within the packet, and is not empty.
                    let _ = packet.resize_unzeroed(udp.end).and(packet.shrink_front(udp.start));
                    let arrival = as_seen_by(listener, arrival, self.interface);
                    batch.notes.push(Note { arrival, departure: None });
                    return true;
                }
            };
            count(counter, 1);
            false
        });
        counters.received.add(batch.len(), bytes);
        packets
    }
}

#[inline]
fn is_stranger(listener: &Listening, arrival: &Arrival) -> bool {
    let is_other =
        |peer: SocketAddr| SocketAddr::new(peer.ip().to_canonical(), peer.port()) != arrival.source;
    !(listener.local.port()..=listener.last_port).contains(&arrival.destination.port())
        || !listener.listens_on(arrival.destination.ip())
        || listener.peer.is_some_and(is_other)
}

#[inline]
fn as_seen_by(listener: &Listening, mut arrival: Arrival, interface: u32) -> Arrival {
    let as_ipv6 = |address| match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped(),
        IpAddr::V6(v6) => v6,
    };
    if listener.local.is_ipv6() {
        let from = as_ipv6(arrival.source.ip());
        let scope = if from.is_unicast_link_local() { interface } else { 0 };
        arrival.source = SocketAddrV6::new(from, arrival.source.port(), 0, scope).into();
        arrival.destination.set_ip(as_ipv6(arrival.destination.ip()).into());
    }
    Arrival { is_of_range: listener.has_range(), ..arrival }
}
