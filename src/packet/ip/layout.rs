//! Finding the parts of an IP packet.

use std::net::IpAddr;
use std::ops::Range;

use etherparse::{IpSlice, Ipv4HeaderSlice, Ipv6ExtensionSlice, Ipv6ExtensionsSlice, LaxIpSlice};

/// What the IP headers of a packet say. Offsets count from the first of those headers.
#[derive(Debug)]
pub(in crate::packet) struct IpLayout {
    /// The source, then the destination.
    pub(in crate::packet) addresses: [IpAddr; 2],
    pub(in crate::packet) protocol: u8,
    /// What the IP headers carry, as far as it is there.
    pub(in crate::packet) payload: Range<usize>,
    pub(in crate::packet) place: PlaceInDatagram,
    /// Transport checksums then cover the last address of the route, and not the header's destination.
    pub(in crate::packet) has_routing_header: bool,
}

/// How much of its datagram a packet is. A fragment has the datagram's identification.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::packet) enum PlaceInDatagram {
    Whole,
    FirstFragment(u32),
    /// It does not have the header of what the datagram carries.
    LaterFragment(u32),
}

impl IpLayout {
    /// `None` if `bytes` end before the packet does.
    #[inline]
    pub(in crate::packet) fn of_whole(bytes: &[u8]) -> Option<Self> {
        let ip = IpSlice::from_slice(bytes).ok()?;
        let carried = ip.payload();
        let addresses = [ip.source_addr(), ip.destination_addr()];
        let layout = Self::new(bytes, addresses, carried.ip_number.0, carried.payload);
        match &ip {
            IpSlice::Ipv4(v4) => Some(layout.with_ipv4_header(&v4.header())),
            IpSlice::Ipv6(v6) => Some(layout.with_extensions(v6.extensions())),
        }
    }

    /// For the start of a packet, as an ICMP error quotes it. `None` if that ends within the IP headers.
    pub(in crate::packet) fn of_start(bytes: &[u8]) -> Option<Self> {
        let (ip, None) = LaxIpSlice::from_slice(bytes).ok()? else { return None };
        let carried = ip.payload();
        let addresses = [ip.source_addr(), ip.destination_addr()];
        let layout = Self::new(bytes, addresses, carried.ip_number.0, carried.payload);
        match &ip {
            LaxIpSlice::Ipv4(v4) => Some(layout.with_ipv4_header(&v4.header())),
            LaxIpSlice::Ipv6(v6) => Some(layout.with_extensions(v6.extensions())),
        }
    }

    /// `payload` is a part of `bytes`.
    #[inline]
    fn new(bytes: &[u8], addresses: [IpAddr; 2], protocol: u8, payload: &[u8]) -> Self {
        let start = payload.as_ptr().addr() - bytes.as_ptr().addr();
        Self {
            addresses,
            protocol,
            payload: start..start + payload.len(),
            place: PlaceInDatagram::Whole,
            has_routing_header: false,
        }
    }

    #[inline]
    fn with_ipv4_header(mut self, header: &Ipv4HeaderSlice<'_>) -> Self {
        let offset = header.fragments_offset().value();
        let id = header.identification().into();
        self.place = PlaceInDatagram::new(offset, header.more_fragments(), id);
        self
    }

    #[inline]
    fn with_extensions(mut self, extensions: &Ipv6ExtensionsSlice<'_>) -> Self {
        for extension in extensions.clone() {
            match extension {
                Ipv6ExtensionSlice::Routing(_) => self.has_routing_header = true,
                // What looks like a second one is a fragment's payload.
                Ipv6ExtensionSlice::Fragment(header) if self.place == PlaceInDatagram::Whole => {
                    let offset = header.fragment_offset().value();
                    let id = header.identification();
                    self.place = PlaceInDatagram::new(offset, header.more_fragments(), id);
                }
                _ => {}
            }
        }
        self
    }

    #[inline]
    pub(in crate::packet) fn is_ipv4(&self) -> bool {
        self.addresses[0].is_ipv4()
    }

    #[inline]
    pub(in crate::packet) fn has_transport_header(&self) -> bool {
        !matches!(self.place, PlaceInDatagram::LaterFragment(_))
    }
}

impl PlaceInDatagram {
    #[inline]
    fn new(offset: u16, has_more: bool, id: u32) -> Self {
        if offset > 0 {
            Self::LaterFragment(id)
        } else if has_more {
            Self::FirstFragment(id)
        } else {
            Self::Whole
        }
    }
}
