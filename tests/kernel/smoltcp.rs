//! smoltcp on a port, with the kernel's stack as its peer.

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs, iter};

use etherparse::PacketBuilder;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use smoltcp::iface::{Config, Interface, SocketSet};
use smoltcp::phy::{Device, RxToken, TxToken};
use smoltcp::socket::{tcp, udp};
use smoltcp::time::{self, Instant};
use smoltcp::wire::{IpCidr, UdpPacket};
use xskit::net::smoltcp::PortDevice;
use xskit::testing::VethPair;
use xskit::{ErrorKind, Filter, Mode};

use crate::allocation::allocations_in;
use crate::examples::Example;
use crate::rig::{
    HEADERS, PATIENCE, PORT, Rig, datagram, kernel_socket, numbered, scaled, wait_until,
};

/// On the rig's network, and of neither kernel.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 77);
const NOW: Instant = Instant::ZERO;
const A_MOMENT: Option<time::Duration> = Some(time::Duration::from_millis(5));

in_every_mode!(
    echoes_without_allocating,
    corrupt_segments_are_refused,
    an_empty_pool_holds_packets_back,
    a_full_ring_loses_nothing,
);

fn stack(rig: &Rig) -> (PortDevice, Interface) {
    let filter = format!("dst host {ADDRESS}").parse().unwrap();
    let mut device = PortDevice::new(rig.port(filter).open().unwrap()).unwrap();
    let mut stack = Interface::new(Config::new(device.mac().into()), &mut device, Instant::now());
    stack.update_ip_addrs(|all| all.extend([IpCidr::new(ADDRESS.into(), 24)]));
    (device, stack)
}

/// Says whether there was a token.
fn send(device: &mut PortDevice, packet: &[u8]) -> bool {
    let write = |frame: &mut [u8]| frame.copy_from_slice(packet);
    device.transmit(NOW).map(|token| token.consume(packet.len(), write)).is_some()
}

fn receive(device: &mut PortDevice) -> Vec<u8> {
    let mut packet = None;
    wait_until("the device has a packet", || {
        device.wait(A_MOMENT).unwrap();
        packet = device.receive(NOW).map(|(token, _)| token.consume(<[u8]>::to_vec));
        packet.is_some()
    });
    packet.unwrap()
}

fn is_readable(device: &PortDevice) -> bool {
    poll(&mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO).unwrap() == 1
}

#[test]
fn a_poll_ends_though_packets_wait_and_the_next_gets_them() {
    Rig::with(Mode::Native, |rig| {
        let port = rig.port(Filter::udp_port(PORT)).umem(rig.umem().frames(4096)).open().unwrap();
        let mut device = PortDevice::new(port).unwrap();
        let client = rig.client();
        for count in 1..=600 {
            client.send(b"flood").unwrap();
            wait_until("it waits", || device.sockets()[0].info().occupancy().rx == count);
        }
        let mut poll = || {
            device.wait(A_MOMENT).unwrap();
            iter::from_fn(|| device.receive(NOW).map(drop)).count()
        };
        assert_eq!([poll(), poll()], [512, 88]);
    });
}

#[test]
fn curl_downloads_100_mb_intact_over_three_queues() {
    Rig::with_veth(VethPair::builder().queues(3), Mode::Native, |rig| {
        let mut body = vec![0; scaled(100_000_000) as usize];
        fastrand::Rng::with_seed(1).fill(&mut body);
        let file = env::temp_dir().join(format!("xskit-download-{}", process::id()));
        fs::write(&file, &body).unwrap();
        let arguments = [rig.near.name(), &format!("{ADDRESS}/24"), file.to_str().unwrap()];
        let mut example = Example::spawn("http_server", arguments);
        let message = example.as_mut().map(Example::next_message);
        fs::remove_file(&file).unwrap();
        let Some(message) = message else { return };
        assert!(message.starts_with("serving"), "{message}");

        let mut curl = Command::new("curl");
        curl.args(["--disable", "--noproxy", "*", "--fail", "-sS", "--max-time", "300"]);
        curl.arg(format!("http://{ADDRESS}/"));
        let output = rig.far.namespace().run(|| curl.output()).unwrap().expect("curl is installed");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert!(output.stdout == body, "the {} bytes differ from the file", output.stdout.len());
    });
}

