//! The headers that the kernel would give a datagram, kept for each range of destinations that share a route.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

use libc::{IP_PMTUDISC_DO, IP_PMTUDISC_PROBE, IP_PMTUDISC_WANT};

use crate::host::route::{Flow, Reach, RouteReader, RoutingTables};
use crate::net::udp::addressing::{Departure, Fields, Mapped};
use crate::net::udp::sender::SendSettings;
use crate::net::udp::settings::{Listening, Ttl};
use crate::net::udp::wire::HeaderTemplate;
use crate::packet::ip::{self, UDP};
use crate::packet::udp::UDP_LEN;

/// A socket's templates are in one of this many sets, which has room for [`WAYS`].
const SETS: usize = 32;
const WAYS: usize = 4;
const ID_COUNTERS: usize = 1024;
/// Values of `net.ipv6.auto_flowlabels`.
const LABELS_OFF: u32 = 0;
const LABELS_FORCED: u32 = 3;
/// The half of the labels that `flowlabel_state_ranges` leaves for automatic ones.
const STATELESS_LABELS: u32 = 0x8_0000;

/// A flow keeps its label whichever queue it leaves by.
static LABEL_KEY: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);

/// What a template follows from, besides a datagram's departure.
#[derive(Clone, Copy)]
pub(super) struct Routing<'a> {
    pub(super) routes: &'a RouteReader,
    pub(super) tables: &'a RoutingTables,
    pub(super) sending: &'a SendSettings,
}

impl Routing<'_> {
    #[inline(always)]
    fn versions(&self) -> (u64, u64) {
        (self.sending.version, self.tables.generation())
    }
}

/// What is written for each datagram besides its destination and its length.
#[derive(Clone, Copy, Debug)]
enum Tag {
    None,
    /// The id of an IPv4 datagram that is never fragmented, which need not be secret.
    Id,
    /// A stranger who could foresee the id could forge fragments.
    SecretId,
    /// A flow label with these bits set.
    Label(u32),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Template {
    /// Those of the socket's settings, and of the routing tables.
    versions: (u64, u64),
    fields: Fields,
    /// The first and the last destination.
    reach: [Mapped; 2],
    pub(super) interface: u32,
    longest_payload: usize,
    pub(super) headers: HeaderTemplate,
    source_port: u16,
    tag: Tag,
}

/// Those of one queue.
#[derive(Debug)]
pub(super) struct Templates {
    sets: Box<[[Option<Template>; WAYS]; SETS]>,
    /// Counts the templates that were made, to pick the one that makes way.
    made: usize,
    longest_packet: usize,
}

/// The ids of one queue's IPv4 datagrams. Those for one destination count up, as merging at a receiver needs.
#[derive(Debug)]
pub(super) struct Ids {
    /// The two kinds have nothing in common, so that the one tells nothing of the other.
    key: foldhash::fast::RandomState,
    secret_key: RandomState,
    counters: Box<[[u16; ID_COUNTERS]; 2]>,
    label_key: foldhash::quality::RandomState,
}

impl Templates {
    pub(super) fn new(longest_packet: usize) -> Self {
        Self { sets: Box::new([[None; WAYS]; SETS]), made: 0, longest_packet }
    }

    /// For a payload of `len` bytes. `None` leaves the datagram to the kernel socket, which resolves,
    /// fragments or refuses it.
    #[inline(always)]
    pub(super) fn find(
        &mut self,
        routing: Routing<'_>,
        departure: Departure,
        len: usize,
    ) -> Option<&Template> {
        let versions = routing.versions();
        let set = routing.sending.version as usize % SETS;
        let mut way = 0;
        while !self.sets[set][way].as_ref().is_some_and(|known| known.fits(versions, &departure)) {
            way += 1;
            if way == WAYS {
                way = self.replace(set, routing, departure);
                break;
            }
        }
        let template = self.sets[set][way].as_ref()?;
        (len <= template.longest_payload && departure.port != 0).then_some(template)
    }

    /// Makes a template, and says in which way of the set it is.
    #[cold]
    fn replace(&mut self, set: usize, routing: Routing<'_>, departure: Departure) -> usize {
        // Those of other settings or older tables make way first, so a lone flow is found at once.
        let is_stale =
            |way: &Option<Template>| way.is_none_or(|known| known.versions != routing.versions());
        let way = self.sets[set].iter().position(is_stale).unwrap_or(self.made % WAYS);
        self.made += 1;
        self.sets[set][way] = make(routing, departure, self.longest_packet);
        way
    }
}

impl Ids {
    pub(super) fn new() -> Self {
        let counters = Box::new([[0; _]; 2]);
        Self {
            key: Default::default(),
            secret_key: RandomState::new(),
            counters,
            label_key: LABEL_KEY.clone(),
        }
    }

    #[inline(always)]
    fn next(&mut self, is_secret: bool, to: Mapped) -> u32 {
        let to = to.ipv4().to_bits();
        let hash = if is_secret { self.secret_hash(to) } else { self.key.hash_one(to) };
        let counter = &mut self.counters[usize::from(is_secret)][hash as usize % ID_COUNTERS];
        *counter = counter.wrapping_add(1);
        counter.wrapping_add((hash >> 48) as u16).into()
    }

