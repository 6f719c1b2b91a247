//! Describing UDP traffic, and making its packets.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use fastrand::Rng;

use super::{MAX_PACKETS, OPERATION, PacketList, Traffic};
use crate::error::{Error, Result};
use crate::packet::ETHERNET_LEN;
use crate::packet::udp::{self, Endpoint, UDP_LEN};

/// Locally administered, so that no NIC comes with them.
pub(super) const SOURCE_MAC: [u8; 6] = [0x02, 0, 0, 0, 0x01, 0x01];
pub(super) const DESTINATION_MAC: [u8; 6] = [0x02, 0, 0, 0, 0x01, 0x02];
const DISCARD_PORT: u16 = 9;
/// The frame check sequence, which the NIC adds and a size includes.
const FCS: usize = 4;
const VLAN_TAG: usize = 4;
const HIGHEST_VLAN: u16 = 4094;
const SMALLEST: usize = 64;
/// Each size of the simple IMIX, and how many of twelve packets have it.
const IMIX: [(usize, usize); 3] = [(64, 7), (594, 4), (1518, 1)];
/// With more flows than this, the traffic has a sample of them.
const MOST_FLOWS_BY_DEFAULT: usize = 1 << 16;
/// A shorter mix of sizes would repeat so soon that a branch predictor could learn it.
const SHORTEST_MIX: usize = 4096;

#[derive(Clone, Debug)]
enum Sizes {
    Smallest,
    Imix,
    Listed(Vec<usize>),
}

/// A description of UDP [`Traffic`]. The same description always gives the same packets.
///
/// A *flow* is one combination of addresses, ports and VLAN id from the given ranges. The traffic has every
/// flow, in a random order. If there are over 65,536 flows, it has a random sample of that many.
#[derive(Clone, Debug)]
#[must_use]
pub struct TrafficBuilder {
    sizes: Sizes,
    sources: Option<RangeInclusive<IpAddr>>,
    destinations: Option<RangeInclusive<IpAddr>>,
    source_ports: RangeInclusive<u16>,
    destination_ports: RangeInclusive<u16>,
    vlans: Option<RangeInclusive<u16>>,
    wants_ipv6: bool,
    source_mac: [u8; 6],
    destination_mac: [u8; 6],
    payload: Vec<u8>,
    packets: Option<usize>,
    is_in_turn: bool,
    seed: u64,
}

impl Default for TrafficBuilder {
    fn default() -> Self {
        Self {
            sizes: Sizes::Smallest,
            sources: None,
            destinations: None,
            source_ports: DISCARD_PORT..=DISCARD_PORT,
            destination_ports: DISCARD_PORT..=DISCARD_PORT,
            vlans: None,
            wants_ipv6: false,
            source_mac: SOURCE_MAC,
            destination_mac: DESTINATION_MAC,
            payload: Vec::new(),
            packets: None,
            is_in_turn: false,
            seed: 0,
        }
    }
}

impl TrafficBuilder {
    /// The size of each packet on the wire, with any tag and the 4 bytes of the frame check sequence. The
    /// default is 64, or what the headers and the payload need.
    pub fn size(self, bytes: usize) -> Self {
        self.sizes([bytes])
    }

    /// Mixes these [sizes](Self::size), such as `[64, 64, 1518]` or `64..=1518`. Each entry is equally frequent.
    pub fn sizes(mut self, sizes: impl IntoIterator<Item = usize>) -> Self {
        self.sizes = Sizes::Listed(sizes.into_iter().take(MAX_PACKETS + 1).collect());
        self
    }

    /// The simple IMIX: 64, 594 and 1518 bytes in the ratio 7:4:1. A size grows to what the headers and the
    /// payload need.
    pub fn imix(mut self) -> Self {
        self.sizes = Sizes::Imix;
        self
    }

    /// The source addresses. The default is 198.19.0.1, or 2001:2::1.
    pub fn sources(mut self, addresses: RangeInclusive<impl Into<IpAddr>>) -> Self {
        let (first, last) = addresses.into_inner();
        self.sources = Some(first.into()..=last.into());
        self
    }

    /// The destination addresses. The default is 198.19.0.2, or 2001:2::2.
    pub fn destinations(mut self, addresses: RangeInclusive<impl Into<IpAddr>>) -> Self {
        let (first, last) = addresses.into_inner();
        self.destinations = Some(first.into()..=last.into());
        self
    }

    /// The source ports. The default is 9.
    pub fn source_ports(mut self, ports: RangeInclusive<u16>) -> Self {
        self.source_ports = ports;
        self
    }

