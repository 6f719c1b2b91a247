//! One UMEM under several sockets: on one queue, across queues, and across devices.

use std::collections::{BTreeSet, HashMap};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use xskit::executor::Executor;
use xskit::packet::udp;
use xskit::testing::{Link, VethPair};
use xskit::{Binding, ErrorKind, Filter, Mode, Port, Socket, Umem};

use crate::examples::Example;
use crate::rig::{
    PATIENCE, PORT, Rig, datagram, kernel_socket, numbered, payload, scaled, wait_until,
};
use crate::startup::assert_fails;
use crate::wakeups::round_trip;

in_every_mode!(
    flows_spread_over_the_sockets_of_one_queue,
    joined_sockets_echo_under_the_executor,
    tx_queues_share_one_completion_queue,
    joined_senders_on_two_threads_send_each_packet_once,
    a_second_device_shares_or_registers_again,
    a_closed_sibling_leaves_the_fill_ring_whole,
);

/// A client at the far end, whose source port makes it a flow of its own.
fn flow(rig: &Rig, port: u16) -> std::net::UdpSocket {
    let client = kernel_socket(&rig.far, (rig.far.ipv4(), port).into());
    client.connect((rig.near.ipv4(), PORT)).unwrap();
    client
}

fn send_on_flows(rig: &Rig, count: u16) {
    for source in 2000..2000 + count {
        flow(rig, source).send(&[0; 18]).unwrap();
    }
}

fn unread_packets(sockets: &[Socket]) -> usize {
    sockets.iter().map(|socket| socket.info().occupancy().rx).sum()
}

fn flows_spread_over_the_sockets_of_one_queue(rig: &Rig) {
    let mut port =
        rig.port(Filter::udp_port(PORT)).queues([0]).sockets_per_queue(3).open().unwrap();
    let umem = port.sockets()[0].umem();
    let at_rest = umem.census();
    let mut batch = umem.batch(64);
    let mut socket_of_flow = HashMap::new();
    // Far more packets than there are frames.
    for _ in 0..100 {
        send_on_flows(rig, 30);
        let mut received = 0;
        wait_until("all have come", || {
            for (index, socket) in port.sockets_mut().iter_mut().enumerate() {
                received += socket.try_recv(&mut batch).unwrap();
                for packet in &batch {
                    let source = udp::parse(packet).unwrap().source;
                    let first_socket = *socket_of_flow.entry(source).or_insert(index);
                    assert_eq!(first_socket, index);
                }
                socket.recycle(&mut batch).unwrap();
            }
            received == 30
        });
    }
    let used: BTreeSet<_> = socket_of_flow.values().collect();
    assert_eq!(used.len(), 3, "{socket_of_flow:?}");
    assert_eq!(umem.census(), at_rest);

    // The first socket may go first, and no socket's unread packets are lost.
    send_on_flows(rig, 30);
    wait_until("all have come", || unread_packets(port.sockets()) == 30);
    drop(port);
    assert_eq!(umem.census().pool, umem.frames());
}

fn joined_sockets_echo_under_the_executor(rig: &Rig) {
    let port = rig.port(Filter::udp_port(PORT)).queues([0]).sockets_per_queue(4).open().unwrap();
    let executor = Executor::new();
    let handle = executor.handle();
    let server = std::thread::spawn(|| {
        executor.run(port, |_| {
            |batch, socket| {
                batch.retain_mut(|packet| udp::reflect(packet).is_ok());
                socket.send_all(batch)
            }
        })
    });
    let clients: Vec<_> = (3000..3040).map(|source| flow(rig, source)).collect();
    for number in 0..scaled(200) {
        for client in &clients {
            client.send(&numbered(number)).unwrap();
        }
        for client in &clients {
            assert_eq!(datagram(client), numbered(number));
        }
    }
    handle.stop();
    server.join().unwrap().unwrap();
}

fn tx_queues_share_one_completion_queue(rig: &Rig) {
    let umem = rig.umem().build().unwrap();
    let client = rig.client();
    let _program = rig.program(Filter::none());
    let (mut comp, first) = rig.binding().tx(&umem).unwrap();
    rig.await_carrier();
    let at_rest = umem.census();
    let mut queues = vec![comp.join_tx(&rig.options().tx_ring(4)).unwrap(), first];
    assert_eq!(queues[0].info().is_zero_copy(), rig.mode == Mode::ZeroCopy);
    let mut batch = umem.batch(1);
    for number in 0..200 {
        // The socket that was bound first stays open for the one that joined it.
        if number == 100 {
            queues.pop();
        }
        let index = number as usize % queues.len();
        batch.push(&rig.outbound(&numbered(number))).unwrap();
        assert_eq!(queues[index].send(&mut batch).unwrap(), 1);
        assert_eq!(umem.census().kernel, at_rest.kernel + 1);
        queues[index].kick().unwrap();
        assert_eq!(datagram(&client), numbered(number));
        wait_until("it completes", || comp.reap().unwrap() == 1);
        assert_eq!(umem.census(), at_rest);
    }
}

