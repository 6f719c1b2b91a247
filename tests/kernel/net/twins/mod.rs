//! The same host, options, calls and packets on a kernel socket and on ours must give the same bytes on
//! the wire, the same datagrams and the same errors. `XSKIT_WORLDS=FIRST..END` chooses other seeds.

mod policy;
mod wire;
mod world;

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};

use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};
use nix::unistd::Pid;
use wire::{Random, Wire};
use world::{Incoming, Outgoing, Twist, World};
use xskit::net::{BlockingUdpSocket, Departure, Ecn};
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::VethPair;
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
        let (ttl, class) = (how.ttl.map(i32::from), how.class.map(i32::from));
        let (v4, v6) = (&mut None, &mut None);
        let source = how.source.map(|source| match source {
            IpAddr::V4(own) => {
                let own = libc::in_addr { s_addr: u32::from_ne_bytes(own.octets()) };
                ControlMessage::Ipv4PacketInfo(v4.insert(libc::in_pktinfo {
                    ipi_ifindex: 0,
                    ipi_spec_dst: own,
                    ipi_addr: own,
                }))
            }
            IpAddr::V6(own) => {
                let ipi6_addr = libc::in6_addr { s6_addr: own.octets() };
                ControlMessage::Ipv6PacketInfo(
                    v6.insert(libc::in6_pktinfo { ipi6_addr, ipi6_ifindex: 0 }),
                )
            }
        });
        let (ttl, class) = match to.ip().to_canonical().is_ipv4() {
            true => (
                ttl.as_ref().map(ControlMessage::Ipv4Ttl),
                how.class.as_ref().map(ControlMessage::Ipv4Tos),
            ),
            false => (
                ttl.as_ref().map(ControlMessage::Ipv6HopLimit),
                class.as_ref().map(ControlMessage::Ipv6TClass),
            ),
        };
        let (controls, to): (Vec<_>, _) =
            ([source, ttl, class].into_iter().flatten().collect(), SockaddrStorage::from(to));
        Ok(sendmsg(
            self.as_raw_fd(),
            &[IoSlice::new(payload)],
            &controls,
            MsgFlags::empty(),
            Some(&to),
        )?)
    }

    fn try_recv(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.set_nonblocking(true).and_then(|()| self.recv_from(buffer))
    }
}

