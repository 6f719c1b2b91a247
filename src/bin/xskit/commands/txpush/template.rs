//! The packets that txpush sends.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use clap::{Args, value_parser};
use xskit::packet::udp::{self, Endpoint};

use crate::support::args::{DEFAULT_DST_MAC, parse_mac};
use crate::support::error::{Result, usage};
use crate::support::framing::{ETHERNET_HEADER, VLAN_TAG};

/// The frame check sequence, which the NIC adds and `--size` includes.
pub const FCS: usize = 4;
const UDP_HEADER: usize = 8;
const SMALLEST: usize = 64;
const DISCARD_PORT: u16 = 9;

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Packets")]
pub struct TemplateArgs {
    /// Bytes on the wire, with the 4 of the FCS [default: 64, or what the headers need]
    #[arg(long, value_name = "BYTES", value_parser = value_parser!(u16).range(SMALLEST as i64..))]
    size: Option<u16>,
    /// The source address, IPv4 or IPv6 [default: 198.19.0.1:9 or [2001:2::1]:9]
    #[arg(long, value_name = "IP[:PORT]", value_parser = parse_address)]
    src: Option<SocketAddr>,
    /// The destination address [default: 198.19.0.2:9 or [2001:2::2]:9]
    #[arg(long, value_name = "IP[:PORT]", value_parser = parse_address)]
    dst: Option<SocketAddr>,
    /// The source Ethernet address [default: the interface's]
    #[arg(long, value_name = "MAC", value_parser = parse_mac)]
    src_mac: Option<[u8; 6]>,
    /// The destination Ethernet address [default: 02:00:00:00:01:02]
    #[arg(long, value_name = "MAC", value_parser = parse_mac)]
    dst_mac: Option<[u8; 6]>,
    /// Add an 802.1Q tag with this id
    #[arg(long, value_name = "ID", value_parser = value_parser!(u16).range(0..=4094))]
    vlan: Option<u16>,
    /// Send this many flows in turn, counting up from the source port [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    flows: Option<u16>,
}

/// The first flow's packet, and how to turn a copy of it into another flow's.
#[derive(Debug)]
pub struct Template {
    pub packet: Vec<u8>,
    pub flows: u16,
    /// The bytes of the packet that do not count against the MTU.
    pub link_header: usize,
    udp_start: usize,
    port: u16,
    checksum: u16,
}

impl Template {
    pub fn new(args: &TemplateArgs, own_mac: [u8; 6]) -> Result<Self> {
        let ipv6 = args.src.or(args.dst).is_some_and(|address| address.is_ipv6());
        let src = args.src.unwrap_or_else(|| benchmark_address(ipv6, 1));
        let dst = args.dst.unwrap_or_else(|| benchmark_address(ipv6, 2));
        if dst.is_ipv6() != ipv6 {
            return Err(usage(
                "--src and --dst are of different families; use IPv4 or IPv6 for both",
            ));
        }
        let port = src.port();
        let flows = args.flows.unwrap_or(1);
        if port.checked_add(flows - 1).is_none() {
            return Err(usage(format!(
                "{flows} flows from source port {port} would pass 65535; give --src a lower port"
            )));
        }
        let tag = if args.vlan.is_some() { VLAN_TAG } else { 0 };
        let link_header = ETHERNET_HEADER + tag;
        let ip_header = if ipv6 { 40 } else { 20 };
        let udp_start = link_header + ip_header;
        let least = udp_start + UDP_HEADER + FCS;
        let size = args.size.map_or(least.max(SMALLEST), usize::from);
        let payload = size.checked_sub(least).ok_or_else(|| {
            usage(format!("--size is {size}, which these headers do not fit; use at least {least}"))
        })?;

        let from = Endpoint { mac: args.src_mac.unwrap_or(own_mac), address: src };
        let to = Endpoint { mac: args.dst_mac.unwrap_or(DEFAULT_DST_MAC), address: dst };
        let mut packet = udp::build(from, to, &vec![0; payload])?;
        if let Some([high, low]) = args.vlan.map(u16::to_be_bytes) {
            packet.splice(12..12, [0x81, 0x00, high, low]);
        }
        let checksum = u16::from_be_bytes([packet[udp_start + 6], packet[udp_start + 7]]);
        Ok(Self { packet, flows, link_header, udp_start, port, checksum })
    }

    /// Sets the source port and the checksum of `flow` in `packet`, whichever flow it had before.
    #[inline]
    pub fn set_flow(&self, packet: &mut [u8], flow: u16) {
        // The port grows by `flow`, and so does the ones' complement sum.
        let (sum, carry) = (!self.checksum).overflowing_add(flow);
        let checksum = match !(sum + u16::from(carry)) {
            // In UDP, 0 means that there is no checksum.
            0 => u16::MAX,
            checksum => checksum,
        };
        let header = &mut packet[self.udp_start..][..UDP_HEADER];
        header[..2].copy_from_slice(&(self.port + flow).to_be_bytes());
        header[6..].copy_from_slice(&checksum.to_be_bytes());
    }
}

/// From the ranges reserved for benchmarks, so that no host takes the packets for its own.
fn benchmark_address(ipv6: bool, host: u8) -> SocketAddr {
    if ipv6 {
        (Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, host.into()), DISCARD_PORT).into()
    } else {
        (Ipv4Addr::new(198, 19, 0, host), DISCARD_PORT).into()
    }
}

fn parse_address(text: &str) -> std::result::Result<SocketAddr, &'static str> {
    if let Ok(address) = text.parse() {
        return Ok(address);
    }
    match text.parse::<IpAddr>() {
        Ok(ip) => Ok((ip, DISCARD_PORT).into()),
        Err(_) => {
            Err("give an IP address and perhaps a port, such as 192.0.2.1:53 or [2001:db8::1]:53")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flow_is_the_packet_that_would_be_built_for_its_port() {
        let template = |port, flows| {
            let src = Some((Ipv4Addr::new(192, 0, 2, 1), port).into());
            Template::new(&TemplateArgs { src, flows, ..TemplateArgs::default() }, DEFAULT_DST_MAC)
                .unwrap()
        };
        let all = template(1, Some(u16::MAX));
        let mut packet = all.packet.clone();
        for flow in 0..u16::MAX {
            all.set_flow(&mut packet, flow);
            assert_eq!(packet, template(1 + flow, None).packet, "{flow}");
        }
    }

    #[test]
    fn malformed_addresses_are_refused() {
        assert_eq!(parse_mac("02-aB-00-00-00-ff"), Ok([2, 0xab, 0, 0, 0, 0xff]));
        for text in ["", "02:00:00:00:00", "02:00:00:00:00:00:00", "+2:00:00:00:00:00", "é:0"] {
            assert!(parse_mac(text).is_err(), "{text}");
        }
        assert_eq!(parse_address("2001:db8::1:53").unwrap().port(), DISCARD_PORT);
        for text in ["", "example.org", "192.0.2.1:65536", "192.0.2"] {
            assert!(parse_address(text).is_err(), "{text}");
        }
    }
}
