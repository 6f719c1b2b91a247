//! Making the test's packets: whom they go to first, and room for a stamp in each.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use nix::ifaddrs::getifaddrs;
use xskit::Device;
use xskit::filter::Prefix;
use xskit::packet::udp::{self, Endpoint};
use xskit::route::{Flow, NoRoute, Route, Router};
use xskit::testing::Traffic;

use super::args::BenchArgs;
use super::path::TestPath;
use super::stamp::PLACEHOLDER;
use crate::support::args::DEFAULT_DST_MAC;
use crate::support::error::Result;
use crate::support::framing::{ETHERNET_HEADER, VLAN_TAG};
use crate::support::host::{ip_of, is_link_local};
use crate::support::interrupt::{Interrupt, TICK};
use crate::support::report::note;
use crate::support::traffic::DISCARD_PORT;

/// The kernel asks for a neighbour three times, a second apart.
const RESOLVE_WAIT: Duration = Duration::from_secs(4);

/// Where the packets go first.
pub struct NextHop {
    pub mac: [u8; 6],
    /// Whose address that is, in words.
    pub owner: String,
    /// The address that this host would send from.
    source: Option<IpAddr>,
}

impl NextHop {
    pub fn find(args: &BenchArgs, path: &TestPath, interrupt: &Interrupt) -> Result<Self> {
        let tx = &path.tx.device;
        let destination = args.packets.dst.as_ref().map(|dst| *dst.addresses.start());
        let mut source = None;
        if let Some(destination) = destination
            && args.tx.is_some()
        {
            source = tx.addresses()?.into_iter().find(|&own| can_reach(own, destination));
        }
        if let Some(mac) = args.packets.dst_mac {
            return Ok(Self { mac, owner: "--dst-mac".to_owned(), source });
        }
        if let Some(gateway) = args.gateway {
            if !tx.addresses()?.into_iter().any(|own| can_reach(own, gateway)) {
                let name = tx.name();
                return Err(format!(
                    "{name} has no address from which to ask for {gateway}; add one with `ip address add`, \
                     or give --dst-mac"
                )
                .into());
            }
            let route = resolve(gateway, gateway, tx, interrupt)?;
            return Ok(Self { source, ..Self::by(route) });
        }
        // An interface with no address has no neighbours, so the device is taken for a bridge or a cable.
        if let Some(destination) = destination
            && source.is_some()
        {
            let is_for_rx = !path.is_echo() && path.rx().device.addresses()?.contains(&destination);
            if !is_for_rx {
                return Ok(Self::by(resolve(destination, destination, tx, interrupt)?));
            }
            // The kernel has no next hop for an address of its own, but it has one for the address beside it.
            if !is_on_link(destination, tx)? {
                return Ok(Self::by(resolve(beside(destination), destination, tx, interrupt)?));
            }
        }
        if path.is_echo() {
            return Ok(Self { mac: DEFAULT_DST_MAC, owner: "the default".to_owned(), source });
        }
        let rx = &path.rx().device;
        Ok(Self { mac: rx.mac().unwrap_or_default(), owner: rx.name().to_owned(), source })
    }

    fn by(route: Route) -> Self {
        Self {
            mac: route.next_hop_mac,
            owner: route.next_hop.to_string(),
            source: Some(route.source),
        }
    }
}

fn can_reach(source: IpAddr, destination: IpAddr) -> bool {
    source.is_ipv4() == destination.is_ipv4() && is_link_local(source) == is_link_local(destination)
}

fn beside(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(v4) => Ipv4Addr::from_bits(v4.to_bits() ^ 1).into(),
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() ^ 1).into(),
    }
}

