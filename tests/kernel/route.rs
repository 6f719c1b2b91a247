//! The router, against the kernel's own answers.

mod multipath;
mod written;

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::Mode as Permissions;
use serde_json::Value;
use xskit::packet::{self, udp};
use xskit::route::{Flow, NoRoute, Router};
use xskit::testing::VethPair;
use xskit::{FallbackKind, Mode};

use crate::allocation::allocations_in;
use crate::net::routes::{behind_router, beyond, branch};
use crate::net::sysctl;
use crate::rig::{PORT, Rig, ip, kernel_socket, scaled, wait_until};

fn with_both_families(test: impl FnOnce(&Rig)) {
    Rig::with_veth(VethPair::builder().ipv6(true), Mode::Native, test);
}

/// Runs `ip` on all of `lines`, also past those that fail, and gives the output.
fn batch(lines: impl IntoIterator<Item = String>) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    let script: String = lines.into_iter().map(|line| line + "\n").collect();
    fs::write(&file, script).unwrap();
    let output = Command::new("ip").args(["-json", "-force", "-batch"]).arg(file.path()).output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn next_hop(router: &mut Router, to: IpAddr) -> Result<IpAddr, NoRoute> {
    router.route(&Flow::to(to)).map(|route| route.next_hop)
}

/// Whether the copy has the answer itself. Asking the kernel allocates.
fn is_in_the_copy(router: &mut Router, flow: Flow) -> bool {
    // No answer is kept for ports that were never asked about.
    let flow = flow.transport(packet::ip::UDP, fastrand::u16(1..), fastrand::u16(1..));
    allocations_in(|| _ = router.route(&flow)) == 0
}

/// The next hop and the source that `ip route get` has given for `to`, if it has found a route.
fn kernels_answer(answers: &[Value], to: IpAddr) -> Option<(IpAddr, IpAddr)> {
    for answer in answers {
        let field = |name: &str| answer[0][name].as_str().map(address);
        if field("dst") == Some(to) {
            let next_hop = field("gateway").unwrap_or(to);
            let source = field("prefsrc").or(field("from")).unwrap();
            return Some((next_hop, source));
        }
    }
    None
}

/// Asserts that the router and `ip route get` agree on the next hop and the source of a flow to each
/// destination, and says how many have a route. The flows are the host's own, or else `forwarded` from
/// a source and an interface.
#[track_caller]
fn assert_agrees(
    router: &mut Router,
    destinations: &[IpAddr],
    forwarded: Option<(IpAddr, u32)>,
) -> usize {
    let from = match forwarded {
        Some((source, _)) => format!(" from {source} iif near0"),
        None => String::new(),
    };
    let output = batch(destinations.iter().map(|to| format!("route get {to}{from} ipproto udp")));
    let answers: Vec<Value> =
        output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let mut routed = 0;
    for &to in destinations {
        let mut flow = Flow::to(to);
        if let Some((source, interface)) = forwarded {
            flow = flow.source(source).arrived_on(interface);
        }
        let ours = router.route(&flow).map(|route| (route.next_hop, route.source));
        let theirs = kernels_answer(&answers, to).ok_or(NoRoute::Unreachable);
        assert_eq!(ours, theirs, "{flow:?}");
        if ours.is_ok() {
            routed += 1;
        }
    }
    routed
}

/// One of so few addresses that routes to them overlap, and lookups hit those routes.
fn random_address(rng: &mut Rng, is_ipv6: bool) -> IpAddr {
    let high = rng.u8(..4);
    let low = rng.u8(..4);
    if is_ipv6 {
        [0x3fff, high.into(), low.into(), 0, 0, 0, 0, 0].into()
    } else {
        [100, high, low, 0].into()
    }
}

/// A command of `ip` that adds, replaces or deletes a route or a rule. It may fail.
fn random_change(rng: &mut Rng) -> String {
    let is_ipv6 = rng.bool();
    let gateways =
        if is_ipv6 { ["2001:2::2", "2001:db8:2::2"] } else { ["198.18.0.2", "10.2.0.2"] };
    let lengths = if is_ipv6 { [30, 32, 47, 48] } else { [14, 16, 23, 24] };
    let prefix = format!("{}/{}", random_address(rng, is_ipv6), lengths[rng.usize(..4)]);
    let via = gateways[rng.usize(..2)];
    let table = ["main", "main", "7"][rng.usize(..3)];
    let place = format!("{prefix} metric {} table {table}", rng.u8(1..3));
    match rng.u8(..12) {
        0..3 => format!("route add {place} via {via}"),
        3 => format!("route replace {place} via {via}"),
        4 => format!("route append {place} via {via}"),
        5 => format!("route replace {} {place}", ["blackhole", "throw"][rng.usize(..2)]),
        6 => format!("rule add priority {} to {prefix} table 7", rng.u8(1..9)),
        7 => format!("rule del priority {}", rng.u8(1..9)),
        _ => format!("route del {place}"),
    }
}