impl Twin for BlockingUdpSocket {
    fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.connect(peer)
    }

    fn send(&self, payload: &[u8], how: &Outgoing) -> io::Result<usize> {
        let Some(to) = how.to else { return self.send(payload) };
        let departure = how.source.into_iter().fold(Departure::to(to), Departure::source);
        let departure = how.ttl.into_iter().fold(departure, Departure::ttl);
        let marked = |departure: Departure, class| departure.dscp(class >> 2).ecn(Ecn::Ect0);
        self.send_with(payload, how.class.into_iter().fold(departure, marked))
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

fn packet(number: usize, it: &Incoming, mac: [u8; 6]) -> Vec<u8> {
    let to =
        Endpoint { mac: if it.twist == Twist::OtherMac { [2; 6] } else { mac }, address: it.to };
    let mut packet =
        udp::build(Endpoint { mac: [4; 6], address: it.from }, to, &payload(number, it.len))
            .unwrap();
    let end = packet.len() - it.len;
    match it.twist {
        Twist::Vlan(id) => drop(packet.splice(12..12, [0x81, 0, 0, id])),
        Twist::NoChecksum => packet[end - 2..end].fill(0),
        Twist::BadChecksum => packet[end] ^= 0x80,
        Twist::Padded if it.len < 1000 => packet.extend([9; 30]),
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

/// All that can be seen of a socket, a line for each step. Also how many datagrams came and went.
fn story(
    world: &World,
    socket: &impl Twin,
    wires: &[(Wire, [u8; 6]); 2],
) -> (Vec<String>, [u64; 2]) {
    let (mut lines, mut random, mut counts) = (Vec::new(), Vec::new(), [0; 2]);
    let errno = |error: io::Error| error.raw_os_error();
    lines.extend(world.options.iter().map(|&it| format!("{it:?}: {:?}", set_option(socket, it))));
    let connected = world.peer.map(|peer| socket.connect(peer).map_err(errno));
    lines.push(format!("connect: {connected:?}"));
    // With no peer, the error of `send` is of another kind by design.
    let can_go = |how: &&Outgoing| how.to.is_some() || connected == Some(Ok(()));
    for (number, how) in world.outgoing.iter().filter(can_go).enumerate() {
        let result = socket.send(&payload(number, how.len), how).map_err(errno);
        counts[1] += u64::from(result.is_ok());
        lines.push(format!("{how:?}: {result:?} {}", seen_on(wires, &mut random)));
    }
    let has_ids = random.iter().any(|it| matches!(it, Random::Id(1..)));
    let has_labels = random.iter().any(|it| matches!(it, Random::Label(1..)));
    let is_ranged = world.sysctls.iter().any(|it| it.0.ends_with("state_ranges"));
    let has_low_labels =
        is_ranged && random.iter().any(|it| matches!(it, Random::Label(1..0x8_0000)));
    lines.push(format!("ids {has_ids}, labels {has_labels}, low labels {has_low_labels}"));
    let mut buffer = vec![0; 9000];
    for (number, it) in world.incoming.iter().enumerate() {
        // NAT would settle a clash with an earlier flow by a random port.
        if !world.policy.is_empty() {
            flush_conntrack();
        }
        let (wire, mac) = &wires[it.link];
        wire.send(&packet(number, it, *mac));
        wire.settle();
        let result = socket.try_recv(&mut buffer).map_err(|error| error.kind());
        counts[0] += u64::from(result.is_ok());
        let is_intact = result.is_ok_and(|(len, _)| buffer[..len] == payload(number, it.len));
        lines.push(format!("{it:?}: {result:?} {is_intact}"));
        // NAT must translate an answer back.
        if let (Ok((_, peer)), false) = (result, world.policy.is_empty()) {
            let answer = Outgoing { to: Some(peer), len: 2, source: None, ttl: None, class: None };
            let result = socket.send(b"ok", &answer).map_err(errno);
            counts[1] += u64::from(result.is_ok());
            lines.push(format!("answer to {it:?}: {result:?} {}", seen_on(wires, &mut Vec::new())));
        }
    }
    (lines, counts)
}

/// Gives how many datagrams came and went: in all, and through our socket's kernel socket.
fn compare(seed: u64, world: &World, rig: &Rig) -> [[u64; 2]; 2] {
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
    world.commands.iter().for_each(|command| ip(&rig.near, command));
    for (address, mac) in
        [("198.18.0.2", 2), ("2001:2::2", 2), ("198.18.0.3", 3), ("2001:2::3", 6), ("fe80::3", 8)]
    {
        // Last, since a change of the link's address flushes them.
        rig.near.set_neighbour(address.parse().unwrap(), [2, 0, 0, 0, 3, mac]).unwrap();
    }
    world.sysctls.iter().for_each(|(name, value)| sysctl(&rig.near, name, value));
    if !world.policy.is_empty() {
        try_script(rig.near.namespace(), &format!("set +e; {}; true", world.policy.join("; ")))
            .unwrap();
    }
    let wires =
        [(&rig.far, &rig.near, [198, 18, 0, 1]), (second.far(), second.near(), [198, 19, 0, 1])]
            .map(|(far, near, own)| (Wire::new(far, own), near.device().unwrap().mac().unwrap()));

    let theirs = UdpSocket::bind(world.address).map(|socket| story(world, &socket, &wires));
    // Another test's child process can hold a copy of that socket for a moment.
    wait_until("the port is free", || {
        let table =
            |name| std::fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap();
        ["udp", "udp6"].map(table).iter().all(|it| it.lines().count() == 1)
    });
    if !world.policy.is_empty() {
        flush_conntrack();
    }
    unhide_tags(&rig.near);
    unhide_tags(second.near());
    let builder = BlockingUdpSocket::builder("near0").also_on("near1").frames_per_queue(512);
    let ours = builder
        .native(if world.is_native { Want::Preferred } else { Want::Never })
        .bind(world.address);
    let (Ok((expected, counts)), Ok(socket)) = (&theirs, &ours) else {
        assert_eq!(
            ours.err().map(|it| it.raw_os_error()),
            theirs.err().map(|it| it.raw_os_error())
        );
        return [[0; 2]; 2];
    };
    let World { mtu, is_native, commands, policy, sysctls, address, options, peer, .. } = world;
    let settings = (
        mtu,
        is_native,
        &commands[world::BASE.lines().count()..],
        policy,
        sysctls,
        address,
        options,
        peer,
    );
    for (ours, theirs) in story(world, socket, &wires).0.iter().zip(expected) {
        assert!(ours == theirs, "seed {seed}\n  ours: {ours}\nkernel: {theirs}\n{settings:?}");
    }
    let statistics = socket.statistics().unwrap();
    [*counts, [statistics.received_via_kernel, statistics.sent_via_kernel]]
}

/// Compares the twins in each world. At least one in `share` of the datagrams must take the fast path.
fn compare_in(make_world: fn(u64) -> World, share: u64) {
    let seeds = std::env::var("XSKIT_WORLDS").map_or(0..u64::from(scaled(60).max(8)), |range| {
        let (first, end) = range.split_once("..").unwrap();
        first.parse().unwrap()..end.parse().unwrap()
    });
    let mut core = CpuSet::new();
    core.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &core).unwrap();
    let mut totals = Vec::new();
    for seed in seeds {
        let world = make_world(seed);
        let veth = VethPair::builder().ipv6(true).mtu(world.mtu).unfinished_checksums(false);
        Rig::with_veth(veth, Mode::Generic, |rig| totals.push(compare(seed, &world, rig)));
    }
    for direction in 0..2 {
        let [all, slow] = [0, 1].map(|at| totals.iter().map(|it| it[at][direction]).sum::<u64>());
        assert!(share * (all - slow) >= all, "only {} of {all} took the fast path", all - slow);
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
