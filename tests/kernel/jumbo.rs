//! Packets that span several frames.

use std::net::IpAddr;
use std::process::Command;

use xskit::executor::Executor;
use xskit::net::BlockingUdpSocket;
use xskit::testing::VethPair;
use xskit::umem::MultiBuffer;
use xskit::{Batch, ErrorKind, Filter, Mode, Port, PortBuilder, Umem};

use crate::rig::{HEADERS, PATIENCE, PORT, Rig, kernel_socket, skip, wait_until};
use crate::startup::assert_fails;

in_driver_modes!(the_mode_is_reported_and_small_packets_pass);

const MTU: u32 = 9000;

fn open(builder: PortBuilder) -> Option<Port<xskit::socket::Duplex, MultiBuffer>> {
    match builder.multi_buffer().open() {
        Err(error) if error.reason() == "this kernel has no multi-buffer sockets" => {
            skip(error.reason());
            None
        }
        port => Some(port.unwrap()),
    }
}

/// From one byte to the most that the MTU allows.
fn payload(number: usize) -> Vec<u8> {
    let len = [8972, 1, 5000, 1750, 1751, 3798, 3799, 8972][number % 8];
    (0..len).map(|index| (index * 7 + index / 251 + number) as u8).collect()
}

fn whole<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    pieces.flatten().copied().collect()
}

/// Rewrites the headers in the first piece, and leaves the payload where it lies.
fn answer(headers_for: impl Fn(&[u8]) -> Vec<u8>, batch: &mut Batch<MultiBuffer>) {
    let replies: Vec<_> =
        batch.packets().map(|pieces| headers_for(&whole(pieces)[HEADERS..])).collect();
    for (mut pieces, reply) in batch.packets_mut().zip(replies) {
        pieces.next().unwrap()[..HEADERS].copy_from_slice(&reply[..HEADERS]);
    }
}

fn assert_echoed(client: &std::net::UdpSocket, number: usize) {
    let mut buffer = [0; MTU as usize];
    let len = client.recv(&mut buffer).unwrap();
    assert!(buffer[..len] == payload(number), "packet {number}");
}

#[test]
fn jumbo_packets_cross_batch_and_ring_boundaries_whole() {
    for (mode, frame_size) in
        [(Mode::Native, 2048), (Mode::Native, 4096), (Mode::Generic, 2048), (Mode::Generic, 4096)]
    {
        Rig::with_veth(VethPair::builder().mtu(MTU), mode, |rig| {
            let builder =
                rig.port(Filter::udp_port(PORT)).options(rig.options().rx_ring(64).tx_ring(8));
            let Some(mut port) = open(builder.umem(rig.umem().frames(256).frame_size(frame_size)))
            else {
                return;
            };
            let socket = &mut port.sockets_mut()[0];
            let client = rig.client();
            let umem = socket.umem();
            let mut batch = socket.batch(7);
            let mut moved = socket.batch(11);
            let at_rest = umem.census();
            for first in (0..350).step_by(7) {
                for number in first..first + 7 {
                    client.send(&payload(number)).unwrap();
                }
                let mut received = 0;
                while received < 7 {
                    let count = socket.recv_timeout(&mut batch, PATIENCE).unwrap();
                    assert_eq!(moved.append(&mut batch).unwrap(), count.max(1));
                    answer(|payload| rig.outbound(payload), &mut moved);
                    socket.send_all(&mut moved).unwrap();
                    received += count;
                }
                for number in first..first + 7 {
                    assert_echoed(&client, number);
                }
            }
            wait_until("every frame is back", || {
                // Receiving is what reaps and refills.
                let received = socket.try_recv(&mut batch).unwrap();
                received == 0 && umem.census() == at_rest
            });
            assert_eq!(socket.info().counters().read().drops.tx_invalid, 0);
        });
    }
}

