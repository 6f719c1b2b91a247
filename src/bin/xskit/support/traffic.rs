//! The flags that describe the packets of txpush and bench.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{Args, value_parser};
use xskit::Device;
use xskit::filter::Prefix;
use xskit::testing::{Traffic, TrafficBuilder};

use super::args::{parse_mac, parse_range};
use super::error::{Result, usage};
use super::framing::{ETHERNET_HEADER, ONE_FRAME, bytes_outside_mtu};
use super::interrupt::{Detached, Interrupt};

/// The frame check sequence, which the NIC adds and `--size` includes.
const FCS: usize = 4;
const SMALLEST: u16 = 64;
pub const DISCARD_PORT: u16 = 9;

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Packets")]
pub struct TrafficArgs {
    /// Bytes on the wire, with the 4 of the FCS; or a mix, such as imix, 64,512 or 64-1518 [default: 64, or
    /// what the headers need]
    #[arg(long, value_name = "BYTES", value_parser = parse_sizes)]
    size: Option<Sizes>,
    /// The source, or a range such as 10.0.0.0/24:5000-5099 [default: 198.19.0.1:9 or [2001:2::1]:9]
    #[arg(long, value_name = "IP[:PORT]", value_parser = parse_endpoints)]
    pub src: Option<Endpoints>,
    /// The destination, or a range such as 10.0.0.1-10.0.0.9:53 [default: 198.19.0.2:9 or [2001:2::2]:9]
    #[arg(long, value_name = "IP[:PORT]", value_parser = parse_endpoints)]
    pub dst: Option<Endpoints>,
    /// Use IPv6, as giving IPv6 addresses does
    #[arg(long)]
    ipv6: bool,
    /// The source Ethernet address [default: the interface's]
    #[arg(long, value_name = "MAC", value_parser = parse_mac)]
    pub src_mac: Option<[u8; 6]>,
    /// The destination Ethernet address [default: 02:00:00:00:01:02]
    #[arg(long, value_name = "MAC", value_parser = parse_mac)]
    pub dst_mac: Option<[u8; 6]>,
    /// Add an 802.1Q tag with this id, or with one of a range such as 10-19
    #[arg(long, value_name = "ID", value_parser = parse_vlans)]
    vlan: Option<RangeInclusive<u16>>,
    /// Send this many flows in turn, counting up from the source port [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    flows: Option<u16>,
    /// Chooses the order of the sizes and of the flows in a range
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Send the packets of this pcap or pcapng file, over and over
    #[arg(long, value_name = "FILE", conflicts_with_all = ["size", "src", "dst", "ipv6", "vlan", "flows", "seed"])]
    pub pcap: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
enum Sizes {
    Imix,
    Listed(Vec<RangeInclusive<u16>>),
}

/// The addresses and the ports of one end of the flows.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoints {
    pub addresses: RangeInclusive<IpAddr>,
    ports: RangeInclusive<u16>,
}

impl TrafficArgs {
    /// Makes the packets that the flags describe, but for `--pcap`. `base` has the command's own defaults.
    pub fn build(&self, base: TrafficBuilder) -> Result<Traffic> {
        let mut builder = base.seed(self.seed);
        match &self.size {
            Some(Sizes::Imix) => builder = builder.imix(),
            Some(Sizes::Listed(ranges)) => {
                builder = builder.sizes(ranges.iter().cloned().flatten().map(usize::from));
            }
            None => {}
        }
        if let Some(src) = &self.src {
            builder = builder.sources(src.addresses.clone()).source_ports(src.ports.clone());
        }
        if let Some(dst) = &self.dst {
            builder = builder.destinations(dst.addresses.clone());
            builder = builder.destination_ports(dst.ports.clone());
        }
        if self.ipv6 {
            builder = builder.ipv6();
        }
        if let Some(vlans) = &self.vlan {
            builder = builder.vlans(vlans.clone());
        }
        if let Some(flows) = self.flows {
            builder = builder.source_ports(self.ports_of_flows(flows)?).in_turn();
        }
        builder.build().map_err(|error| usage(format!("{}; {}", error.reason(), error.remedy())))
    }

    fn ports_of_flows(&self, flows: u16) -> Result<RangeInclusive<u16>> {
        let mut first = DISCARD_PORT;
        if let Some(src) = &self.src {
            if src.ports.start() != src.ports.end() {
                return Err(usage("--src has a range of ports already; leave --flows out"));
            }
            first = *src.ports.start();
        }
        let last = first.checked_add(flows - 1).ok_or_else(|| {
            usage(format!(
                "{flows} flows from source port {first} would pass 65535; give --src a lower port"
            ))
        })?;
        Ok(first..=last)
    }

    /// The packets of `--pcap`, if that is given.
    pub fn read_capture(&self, interrupt: &Interrupt) -> Result<Option<Traffic>> {
        let Some(path) = self.pcap.clone() else { return Ok(None) };
        let reading = Detached::spawn(move || Traffic::from_capture(path))?;
        match reading.wait(|| interrupt.is_set())? {
            Some(traffic) => Ok(Some(traffic?)),
            None => Err("the capture was still being read".into()),
        }
    }
}

