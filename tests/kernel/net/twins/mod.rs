//! The same host, options, calls and packets on a kernel socket and on ours must give the same bytes on
//! the wire, the same datagrams and the same errors. `XSKIT_WORLDS=FIRST..END` chooses other seeds.
//!
//! Start at `compare`. `world` generates the hosts and the traffic, `policy` the firewalls, and `wire` is
//! the far end.

mod policy;
mod wire;
mod world;

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::ops::AddAssign;
use std::os::fd::{AsFd, AsRawFd};

use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};
use nix::unistd::Pid;
use wire::{Random, Wire};
use world::{Incoming, Outgoing, Twist, World};
use xskit::net::{BlockingUdpSocket, Departure, Ecn};
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::{Link, VethPair};
use xskit::{Mode, Want};

use super::{ip, sysctl};
use crate::rig::{Rig, scaled, try_script, unhide_tags, wait_until};

trait Twin: AsFd {
    fn connect(&self, peer: SocketAddr) -> io::Result<()>;
    fn send(&self, payload: &[u8], how: &Outgoing) -> io::Result<usize>;
    fn try_recv(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)>;
}

impl Twin for UdpSocket {
    fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.connect(peer)
    }

    fn send(&self, payload: &[u8], how: &Outgoing) -> io::Result<usize> {
        let Some(to) = how.to else { return self.send(payload) };
        let is_ipv4 = to.ip().to_canonical().is_ipv4();
        let mut controls = Vec::new();
        let v4_info;
        let v6_info;
        match how.source {
            Some(IpAddr::V4(own)) => {
                let own = libc::in_addr { s_addr: u32::from_ne_bytes(own.octets()) };
                v4_info = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: own, ipi_addr: own };
                controls.push(ControlMessage::Ipv4PacketInfo(&v4_info));
            }
            Some(IpAddr::V6(own)) => {
                let ipi6_addr = libc::in6_addr { s6_addr: own.octets() };
                v6_info = libc::in6_pktinfo { ipi6_addr, ipi6_ifindex: 0 };
                controls.push(ControlMessage::Ipv6PacketInfo(&v6_info));
            }
            None => {}
        }
        let ttl = how.ttl.map(i32::from);
        let v6_class = how.class.map(i32::from);
        if is_ipv4 {
            controls.extend(ttl.as_ref().map(ControlMessage::Ipv4Ttl));
            controls.extend(how.class.as_ref().map(ControlMessage::Ipv4Tos));
        } else {
            controls.extend(ttl.as_ref().map(ControlMessage::Ipv6HopLimit));
            controls.extend(v6_class.as_ref().map(ControlMessage::Ipv6TClass));
        }
        let parts = [IoSlice::new(payload)];
        let to = SockaddrStorage::from(to);
        Ok(sendmsg(self.as_raw_fd(), &parts, &controls, MsgFlags::empty(), Some(&to))?)
    }

    fn try_recv(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.set_nonblocking(true)?;
        self.recv_from(buffer)
    }
}

impl Twin for BlockingUdpSocket {
    fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.connect(peer)
    }

    fn send(&self, payload: &[u8], how: &Outgoing) -> io::Result<usize> {
        let Some(to) = how.to else { return self.send(payload) };
        let mut departure = Departure::to(to);
        if let Some(source) = how.source {
            departure = departure.source(source);
        }
        if let Some(ttl) = how.ttl {
            departure = departure.ttl(ttl);
        }
        if let Some(class) = how.class {
            departure = departure.dscp(class >> 2).ecn(Ecn::Ect0);
        }
        self.send_with(payload, departure)
    }

    fn try_recv(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.try_recv_from(buffer)
    }
}

#[expect(unsafe_code, reason = "no crate sets an option by its number")]
fn set_option(socket: &impl AsFd, (level, name, value): (i32, i32, i32)) -> nix::Result<i32> {
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the pointer is good for four bytes, and each of these options is a number.
    nix::Error::result(unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), 4) })
}

fn payload(number: usize, len: usize) -> Vec<u8> {
    [number as u8, 0x5a].into_iter().cycle().take(len).collect()
}

fn packet(number: usize, incoming: &Incoming, own_mac: [u8; 6]) -> Vec<u8> {
    let mac = if incoming.twist == Twist::OtherMac { [2; 6] } else { own_mac };
    let from = Endpoint { mac: [4; 6], address: incoming.from };
    let to = Endpoint { mac, address: incoming.to };
    let mut packet = udp::build(from, to, &payload(number, incoming.len)).unwrap();
    let payload_start = packet.len() - incoming.len;
    match incoming.twist {
        Twist::Vlan(id) => {
            packet.splice(12..12, [0x81, 0, 0, id]);
        }
        Twist::NoChecksum => packet[payload_start - 2..payload_start].fill(0),
        Twist::BadChecksum => packet[payload_start] ^= 0x80,
        Twist::Padded if incoming.len < 1000 => packet.extend([9; 30]),
        _ => {}
    }
    packet
}

