//! Bonds, VLANs, bridges and tunnels. Most of these need a guest's kernel.

use std::net::UdpSocket as KernelSocket;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use xskit::device::PitfallKind;
use xskit::filter::AddressSet;
use xskit::net::{BlockingUdpSocket, UdpSocket};
use xskit::packet::udp;
use xskit::testing::{Link, Namespace, VethPair};
use xskit::{
    Action, Device, ErrorKind, Fallback, FallbackKind, Filter, Match, Mode, Port, Program, Socket,
    Want,
};

use crate::net::{run, via_kernel};
use crate::own_hints::{can_ask_driver, function};
use crate::probe::probe;
use crate::remedies::apply;
use crate::rig::{
    PORT, Rig, bind_when_free, guest_namespace, in_own_process, ip, kernel_socket, numbered, skip,
    try_command, unhide_tags, wait_until,
};
use crate::startup::assert_fails;
use crate::tool::xskit;

const TICK: Duration = Duration::from_millis(20);
/// With no switch between them, both ends must choose the same member, whichever has a carrier first.
const ACTIVE_BACKUP: &str = "mode active-backup primary member0";

/// Runs `ip` for each line, with `HOST` as 1 at the near end and 2 at the far one, and `OTHER` the reverse.
fn on_both([near, far]: [&Namespace; 2], lines: &[&str]) -> Result<(), String> {
    for (namespace, host, other) in [(near, "1", "2"), (far, "2", "1")] {
        for line in lines {
            try_command(
                namespace,
                &format!("ip {}", line.replace("HOST", host).replace("OTHER", other)),
            )?;
        }
    }
    Ok(())
}

/// Gives the interfaces called `top0` their addresses, and makes them the ends of a rig.
fn top_rig(namespaces: [&Namespace; 2], mode: Mode) -> Rig {
    on_both(namespaces, &["address add 198.19.0.HOST/24 dev top0", "link set top0 up"]).unwrap();
    let [near, far] =
        namespaces.map(|namespace| Link::existing(namespace.clone(), "top0").unwrap());
    let rig = Rig::between(near, far, mode);
    rig.restore_link();
    rig
}

/// Enough flows for a bond's hash to use each member.
fn clients(rig: &Rig) -> Vec<KernelSocket> {
    let client = |port| {
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), port).into());
        client.connect((rig.near.ipv4(), PORT)).unwrap();
        client
    };
    (10_000..10_016).map(client).collect()
}

/// Waits until each client is answered, and then none may lose a datagram.
fn assert_echoes(clients: &[KernelSocket], settled: impl FnOnce()) {
    let mut answer = [0; 2048];
    for client in clients {
        client.set_read_timeout(Some(10 * TICK)).unwrap();
        wait_until("it is answered", || {
            client.send(b"there?").is_ok() && client.recv(&mut answer).is_ok()
        });
        client.set_read_timeout(Some(crate::rig::PATIENCE)).unwrap();
    }
    settled();
    for (number, client) in (0..64).zip(clients.iter().cycle()) {
        client.send(&numbered(number)).unwrap();
        // Answers from the wait above may come late.
        let mut len = client.recv(&mut answer).expect("an answer");
        while answer[..len] == *b"there?" {
            len = client.recv(&mut answer).expect("an answer");
        }
        assert_eq!(answer[..len], numbered(number));
    }
}

/// Sets its flag even if the test fails, so that the servers end.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Echoes on each socket of `port` while `test` runs.
fn serving_port(port: Port, test: impl FnOnce()) {
    let is_over = AtomicBool::new(false);
    let serve = |mut socket: Socket| {
        let mut batch = socket.batch(64);
        while !is_over.load(Relaxed) {
            socket.recv_timeout(&mut batch, TICK).unwrap();
            batch.retain_mut(|packet| udp::reflect(packet).is_ok());
            socket.try_send(&mut batch).unwrap();
            batch.clear();
        }
    };
    thread::scope(|scope| {
        let _stop = StopOnDrop(&is_over);
        for socket in port {
            scope.spawn(|| serve(socket));
        }
        test();
    });
}

