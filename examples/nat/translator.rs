//! What one worker does with one packet.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use xskit::Packet;
use xskit::packet::icmp::{self, Problem};
use xskit::packet::{self, ip::Editor};
use xskit::route::{Exit, Flow, NoRoute, Router};

use crate::Verdict;
use crate::link::Link;
use crate::tables::Tables;

pub const INSIDE: usize = 0;
pub const OUTSIDE: usize = 1;
const ERRORS_PER_SECOND: u32 = 1000;
const ECHO_REPLY: u8 = 0;
const ECHO_REQUEST: u8 = 8;

#[derive(Clone, Copy)]
enum End {
    Source,
    Destination,
}

impl End {
    fn other(self) -> Self {
        match self {
            Self::Source => Self::Destination,
            Self::Destination => Self::Source,
        }
    }

    fn address(self, editor: &Editor<'_>) -> Option<Ipv4Addr> {
        let address = match self {
            Self::Source => editor.source(),
            Self::Destination => editor.destination(),
        };
        match address {
            IpAddr::V4(address) => Some(address),
            IpAddr::V6(_) => None,
        }
    }

    /// The protocol and the socket at this end. The identifier of a ping is the port of the host that asks.
    fn own_socket(self, editor: &Editor<'_>) -> Option<(u8, SocketAddrV4)> {
        let port = match (self, editor.ports(), editor.icmp_type()) {
            (Self::Source, Some((port, _)), _) | (Self::Destination, Some((_, port)), _) => port,
            (Self::Source, _, Some(ECHO_REQUEST)) => editor.echo_id()?,
            (Self::Destination, _, Some(ECHO_REPLY)) => editor.echo_id()?,
            _ => return None,
        };
        Some((editor.protocol(), SocketAddrV4::new(self.address(editor)?, port)))
    }

    /// Like `own_socket`. An ICMP error belongs to the socket of the packet that it quotes.
    fn socket(self, editor: &mut Editor<'_>) -> Option<(u8, SocketAddrV4)> {
        self.own_socket(editor)
            .or_else(|| editor.edit_quoted(|quoted| self.other().own_socket(quoted))?)
    }

    fn rewrite(self, editor: &mut Editor<'_>, to: SocketAddrV4) -> xskit::Result<()> {
        let address = IpAddr::from(*to.ip());
        match self {
            Self::Source => editor.set_source(address)?,
            Self::Destination => editor.set_destination(address)?,
        }
        match (self, editor.ports(), editor.echo_id()) {
            (Self::Source, Some(_), _) => editor.set_source_port(to.port()),
            (Self::Destination, Some(_), _) => editor.set_destination_port(to.port()),
            (_, _, Some(_)) => editor.set_echo_id(to.port()),
            // It is an ICMP error, or a later fragment.
            _ => editor.edit_quoted(|quoted| self.other().rewrite(quoted, to)).unwrap_or(Ok(())),
        }
    }
}

/// Why a packet is not forwarded.
enum Refusal {
    ForHost,
    Answer(Problem),
    Drop,
}

pub struct Translator<'a> {
    links: &'a [Link; 2],
    tables: &'a Tables,
    router: Router,
    second: u64,
    minute: u16,
    errors_left: u32,
}

impl<'a> Translator<'a> {
    pub fn new(links: &'a [Link; 2], tables: &'a Tables, router: Router) -> Self {
        Self { links, tables, router, second: 0, minute: 0, errors_left: ERRORS_PER_SECOND }
    }

    /// Call it once for each batch.
    pub fn read_clock(&mut self) {
        let second = self.tables.seconds();
        if second != self.second {
            self.second = second;
            self.minute = (second / 60) as u16;
            self.errors_left = ERRORS_PER_SECOND;
        }
    }

    pub fn forward(&mut self, packet: &mut Packet<'_>, arrival: usize) -> Verdict {
        match self.try_forward(packet, arrival) {
            Ok(verdict) => verdict,
            Err(Refusal::ForHost) => Verdict::GiveBack,
            Err(Refusal::Answer(problem)) if self.errors_left > 0 => {
                self.errors_left -= 1;
                match icmp::error(packet, problem, self.links[arrival].address.into()) {
                    Ok(()) => Verdict::Send(arrival),
                    Err(_) => Verdict::Done,
                }
            }
            Err(_) => Verdict::Done,
        }
    }