    /// The destination ports. The default is 9.
    pub fn destination_ports(mut self, ports: RangeInclusive<u16>) -> Self {
        self.destination_ports = ports;
        self
    }

    /// Uses IPv6. Giving IPv6 addresses does that too.
    pub fn ipv6(mut self) -> Self {
        self.wants_ipv6 = true;
        self
    }

    /// Gives each packet an 802.1Q tag with one of these ids.
    pub fn vlans(mut self, ids: RangeInclusive<u16>) -> Self {
        self.vlans = Some(ids);
        self
    }

    /// The Ethernet addresses. The default is from 02:00:00:00:01:01 to 02:00:00:00:01:02.
    pub fn macs(mut self, source: [u8; 6], destination: [u8; 6]) -> Self {
        self.source_mac = source;
        self.destination_mac = destination;
        self
    }

    /// The start of each datagram, such as a DNS query. Zeros follow it, up to the packet's size.
    pub fn payload(mut self, bytes: &[u8]) -> Self {
        self.payload = bytes.to_vec();
        self
    }

    /// How many packets to make, up to 4,194,304. Use it for a larger or a smaller sample of many flows.
    pub fn packets(mut self, count: usize) -> Self {
        self.packets = Some(count);
        self
    }

    /// Counts through the flows in order, the source port first, and not at random. A sample stays random.
    pub fn in_turn(mut self) -> Self {
        self.is_in_turn = true;
        self
    }

    /// Chooses another order and another sample. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Makes the packets, with their checksums.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) for an empty range, for addresses of both IP
    /// versions, for a size that the headers and the payload do not fit, or as for [`Traffic::from_packets`].
    pub fn build(&self) -> Result<Traffic> {
        let flows = Flows::new(self)?;
        let tag = if self.vlans.is_some() { VLAN_TAG } else { 0 };
        let ip_header = if flows.is_ipv6 { 40 } else { 20 };
        let overhead = ETHERNET_LEN + tag + ip_header + UDP_LEN + FCS;
        let mix = self.mix_of_sizes(overhead + self.payload.len())?;
        let count = self.count(&flows, mix.len())?;

        let mut rng = Rng::with_seed(self.seed);
        let mut sizes: Vec<usize> = mix.iter().copied().cycle().take(count).collect();
        rng.shuffle(&mut sizes);
        let mut order: Vec<usize> = (0..count).collect();
        if !self.is_in_turn {
            rng.shuffle(&mut order);
        }
        let is_sample = flows.count() > count;

        let mut list = PacketList::default();
        let mut payload = self.payload.clone();
        for (number, size) in order.into_iter().zip(sizes) {
            let flow = if is_sample { flows.random(&mut rng) } else { flows.nth(number) };
            let from = Endpoint { mac: self.source_mac, address: flow.source };
            let to = Endpoint { mac: self.destination_mac, address: flow.destination };
            payload.resize(size - overhead, 0);
            let mut packet = udp::build(from, to, &payload)?;
            if self.vlans.is_some() {
                let [high, low] = flow.vlan.to_be_bytes();
                packet.splice(12..12, [0x81, 0x00, high, low]);
            }
            list.push(&packet)?;
        }
        list.finish()
    }

    /// One entry for each packet of a round of the sizes. No packet can be smaller than `least`.
    fn mix_of_sizes(&self, least: usize) -> Result<Vec<usize>> {
        let least = least.max(SMALLEST);
        let mut mix = Vec::new();
        match &self.sizes {
            Sizes::Smallest => mix.push(least),
            Sizes::Imix => {
                for (size, weight) in IMIX {
                    mix.extend(std::iter::repeat_n(size.max(least), weight));
                }
            }
            Sizes::Listed(sizes) => mix.clone_from(sizes),
        }
        if mix.is_empty() {
            return Err(Error::invalid(OPERATION, "there are no sizes", "give at least one"));
        }
        for &size in &mix {
            if size < least {
                let reason = format!("a size of {size} bytes is too small for these packets");
                return Err(Error::invalid(OPERATION, reason, format!("use at least {least}")));
            }
            if size > u16::MAX.into() {
                let reason = format!("a size of {size} bytes is too large for a datagram");
                return Err(Error::invalid(OPERATION, reason, "use at most 65535"));
            }
        }
        Ok(mix)
    }