/// Echoes on `socket` while `test` runs. That is given a check that all is answered, on the fast path.
fn serving_udp(rig: &Rig, socket: &UdpSocket, test: impl FnOnce(&dyn Fn())) {
    let is_over = AtomicBool::new(false);
    let clients = clients(rig);
    let serve = async {
        let mut buffer = [0; 2048];
        while !is_over.load(Relaxed) {
            if let Ok(received) = tokio::time::timeout(TICK, socket.recv_from(&mut buffer)).await {
                let (len, client) = received.unwrap();
                socket.send_to(&buffer[..len], client).await.unwrap();
            }
        }
    };
    thread::scope(|scope| {
        let _stop = StopOnDrop(&is_over);
        scope.spawn(|| run(serve));
        test(&|| {
            // On a bridge, a macvlan and a bond in generic mode, only the kernel sees a VLAN tag.
            let hides_tags =
                rig.mode == Mode::Generic && rig.near.device().unwrap().keep_vlan_tags().is_err();
            // The kernel is asked now and then, to keep its neighbour entries fresh.
            wait_until("the fast path has nearly all", || {
                let mut before = (0, 0);
                assert_echoes(&clients, || before = via_kernel(socket));
                let (received, sent) = via_kernel(socket);
                (received == before.0) != hides_tags && sent <= before.1 + 2
            });
        });
    });
}

fn udp_socket(rig: &Rig, interface: &str) -> UdpSocket {
    let native = if rig.mode == Mode::Native { Want::Required } else { Want::Preferred };
    let builder = UdpSocket::builder(interface).native(native).frames_per_queue(1024);
    let socket = bind_when_free(|| builder.bind((rig.near.ipv4(), PORT).into()));
    assert_eq!(socket.mode(), rig.mode, "{:?}", socket.fallbacks());
    socket
}

fn port(rig: &Rig) -> Port {
    let native = if rig.mode == Mode::Native { Want::Required } else { Want::Preferred };
    let builder = Port::builder("top0", Filter::udp_port(PORT)).native(native);
    let port = builder.umem(rig.umem().frames(1024)).open().unwrap();
    assert_eq!(port.mode(), rig.mode, "{:?}", port.fallbacks());
    port
}

/// `lines` put `top0` on top of `low0`, which has 198.18.0.HOST.
fn works_on(lines: &[&str], more: impl FnOnce(&Rig)) {
    let lower = VethPair::builder();
    Rig::with_veth(lower, Mode::Generic, |lower| {
        let namespaces = [lower.near.namespace(), lower.far.namespace()];
        for end in [&lower.near, &lower.far] {
            end.set_up(false).unwrap();
            ip(end, &format!("link set {} name low0", end.name()));
            ip(end, "link set low0 up");
        }
        if let Err(complaint) = on_both(namespaces, lines) {
            return skip(format!("{complaint}; scripts/test-kernels runs it"));
        }
        let rig = &top_rig(namespaces, Mode::Generic);
        serving_port(port(rig), || assert_echoes(&clients(rig), || rig.assert_ping_works()));
        serving_udp(rig, &udp_socket(rig, "top0"), |assert_fast| assert_fast());
        more(rig);
    });
}

#[test]
fn a_vlan_device_works() {
    works_on(&["link add top0 link low0 type vlan id 10"], |_| {});
}

#[test]
fn datagrams_that_gro_merges_beneath_a_vlan_device_come_one_by_one() {
    works_on(&["link add top0 link low0 type vlan id 10"], |rig| {
        // A veth merges only what its peer could not have sent merged.
        try_command(rig.far.namespace(), "ethtool -K low0 tso off tx-udp-segmentation off")
            .unwrap();
        let client = rig.client();
        // One call sends all of them, and so they meet in one poll.
        nix::sys::socket::setsockopt(&client, nix::sys::socket::sockopt::UdpGsoSegment, &100)
            .unwrap();
        for offload in ["rx-udp-gro-forwarding", "rx-gro-list"] {
            try_command(rig.near.namespace(), &format!("ethtool -K low0 gro on {offload} on"))
                .unwrap();
            let builder = BlockingUdpSocket::builder("top0").frames_per_queue(1024);
            let socket = bind_when_free(|| builder.bind((rig.near.ipv4(), PORT).into()));
            client.send(&[7; 400]).unwrap();
            for _ in 0..4 {
                assert_eq!(socket.recv(&mut [0; 2048]).unwrap(), 100);
            }
            let is_for_merging = |fallback: &Fallback| fallback.reason().contains(offload);
            apply(rig, socket.fallbacks().into_iter().find(is_for_merging).unwrap().reason());
            wait_until("the remedy has worked", || !socket.fallbacks().iter().any(is_for_merging));
        }
    });
}