#[test]
fn the_copy_follows_random_changes() {
    with_both_families(|rig| {
        let _second = branch(&rig.near, 2);
        let mut router = Router::new().unwrap();
        let rng = &mut Rng::with_seed(1);
        let sender = IpAddr::from(rig.far.ipv4());
        let interface = rig.near.device().unwrap().index();
        // `ip route get` needs this.
        sysctl(&rig.near, "ipv4/ip_forward", "1");
        let mut routed = 0;
        for _ in 0..scaled(200) {
            batch((0..20).map(|_| random_change(rng)));
            router.refresh();
            let v4: Vec<_> = (0..12).map(|_| random_address(rng, false)).collect();
            let v6: Vec<_> = (0..12).map(|_| random_address(rng, true)).collect();
            routed += assert_agrees(&mut router, &[&v4[..], &v6].concat(), None);
            assert_agrees(&mut router, &v4, Some((sender, interface)));
        }
        assert!(routed > scaled(200) as usize, "{routed}");
    });
}

#[test]
fn a_full_table_is_followed_with_no_allocation() {
    with_both_families(|rig| {
        let count = scaled(1_000_000);
        let second = branch(&rig.near, 2);
        let gateways = [IpAddr::from(rig.far.ipv4()), beyond(2, 2)[0]];
        let network = |number: u32| IpAddr::from(Ipv4Addr::from_bits((16 << 24) + (number << 8)));
        // Networks take the two gateways in turn. Every hundredth is moved to the other.
        let first_gateway = |number: u32| gateways[number as usize % 2];
        let other_gateway = |number: u32| first_gateway(number + 1);
        let add =
            |number| format!("route add {}/24 via {}", network(number), first_gateway(number));
        let replace =
            |number| format!("route replace {}/24 via {}", network(number), other_gateway(number));
        // The first half is dumped, and the second announced faster than it can be read.
        batch((0..count / 2).map(add));
        let mut router = Router::new().unwrap();
        batch((count / 2..count).map(add));
        batch((0..count).step_by(100).map(replace));
        router.refresh();
        let look_up_all = || {
            for number in 0..count {
                let gateway =
                    if number % 100 == 0 { other_gateway(number) } else { first_gateway(number) };
                assert_eq!(next_hop(&mut router, network(number)), Ok(gateway));
            }
        };
        assert_eq!(allocations_in(look_up_all), 0);

        // The kernel removes half of them, and announces none.
        second.near().set_up(false).unwrap();
        wait_until("the routes are gone", || {
            next_hop(&mut router, network(1)) == Err(NoRoute::Unreachable)
        });
        router.refresh();
        let look_up_some = || {
            assert_eq!(next_hop(&mut router, network(2)), Ok(gateways[0]));
            assert_eq!(next_hop(&mut router, network(3)), Err(NoRoute::Unreachable));
        };
        assert_eq!(allocations_in(look_up_some), 0);
    });
}