#[test]
fn too_many_pieces_are_refused_on_both_sides_and_nothing_is_lost() {
    Rig::with_veth(VethPair::builder().mtu(MTU), Mode::Native, |rig| {
        let Some(mut port) = open(rig.port(Filter::udp_port(PORT))) else { return };
        let socket = &mut port.sockets_mut()[0];
        let client = rig.client();
        let mut batch = socket.batch(64);
        assert_eq!(socket.info().max_tx_pieces(), 18);
        for packet in [rig.outbound(&payload(0)), vec![0; 18 * 3840 + 1], rig.outbound(&payload(2))]
        {
            batch.push(&packet).unwrap();
        }
        assert_fails(socket.send_all(&mut batch), ErrorKind::InvalidLength, &["max_tx_pieces"]);
        batch.retain_mut(|pieces| pieces.len() <= 18);
        socket.send_all(&mut batch).unwrap();
        assert_echoed(&client, 0);
        assert_echoed(&client, 2);

        client.send(&payload(0)).unwrap();
        assert_fails(
            socket.recv_timeout(&mut socket.batch(2), PATIENCE),
            ErrorKind::BatchFull,
            &["pieces"],
        );
        assert_eq!(socket.recv(&mut batch).unwrap(), 1);
        assert!(whole(batch.packets().flatten())[HEADERS..] == payload(0));
    });
}

#[test]
fn the_executor_and_tokio_carry_jumbo_packets() {
    Rig::with_veth(VethPair::builder().mtu(MTU), Mode::Native, |rig| {
        let client = rig.client();
        let loaded = || {
            let port = open(rig.port(Filter::udp_port(PORT)))?;
            for number in 0..8 {
                client.send(&payload(number)).unwrap();
            }
            wait_until("all 14 pieces have come", || port.sockets()[0].info().occupancy().rx == 14);
            Some(port)
        };
        let near = rig.near.endpoint(PORT);
        let far = rig.far.endpoint(PORT);
        let headers = |payload: &[u8]| xskit::packet::udp::build(near, far, payload).unwrap();
        let Some(port) = loaded() else { return };
        let executor = Executor::new().drain(PATIENCE);
        executor.handle().stop();
        let counters = port.counters();
        let result = executor.run(port, |_| {
            |batch, socket| {
                answer(headers, batch);
                socket.send_all(batch)
            }
        });
        result.unwrap();
        assert_eq!(counters.read().rx_packets, 8);
        for number in 0..8 {
            assert_echoed(&client, number);
        }

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let socket = loaded().unwrap().into_iter().next().unwrap();
            let mut socket = xskit::tokio::AsyncSocket::new(socket).unwrap();
            let mut batch = socket.batch(64);
            assert_eq!(socket.recv(&mut batch).await.unwrap(), 8);
            answer(headers, &mut batch);
            socket.send_all(&mut batch).await.unwrap();
        });
        for number in 0..8 {
            assert_echoed(&client, number);
        }
    });
}

#[test]
fn the_tool_sends_jumbo_packets() {
    Rig::with_veth(VethPair::builder().mtu(MTU), Mode::Native, |rig| {
        let builder = Port::builder(rig.far.name(), Filter::all()).umem(rig.umem());
        let Some(mut far) = rig.far.namespace().run(|| open(builder)).unwrap() else { return };
        let mut tool = Command::new(env!("CARGO_BIN_EXE_xskit"));
        tool.args("txpush -i near0 --size 9018 --count 100 --flows 2".split(' '));
        assert!(String::from_utf8_lossy(&tool.output().unwrap().stderr).contains("--multi-buffer"));
        assert!(tool.arg("--multi-buffer").output().unwrap().status.success());
        let socket = &mut far.sockets_mut()[0];
        wait_until("all have come", || socket.info().occupancy().rx == 300);
        let mut batch = socket.batch(512);
        assert_eq!(socket.recv(&mut batch).unwrap(), 100);
        for (pieces, port) in batch.packets().zip([9, 10].into_iter().cycle()) {
            let packet = whole(pieces);
            let source = xskit::packet::udp::parse(&packet).unwrap().source;
            assert_eq!((packet.len(), source.address.port()), (9014, port));
        }
    });
}