#[test]
fn more_queues_beneath_are_named_with_a_remedy_that_works() {
    Rig::with_veth(VethPair::builder().queues(4), Mode::Generic, |rig| {
        let add = "ip link add top0 numrxqueues 2 numtxqueues 2 type bridge";
        if let Err(complaint) = try_command(rig.near.namespace(), add) {
            return skip(format!("{complaint}; scripts/test-kernels runs it"));
        }
        ip(&rig.near, "link set near0 master top0");
        let folded = || {
            let pitfalls = Device::query("top0").unwrap().pitfalls();
            pitfalls.into_iter().find(|pitfall| pitfall.kind == PitfallKind::FoldedQueues)
        };
        apply(rig, &folded().unwrap().remedy);
        assert_eq!(folded(), None);
    });
}

#[test]
fn a_macvlan_device_works() {
    works_on(&["link add top0 link low0 type macvlan mode bridge"], |_| {});
}

#[test]
fn a_vxlan_device_works() {
    works_on(
        &["link add top0 type vxlan id 10 remote 198.18.0.OTHER dstport 4789 dev low0"],
        |_| {},
    );
}

/// xskit knows nothing of this kind of interface by name.
#[test]
fn a_geneve_device_works_though_checksums_come_unfinished() {
    works_on(&["link add top0 type geneve id 10 remote 198.18.0.OTHER"], |rig| {
        let pitfalls = rig.near.device().unwrap().pitfalls();
        assert!(pitfalls.iter().any(|pitfall| pitfall.kind == PitfallKind::UnfinishedChecksums));
        rig.await_no_program();
        crate::smoltcp::assert_finishes_checksums(rig, port(rig));
    });
}

#[test]
fn a_bridge_works_and_is_bound_in_the_place_of_its_port() {
    works_on(
        &["link add top0 type bridge", "address flush dev low0", "link set low0 master top0"],
        |rig| {
            let socket = udp_socket(rig, "low0");
            assert_eq!(socket.fallbacks()[0].kind(), FallbackKind::NamedInterface);
            serving_udp(rig, &socket, |assert_fast| assert_fast());
            drop(socket);

            let findings = probe("-i low0")["interfaces"][0]["findings"].to_string();
            assert!(
                findings.contains("has_master") && findings.contains("bind top0"),
                "{findings}"
            );
            // A `Port` has no use for routes, so it takes the link's own packets.
            let port =
                Port::builder("low0", Filter::udp_port(PORT)).umem(rig.umem()).open().unwrap();
            assert_eq!(port.mode(), Mode::Native);
            serving_port(port, || assert_echoes(&clients(rig), || {}));
        },
    );
}

/// Deletes a guest's bonds, so that the next test finds their members free.
struct Bonded(Rig);

impl Drop for Bonded {
    fn drop(&mut self) {
        let _ = on_both([self.0.near.namespace(), self.0.far.namespace()], &["link delete top0"]);
    }
}

/// Two bonds with two cables between them. In zero-copy mode those are a guest's NICs.
fn bonded(mode: Mode, settings: &str, test: impl FnOnce(&Rig)) {
    let build = |namespaces: [&Namespace; 2]| {
        let bond = format!("link add top0 type bond miimon 100 {settings}");
        if let Err(complaint) = on_both(namespaces, &[&bond]) {
            return skip(format!("{complaint}; scripts/test-kernels runs it"));
        }
        for member in ["member0", "member1"] {
            let lines =
                [format!("link set {member} down"), format!("link set {member} master top0")];
            on_both(namespaces, &lines.each_ref().map(String::as_str)).unwrap();
        }
        test(&Bonded(top_rig(namespaces, mode)).0);
    };
    if mode == Mode::ZeroCopy {
        let Some(left) = guest_namespace("left") else { return };
        for member in ["member0", "member1"] {
            try_command(&left, &format!("ethtool -K {member} rxvlan off")).unwrap();
        }
        return build([&left, &guest_namespace("right").unwrap()]);
    }
    Rig::with(mode, |rig| {
        let namespaces = [rig.near.namespace(), rig.far.namespace()];
        for member in ["member0", "member1"] {
            let pair =
                VethPair::builder().ipv4(false).near_end(namespaces[0], member).build().unwrap();
            let far = namespaces[1].as_fd().as_raw_fd();
            let far = format!("/proc/{}/fd/{far}", std::process::id());
            pair.far().set_up(false).unwrap();
            unhide_tags(pair.near());
            ip(pair.far(), &format!("link set far0 name {member}"));
            ip(pair.far(), &format!("link set {member} netns {far}"));
        }
        build(namespaces);
    });
}