/// Refuses traffic with a packet that `device`, or one of its socket's frames, cannot take.
pub fn check_sizes(
    args: &TrafficArgs,
    traffic: &Traffic,
    device: &Device,
    multi_buffer: bool,
) -> Result<()> {
    let mtu = device.mtu() as usize;
    if traffic.longest() > mtu + ETHERNET_HEADER {
        for packet in traffic.packets() {
            let largest = mtu + bytes_outside_mtu(&packet) + FCS;
            let size = packet.len() + FCS;
            if size > largest {
                let name = device.name();
                let remedy = match args.pcap {
                    Some(_) => {
                        format!("capture with GRO and TSO off, or with `less {}`", largest - FCS)
                    }
                    None => format!("use at most {largest}"),
                };
                return Err(format!(
                    "a packet has {size} bytes, but the MTU of {name} is {mtu}; {remedy}, or raise the MTU"
                )
                .into());
            }
        }
    }
    if traffic.longest() > ONE_FRAME && !multi_buffer {
        let size = traffic.longest() + FCS;
        let reason = format!("a packet has {size} bytes, which does not fit one frame");
        return Err(usage(format!("{reason}; add --multi-buffer")));
    }
    Ok(())
}

fn parse_sizes(text: &str) -> std::result::Result<Sizes, &'static str> {
    if text.trim().eq_ignore_ascii_case("imix") {
        return Ok(Sizes::Imix);
    }
    let mut ranges = Vec::new();
    for part in text.split(',') {
        match parse_range::<u16>(part) {
            Some(range) if *range.start() >= SMALLEST => ranges.push(range),
            _ => {
                return Err("give imix, or sizes from 64 to 65535, such as 512, 64,512 or 64-1518");
            }
        }
    }
    Ok(Sizes::Listed(ranges))
}

fn parse_vlans(text: &str) -> std::result::Result<RangeInclusive<u16>, &'static str> {
    match parse_range::<u16>(text) {
        Some(ids) if *ids.end() <= 4094 => Ok(ids),
        _ => Err("give an id from 0 to 4094, or a range such as 10-19"),
    }
}

fn parse_endpoints(text: &str) -> std::result::Result<Endpoints, &'static str> {
    const HINT: &str = "give an IP address and perhaps a port, such as 192.0.2.1:53 or \
                        [2001:db8::1]:53; or ranges, such as 10.0.0.1-10.0.0.9:53 or 10.0.0.0/24:5000-5099";
    let text = text.trim();
    let (addresses, ports) = match text.rsplit_once(':') {
        // Without brackets, what follows the last colon of an IPv6 address is part of it.
        Some((addresses, ports)) if addresses.ends_with(']') || !addresses.contains(':') => {
            (addresses, parse_range(ports).ok_or(HINT)?)
        }
        _ => (text, DISCARD_PORT..=DISCARD_PORT),
    };
    let addresses = addresses.replace(['[', ']'], "");
    let addresses = if addresses.contains('/') {
        hosts_of(addresses.parse().map_err(|_| HINT)?)
    } else {
        parse_range(&addresses).ok_or(HINT)?
    };
    Ok(Endpoints { addresses, ports })
}

/// Without a network's own address and its broadcast address, which a router would not forward.
fn hosts_of(network: Prefix) -> RangeInclusive<IpAddr> {
    let bits = u32::from(network.bits());
    match network.address() {
        IpAddr::V4(first) => {
            let first = first.to_bits();
            let last = first | u32::MAX.unbounded_shr(bits);
            let reserved = u32::from(bits < 31);
            Ipv4Addr::from(first + reserved).into()..=Ipv4Addr::from(last - reserved).into()
        }
        IpAddr::V6(first) => {
            let first = first.to_bits();
            let last = first | u128::MAX.unbounded_shr(bits);
            let reserved = u128::from(bits < 127);
            Ipv6Addr::from(first + reserved).into()..=Ipv6Addr::from(last).into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_are_read_as_users_type_them() {
        for (text, first, last, ports) in [
            ("192.0.2.1", "192.0.2.1", "192.0.2.1", 9..=9),
            (" 192.0.2.1:53 ", "192.0.2.1", "192.0.2.1", 53..=53),
            ("10.0.0.1 - 10.0.1.9:1-2", "10.0.0.1", "10.0.1.9", 1..=2),
            ("10.0.0.0/24:5000-5099", "10.0.0.1", "10.0.0.254", 5000..=5099),
            ("10.0.0.4/31", "10.0.0.4", "10.0.0.5", 9..=9),
            ("10.0.0.4/32", "10.0.0.4", "10.0.0.4", 9..=9),
            ("0.0.0.0/0", "0.0.0.1", "255.255.255.254", 9..=9),
            ("2001:db8::1:53", "2001:db8::1:53", "2001:db8::1:53", 9..=9),
            ("[2001:db8::1]", "2001:db8::1", "2001:db8::1", 9..=9),
            ("[2001:db8::1]:53", "2001:db8::1", "2001:db8::1", 53..=53),
            ("[::1-::9]:1-2", "::1", "::9", 1..=2),
            ("[::1]-[::9]:7", "::1", "::9", 7..=7),
            ("2001:db8::/120", "2001:db8::1", "2001:db8::ff", 9..=9),
            ("[2001:db8::/120]:7", "2001:db8::1", "2001:db8::ff", 7..=7),
        ] {
            let addresses = first.parse().unwrap()..=last.parse().unwrap();
            assert_eq!(parse_endpoints(text), Ok(Endpoints { addresses, ports }), "{text}");
        }
        for text in
            ["", "example.org", "192.0.2.1:65536", "192.0.2", "10.0.0.2-10.0.0.1", "10.0.0.0/33"]
        {
            assert!(parse_endpoints(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_read_as_users_type_them() {
        assert_eq!(parse_sizes("IMIX"), Ok(Sizes::Imix));
        assert_eq!(parse_sizes("64, 100-200"), Ok(Sizes::Listed(vec![64..=64, 100..=200])));
        for text in ["", "63", "64,", "200-100", "65536", "1,500"] {
            assert!(parse_sizes(text).is_err(), "{text}");
        }
    }
}