fn joined_senders_on_two_threads_send_each_packet_once(rig: &Rig) {
    const BURST: u32 = 50;
    let mut first = rig.socket();
    let client = rig.client();
    let mut second = first.join(&rig.options()).unwrap();
    let umem = first.umem();
    let at_rest = umem.census();
    for _ in 0..scaled(100) {
        std::thread::scope(|scope| {
            for (socket, from) in [(&mut first, 0), (&mut second, BURST)] {
                let packets: Vec<_> =
                    (from..from + BURST).map(|number| rig.outbound(&numbered(number))).collect();
                scope.spawn(move || {
                    for packet in &packets {
                        socket.send_one(packet).unwrap();
                    }
                });
            }
        });
        let arrived: BTreeSet<_> = (0..2 * BURST).map(|_| datagram(&client)).collect();
        assert_eq!(arrived, (0..2 * BURST).map(numbered).collect());
    }
    wait_until("all have completed", || first.try_flush().is_ok() && umem.census() == at_rest);
}

/// The far end of the rig serves as the second device, first in the same mode and then in copy mode.
fn a_second_device_shares_or_registers_again(rig: &Rig) {
    let other_settings = rig.options().zero_copy(xskit::Want::Never).need_wakeup(false);
    for (options, shares) in [(rig.options(), true), (other_settings, false)] {
        let umem = rig.umem().frames(8192).build().unwrap();
        let mut near =
            rig.port(Filter::udp_port(PORT)).queues([0]).shared_umem(&umem).open().unwrap();
        let far = Port::builder(rig.far.name(), Filter::udp_port(PORT))
            .queues([0])
            .options(options)
            .shared_umem(&umem);
        let mut far = rig.far.namespace().run(|| far.open()).unwrap().unwrap();
        rig.await_carrier();
        let near = &mut near.sockets_mut()[0];
        let far = &mut far.sockets_mut()[0];
        assert!(!near.info().shares_registration());
        assert_eq!(far.info().shares_registration(), shares);

        let mut batch = umem.batch(1);
        far.send_one(&rig.inbound(&numbered(3))).unwrap();
        assert_eq!(near.recv_timeout(&mut batch, PATIENCE).unwrap(), 1);
        // A frame that one device received goes out of the other, and so arrives again.
        far.send_all(&mut batch).unwrap();
        assert_eq!(payload(near), numbered(3));
    }
}

#[test]
fn queues_of_one_device_share_and_a_taken_one_is_still_busy() {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
        let umem = rig.umem().frames(8192).build().unwrap();
        let mut port = rig.port(Filter::udp_port(PORT)).shared_umem(&umem).open().unwrap();
        assert!(port.sockets()[1].info().shares_registration());
        assert_fails(rig.binding().tx(&umem), ErrorKind::Busy, &["queue 0"]);

        let mut batch = umem.batch(1);
        let mut crossed = [0; 2];
        for source in 2000..2040 {
            let client = flow(rig, source);
            let mut queue = 0;
            client.send(b"across").unwrap();
            wait_until("it comes", || {
                queue = 1 - queue;
                port.sockets_mut()[queue].try_recv(&mut batch).unwrap() == 1
            });
            batch.retain_mut(|packet| udp::reflect(packet).is_ok());
            // The answer leaves on the other queue.
            port.sockets_mut()[1 - queue].send_all(&mut batch).unwrap();
            assert_eq!(datagram(&client), b"across");
            crossed[queue] += 1;
        }
        assert!(!crossed.contains(&0));
    });
}

/// Two hosts, with `left0` and `right0` between them in the current namespace.
pub fn with_two_links(test: impl FnOnce(&Link, &Link)) {
    Rig::with(Mode::Native, |rig| {
        let pair = |name, far_host| {
            let builder = VethPair::builder().near_end(rig.near.namespace(), name).ipv4(false);
            let far = builder.far_host(far_host).build().unwrap().far().clone();
            far.add_address(far.ipv4().into()).unwrap();
            far
        };
        test(&pair("left0", 11), &pair("right0", 12));
    });
}

/// More packets one way than the UMEM has frames, then the other way.
fn assert_bridged(left: &Link, right: &Link, count: u32) {
    for (from, to) in [(left, right), (right, left)] {
        let server = kernel_socket(to, (to.ipv4(), PORT).into());
        let umem = Umem::builder().frames(256).build().unwrap();
        let bound =
            from.namespace().run(|| Binding::new(from.name(), 0).tx(&umem)).unwrap().unwrap();
        let mut sender = Socket::sender(bound).unwrap();
        for first in (0..count).step_by(100) {
            let packet = |number: u32| {
                udp::build(from.endpoint(PORT), to.endpoint(PORT), &number.to_be_bytes()).unwrap()
            };
            for number in first..first + 100 {
                sender.send_one(&packet(number)).unwrap();
            }
            for number in first..first + 100 {
                assert_eq!(datagram(&server), number.to_be_bytes());
            }
        }
    }
}