fn echoes_without_allocating(rig: &Rig) {
    let (mut device, mut stack) = stack(rig);
    let buffer = || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY; 4], vec![0; 8192]);
    let mut sockets = SocketSet::new(Vec::new());
    let handle = sockets.add(udp::Socket::new(buffer(), buffer()));
    sockets.get_mut::<udp::Socket>(handle).bind(PORT).unwrap();
    let mut buffer = [0; 1024];
    for number in 0..100 {
        // A new flow each time, for a NIC that spreads them.
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        client.set_nonblocking(true).unwrap();
        client.send_to(&numbered(number), (ADDRESS, PORT)).unwrap();
        let allocations = allocations_in(|| {
            wait_until("the echo comes", || {
                stack.poll(Instant::now(), &mut device, &mut sockets);
                let socket = sockets.get_mut::<udp::Socket>(handle);
                if let Ok((len, peer)) = socket.recv_slice(&mut buffer) {
                    socket.send_slice(&buffer[..len], peer).unwrap();
                }
                device.wait(Some(time::Duration::ZERO)).unwrap();
                client.peek(&mut [0]).is_ok()
            });
        });
        assert_eq!((datagram(&client), allocations), (numbered(number), 0));
    }
}

#[test]
fn every_queue_is_read_and_wakes_the_descriptor() {
    Rig::with_veth(VethPair::builder().queues(3), Mode::Native, |rig| {
        let mut device = PortDevice::new(rig.port(Filter::udp_port(PORT)).open().unwrap()).unwrap();
        let mut used = [false; 3];
        for number in 0..100 {
            assert!(!device.prepare_to_sleep().unwrap().is_zero() && !is_readable(&device));
            let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
            client.send_to(&numbered(number), (rig.near.ipv4(), PORT)).unwrap();
            wait_until("the descriptor is readable", || is_readable(&device));
            for (used, socket) in used.iter_mut().zip(device.sockets()) {
                *used |= socket.info().occupancy().rx > 0;
            }
            assert_eq!(receive(&mut device)[HEADERS..], numbered(number));
        }
        assert_eq!(used, [true; 3]);
    });
}

fn corrupt_segments_are_refused(rig: &Rig) {
    let (mut device, mut stack) = stack(rig);
    let mut sockets = SocketSet::new(Vec::new());
    let buffer = || tcp::SocketBuffer::new(vec![0; 1024]);
    let handle = sockets.add(tcp::Socket::new(buffer(), buffer()));
    sockets.get_mut::<tcp::Socket>(handle).listen(80).unwrap();

    let mut syns = [1000, 1001, 1002].map(|port| {
        let mut packet = Vec::new();
        let ip = PacketBuilder::ethernet2(rig.far.mac(), rig.near.mac()).ipv4(
            rig.far.ipv4().octets(),
            ADDRESS.octets(),
            64,
        );
        ip.tcp(port, 80, 1, 1024).syn().write(&mut packet, &[]).unwrap();
        packet
    });
    // A bit of the sequence number, and one of the checksum.
    syns[0][38] ^= 1;
    syns[1][50] ^= 1;
    rig.inject(&syns);

    let mut peer = None;
    wait_until("a SYN is accepted", || {
        device.wait(A_MOMENT).unwrap();
        stack.poll_ingress_single(Instant::now(), &mut device, &mut sockets);
        peer = sockets.get::<tcp::Socket>(handle).remote_endpoint();
        peer.is_some()
    });
    assert_eq!(peer.unwrap().port, 1002);
}

/// Checks that a datagram of the far end's kernel reaches smoltcp with its whole checksum.
pub fn assert_finishes_checksums(rig: &Rig, port: xskit::Port) {
    let mut device = PortDevice::new(port).unwrap();
    rig.client().send(b"odd").unwrap();
    let packet = receive(&mut device);
    let datagram = UdpPacket::new_checked(&packet[34..]).unwrap();
    assert_ne!(datagram.checksum(), 0);
    assert!(datagram.verify_checksum(&rig.far.ipv4().into(), &rig.near.ipv4().into()));
}

#[test]
fn unfinished_checksums_are_finished_over_ipv6() {
    Rig::with_veth(VethPair::builder().ipv6(true), Mode::Native, |rig| {
        let mut device = PortDevice::new([rig.socket()]).unwrap();
        let near = rig.near.ipv6();
        let far = rig.far.ipv6();
        kernel_socket(&rig.far, (far, 0).into()).send_to(b"odd", (near, PORT)).unwrap();
        let packet = receive(&mut device);
        let datagram = UdpPacket::new_checked(&packet[54..]).unwrap();
        assert!(datagram.checksum() != 0 && datagram.verify_checksum(&far.into(), &near.into()));
    });
}

