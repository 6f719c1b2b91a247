//! Routes with several next hops, against where a kernel socket's datagram really leaves.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::Path;
use std::thread;

use fastrand::Rng;
use socket2::SockRef;
use xskit::packet::ip::UDP;
use xskit::route::{Flow, Router};
use xskit::testing::VethPair;

use super::{address, fragmentation_needed, with_both_families};
use crate::allocation::allocations_in;
use crate::net::routes::{beyond, branch};
use crate::net::sysctl;
use crate::rig::{PORT, Rig, ip, kernel_socket, skip, wait_until};

/// These three are indexed by [`V4`] and [`V6`].
const CLIENTS: [&str; 2] = ["100.64.0.0/10", "3fff::/20"];
/// Addresses of the host that are on none of the uplinks.
const SERVICE: [&str; 2] = ["192.0.2.1", "2001:db8:ff::1"];
const SYSCTL_DIRECTORIES: [&str; 2] = ["ipv4", "ipv6"];
const V4: usize = 0;
const V6: usize = 1;
const NETS: [u8; 3] = [1, 2, 3];
const FLOWS: usize = 100;

/// Three uplinks, each of which ends at a host that has every client's address.
struct Fabric<'a> {
    rig: &'a Rig,
    uplinks: [VethPair; 3],
    listeners: [UdpSocket; 3],
    router: Router,
    rng: Rng,
}

/// How the sockets that send are bound.
#[derive(Clone, Copy, Debug)]
struct Sender {
    version: usize,
    source: Option<IpAddr>,
    /// The position of the uplink that they are bound to.
    uplink: Option<usize>,
}

impl Sender {
    fn unbound(version: usize) -> Self {
        Self { version, source: None, uplink: None }
    }

    /// With no source, with that of an uplink, and with another.
    fn of_each_source(version: usize) -> [Self; 3] {
        let sources = [None, Some(beyond(2, 1)[version]), Some(address(SERVICE[version]))];
        sources.map(|source| Self { version, source, uplink: None })
    }
}

/// What became of a round of flows.
#[derive(Default)]
struct Round {
    asked: usize,
    by_uplink: [usize; 3],
}

impl<'a> Fabric<'a> {
    fn new(rig: &'a Rig) -> Self {
        let uplinks = NETS.map(|net| branch(&rig.near, net));
        let listeners = uplinks.each_ref().map(|uplink| {
            ip(uplink.far(), "link set lo up");
            for clients in CLIENTS {
                ip(uplink.far(), &format!("route add local {clients} dev lo"));
            }
            let listener = kernel_socket(uplink.far(), ([0; 8], PORT).into());
            listener.set_nonblocking(true).unwrap();
            listener
        });
        ip(&rig.near, "link set lo up");
        ip(&rig.near, &format!("address add {} dev lo", SERVICE[V4]));
        ip(&rig.near, &format!("address add {} dev lo nodad", SERVICE[V6]));
        Self { rig, uplinks, listeners, router: Router::new().unwrap(), rng: Rng::with_seed(1) }
    }

    /// With each weight for the uplink in its position.
    fn set_routes(&self, weights: &[u16]) {
        for version in [V4, V6] {
            let mut command = format!("route replace {}", CLIENTS[version]);
            for (net, weight) in NETS.into_iter().zip(weights) {
                command += &format!(" nexthop via {} weight {weight}", beyond(net, 2)[version]);
            }
            ip(&self.rig.near, &command);
        }
    }

    /// Skips the test and gives false if the kernel has no such sysctl.
    fn set_seed(&self, seed: u32) -> bool {
        if !Path::new("/proc/sys/net/ipv4/fib_multipath_hash_seed").exists() {
            skip("the kernel has no fib_multipath_hash_seed");
            return false;
        }
        sysctl(&self.rig.near, "ipv4/fib_multipath_hash_seed", &seed.to_string());
        true
    }

    fn set_for_both_versions(&self, name: &str, value: &str) {
        for directory in SYSCTL_DIRECTORIES {
            sysctl(&self.rig.near, &format!("{directory}/{name}"), value);
        }
    }