#[test]
fn the_program_and_the_socket_must_agree() {
    Rig::with(Mode::Native, |rig| {
        let program =
            xskit::Program::builder(Filter::none()).multi_buffer(true).attach("near0").unwrap();
        let (_fill, rx) = rig.binding().rx(&rig.umem().build().unwrap()).unwrap();
        assert_fails(program.register(&rx), ErrorKind::InvalidInput, &["multi_buffer"]);
    });
}

/// No emulated NIC has multi-buffer in zero-copy mode, and the kernel would fall back silently.
fn the_mode_is_reported_and_small_packets_pass(rig: &Rig) {
    let builder = Port::builder(rig.near.name(), Filter::udp_port(PORT)).queues([0]);
    let Some(mut port) = open(builder.umem(Umem::builder().frames(2048))) else { return };
    assert_eq!(port.mode(), Mode::Native);
    let is_veth = rig.mode != Mode::ZeroCopy;
    let lack = if is_veth { "no zero-copy mode" } else { "no multi-buffer in zero-copy" };
    assert!(port.fallbacks()[0].reason().contains(lack), "{:?}", port.fallbacks());
    let socket = &mut port.sockets_mut()[0];
    let client = rig.client();
    let mut batch = socket.batch(8);
    client.send(&[5; 100]).unwrap();
    assert_eq!(socket.recv_timeout(&mut batch, PATIENCE).unwrap(), 1);
    answer(|payload| rig.outbound(payload), &mut batch);
    socket.send_all(&mut batch).unwrap();
    assert_eq!(crate::rig::datagram(&client), [5; 100]);
}

#[test]
fn only_open_senders_count_against_the_completion_ring() {
    Rig::with(Mode::Native, |rig| {
        let umem = rig.umem().build_multi_buffer().unwrap();
        // Room for three senders of 18 pieces.
        let options = rig.options().tx_ring(64).comp_ring(64);
        let (fill, comp, _rx, _tx) = match rig.binding().options(options.clone()).rx_tx(&umem) {
            Err(error) if error.kind() == ErrorKind::Unsupported => return skip(error.reason()),
            queues => queues.unwrap(),
        };
        let _receivers = [(); 3].map(|()| fill.join_rx(&options).unwrap());
        for _ in 0..3 {
            let _senders = [(); 2].map(|()| comp.join_tx(&options).unwrap());
            assert_fails(comp.join_tx(&options), ErrorKind::InvalidInput, &["72 completion slots"]);
        }
    });
}

/// The kernel goes back to the start of a packet if the device is busy, and reads those slots again.
#[test]
fn slots_of_a_packet_that_is_half_taken_are_not_reused() {
    Rig::with_veth(VethPair::builder().mtu(MTU), Mode::Native, |rig| {
        let umem = rig.umem().build_multi_buffer().unwrap();
        let client = rig.client();
        let binding = rig.binding().options(rig.options().tx_ring(16).comp_ring(8));
        let (mut comp, mut tx) = match binding.tx(&umem) {
            Err(error) if error.kind() == ErrorKind::Unsupported => return skip(error.reason()),
            queues => queues.unwrap(),
        };
        let mut batch = umem.batch(30);
        // Three pieces each.
        for number in 0..10 {
            batch.push(&rig.outbound(&payload(8 * number))).unwrap();
        }
        assert_eq!(tx.send(&mut batch).unwrap(), 5);
        // The completion ring has room for two packets, and two pieces of the third.
        tx.kick().unwrap();
        let sent = tx.send(&mut batch).unwrap();
        assert!(sent <= 2, "{sent} packets went in, with {:?}", tx.info().occupancy());
        wait_until("all have completed", || {
            tx.send(&mut batch).unwrap();
            tx.kick().unwrap();
            comp.reap().unwrap();
            umem.census().pool == umem.frames()
        });
        for number in 0..10 {
            assert_echoed(&client, 8 * number);
        }
    });
}