/// The packets that have come to the far ends, as text. What they had at random is added to `random`.
fn seen_on(wires: &[(Wire, [u8; 6]); 2], random: &mut Vec<Random>) -> String {
    let mut seen = String::new();
    for (wire, _) in wires {
        for (packet, chosen) in wire.settle() {
            random.push(chosen);
            let front = &packet[..packet.len().min(64)];
            seen += &format!("{:02x?} ", (packet.len(), xskit::packet::checksum(&packet), front));
        }
        seen += "| ";
    }
    seen
}

/// Has conntrack forget every flow of this network namespace.
fn flush_conntrack() {
    const IPCTNL_MSG_CT_DELETE: u16 = 1 << 8 | 2;
    let mut request = [0; 20];
    request[..4].copy_from_slice(&20_u32.to_ne_bytes());
    request[4..6].copy_from_slice(&IPCTNL_MSG_CT_DELETE.to_ne_bytes());
    request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    let socket = netlink_sys::Socket::new(netlink_sys::protocols::NETLINK_NETFILTER).unwrap();
    socket.send(&request, 0).unwrap();
}

/// All that can be seen of a socket.
struct Transcript {
    /// One for each step.
    lines: Vec<String>,
    datagrams: DatagramCounts,
}

#[derive(Clone, Copy, Default)]
struct DatagramCounts {
    received: u64,
    sent: u64,
}

impl AddAssign for DatagramCounts {
    fn add_assign(&mut self, other: Self) {
        self.received += other.received;
        self.sent += other.sent;
    }
}

/// Takes `socket` through the calls and the traffic of `world`.
fn exercise(world: &World, socket: &impl Twin, wires: &[(Wire, [u8; 6]); 2]) -> Transcript {
    let mut lines = Vec::new();
    let mut datagrams = DatagramCounts::default();
    let errno = |error: io::Error| error.raw_os_error();
    for &option in &world.options {
        lines.push(format!("{option:?}: {:?}", set_option(socket, option)));
    }
    let connected = world.peer.map(|peer| socket.connect(peer).map_err(errno));
    lines.push(format!("connect: {connected:?}"));

    let mut random = Vec::new();
    // With no peer, the error of `send` is of another kind by design.
    let can_go = |how: &&Outgoing| how.to.is_some() || connected == Some(Ok(()));
    for (number, how) in world.outgoing.iter().filter(can_go).enumerate() {
        let result = socket.send(&payload(number, how.len), how).map_err(errno);
        if result.is_ok() {
            datagrams.sent += 1;
        }
        lines.push(format!("{how:?}: {result:?} {}", seen_on(wires, &mut random)));
    }
    let has_ids = random.iter().any(|chosen| matches!(chosen, Random::Id(1..)));
    let has_labels = random.iter().any(|chosen| matches!(chosen, Random::Label(1..)));
    let is_ranged = world.sysctls.iter().any(|(name, _)| name.ends_with("state_ranges"));
    let has_low_labels =
        is_ranged && random.iter().any(|chosen| matches!(chosen, Random::Label(1..0x8_0000)));
    lines.push(format!("ids {has_ids}, labels {has_labels}, low labels {has_low_labels}"));

    let mut buffer = vec![0; 9000];
    for (number, incoming) in world.incoming.iter().enumerate() {
        // NAT would settle a clash with an earlier flow by a random port.
        if !world.policy.is_empty() {
            flush_conntrack();
        }
        let (wire, mac) = &wires[incoming.link];
        wire.send(&packet(number, incoming, *mac));
        wire.settle();
        let result = socket.try_recv(&mut buffer).map_err(|error| error.kind());
        let is_intact = result.is_ok_and(|(len, _)| buffer[..len] == payload(number, incoming.len));
        lines.push(format!("{incoming:?}: {result:?} {is_intact}"));
        let Ok((_, peer)) = result else { continue };
        datagrams.received += 1;
        // NAT must translate an answer back.
        if !world.policy.is_empty() {
            let answer = Outgoing { to: Some(peer), len: 2, source: None, ttl: None, class: None };
            let result = socket.send(b"ok", &answer).map_err(errno);
            if result.is_ok() {
                datagrams.sent += 1;
            }
            let seen = seen_on(wires, &mut Vec::new());
            lines.push(format!("answer to {incoming:?}: {result:?} {seen}"));
        }
    }
    Transcript { lines, datagrams }
}