#[test]
fn the_bridge_example_survives_one_way_traffic() {
    with_two_links(|left, right| {
        let Some(mut bridge) = Example::spawn("bridge", ["left0", "right0"]) else { return };
        assert!(bridge.next_message().starts_with("bridging"));
        assert_bridged(left, right, 17_000);
        crate::commands::assert_kernels_talk(left, right, 1000);
    });
}

#[test]
fn the_tool_forwards_between_two_ports() {
    with_two_links(|left, right| {
        for option in ["--copy", "--multi-buffer"] {
            let mut command = Command::new(env!("CARGO_BIN_EXE_xskit"));
            command
                .args("l2fwd -i left0 --to right0 --json --count 1000 --duration 60".split(' '))
                .arg(option);
            let mut tool = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            let mut messages =
                BufReader::new(tool.stderr.take().unwrap()).lines().map(Result::unwrap);
            let ready =
                |line: &String| line.starts_with("xskit:") || line.starts_with("l2fwd on right0");
            let line = messages.find(ready).unwrap();
            if line.contains("this kernel has no multi-buffer") {
                assert!(!tool.wait().unwrap().success());
                continue;
            }
            assert_bridged(left, right, 500);
            let summary: serde_json::Value =
                serde_json::from_slice(&tool.wait_with_output().unwrap().stdout).unwrap();
            assert_eq!(summary["packets"], 1000);
        }
    });
}

#[test]
fn the_priority_example_lets_urgent_answers_overtake() {
    use nix::sys::signal::Signal;
    Rig::with(Mode::Native, |rig| {
        let Some(example) = Example::start("priority", rig) else { return };
        let client = rig.client();
        round_trip(&client, b"awake");
        let mut urgent = rig.inbound(b"urgent");
        // The DSCP of expedited forwarding, in the IPv4 header.
        urgent[15] = 46 << 2;
        xskit::packet::ip::Editor::new(&mut urgent).unwrap().write_checksums();
        let mut packets = vec![rig.inbound(b"bulk.."); 200];
        packets.push(urgent);
        example.signal(Signal::SIGSTOP);
        rig.inject(&packets);
        example.signal(Signal::SIGCONT);
        assert_eq!(datagram(&client), b"urgent");
        for _ in 0..200 {
            assert_eq!(datagram(&client), b"bulk..");
        }
    });
}

fn a_closed_sibling_leaves_the_fill_ring_whole(rig: &Rig) {
    let port = rig.port(Filter::all()).queues([0]).sockets_per_queue(2).open().unwrap();
    let mut sockets: Vec<_> = port.into_iter().collect();
    let umem = sockets[0].umem();
    let mut batch = sockets[0].batch(5);
    let at_rest = umem.census();
    send_on_flows(rig, 60);
    wait_until("all have come", || unread_packets(&sockets) == 60);
    // It closes with packets both read and unread.
    assert_eq!(sockets[1].try_recv(&mut batch).unwrap(), 5);
    sockets.truncate(1);
    wait_until("the survivor has made up for it", || {
        batch.clear();
        sockets[0].try_recv(&mut batch).unwrap() == 0 && umem.census() == at_rest
    });
}

#[test]
fn a_siblings_full_ring_does_not_block_sending() {
    Rig::with(Mode::Native, |rig| {
        let options = rig.options().tx_ring(8);
        let client = rig.client();
        let mut idle = rig.socket_with(rig.umem(), options.clone());
        let mut active = idle.join(&options).unwrap();
        let mut batch = idle.batch(8);
        rig.near.set_up(false).unwrap();
        batch.alloc(8, 60).unwrap();
        assert_eq!(idle.try_send(&mut batch).unwrap(), 8);
        rig.near.set_up(true).unwrap();
        batch.push(&rig.outbound(b"through")).unwrap();
        assert!(active.send_all_timeout(&mut batch, PATIENCE).unwrap());
        assert!(active.flush_timeout(PATIENCE).unwrap());
        assert_eq!(datagram(&client), b"through");
    });
}

/// A receive announces another that would reap, but here none follows, and the sibling is idle.
#[test]
fn a_joined_sender_reaps_when_the_completion_ring_is_full() {
    Rig::with(Mode::Native, |rig| {
        let mut socket = rig.socket_with(rig.umem(), rig.options().comp_ring(8));
        let _sibling = socket.join(&rig.options()).unwrap();
        let client = rig.client();
        client.send(&numbered(0)).unwrap();
        socket.recv_one().unwrap();

        let mut batch = socket.batch(1);
        for number in 0..20 {
            batch.push(&rig.outbound(&numbered(number))).unwrap();
            assert!(socket.send_all_timeout(&mut batch, crate::rig::PATIENCE).unwrap(), "{number}");
            assert_eq!(datagram(&client), numbered(number));
        }
    });
}