    /// How many packets to make. By default the sizes keep their exact shares.
    fn count(&self, flows: &Flows, sizes: usize) -> Result<usize> {
        let mut count = flows.count().min(MOST_FLOWS_BY_DEFAULT);
        if sizes > 1 {
            let whole_rounds_of_flows = SHORTEST_MIX.next_multiple_of(count);
            count = whole_rounds_of_flows.next_multiple_of(sizes);
        }
        let count = self.packets.unwrap_or(count);
        if !(1..=MAX_PACKETS).contains(&count) {
            let remedy = format!("ask for 1 to {MAX_PACKETS}");
            return Err(Error::invalid(
                OPERATION,
                format!("it would have {count} packets"),
                remedy,
            ));
        }
        Ok(count)
    }
}

struct Flow {
    source: SocketAddr,
    destination: SocketAddr,
    vlan: u16,
}

/// Every combination of the fields that can vary.
struct Flows {
    is_ipv6: bool,
    /// The source port, the destination port, the source, the destination and the VLAN id, as numbers.
    fields: [RangeInclusive<u128>; 5],
}

impl Flows {
    fn new(builder: &TrafficBuilder) -> Result<Self> {
        let mut given = Vec::new();
        for range in [&builder.sources, &builder.destinations].into_iter().flatten() {
            given.extend([*range.start(), *range.end()]);
        }
        let is_ipv6 = builder.wants_ipv6 || given.iter().any(IpAddr::is_ipv6);
        if let Some(ipv4) = given.iter().find(|address| address.is_ipv6() != is_ipv6) {
            let reason = format!("{ipv4} and IPv6 are of different families");
            return Err(Error::invalid(OPERATION, reason, "use IPv4 or IPv6 for all addresses"));
        }
        let vlans = builder.vlans.clone().unwrap_or(0..=0);
        if *vlans.end() > HIGHEST_VLAN {
            let reason = format!("there is no VLAN {}", vlans.end());
            return Err(Error::invalid(OPERATION, reason, format!("use 0 to {HIGHEST_VLAN}")));
        }
        let sources = builder.sources.clone().unwrap_or(benchmark_host(is_ipv6, 1));
        let destinations = builder.destinations.clone().unwrap_or(benchmark_host(is_ipv6, 2));
        let fields = [
            numbers(&builder.source_ports, u128::from)?,
            numbers(&builder.destination_ports, u128::from)?,
            numbers(&sources, number_of)?,
            numbers(&destinations, number_of)?,
            numbers(&vlans, u128::from)?,
        ];
        Ok(Self { is_ipv6, fields })
    }

    /// It saturates.
    fn count(&self) -> usize {
        let mut count: u128 = 1;
        for field in &self.fields {
            count = count.saturating_mul(width(field));
        }
        count.try_into().unwrap_or(usize::MAX)
    }

    /// Counts through the flows as an odometer does, and starts again after the last.
    fn nth(&self, number: usize) -> Flow {
        let mut rest = number as u128;
        self.flow(|field| {
            let offset = rest % width(field);
            rest /= width(field);
            field.start() + offset
        })
    }

    fn random(&self, rng: &mut Rng) -> Flow {
        self.flow(|field| rng.u128(field.clone()))
    }

    fn flow(&self, choose: impl FnMut(&RangeInclusive<u128>) -> u128) -> Flow {
        let [source_port, destination_port, source, destination, vlan] =
            self.fields.each_ref().map(choose);
        Flow {
            source: SocketAddr::new(self.address(source), source_port as u16),
            destination: SocketAddr::new(self.address(destination), destination_port as u16),
            vlan: vlan as u16,
        }
    }

    fn address(&self, number: u128) -> IpAddr {
        if self.is_ipv6 {
            Ipv6Addr::from_bits(number).into()
        } else {
            Ipv4Addr::from_bits(number as u32).into()
        }
    }
}

fn width(range: &RangeInclusive<u128>) -> u128 {
    (range.end() - range.start()).saturating_add(1)
}

fn numbers<T: Copy + Display>(
    range: &RangeInclusive<T>,
    number_of: fn(T) -> u128,
) -> Result<RangeInclusive<u128>> {
    let numbers = number_of(*range.start())..=number_of(*range.end());
    if numbers.is_empty() {
        let reason = format!("the range from {} to {} is empty", range.start(), range.end());
        return Err(Error::invalid(OPERATION, reason, "put the lower end first"));
    }
    Ok(numbers)
}

fn number_of(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

/// From the ranges reserved for benchmarks, so that no host takes the packets for its own.
fn benchmark_host(is_ipv6: bool, host: u8) -> RangeInclusive<IpAddr> {
    let address: IpAddr = if is_ipv6 {
        Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, host.into()).into()
    } else {
        Ipv4Addr::new(198, 19, 0, host).into()
    };
    address..=address
}