/// Makes the near end the host that `world` describes, and gives its second link.
fn set_up_host(world: &World, rig: &Rig) -> VethPair {
    let second =
        VethPair::builder().ipv4(false).ipv6(true).mtu(world.mtu).unfinished_checksums(false);
    let second = second.near_end(rig.near.namespace(), "near1").build().unwrap();
    ip(&rig.near, "address flush dev near1 scope global");
    ip(&rig.near, "neighbour flush dev near1 nud permanent");
    for far in [&rig.far, second.far()] {
        // It is to answer nothing, and its own addresses would collide in duplicate detection.
        ip(far, "address flush dev far0");
        sysctl(far, "ipv6/conf/far0/disable_ipv6", "1");
    }
    // With this on, a connected kernel socket skips `rp_filter` once one packet has passed.
    sysctl(&rig.near, "ipv4/udp_early_demux", "0");
    // An address stays tentative for the whole test.
    sysctl(&rig.near, "ipv6/conf/near0/accept_dad", "1");
    sysctl(&rig.near, "ipv6/conf/near0/dad_transmits", "600");
    for command in &world.commands {
        ip(&rig.near, command);
    }
    for (address, mac) in
        [("198.18.0.2", 2), ("2001:2::2", 2), ("198.18.0.3", 3), ("2001:2::3", 6), ("fe80::3", 8)]
    {
        // Last, since a change of the link's address flushes them.
        rig.near.set_neighbour(address.parse().unwrap(), [2, 0, 0, 0, 3, mac]).unwrap();
    }
    for (name, value) in &world.sysctls {
        sysctl(&rig.near, name, value);
    }
    if !world.policy.is_empty() {
        try_script(rig.near.namespace(), &format!("set +e; {}; true", world.policy.join("; ")))
            .unwrap();
    }
    second
}

/// Asserts that the twins behave alike. It gives how many datagrams came and went: in all, and through our
/// socket's kernel socket.
fn compare(seed: u64, world: &World, rig: &Rig) -> (DatagramCounts, DatagramCounts) {
    let second = set_up_host(world, rig);
    let mac = |link: &Link| link.device().unwrap().mac().unwrap();
    let wires = [
        (Wire::new(&rig.far, [198, 18, 0, 1]), mac(&rig.near)),
        (Wire::new(second.far(), [198, 19, 0, 1]), mac(second.near())),
    ];

    let theirs = UdpSocket::bind(world.address).map(|socket| exercise(world, &socket, &wires));
    // Another test's child process can hold a copy of that socket for a moment.
    wait_until("the port is free", || {
        let table =
            |name| std::fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap();
        // The first line has the headings.
        table("udp").lines().count() == 1 && table("udp6").lines().count() == 1
    });
    if !world.policy.is_empty() {
        flush_conntrack();
    }
    unhide_tags(&rig.near);
    unhide_tags(second.near());
    let builder = BlockingUdpSocket::builder("near0").also_on("near1").frames_per_queue(512);
    let native = if world.is_native { Want::Preferred } else { Want::Never };
    let ours = builder.native(native).bind(world.address);
    let (Ok(expected), Ok(socket)) = (&theirs, &ours) else {
        let errno = |error: io::Error| error.raw_os_error();
        assert_eq!(ours.err().map(errno), theirs.err().map(errno));
        return Default::default();
    };
    let transcript = exercise(world, socket, &wires);
    for (ours, theirs) in transcript.lines.iter().zip(&expected.lines) {
        assert!(
            ours == theirs,
            "seed {seed}\n  ours: {ours}\nkernel: {theirs}\n{}",
            world.settings()
        );
    }
    let counts = socket.statistics().unwrap();
    let via_kernel = DatagramCounts { received: counts.rx_via_kernel, sent: counts.tx_via_kernel };
    (expected.datagrams, via_kernel)
}

/// Compares the twins in each world. At least one in `share` of the datagrams must take the fast path.
fn compare_in(make_world: fn(u64) -> World, share: u64) {
    let seeds = match std::env::var("XSKIT_WORLDS") {
        Ok(range) => {
            let (first, end) = range.split_once("..").unwrap();
            first.parse().unwrap()..end.parse().unwrap()
        }
        Err(_) => 0..u64::from(scaled(60).max(8)),
    };
    // `Wire::settle` needs a single core.
    let mut core = CpuSet::new();
    core.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &core).unwrap();
    let mut total = DatagramCounts::default();
    let mut slow = DatagramCounts::default();
    for seed in seeds {
        let world = make_world(seed);
        let veth = VethPair::builder().ipv6(true).mtu(world.mtu).unfinished_checksums(false);
        Rig::with_veth(veth, Mode::Generic, |rig| {
            let (all, via_kernel) = compare(seed, &world, rig);
            total += all;
            slow += via_kernel;
        });
    }
    for (all, via_kernel) in [(total.received, slow.received), (total.sent, slow.sent)] {
        let fast = all - via_kernel;
        assert!(share * fast >= all, "only {fast} of {all} took the fast path");
    }
}

#[test]
fn generated_hosts_and_sockets_behave_as_with_the_kernels_own() {
    compare_in(World::new, 3);
}

#[test]
fn generated_firewalls_and_ipsec_policies_hold_as_for_the_kernels_own() {
    super::policy::with_programs(&["nft"], |_| compare_in(World::with_policy, 6));
}