/// Pulls each cable in turn, and has `check` run in each state.
fn through_failovers(rig: &Rig, check: &dyn Fn()) {
    let namespaces = [rig.near.namespace(), rig.far.namespace()];
    check();
    for member in ["member0", "member1"] {
        on_both(namespaces, &[&format!("link set {member} down")]).unwrap();
        check();
        on_both(namespaces, &[&format!("link set {member} up")]).unwrap();
        // A bond takes a member back in its own time, and may lose packets as it does.
        for end in [&rig.near, &rig.far] {
            let path = "/proc/thread-self/net/bonding/top0";
            wait_until("the member is back", || {
                let state = end.namespace().run(|| std::fs::read_to_string(path)).unwrap().unwrap();
                let is_settled = |line: &str| !line.contains("port state") || line.ends_with(" 63");
                state.matches("MII Status: up").count() == 3 && state.lines().all(is_settled)
            });
        }
    }
    check();
    rig.assert_ping_works();
}

fn a_bond_works(mode: Mode, settings: &str) {
    bonded(mode, settings, |rig| {
        let port = port(rig);
        let interfaces: std::collections::BTreeSet<_> =
            port.sockets().iter().map(|socket| socket.info().interface().to_owned()).collect();
        let expected = if mode == Mode::Generic { &["top0"][..] } else { &["member0", "member1"] };
        assert!(interfaces.iter().eq(expected), "{interfaces:?}");
        let flows = clients(rig);
        serving_port(port, || through_failovers(rig, &|| assert_echoes(&flows, || {})));
        drop(flows);
        serving_udp(rig, &udp_socket(rig, "top0"), |assert_fast| {
            through_failovers(rig, assert_fast)
        });
    });
}

macro_rules! bonds {
    ($($name:ident: $settings:expr),+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn generic() {
                a_bond_works(Mode::Generic, $settings);
            }

            #[test]
            fn native() {
                a_bond_works(Mode::Native, $settings);
            }

            #[test]
            fn zero_copy() {
                a_bond_works(Mode::ZeroCopy, $settings);
            }
        }
    )+};
}

bonds!(
    an_active_backup_bond_works_through_failovers: ACTIVE_BACKUP,
    an_lacp_bond_works_through_failovers: "mode 802.3ad lacp_rate fast xmit_hash_policy layer3+4"
);

#[test]
fn a_socket_on_the_backup_member_sends_through_the_bond() {
    bonded(Mode::Native, ACTIVE_BACKUP, |rig| {
        let mut port = port(rig);
        let client = rig.client();
        for (number, socket) in (0..).zip(port.sockets_mut()) {
            socket.send_one(&rig.outbound(&numbered(number))).unwrap();
            socket.flush().unwrap();
            assert_eq!(crate::rig::datagram(&client), numbered(number));
        }
    });
}

#[test]
fn a_failover_is_followed_while_the_tracing_subscriber_blocks() {
    static MUST_BLOCK: AtomicBool = AtomicBool::new(false);
    static IS_BLOCKED: AtomicBool = AtomicBool::new(false);
    in_own_process(|| {
        let writer = || {
            while MUST_BLOCK.load(Relaxed) {
                IS_BLOCKED.store(true, Relaxed);
                thread::sleep(TICK);
            }
            std::io::sink()
        };
        tracing_subscriber::fmt().with_writer(writer).init();

        bonded(Mode::Native, ACTIVE_BACKUP, |rig| {
            let mut port = port(rig);
            let client = rig.client();
            client.set_nonblocking(true).unwrap();
            let _other = Port::builder("near0", Filter::none()).umem(rig.umem()).open().unwrap();
            MUST_BLOCK.store(true, Relaxed);
            ip(&rig.near, "link set near0 down");
            wait_until("the subscriber hears of the other link", || IS_BLOCKED.load(Relaxed));

            ip(&rig.far, "link set member0 down");
            let mut sockets = port.sockets_mut().iter_mut();
            let socket = sockets.find(|socket| socket.info().interface() == "member0").unwrap();
            wait_until("the socket of the dead member sends through the bond", || {
                socket.send_one(&rig.outbound(&numbered(0))).unwrap();
                thread::sleep(TICK);
                client.recv(&mut [0; 64]).is_ok()
            });
            MUST_BLOCK.store(false, Relaxed);
        });
    });
}

