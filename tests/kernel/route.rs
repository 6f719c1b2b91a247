//! The router, against the kernel's own answers.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::process::Command;
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;
use xskit::route::{Flow, NoRoute, Router};
use xskit::testing::VethPair;
use xskit::{FallbackKind, Mode};

use crate::allocation::allocations_in;
use crate::net::routes::{behind_router, beyond, branch};
use crate::net::sysctl;
use crate::rig::{Rig, ip, kernel_socket, scaled, wait_until};

fn with_both_families(test: impl FnOnce(&Rig)) {
    Rig::with_veth(VethPair::builder().ipv6(true), Mode::Native, test);
}

/// Runs `ip` on all of `lines`, also past those that fail, and gives the output.
fn batch(lines: impl Iterator<Item = String>) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, lines.map(|line| line + "\n").collect::<String>()).unwrap();
    let output = Command::new("ip").args(["-json", "-force", "-batch"]).arg(file.path()).output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

/// Asserts that the router and `ip route get` agree on the next hop and the source of each flow, from
/// the host itself or `forwarded`. It says how many have a route.
#[track_caller]
fn assert_agrees(router: &mut Router, all: &[IpAddr], forwarded: Option<(IpAddr, u32)>) -> usize {
    let from = forwarded.map_or(String::new(), |(source, _)| format!(" from {source} iif near0"));
    let output = batch(all.iter().map(|to| format!("route get {to}{from} ipproto udp")));
    let answers: Vec<Value> =
        output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let address = |value: &Value| value.as_str().map(|text| text.parse::<IpAddr>().unwrap());
    let mut routed = 0;
    for &to in all {
        let theirs = answers.iter().map(|it| &it[0]).find(|it| address(&it["dst"]) == Some(to));
        let theirs = theirs.map(|it| {
            let source = address(&it["prefsrc"]).or(address(&it["from"]));
            (address(&it["gateway"]).unwrap_or(to), source.unwrap())
        });
        let flow =
            forwarded.map_or(Flow::to(to), |(from, on)| Flow::to(to).source(from).arrived_on(on));
        let ours = router.route(&flow).map(|route| (route.next_hop, route.source));
        assert_eq!(ours, theirs.ok_or(NoRoute::Unreachable), "{flow:?}");
        routed += usize::from(ours.is_ok());
    }
    routed
}

#[test]
fn the_copy_follows_random_changes() {
    with_both_families(|rig| {
        let (_second, mut router, rng) =
            (branch(&rig.near, 2), Router::new().unwrap(), &mut Rng::with_seed(1));
        let arrival = (IpAddr::from(rig.far.ipv4()), rig.near.device().unwrap().index());
        let flow = Flow::to(beyond(2, 2)[0]).source(arrival.0).arrived_on(arrival.1);
        assert_eq!(router.route(&flow), Err(NoRoute::ForwardingOff));
        sysctl(&rig.near, "ipv4/ip_forward", "1");
        // Few enough that they overlap, and are hit.
        let address = |rng: &mut Rng, is_ipv6| match (rng.u8(..4), rng.u8(..4)) {
            (high, low) if is_ipv6 => {
                IpAddr::from([0x3fff, high.into(), low.into(), 0, 0, 0, 0, 0])
            }
            (high, low) => [100, high, low, 0].into(),
        };
        let mut routed = 0;
        for _ in 0..scaled(200) {
            let mut change = || {
                let is_ipv6 = rng.bool();
                let (gateways, bits) = match is_ipv6 {
                    true => (["2001:2::2", "2001:db8:2::2"], [30, 32, 47, 48]),
                    false => (["198.18.0.2", "10.2.0.2"], [14, 16, 23, 24]),
                };
                let prefix = format!("{}/{}", address(rng, is_ipv6), bits[rng.usize(..4)]);
                let (via, table) =
                    (gateways[rng.usize(..2)], ["main", "main", "7"][rng.usize(..3)]);
                let place = format!("{prefix} metric {} table {table}", rng.u8(1..3));
                match rng.u8(..12) {
                    0..3 => format!("route add {place} via {via}"),
                    3 => format!("route replace {place} via {via}"),
                    4 => format!("route append {place} via {via}"),
                    5 => {
                        format!("route replace {} {place}", ["blackhole", "throw"][rng.usize(..2)])
                    }
                    6 => format!("rule add priority {} to {prefix} table 7", rng.u8(1..9)),
                    7 => format!("rule del priority {}", rng.u8(1..9)),
                    _ => format!("route del {place}"),
                }
            };
            batch(std::iter::repeat_with(&mut change).take(20));
            router.refresh();
            let all = [false, true].map(|is_ipv6| [(); 12].map(|()| address(rng, is_ipv6)));
            routed += assert_agrees(&mut router, all.as_flattened(), None);
            assert_agrees(&mut router, &all[0], Some(arrival));
        }
        assert!(routed > scaled(200) as usize, "{routed}");
    });
}