/// With a ring for each, Linux 6.6 to 6.16 would complete the half-taken packet's first piece.
#[test]
fn joined_senders_get_back_only_the_frames_of_packets_that_have_left() {
    Rig::with_veth(VethPair::builder().mtu(MTU), Mode::Native, |rig| {
        let umem = rig.umem().frames(64).build_multi_buffer().unwrap();
        let client = rig.client();
        let options = rig.options().tx_ring(64).comp_ring(32);
        let (mut comp, mut first) = match rig.binding().options(options).tx(&umem) {
            Err(error) if error.kind() == ErrorKind::Unsupported => return skip(error.reason()),
            queues => queues.unwrap(),
        };
        let mut second = comp.join_tx(&rig.options().tx_ring(8)).unwrap();
        let mut batch = umem.batch(64);
        let mut frames_of = Vec::new();
        let frame = |piece: &[u8]| piece.as_ptr().addr() / 4096;
        // Ten packets of three pieces, and two pieces of the next, fill the completion ring.
        for (tx, numbers) in [(&mut first, 0..11), (&mut second, 11..12)] {
            for number in numbers {
                batch.push(&rig.outbound(&[number; 8000])).unwrap();
            }
            frames_of.extend(batch.packets().map(|pieces| pieces.map(frame).collect::<Vec<_>>()));
            tx.send(&mut batch).unwrap();
            tx.kick().unwrap();
            comp.reap().unwrap();
            assert!(batch.is_empty());
        }

        rig.assert_ping_works();
        client.set_nonblocking(true).unwrap();
        let mut number = [0];
        let mut arrived = Vec::new();
        while client.recv(&mut number).is_ok() {
            arrived.push(usize::from(number[0]));
        }
        assert!(arrived.contains(&11), "{arrived:?}");
        comp.reap().unwrap();
        while batch.push(&[0; 60]).is_ok() {}
        let free: Vec<_> = batch.packets().flatten().map(frame).collect();
        for (number, frames) in frames_of.iter().enumerate() {
            let has_left = arrived.contains(&number);
            assert!(frames.iter().all(|frame| free.contains(frame) == has_left), "{number}");
        }
    });
}

/// veth splits a packet of over 3520 bytes, though a frame takes 3840.
#[test]
fn a_udp_socket_gets_the_datagrams_that_the_driver_splits() {
    Rig::with_veth(VethPair::builder().mtu(MTU).ipv6(true), Mode::Native, |rig| {
        crate::rig::unhide_tags(&rig.near);
        let socket = BlockingUdpSocket::builder("near0").bind(([0; 8], PORT).into()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        // `Port` says whether the kernel can put a split packet together for a socket.
        let far_port = || Port::builder("far0", Filter::none()).multi_buffer().open_senders();
        let joins_pieces = rig.far.namespace().run(far_port).unwrap().is_ok();
        let client = kernel_socket(&rig.far, ([0; 8], 0).into());
        let mut buffer = [0; 4096];
        for (to, headers) in [(IpAddr::from(rig.near.ipv4()), 42), (rig.near.ipv6().into(), 62)] {
            for packet_len in [3520, 3521, 3840] {
                let before = socket.statistics().unwrap().rx_via_kernel;
                let sent = &payload(0)[..packet_len - headers];
                client.send_to(sent, (to, PORT)).unwrap();
                let len = socket.recv(&mut buffer).unwrap();
                assert_eq!(&buffer[..len], sent);
                let is_fast = socket.statistics().unwrap().rx_via_kernel == before;
                assert!(is_fast || (packet_len > 3520 && !joins_pieces), "{packet_len} bytes");
            }
        }
    });
}