    fn has_fallback(&self, words: &str) -> bool {
        self.router.fallbacks().iter().any(|fallback| fallback.reason().contains(words))
    }

    fn random_client(&mut self, version: usize) -> IpAddr {
        if version == V4 {
            Ipv4Addr::from_bits(0x6440_0000 | self.rng.u32(..1 << 22)).into()
        } else {
            Ipv6Addr::from_bits(0x3fff << 112 | self.rng.u128(..1 << 108)).into()
        }
    }

    /// The position of the uplink on which the next datagram arrives, and its source.
    fn next_arrival(&self) -> (usize, IpAddr) {
        let mut arrival = None;
        wait_until("the datagram arrives", || {
            for (position, listener) in self.listeners.iter().enumerate() {
                if let Ok((_, from)) = listener.recv_from(&mut [0; 8]) {
                    arrival = Some((position, from.ip().to_canonical()));
                }
            }
            arrival.is_some()
        });
        arrival.unwrap()
    }

    /// Sends new flows from kernel sockets, and asserts that the router gives each its true next hop and
    /// source. The kernel's own answers are held to that only with `checks_answers`.
    #[track_caller]
    fn round(&mut self, sender: Sender, checks_answers: bool) -> Round {
        let unspecified = address(["0.0.0.0", "::"][sender.version]);
        let mut round = Round::default();
        for _ in 0..FLOWS {
            let client = self.random_client(sender.version);
            let socket = UdpSocket::bind((sender.source.unwrap_or(unspecified), 0)).unwrap();
            let mut flow =
                Flow::to(client).transport(UDP, socket.local_addr().unwrap().port(), PORT);
            if let Some(source) = sender.source {
                flow = flow.source(source);
            }
            if let Some(position) = sender.uplink {
                let link = self.uplinks[position].near();
                SockRef::from(&socket).bind_device(Some(link.name().as_bytes())).unwrap();
                flow = flow.leaving_by(link.device().unwrap().index());
            }
            socket.send_to(b"where?", (client, PORT)).unwrap();
            let (position, source) = self.next_arrival();
            round.by_uplink[position] += 1;

            let mut route = None;
            // Asking the kernel allocates.
            let is_asked = allocations_in(|| route = self.router.route(&flow).ok()) > 0;
            if is_asked || route.is_none() {
                round.asked += 1;
                if !checks_answers {
                    continue;
                }
            }
            let gateway = beyond(NETS[position], 2)[sender.version];
            let ours = route.map(|route| (route.next_hop, route.source));
            assert_eq!(ours, Some((gateway, source)), "{flow:?}, asked: {is_asked}");
        }
        round
    }

    /// Asserts that the copy chooses as the kernel does, and gives the count of flows on each uplink.
    #[track_caller]
    fn assert_copy_chooses(&mut self, sender: Sender) -> [usize; 3] {
        // The kernel is asked for a moment whenever the host changes, as when a link-local address is ready.
        for _ in 0..10 {
            self.router.refresh();
            let round = self.round(sender, false);
            if round.asked == 0 {
                return round.by_uplink;
            }
        }
        panic!("the kernel is asked for {sender:?}: {:?}", self.router.fallbacks());
    }

    #[track_caller]
    fn assert_copy_chooses_for_all(&mut self) {
        for version in [V4, V6] {
            for sender in Sender::of_each_source(version) {
                self.assert_copy_chooses(sender);
            }
        }
    }
}