#[test]
fn a_path_mtu_is_learnt_for_its_destination_alone() {
    with_both_families(|rig| {
        let remote = behind_router(rig);
        let mut router = Router::new().unwrap();
        remote.near().set_mtu(1300).unwrap();
        let sender = kernel_socket(&rig.near, ([0; 8], 0).into());
        for (to, other) in beyond(1, 2).into_iter().zip(beyond(1, 3)) {
            let mut mtu = |to| router.route(&Flow::to(to)).unwrap().mtu;
            assert_eq!(mtu(to), 1500);
            wait_until("the path MTU is known", || {
                let _ = sender.send_to(&[0; 1400], (to, 9));
                thread::sleep(Duration::from_millis(20));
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
        for address in ["198.18.0.7", "2001:2::7"].map(address) {
            rig.far.add_address(address).unwrap();
            assert_eq!(router.route(&Flow::to(address)), Err(NoRoute::Unresolved));
            wait_until("it is resolved", || router.route(&Flow::to(address)).is_ok());
            let route = router.route(&Flow::to(address)).unwrap();
            assert_eq!(route.source_mac, rig.near.mac());
            assert_eq!(route.next_hop_mac, rig.far.mac());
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
        let _second = branch(&rig.near, 2);
        let mut router = Router::new().unwrap();
        assert_eq!(router.fallbacks(), []);
        ip(&rig.near, "route add default nexthop via 198.18.0.2 nexthop via 10.2.0.2");
        router.refresh();
        let kinds: Vec<_> = router.fallbacks().iter().map(|fallback| fallback.kind()).collect();
        assert_eq!(kinds, [FallbackKind::RouteCopy]);
        let all: Vec<_> = (0..100).map(|host| [100, 0, 0, host].into()).collect();
        assert_eq!(assert_agrees(&mut router, &all, None), 100);
        ip(&rig.near, "route del default");
        wait_until("the fallback is gone", || router.fallbacks().is_empty());
    });
}

#[test]
fn a_failed_ipv6_gateway_is_passed_over_and_left_alone() {
    with_both_families(|rig| {
        sysctl(&rig.near, "ipv6/neigh/near0/retrans_time_ms", "20");
        // Otherwise the kernel itself tries the gateway again after a minute.
        sysctl(&rig.near, "ipv6/conf/near0/router_probe_interval", "100000");
        let dead = address("2001:2::7");
        let alive = IpAddr::from(rig.far.ipv6());
        ip(&rig.near, &format!("route add ::/0 via {dead} metric 1"));
        ip(&rig.near, &format!("route add ::/0 via {alive} metric 2"));
        let to = address("3fff::1");
        rig.far.add_address(to).unwrap();
        // The kernel adds the local route of a new IPv6 address in the background.
        wait_until("the far end has the address", || {
            let answer = rig.far.namespace().run(|| batch([format!("route get {to}")]));
            answer.unwrap().contains("local")
        });
        let mut router = Router::new().unwrap();
        wait_until("the other gateway serves", || next_hop(&mut router, to) == Ok(alive));

        // Each refresh lets the router solicit again, which would make the kernel use that gateway.
        let sender = kernel_socket(&rig.near, ([0; 8], 0).into());
        for _ in 0..5 {
            router.refresh();
            assert_eq!(next_hop(&mut router, to), Ok(alive));
            router.refresh();
            assert_eq!(assert_agrees(&mut router, &[to], None), 1);
            let neighbour = batch([format!("neighbour show {dead}")]);
            assert!(neighbour.contains("FAILED"), "{neighbour}");
        }
        let listener = kernel_socket(&rig.far, (to, PORT).into());
        sender.send_to(b"from another socket", (to, PORT)).unwrap();
        assert_eq!(crate::rig::datagram(&listener), b"from another socket");

        rig.near.set_neighbour(dead, rig.far.mac()).unwrap();
        wait_until("the better gateway is back", || next_hop(&mut router, to) == Ok(dead));
    });
}

#[test]
fn ipv6_routes_that_stay_are_not_lost_when_others_go_during_the_dump() {
    with_both_families(|rig| {
        let gateway = IpAddr::from(rig.far.ipv6());
        // More than are ever read again without a reason.
        let staying = 10_100;
        let network = |high: u16, number: u16| IpAddr::from([0x3fff, high, number, 0, 0, 0, 0, 0]);
        let route = |verb: &str, high: u16, number: u16| {
            format!("route {verb} {}/48 via {gateway}", network(high, number))
        };
        batch((0..staying).map(|number| route("add", 2, number)));
        // These come first in a dump.
        let going = 2000;
        batch((0..going).map(|number| route("add", 1, number)));

        let is_read = AtomicBool::new(false);
        let mut router = thread::scope(|scope| {
            scope.spawn(|| {
                // Few enough that no notification is lost, which would have the table read again.
                for first in (0..going).step_by(10) {
                    // Only an addition makes the kernel start its walk again.
                    let deletions = (first..first + 10).map(|number| route("del", 1, number));
                    batch(deletions.chain([route("add", 3, first)]));
                    if is_read.load(Ordering::Relaxed) {
                        break;
                    }
                }
            });
            let router = Router::new().unwrap();
            is_read.store(true, Ordering::Relaxed);
            router
        });
        let mut count_lost = || {
            let is_lost = |number: &u16| next_hop(&mut router, network(2, *number)) != Ok(gateway);
            (0..staying).filter(is_lost).count()
        };
        assert_eq!(count_lost(), 0);
        wait_until("the copy is whole", || is_in_the_copy(&mut router, Flow::to(network(2, 0))));
        for number in 0..staying {
            assert_eq!(next_hop(&mut router, network(2, number)), Ok(gateway));
        }
    });
}

#[test]
fn routes_that_go_unannounced_leave_a_large_table() {
    with_both_families(|rig| {
        let second = branch(&rig.near, 2);
        let gateway = IpAddr::from(rig.far.ipv4());
        let filler = |number: u32| Ipv4Addr::from_bits((16 << 24) + number);
        batch((0..10_100).map(|number| format!("route add {} via {gateway}", filler(number))));
        ip(&rig.near, &format!("route add default via {gateway}"));
        ip(&rig.near, "nexthop add id 1 via 10.2.0.2 dev up2");
        ip(&rig.near, "nexthop add id 2 blackhole");
        ip(&rig.near, "route add 100.1.0.0/16 nhid 1");
        ip(&rig.near, "route add 100.2.0.0/16 nhid 2");
        let mut router = Router::new().unwrap();
        let by_object = address("100.1.0.1");
        let refused = address("100.2.0.1");
        assert_eq!(next_hop(&mut router, by_object), Ok(beyond(2, 2)[0]));
        assert_eq!(next_hop(&mut router, refused), Err(NoRoute::Unreachable));

        second.far().set_up(false).unwrap();
        let has_object = || batch(["nexthop show".to_owned()]).contains("10.2.0.2");
        wait_until("the kernel has removed the next hop", || !has_object());
        second.far().set_up(true).unwrap();
        second.near().device().unwrap().wait_for_carrier(crate::rig::PATIENCE).unwrap();
        second.near().set_neighbour(beyond(2, 2)[0], second.far().mac()).unwrap();
        router.refresh();
        assert_eq!(next_hop(&mut router, by_object), Ok(gateway));

        ip(&rig.near, "nexthop del id 2");
        router.refresh();
        assert_eq!(next_hop(&mut router, refused), Ok(gateway));
    });
}

/// Runs `test` on a thread with mounts of its own, in which it can make a [`StalledRead`].
pub fn with_own_mounts(test: fn(&Rig)) {
    let run = move || {
        Rig::with(Mode::Native, |rig| {
            unshare(CloneFlags::CLONE_NEWNS).unwrap();
            let flags = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
            mount(None::<&str>, "/proc", None::<&str>, flags, None::<&str>).unwrap();
            test(rig);
        });
    };
    // A skip is reported under the thread's name.
    let name = thread::current().name().unwrap_or("a test").to_owned();
    thread::Builder::new().name(name).spawn(run).unwrap().join().unwrap();
}

/// Holds the copy's next read of the host up, as a wait for the kernel's RTNL lock does. It puts a pipe in
/// the place of a sysctl, so other tests are not held up.
pub struct StalledRead {
    _writer: File,
}

impl StalledRead {
    pub fn new() -> Self {
        const SYSCTL: &str = "/proc/sys/net/ipv4/ip_default_ttl";
        let directory = tempfile::tempdir().unwrap();
        let pipe = directory.path().join("pipe");
        nix::unistd::mkfifo(&pipe, Permissions::S_IRWXU).unwrap();
        mount(Some(&pipe), SYSCTL, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
        let mut writer = None;
        wait_until("the copy reads the host", || {
            writer = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&pipe).ok();
            writer.is_some()
        });
        umount2(SYSCTL, MntFlags::MNT_DETACH).unwrap();
        Self { _writer: writer.unwrap() }
    }
}

#[test]
fn changes_hold_while_a_read_of_the_host_is_stalled() {
    with_own_mounts(|rig| {
        let mut router = Router::new().unwrap();
        let to = IpAddr::from(rig.far.ipv4());
        let flow = Flow::to(to);
        let stall = StalledRead::new();

        ip(&rig.near, "link set near0 address 02:00:00:00:00:66 mtu 1400");
        rig.near.set_neighbour(to, [2, 0, 0, 0, 0, 0x77]).unwrap();
        wait_until("the link and the neighbour are followed", || {
            router.route(&flow).is_ok_and(|route| {
                route.source_mac[5] == 0x66 && route.next_hop_mac[5] == 0x77 && route.mtu == 1400
            })
        });
        ip(&rig.near, &format!("rule add to {to} prohibit"));
        wait_until("the rule holds", || router.route(&flow) == Err(NoRoute::Unreachable));

        drop(stall);
        wait_until("the copy is sure again", || is_in_the_copy(&mut router, flow));
        assert_eq!(router.route(&flow), Err(NoRoute::Unreachable));
        ip(&rig.near, &format!("rule del to {to} prohibit"));
        router.refresh();
        assert_eq!(router.route(&flow).unwrap().source_mac[5], 0x66);
    });
}

/// An ICMP message from the far end that says that the path to `to` takes 1300 bytes.
fn fragmentation_needed(rig: &Rig, to: IpAddr, has_good_checksum: bool) -> Vec<u8> {
    let destination = udp::Endpoint { address: SocketAddr::new(to, 9), ..rig.far.endpoint(9) };
    let quoted = udp::build(rig.near.endpoint(PORT), destination, &[0; 1400]).unwrap();
    let mut icmp = [&[3, 4, 0, 0, 0, 0], &1300_u16.to_be_bytes()[..], &quoted[14..42]].concat();
    let checksum = packet::checksum(&icmp);
    icmp[2..4].copy_from_slice(&checksum);
    if !has_good_checksum {
        icmp[3] ^= 1;
    }

    // A UDP packet of the same length has the other headers, but for the protocol.
    let mut packet = rig.inbound(&icmp[8..]);
    packet[23..26].copy_from_slice(&[1, 0, 0]);
    let checksum = packet::checksum(&packet[14..34]);
    packet[24..26].copy_from_slice(&checksum);
    packet[34..].copy_from_slice(&icmp);
    packet
}

#[test]
fn an_icmp_error_that_the_kernel_discards_changes_nothing() {
    with_both_families(|rig| {
        let _second = branch(&rig.near, 2);
        ip(&rig.near, &format!("route add default via {}", rig.far.ipv4()));
        ip(&rig.near, "route add default via 10.2.0.2 table 7");
        ip(&rig.near, "rule add to 203.0.113.0/24 table 7");
        ip(&rig.near, "rule add fwmark 7 table 7");
        let mut router = Router::new().unwrap();
        let _socket = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
        let forged = address("100.0.0.1");
        let real = address("100.0.0.2");
        rig.inject(&[
            fragmentation_needed(rig, forged, false),
            fragmentation_needed(rig, real, true),
        ]);
        wait_until("the second is heard", || router.route(&Flow::to(real)).unwrap().mtu == 1300);
        assert_eq!(router.route(&Flow::to(forged)).unwrap().mtu, 1500);
        // A read of the host that is late also has the kernel asked, for a moment.
        router.refresh();
        assert!(is_in_the_copy(&mut router, Flow::to(forged)));
    });
}

#[test]
fn a_path_mtu_is_learnt_on_a_route_that_only_a_rule_leads_to() {
    with_both_families(|rig| {
        ip(&rig.near, &format!("route add default via {} table 7", rig.far.ipv4()));
        ip(&rig.near, "rule add fwmark 7 table 7");
        let mut router = Router::new().unwrap();
        let to = address("100.0.0.1");
        let socket = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
        nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::Mark, &7).unwrap();
        rig.inject(&[fragmentation_needed(rig, to, true)]);
        let marked = Flow::to(to).mark(7);
        wait_until("the path MTU is known", || router.route(&marked).unwrap().mtu == 1300);
        assert_eq!(router.route(&Flow::to(to)), Err(NoRoute::Unreachable));
    });
}

#[test]
fn a_longer_route_wins_over_a_local_prefix_until_there_has_been_a_rule() {
    with_both_families(|rig| {
        let gateway = IpAddr::from(rig.far.ipv4());
        ip(&rig.near, "route add local 10.0.0.0/8 dev lo");
        ip(&rig.near, &format!("route add 10.1.0.0/16 via {gateway}"));
        let mut router = Router::new().unwrap();
        assert_eq!(next_hop(&mut router, address("10.1.0.1")), Ok(gateway));
        assert_eq!(next_hop(&mut router, address("10.2.0.1")), Err(NoRoute::Local));
        // The first rule parts the two tables for good.
        ip(&rig.near, "rule add to 203.0.113.0/24 prohibit");
        ip(&rig.near, "rule del to 203.0.113.0/24 prohibit");
        router.refresh();
        assert_eq!(next_hop(&mut router, address("10.1.0.1")), Err(NoRoute::Local));
    });
}