    #[inline(never)]
    fn secret_hash(&self, to: u32) -> u64 {
        self.secret_key.hash_one(to)
    }
}

impl Template {
    #[inline(always)]
    fn fits(&self, versions: (u64, u64), departure: &Departure) -> bool {
        let [first, last] = self.reach;
        self.versions == versions
            && self.fields == departure.fields
            && first <= departure.address
            && departure.address <= last
    }

    /// Fills the front of `packet`, which has its payload in place.
    #[inline(always)]
    pub(super) fn write(&self, packet: &mut [u8], departure: &Departure, ids: &mut Ids) {
        let Departure { address: to, port, .. } = *departure;
        let tag = match self.tag {
            Tag::None => 0,
            Tag::Id => ids.next(false, to),
            Tag::SecretId => ids.next(true, to),
            Tag::Label(bits) => {
                ids.label_key.hash_one((to.0, self.source_port, port)) as u32 | bits
            }
        };
        self.headers.write(packet, to, port, tag);
    }
}

fn make(routing: Routing<'_>, departure: Departure, longest_packet: usize) -> Option<Template> {
    let Routing { routes, tables, sending } = routing;
    let destination = departure.destination();
    let fields = departure.fields;
    let settings = &sending.settings;
    let listener = &settings.listener;
    let to = destination.ip().to_canonical();
    let source_port = fields.source_port.unwrap_or(listener.local.port());
    let is_valid = listener.has_family_of(to)
        && listener.ports().contains(&source_port)
        && destination.port() != 0
        && fields.ttl != Some(0);
    let output = output(listener, destination).filter(|_| is_valid)?;
    let family = usize::from(to.is_ipv6());
    let class = fields.class(settings.class[family]);
    let mut flow = Flow::to(to).transport(UDP, source_port, destination.port()).dscp(class >> 2);
    flow = flow.mark(settings.mark).leaving_by(output);
    let bound = Some(listener.local.ip().to_canonical()).filter(|bound| !bound.is_unspecified());
    flow.source = fields.source().or(bound);
    flow.user = settings.user;

    let (route, reach) = routes.route_for_socket(tables, &flow, settings.is_bypassing)?;
    if !listener.cleared.contains(route.source) || sending.stack_on(route.interface).is_none() {
        return None;
    }
    let ttl = match (fields.ttl, settings.ttl[family]) {
        (Some(hops), _) | (None, Ttl::Own(hops)) => hops,
        (None, Ttl::Either(hops)) if hops != route.ttl => return None,
        (None, _) => route.ttl,
    };
    let mut ip = ip::Header::new(route.source, to, UDP).ok()?.ttl(ttl).traffic_class(class);
    let has_flow_labels = match tables.host.auto_flowlabels {
        LABELS_OFF => false,
        LABELS_FORCED => true,
        _ => settings.has_flow_labels,
    };
    let mut tag = Tag::None;
    if to.is_ipv4() {
        let is_never_cut = matches!(settings.mtu_discovery, IP_PMTUDISC_DO | IP_PMTUDISC_PROBE);
        let discovers = settings.mtu_discovery == IP_PMTUDISC_WANT && !route.is_mtu_locked;
        ip = ip.dont_fragment(is_never_cut || discovers);
        if !is_never_cut && !discovers {
            tag = Tag::SecretId;
        } else if discovers || listener.peer.is_some() {
            tag = Tag::Id;
        }
    } else if has_flow_labels {
        tag = Tag::Label(if tables.host.flowlabel_state_ranges { STATELESS_LABELS } else { 0 });
    }
    let headers = HeaderTemplate::new([route.source_mac, route.next_hop_mac], ip, source_port);
    let longest_payload =
        (route.mtu as usize).checked_sub(ip.len() + UDP_LEN)?.min(longest_packet - headers.len());
    Some(Template {
        versions: routing.versions(),
        fields,
        reach: mapped(reach, to).map(Mapped),
        interface: route.interface,
        longest_payload,
        headers,
        source_port,
        tag,
    })
}

/// The part of `reach` around `to` that a template may serve, with IPv4 mapped. It may be empty.
fn mapped(reach: Option<Reach>, to: IpAddr) -> [u128; 2] {
    const MAPPED: u128 = 0xffff << 32;
    const AFTER_MAPPED: u128 = 1 << 48;
    match (reach, to) {
        (Some(Reach { first, last }), IpAddr::V4(_)) => [MAPPED | first, MAPPED | last],
        (Some(Reach { first, last }), IpAddr::V6(_)) => [first.max(AFTER_MAPPED), last],
        (None, _) => [1, 0],
    }
}

/// The interface that a datagram to `destination` must leave by, or 0. `None` if the kernel may refuse.
fn output(listener: &Listening, destination: SocketAddr) -> Option<u32> {
    match destination {
        SocketAddr::V6(_) if listener.local.is_ipv4() => None,
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() => {
            match (v6.scope_id(), listener.device) {
                (0, 0) => None,
                (0, index) | (index, 0) => Some(index),
                (scope, device) => (scope == device).then_some(scope),
            }
        }
        _ => Some(listener.device),
    }
}