#[test]
fn with_a_seed_the_copy_chooses_under_each_policy() {
    with_both_families(|rig| {
        let mut fabric = Fabric::new(rig);
        if !fabric.set_seed(0x9e37_79b9) {
            return;
        }
        fabric.set_routes(&[1, 1, 1]);
        for version in [V4, V6] {
            let by_uplink = fabric.assert_copy_chooses(Sender::unbound(version));
            assert!(!by_uplink.contains(&0), "{by_uplink:?}");
        }
        fabric.set_routes(&[3, 1, 7]);
        for (policy, fields) in
            [("0", "7"), ("1", "7"), ("2", "7"), ("3", "63"), ("3", "18"), ("3", "4095")]
        {
            fabric.set_for_both_versions("fib_multipath_hash_policy", policy);
            fabric.set_for_both_versions("fib_multipath_hash_fields", fields);
            fabric.assert_copy_chooses_for_all();
            assert_eq!(fabric.router.fallbacks(), []);
        }
        fabric.set_seed(1);
        fabric.set_routes(&[256, 100]);
        fabric.assert_copy_chooses_for_all();
    });
}

#[test]
fn next_hops_that_come_and_go_are_followed() {
    with_both_families(|rig| {
        let mut fabric = Fabric::new(rig);
        if !fabric.set_seed(7) {
            return;
        }
        fabric.set_routes(&[2, 1]);
        let [third_v4, third_v6] = beyond(3, 2);
        ip(&rig.near, &format!("route append {} via {third_v6}", CLIENTS[V6]));
        assert_ne!(fabric.assert_copy_chooses(Sender::unbound(V6))[2], 0);
        ip(&rig.near, &format!("route del {} via {}", CLIENTS[V6], beyond(1, 2)[V6]));
        assert_eq!(fabric.assert_copy_chooses(Sender::unbound(V6))[0], 0);

        fabric.set_routes(&[2, 1, 1]);
        let third = fabric.uplinks[2].near().clone();
        third.set_up(false).unwrap();
        for version in [V4, V6] {
            assert_eq!(fabric.assert_copy_chooses(Sender::unbound(version))[2], 0);
        }
        third.set_up(true).unwrap();
        third.device().unwrap().wait_for_carrier(crate::rig::PATIENCE).unwrap();
        third.set_neighbour(third_v4, fabric.uplinks[2].far().mac()).unwrap();
        assert_ne!(fabric.assert_copy_chooses(Sender::unbound(V4))[2], 0);
    });
}

#[test]
fn a_nexthop_group_is_followed_unless_it_is_resilient() {
    with_both_families(|rig| {
        let mut fabric = Fabric::new(rig);
        if !fabric.set_seed(7) {
            return;
        }
        for (version, base) in [(V4, 10), (V6, 20)] {
            for net in NETS {
                let gateway = beyond(net, 2)[version];
                ip(&rig.near, &format!("nexthop add id {} via {gateway} dev up{net}", base + net));
            }
            let members = format!("{},5/{}/{},2", base + 1, base + 2, base + 3);
            ip(&rig.near, &format!("nexthop add id {base} group {members}"));
            ip(
                &rig.near,
                &format!("nexthop add id {} group {members} type resilient buckets 32", base + 9),
            );
            ip(&rig.near, &format!("route add {} nhid {base}", CLIENTS[version]));
        }
        fabric.assert_copy_chooses_for_all();
        ip(&rig.near, "nexthop del id 11");
        ip(&rig.near, "nexthop replace id 20 group 23/22,3");
        fabric.assert_copy_chooses_for_all();

        for (version, id) in [(V4, 19), (V6, 29)] {
            ip(&rig.near, &format!("route replace {} nhid {id}", CLIENTS[version]));
            fabric.router.refresh();
            assert_eq!(fabric.round(Sender::unbound(version), true).asked, FLOWS);
            assert!(fabric.has_fallback("resilient"));
        }
    });
}

#[test]
fn a_fallback_stays_listed_while_the_host_changes() {
    with_both_families(|rig| {
        let fabric = Fabric::new(rig);
        fabric.set_routes(&[1, 1, 1]);
        fabric.router.refresh();
        let near = &rig.near;
        thread::scope(|scope| {
            let changes = scope.spawn(|| {
                for host in 10..60 {
                    ip(near, &format!("address add 192.0.2.{host} dev lo"));
                }
            });
            while !changes.is_finished() {
                assert!(fabric.has_fallback("fib_multipath_hash_seed"));
            }
        });
    });
}