fn an_empty_pool_holds_packets_back(rig: &Rig) {
    let mut device = PortDevice::new([rig.socket()]).unwrap();
    let client = rig.client();
    let umem = device.sockets()[0].umem();
    let mut hoard = umem.batch(umem.frames());
    hoard.alloc_unzeroed(umem.frames(), 60).unwrap();

    client.send(&numbered(1)).unwrap();
    wait_until("the packet is here", || is_readable(&device));
    assert!(device.receive(NOW).is_none() && device.transmit(NOW).is_none());
    device.wait(None).unwrap();

    drop(hoard);
    assert_eq!(receive(&mut device)[HEADERS..], numbered(1));
    drop(device);
    assert_eq!(umem.census().user, 0);
}

fn a_full_ring_loses_nothing(rig: &Rig) {
    let socket = rig.socket_with(rig.umem(), rig.options().tx_ring(4));
    let mut device = PortDevice::new([socket]).unwrap();
    let client = rig.client();
    for number in 0..300 {
        wait_until("there is a token", || send(&mut device, &rig.outbound(&numbered(number))));
    }
    assert!(device.flush_timeout(PATIENCE).unwrap());
    for number in 0..300 {
        assert_eq!(datagram(&client), numbered(number));
    }
}

#[test]
fn packets_outlast_a_link_that_is_down() {
    Rig::with(Mode::Native, |rig| {
        let socket = rig.socket_with(rig.umem(), rig.options().tx_ring(4));
        let mut device = PortDevice::new([socket]).unwrap();
        let packet = rig.outbound(&numbered(1));
        let client = rig.client();
        rig.near.set_up(false).unwrap();
        let taken = (0..1000).take_while(|_| send(&mut device, &packet)).count();
        assert!((1..1000).contains(&taken), "{taken}");
        assert!(!device.flush_timeout(Duration::from_millis(5)).unwrap());

        rig.restore_link();
        client.set_nonblocking(true).unwrap();
        let mut arrived = 0;
        wait_until("waiting has sent them all", || {
            device.wait(A_MOMENT).unwrap();
            arrived += iter::from_fn(|| client.recv(&mut [0]).ok()).count();
            arrived == taken
        });
    });
}

#[test]
fn an_oversize_packet_is_reported_once_and_dropping_sends_the_rest() {
    Rig::with(Mode::Native, |rig| {
        let mut device = PortDevice::new([rig.socket()]).unwrap();
        let client = rig.client();
        assert_eq!(device.capabilities().max_transmission_unit, 1514);
        assert!(send(&mut device, &[0; 9000]));
        assert_eq!(device.wait(None).unwrap_err().kind(), ErrorKind::InvalidLength);
        device.prepare_to_sleep().unwrap();
        assert!(send(&mut device, &rig.outbound(&numbered(1))));
        drop(device);
        assert_eq!(datagram(&client), numbered(1));
    });
}

#[test]
fn a_deleted_device_is_reported() {
    Rig::with(Mode::Native, |rig| {
        let mut device = PortDevice::new([rig.socket()]).unwrap();
        let packet = rig.outbound(b"x");
        let umem = device.sockets()[0].umem();
        rig.near.delete().unwrap();
        assert_eq!(device.wait(None).unwrap_err().kind(), ErrorKind::DeviceGone);
        for _ in 0..200 {
            send(&mut device, &packet);
            assert!(device.receive(NOW).is_none());
        }
        assert_eq!(device.prepare_to_sleep().unwrap_err().kind(), ErrorKind::DeviceGone);
        assert_eq!(device.flush_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::DeviceGone);
        drop(device);
        assert_eq!(umem.census().user, 0);
    });
}

#[test]
fn it_needs_the_sockets_of_one_interface() {
    Rig::with(Mode::Native, |rig| {
        let open = || xskit::Port::builder(rig.far.name(), Filter::none()).umem(rig.umem()).open();
        let far = rig.far.namespace().run(open).unwrap().unwrap();
        for sockets in [Vec::new(), iter::once(rig.socket()).chain(far).collect()] {
            assert_eq!(PortDevice::new(sockets).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    });
}