#[test]
fn a_full_table_is_followed_with_no_allocation() {
    with_both_families(|rig| {
        let (count, second) = (scaled(1_000_000), branch(&rig.near, 2));
        let gateways = [IpAddr::from(rig.far.ipv4()), beyond(2, 2)[0]];
        let network = |number: u32| Ipv4Addr::from_bits((16 << 24) + (number << 8));
        let route = |verb, number: u32, turn: u32| {
            format!(
                "route {verb} {}/24 via {}",
                network(number),
                gateways[((number + turn) % 2) as usize]
            )
        };
        // The first half is dumped, and the second announced faster than it can be read.
        batch((0..count / 2).map(|number| route("add", number, 0)));
        let mut router = Router::new().unwrap();
        batch((count / 2..count).map(|number| route("add", number, 0)));
        batch((0..count).step_by(100).map(|number| route("replace", number, 1)));
        router.refresh();
        let next_hop = |router: &mut Router, number| {
            router.route(&Flow::to(network(number).into())).map(|it| it.next_hop)
        };
        let look_up_all = || {
            for number in 0..count {
                let turn = u32::from(number % 100 == 0);
                assert_eq!(
                    next_hop(&mut router, number),
                    Ok(gateways[((number + turn) % 2) as usize])
                );
            }
        };
        assert_eq!(allocations_in(look_up_all), 0);

        // The kernel removes half of them, and announces none.
        second.near().set_up(false).unwrap();
        wait_until("the routes are gone", || next_hop(&mut router, 1) == Err(NoRoute::Unreachable));
        router.refresh();
        let look_up_some = || {
            assert_eq!(
                [2, 3].map(|it| next_hop(&mut router, it)),
                [Ok(gateways[0]), Err(NoRoute::Unreachable)]
            );
        };
        assert_eq!(allocations_in(look_up_some), 0);
    });
}

#[test]
fn a_path_mtu_is_learnt_for_its_destination_alone() {
    with_both_families(|rig| {
        let (remote, mut router) = (behind_router(rig), Router::new().unwrap());
        remote.near().set_mtu(1300).unwrap();
        let sender = kernel_socket(&rig.near, ([0; 8], 0).into());
        for (to, other) in beyond(1, 2).into_iter().zip(beyond(1, 3)) {
            let mut mtu = |to| router.route(&Flow::to(to)).unwrap().mtu;
            assert_eq!(mtu(to), 1500);
            wait_until("the path MTU is known", || {
                let _ = sender.send_to(&[0; 1400], (to, 9));
                std::thread::sleep(Duration::from_millis(20));
                mtu(to) == 1300
            });
            assert_eq!(mtu(other), 1500);
        }
        // A router that comes later finds those that are there.
        drop(router);
        assert_eq!(Router::new().unwrap().route(&Flow::to(beyond(1, 2)[0])).unwrap().mtu, 1300);
    });
}

#[test]
fn a_neighbour_is_resolved_and_what_is_not_unicast_is_named() {
    with_both_families(|rig| {
        let mut router = Router::new().unwrap();
        for address in ["198.18.0.7", "2001:2::7"].map(|it| it.parse().unwrap()) {
            rig.far.add_address(address).unwrap();
            assert_eq!(router.route(&Flow::to(address)), Err(NoRoute::Unresolved));
            wait_until("it is resolved", || router.route(&Flow::to(address)).is_ok());
            let route = router.route(&Flow::to(address)).unwrap();
            assert_eq!((route.source_mac, route.next_hop_mac), (rig.near.mac(), rig.far.mac()));
        }
        for (to, reason) in [
            ("198.18.0.1", NoRoute::Local),
            ("198.18.0.255", NoRoute::NeedsKernel),
            ("ff02::1", NoRoute::NeedsKernel),
            ("10.0.0.1", NoRoute::Unreachable),
        ] {
            assert_eq!(router.route(&Flow::to(to.parse().unwrap())), Err(reason), "{to}");
        }
    });
}

#[test]
fn what_the_copy_cannot_follow_is_asked_and_said() {
    with_both_families(|rig| {
        let (_second, mut router) = (branch(&rig.near, 2), Router::new().unwrap());
        assert_eq!(router.fallbacks(), []);
        ip(&rig.near, "route add default nexthop via 198.18.0.2 nexthop via 10.2.0.2");
        router.refresh();
        assert_eq!(
            router.fallbacks().iter().map(|it| it.kind()).collect::<Vec<_>>(),
            [FallbackKind::RouteCopy]
        );
        let all: Vec<_> = (0..100).map(|host| [100, 0, 0, host].into()).collect();
        assert_eq!(assert_agrees(&mut router, &all, None), 100);
        ip(&rig.near, "route del default");
        wait_until("the fallback is gone", || router.fallbacks().is_empty());
    });
}