#[test]
fn with_a_secret_seed_the_kernel_is_asked_and_a_fallback_names_the_sysctl() {
    with_both_families(|rig| {
        let mut fabric = Fabric::new(rig);
        fabric.set_routes(&[1, 2, 1]);
        for policy in ["1", "0"] {
            fabric.set_for_both_versions("fib_multipath_hash_policy", policy);
            fabric.router.refresh();
            assert!(fabric.has_fallback("fib_multipath_hash_seed"));
            for version in [V4, V6] {
                assert_eq!(fabric.round(Sender::unbound(version), true).asked, FLOWS);
                for sender in Sender::of_each_source(version) {
                    fabric.round(sender, true);
                }
            }
        }

        // The last policy leaves ports out, so one answer serves them all.
        let flow = Flow::to(fabric.random_client(V4));
        wait_until("an answer is used for other ports", || {
            let mut route =
                || fabric.router.route(&flow.transport(UDP, fastrand::u16(..), 1)).unwrap();
            route();
            allocations_in(|| _ = route()) == 0
        });

        // Only newer kernels keep a flow to the uplink that has its source.
        let [_, from_uplink, _] = Sender::of_each_source(V4);
        if fabric.round(from_uplink, true).by_uplink[1] == FLOWS {
            fabric.assert_copy_chooses(from_uplink);
        }
    });
}

#[test]
fn a_bound_interface_or_a_last_live_next_hop_needs_no_seed() {
    with_both_families(|rig| {
        let mut fabric = Fabric::new(rig);
        fabric.set_routes(&[1, 1, 1]);
        for version in [V4, V6] {
            for sender in Sender::of_each_source(version) {
                for position in [0, 2] {
                    let bound = Sender { uplink: Some(position), ..sender };
                    assert_eq!(fabric.assert_copy_chooses(bound)[position], FLOWS);
                }
            }
        }

        fabric.set_for_both_versions("conf/all/ignore_routes_with_linkdown", "1");
        sysctl(&rig.near, "ipv6/conf/up3/ignore_routes_with_linkdown", "1");
        fabric.uplinks[0].near().set_up(false).unwrap();
        fabric.uplinks[2].far().set_up(false).unwrap();
        wait_until("the kernel has seen the carrier go", || {
            fabric.router.refresh();
            fabric.router.fallbacks().is_empty()
        });
        fabric.assert_copy_chooses_for_all();
    });
}

#[test]
fn the_kernel_is_asked_while_it_passes_over_a_failed_gateway() {
    with_both_families(|rig| {
        let mut fabric = Fabric::new(rig);
        if !fabric.set_seed(7) {
            return;
        }
        sysctl(&rig.near, "ipv4/fib_multipath_use_neigh", "1");
        fabric.set_routes(&[1, 1, 1]);
        fabric.assert_copy_chooses(Sender::unbound(V4));
        ip(&rig.near, "neighbour replace 10.1.0.2 dev up1 nud failed");
        fabric.router.refresh();
        assert_eq!(fabric.round(Sender::unbound(V4), true).by_uplink[0], 0);
        assert!(fabric.has_fallback("does not choose as expected"));

        let first = &fabric.uplinks[0];
        first.near().set_neighbour(beyond(1, 2)[V4], first.far().mac()).unwrap();
        assert_ne!(fabric.assert_copy_chooses(Sender::unbound(V4))[0], 0);
    });
}

#[test]
fn a_path_mtu_counts_whichever_next_hop_it_was_learnt_for() {
    with_both_families(|rig| {
        let mut fabric = Fabric::new(rig);
        if !fabric.set_seed(7) {
            return;
        }
        fabric.set_routes(&[1, 1, 1]);
        fabric.assert_copy_chooses(Sender::unbound(V4));
        let _socket = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
        for _ in 0..8 {
            let client = fabric.random_client(V4);
            rig.inject(&[fragmentation_needed(rig, client, true)]);
            let flow = Flow::to(client).source(rig.near.ipv4().into());
            wait_until("the path MTU is known", || fabric.router.route(&flow).unwrap().mtu == 1300);
        }
    });
}