/// Whether `address` lies in the network of one of the addresses of `device`.
fn is_on_link(address: IpAddr, device: &Device) -> Result<bool> {
    for entry in getifaddrs()?.filter(|entry| entry.interface_name == device.name()) {
        let Some(own) = entry.address.as_ref().and_then(ip_of) else { continue };
        let bits = match entry.netmask.as_ref().and_then(ip_of) {
            Some(IpAddr::V4(mask)) => mask.to_bits().count_ones() as u8,
            Some(IpAddr::V6(mask)) => mask.to_bits().count_ones() as u8,
            None => continue,
        };
        if Prefix::new(address, bits).ok() == Some(Prefix::new(own, bits)?) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The kernel's route to `destination` by `tx`, once the next hop has answered. An error speaks of `named`.
fn resolve(
    destination: IpAddr,
    named: IpAddr,
    tx: &Device,
    interrupt: &Interrupt,
) -> Result<Route> {
    let mut router = Router::new()?;
    let flow = Flow::to(destination).leaving_by(tx.index());
    let start = Instant::now();
    let reason = loop {
        match router.route(&flow) {
            Ok(route) => return Ok(route),
            Err(NoRoute::Unresolved) if start.elapsed() < RESOLVE_WAIT && !interrupt.is_set() => {
                thread::sleep(TICK);
            }
            Err(NoRoute::Unresolved) => {
                break "this host has no route there, or the next hop does not answer";
            }
            Err(NoRoute::Local) => break "that is an address of this host",
            Err(_) => break "this host has no unicast route there",
        }
    };
    Err(format!(
        "cannot find the next hop to {named} on {}: {reason}; check the address and the cable, or \
         name another next hop with --gateway or --dst-mac",
        tx.name()
    )
    .into())
}

/// Each packet has the stamp's placeholder.
pub fn make_traffic(
    args: &BenchArgs,
    tx: &Device,
    next_hop: &NextHop,
    interrupt: &Interrupt,
) -> Result<Traffic> {
    let source_mac = args.packets.src_mac.or(tx.mac()).unwrap_or_default();
    if let Some(capture) = args.packets.read_capture(interrupt)? {
        return stampable_capture(&capture, source_mac, next_hop.mac);
    }
    let mut base = Traffic::builder().macs(source_mac, next_hop.mac).payload(&PLACEHOLDER);
    if let Some(source) = next_hop.source {
        base = base.sources(source..=source);
    }
    args.packets.build(base)
}

fn stampable_capture(capture: &Traffic, source: [u8; 6], destination: [u8; 6]) -> Result<Traffic> {
    let count = capture.packets().len();
    let mut packets =
        capture.packets().filter_map(|packet| stampable(&packet, source, destination)).peekable();
    if packets.peek().is_none() {
        return Err("the capture has no IP packet; send it with `xskit replay` instead".into());
    }
    let traffic = Traffic::from_packets(packets)?;
    let skipped = count - traffic.packets().len();
    if skipped > 0 {
        note(format_args!(
            "leaving out {skipped} of the capture's {count} packets, which are not IP"
        ));
    }
    Ok(traffic)
}

/// A UDP packet with the size, the tags, the IP addresses and the ports of `packet`. `None` unless that is IP.
fn stampable(packet: &[u8], source_mac: [u8; 6], destination_mac: [u8; 6]) -> Option<Vec<u8>> {
    let sliced = LaxSlicedPacket::from_ethernet(packet).ok()?;
    let [source, destination]: [IpAddr; 2] = match sliced.net.as_ref()? {
        LaxNetSlice::Ipv4(ip) => {
            [ip.header().source_addr().into(), ip.header().destination_addr().into()]
        }
        LaxNetSlice::Ipv6(ip) => {
            [ip.header().source_addr().into(), ip.header().destination_addr().into()]
        }
        LaxNetSlice::Arp(_) => return None,
    };
    let [source_port, destination_port] = match &sliced.transport {
        Some(TransportSlice::Udp(udp)) => [udp.source_port(), udp.destination_port()],
        Some(TransportSlice::Tcp(tcp)) => [tcp.source_port(), tcp.destination_port()],
        _ => [DISCARD_PORT; 2],
    };
    let from = Endpoint { mac: source_mac, address: SocketAddr::new(source, source_port) };
    let to =
        Endpoint { mac: destination_mac, address: SocketAddr::new(destination, destination_port) };
    let tags = &packet[12..][..sliced.vlan_ids().len() * VLAN_TAG];
    let ip_header = if source.is_ipv4() { 20 } else { 40 };
    let headers = ETHERNET_HEADER + tags.len() + ip_header + 8;
    let mut payload = PLACEHOLDER.to_vec();
    payload.resize(packet.len().saturating_sub(headers).max(PLACEHOLDER.len()), 0);
    let mut stampable = udp::build(from, to, &payload).ok()?;
    stampable.splice(12..12, tags.iter().copied());
    Some(stampable)
}