    /// An ICMP error must quote the packet as its sender knows it, so every check comes before the translation.
    fn try_forward(&mut self, packet: &mut Packet<'_>, arrival: usize) -> Result<Verdict, Refusal> {
        let departure = 1 - arrival;
        let mut editor = Editor::new(packet).map_err(|_| Refusal::ForHost)?;
        if self.links[arrival].has_unfinished_checksums {
            editor.finish_checksum();
        }
        let mut inside_socket = None;
        let mut destination = editor.destination();
        if arrival == OUTSIDE {
            let socket = self.inside_socket(&mut editor).ok_or(Refusal::ForHost)?;
            destination = IpAddr::from(*socket.ip());
            inside_socket = Some(socket);
        }

        let flow = Flow::to(destination).source(editor.source()).dscp(editor.dscp());
        let flow = flow.arrived_on(self.links[arrival].index);
        let route = self.router.route(&flow);
        let exit = match route {
            Ok(route) => Ok(route.exit()),
            Err(NoRoute::Unresolved) => self.router.exit(&flow),
            Err(reason) => Err(reason),
        };
        let exit = self.check(&editor, exit, departure)?;

        let translated = match inside_socket {
            Some(socket) => End::Destination.rewrite(&mut editor, socket),
            None => {
                let socket = self.public_socket(&mut editor)?;
                End::Source.rewrite(&mut editor, socket)
            }
        };
        translated.map_err(|_| Refusal::Drop)?;
        editor.set_ttl(editor.ttl() - 1);

        let ip_start = editor.network_offset();
        let fits = editor.total_len() <= exit.mtu as usize;
        let (Ok(route), true) = (route, fits) else {
            // The packet waits in the kernel for its neighbour, or leaves as fragments. One that is refused is lost.
            let _ = self.router.send_via_kernel(&flow, &packet[ip_start..]);
            return Ok(Verdict::Done);
        };
        packet::pop_vlan_tag(packet);
        if let Some(tag) = self.links[departure].tag {
            packet::push_vlan_tag(packet, tag).map_err(|_| Refusal::Drop)?;
        }
        packet::set_macs(packet, route.source_mac, route.next_hop_mac);
        Ok(Verdict::Send(departure))
    }

    /// What any router checks.
    fn check(
        &self,
        editor: &Editor<'_>,
        exit: Result<Exit, NoRoute>,
        departure: usize,
    ) -> Result<Exit, Refusal> {
        let exit = match exit {
            Ok(exit) if exit.interface == self.links[departure].index => exit,
            Err(NoRoute::Unreachable) => return Err(Refusal::Answer(Problem::NoRoute)),
            // It is for one of the host's addresses, or for a network that is none of the NAT's business.
            _ => return Err(Refusal::ForHost),
        };
        if editor.ttl() <= 1 {
            return Err(Refusal::Answer(Problem::TimeExceeded));
        }
        if editor.total_len() > exit.mtu as usize && editor.dont_fragment() {
            return Err(Refusal::Answer(Problem::TooBig { mtu: exit.mtu }));
        }
        Ok(exit)
    }

    /// The source that a packet from the inside is to have.
    fn public_socket(&self, editor: &mut Editor<'_>) -> Result<SocketAddrV4, Refusal> {
        let address = self.links[OUTSIDE].address;
        if editor.transport_offset().is_none() {
            return Ok(SocketAddrV4::new(address, 0));
        }
        let (protocol, inside) =
            End::Source.socket(editor).ok_or(Refusal::Answer(Problem::Prohibited))?;
        let port = self.tables.public_port(protocol, inside, self.minute);
        Ok(SocketAddrV4::new(address, port.ok_or(Refusal::Answer(Problem::Prohibited))?))
    }

    /// The destination that a packet from the outside is to have. `None` if it is the host's own.
    fn inside_socket(&self, editor: &mut Editor<'_>) -> Option<SocketAddrV4> {
        let source = End::Source.address(editor)?;
        let datagram = editor.fragment_id().map(|id| (source, editor.protocol(), id));
        if editor.transport_offset().is_none() {
            return Some(SocketAddrV4::new(self.tables.host_of_datagram(datagram?)?, 0));
        }
        let public = End::Destination.socket(editor);
        let inside = public.and_then(|(protocol, socket)| {
            self.tables.inside(protocol, socket.port(), self.minute)
        });
        if let Some(key) = datagram {
            self.tables.note_datagram(key, inside.map(|socket| *socket.ip()));
        }
        inside
    }
}