#[test]
fn taking_everything_leaves_a_bond_its_lacp() {
    bonded(Mode::Native, "mode 802.3ad lacp_rate fast", |rig| {
        let builder = Port::builder("top0", Filter::all()).native(Want::Required);
        let port = builder.umem(rig.umem()).open().unwrap();
        let statistics = || port.program().unwrap().statistics().unwrap();
        wait_until("LACP has passed on each member", || statistics().pass >= 4);
        assert!(statistics().rules.is_empty());
    });
}

#[test]
fn no_filter_reflects_on_a_member() {
    bonded(Mode::Native, ACTIVE_BACKUP, |rig| {
        let reflecting = Filter::none().otherwise(Action::Reflect);
        let error = port(rig).program().unwrap().set_filter(&reflecting).unwrap_err();
        assert!(error.remedy().contains("generic mode"), "{error}");
        let port = Port::builder("top0", reflecting).umem(rig.umem()).queues([0]).open().unwrap();
        assert_eq!(port.mode(), Mode::Generic);
    });
}

#[test]
fn the_tool_forwards_no_member_to_another() {
    bonded(Mode::Native, ACTIVE_BACKUP, |_| {
        let l2fwd = |mode| {
            let line = format!(
                "l2fwd -i top0 --to near0 --queue 0 --filter all --duration 0.01 --mode {mode}"
            );
            xskit(&line).output().unwrap()
        };
        let message = String::from_utf8(l2fwd("native").stderr).unwrap();
        assert!(message.contains("have 2 and 1 sockets; add `--mode generic`"), "{message}");
        // There the kernel has stripped the tags.
        let message = String::from_utf8(l2fwd("generic").stderr).unwrap();
        assert!(message.contains("add --allow-stripped-tags"), "{message}");
        assert!(l2fwd("generic --allow-stripped-tags").status.success());
    });
}

#[test]
fn a_native_program_on_a_bond_takes_no_socket() {
    bonded(Mode::Generic, ACTIVE_BACKUP, |rig| {
        let program =
            Program::builder(Filter::none()).native(Want::Required).attach("top0").unwrap();
        let (_fill, rx) = rig.binding().rx(&rig.umem().build().unwrap()).unwrap();
        let error = program.register(&rx).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.remedy().contains("generic"),
            "{error}"
        );
    });
}

#[test]
fn a_live_set_reaches_every_member() {
    bonded(Mode::Native, ACTIVE_BACKUP, |rig| {
        let set = AddressSet::new();
        let filter = Filter::none().rule(Match::source_in(&set), Action::Drop);
        let builder = Port::builder("top0", filter).native(Want::Required);
        let port = builder.umem(rig.umem()).open().unwrap();
        let dropped = || port.program().unwrap().statistics().unwrap().drop;
        let client = rig.client();
        through_failovers(rig, &|| {
            rig.assert_ping_works();
            let before = dropped();
            set.insert(rig.far.ipv4()).unwrap();
            wait_until("a datagram is dropped", || {
                let _ = client.send(b"listed");
                dropped() > before
            });
            set.clear().unwrap();
        });
    });
}

#[test]
fn a_program_that_asks_the_driver_runs_on_a_member_and_not_on_the_bond() {
    bonded(Mode::Native, ACTIVE_BACKUP, |rig| {
        if can_ask_driver() {
            let open = |name| Port::with_program(name, function("asking")).umem(rig.umem()).open();
            assert_fails(open("top0"), ErrorKind::Unsupported, &["each member"]);
            assert!(open("member0").unwrap().custom_program().unwrap().is_bound_to_device());
        }
    });
}
