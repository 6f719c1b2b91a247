//! Packets with any mix of headers. Lengths and checksums are left blank, since no filter reads them.

use std::net::IpAddr;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

#[derive(Clone, Debug)]
pub struct Sample {
    /// The destination, then the source.
    pub macs: [[u8; 6]; 2],
    /// The type and the control word of each.
    pub tags: Vec<[u16; 2]>,
    /// By default IPv4 or IPv6, by the addresses. Any other gets the body of ARP.
    pub ether_type: Option<u16>,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub ports: [u16; 2],
    /// IPv4: bytes of options.
    pub options: usize,
    /// IPv6: the kind and length of each extension header.
    pub extensions: Vec<(u8, usize)>,
    /// The offset in units of 8 bytes, and whether more follow.
    pub fragment: Option<(u16, bool)>,
}

impl Sample {
    pub fn udp(source: &str, destination: &str, ports: [u16; 2]) -> Self {
        Self {
            macs: [[2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]],
            tags: Vec::new(),
            ether_type: None,
            source: source.parse().unwrap(),
            destination: destination.parse().unwrap(),
            protocol: UDP,
            ports,
            options: 0,
            extensions: Vec::new(),
            fragment: None,
        }
    }

    pub fn v4(port: u16) -> Self {
        Self::udp("192.0.2.1", "198.51.100.2", [1024, port])
    }

    pub fn v6(port: u16) -> Self {
        Self::udp("2001:db8::1", "2001:db8:1::2", [1024, port])
    }

    /// The packet, with `change` made.
    pub fn but(&self, change: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut changed = self.clone();
        change(&mut changed);
        changed.bytes()
    }

    /// It ends 100 bytes after the ports, so that libpcap never reads past it.
    pub fn bytes(&self) -> Vec<u8> {
        let octets = |address| match address {
            IpAddr::V4(v4) => v4.octets().to_vec(),
            IpAddr::V6(v6) => v6.octets().to_vec(),
        };
        let source = octets(self.source);
        let destination = octets(self.destination);
        let own_type = if self.source.is_ipv4() { 0x0800 } else { 0x86dd };
        let mut packet = self.macs.concat();
        let types = self.tags.concat().into_iter().chain([self.ether_type.unwrap_or(own_type)]);
        packet.extend(types.flat_map(u16::to_be_bytes));
        if self.ether_type.is_some() {
            let head: &[u8] = &[0, 1, 8, 0, 6, 4, 0, 1];
            packet.extend([head, &self.macs[1], &source, &[0; 6], &destination].concat());
        } else if self.source.is_ipv4() {
            let (offset, more) = self.fragment.unwrap_or_default();
            let [high, low] = (offset | u16::from(more) << 13).to_be_bytes();
            packet.extend([0x45 + self.options as u8 / 4, 0, 0, 0, 0, 0, high, low, 64]);
            packet.extend([self.protocol, 0, 0]);
            packet.extend([source, destination, vec![1; self.options]].concat());
        } else {
            let headers = self.extensions.iter().copied().chain(self.fragment.map(|_| (44, 8)));
            let mut kinds = headers.clone().map(|(kind, _)| kind).chain([self.protocol]);
            packet.extend([0x60, 0, 0, 0, 0, 0, kinds.next().unwrap(), 64]);
            packet.extend([source, destination].concat());
            for ((kind, len), next) in headers.zip(kinds) {
                let (offset, more) = self.fragment.filter(|_| kind == 44).unwrap_or_default();
                packet.extend([next, (len / 8 - 1) as u8]);
                packet.extend((offset << 3 | u16::from(more)).to_be_bytes());
                packet.extend(vec![0; len - 4]);
            }
        }
        packet.extend(self.ports.into_iter().flat_map(u16::to_be_bytes).chain([0; 100]));
        packet
    }
}
