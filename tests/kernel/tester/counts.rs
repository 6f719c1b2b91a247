//! Every packet is counted as what became of it.

use std::net::UdpSocket;
use std::thread;
use std::time::Duration;

use xskit::testing::Link;
use xskit::{Filter, Mode, Port, Socket, SocketOptions, Umem};

use super::{Bed, counts, start, through_device};
use crate::rig::{PATIENCE, Rig, kernel_socket, wait_until};

in_every_mode!(an_echo_gives_every_packet_back);

/// A device in this process. Its ring holds all the packets of a test.
struct Forwarder {
    input: Socket,
    output: Socket,
}

impl Forwarder {
    fn open(bed: &Bed) -> Self {
        let _inside = bed.device.enter().unwrap();
        let open =
            |builder: xskit::PortBuilder| builder.open().unwrap().into_iter().next().unwrap();
        let deep =
            Port::builder("in0", Filter::all()).options(SocketOptions::new().rx_ring(32_768));
        Self {
            input: open(deep.umem(Umem::builder().frames(49_152).frame_size(2048))),
            output: open(Port::builder("out0", Filter::none())),
        }
    }

    fn take(&mut self, count: usize) -> Vec<Vec<u8>> {
        let mut next = || self.input.recv_one_timeout(PATIENCE).unwrap().unwrap().to_vec();
        (0..count).map(|_| next()).collect()
    }

    fn give(&mut self, packets: &[Vec<u8>]) {
        for packet in packets {
            self.output.send_one(packet).unwrap();
        }
    }
}

#[test]
fn a_bridge_that_drops_every_hundredth_packet() {
    Bed::bridged(2, |bed| {
        bed.drop_every(100);
        for flags in
            ["", "--pps 20k --size imix --vlan 5-9", "--cores 0,0 --src [2001:db8::/112]:1-9"]
        {
            // Fewer packets than the tester's ring holds, so that no stall of this machine can matter.
            let result = through_device(&format!("--count 10000 --timeout 0.3 {flags}"));
            assert_eq!(counts(&result), [10_000, 9900, 100, 0, 0], "{flags}");
        }
    });
}

#[test]
fn a_forwarder_that_swaps_repeats_delays_and_damages() {
    const DELAY: Duration = Duration::from_millis(300);
    Bed::with(1, |bed| {
        let mut forwarder = Forwarder::open(bed);
        let mut tool = start("--tx tx0 --rx rx0 --json --count 1000 --timeout 3");
        let mut packets = forwarder.take(1000);
        for first in (10..1000).step_by(100) {
            packets.swap(first, first + 1);
        }
        packets[700][50] ^= 1;
        let late = packets.remove(500);
        packets.remove(300);
        for index in [900, 850, 50] {
            packets.insert(index + 20, packets[index].clone());
        }
        forwarder.give(&packets);
        thread::sleep(DELAY);
        forwarder.give(&[late.clone(), late]);

        let result = tool.summary();
        assert_eq!(counts(&result), [1000, 998, 2, 4, 11]);
        assert_eq!(result["damaged"], 1);
        let [p50, p99, max] =
            ["p50", "p99", "max"].map(|name| result["latency_us"][name].as_f64().unwrap());
        assert!(
            0.0 < p50 && p50 <= p99 && p99 <= max && max >= DELAY.as_micros() as f64,
            "{result}"
        );
    });
}

#[test]
fn the_testers_own_link_going_down_ends_the_run() {
    for name in ["tx0", "rx0"] {
        Bed::bridged(1, |bed| {
            let rx = Link::existing(bed.tester.clone(), "rx0").unwrap();
            let mut tool = start("--tx tx0 --rx rx0 --pps 1k --count 1000000");
            wait_until("packets come", || rx.received_packets().unwrap() > 50);
            bed.on_tester(&format!("ip link set {name} down"));
            assert!(tool.ends(1, &[&format!("{name} is down")]).is_empty());
        });
    }
}

#[test]
fn what_the_tester_drops_is_not_the_devices_loss() {
    Bed::with(1, |bed| {
        let mut forwarder = Forwarder::open(bed);
        let mut tool = start("--tx tx0 --rx rx0 --json --count 20000 --timeout 3");
        let packets = forwarder.take(20_000);
        tool.while_stopped(|| forwarder.give(&packets[7..]));

        let result = tool.summary();
        let [sent, received, lost, ..] = counts(&result);
        let dropped = result["tester_dropped"].as_u64().unwrap();
        assert_eq!([sent, lost, received + dropped], [20_000, 7, 19_993]);
        assert!(dropped > 0 && result["tester_limited"] == true, "{result}");
    });
}

/// A veth refuses what is over its other end's MTU.
#[test]
fn what_the_interface_refuses_is_not_sent() {
    Bed::bridged(1, |bed| {
        bed.device_link("in0").set_mtu(500).unwrap();
        // 4096 packets are one round of the mix.
        let result = through_device("--size 64,1000 --count 4096");
        assert_eq!(counts(&result), [2048, 2048, 0, 0, 0]);
        assert!(result["refused"] == 2048 && result["tester_limited"] == true, "{result}");

        start("--tx tx0 --rx rx0 --size 1000 --count 9").ends(1, &["tx0 refused every packet"]);
    });
}

#[test]
fn a_rate_that_the_tester_cannot_reach_is_its_own_limit() {
    Bed::bridged(1, |_| {
        let text = start("--tx tx0 --rx rx0 --pps 1000M --count 1000").ends(0, &[]);
        let text = String::from_utf8(text).unwrap();
        assert!(text.contains("The tester was the limit: it sent only"), "{text}");
        assert!(text.contains("\nreceived        1,000\nlost            0\n"), "{text}");
    });
}

#[test]
fn each_core_sends_on_a_queue_of_its_own() {
    Bed::with(3, |bed| {
        let port = bed.device.run(|| Port::builder("in0", Filter::all()).open()).unwrap().unwrap();
        let mut tool = start("--tx tx0 --rx rx0 --json --cores 0,0,0,0 --count 1000 --timeout 0.1");
        let output = tool.ends(0, &["only 3 of the 4 cores", "no packet reached rx0"]);
        assert_eq!(counts(&serde_json::from_slice(&output).unwrap()), [1000, 0, 1000, 0, 0]);
        let waiting = port.sockets().iter().map(|socket| socket.info().occupancy().rx);
        let mut waiting: Vec<_> = waiting.collect();
        waiting.sort_unstable();
        assert_eq!(waiting, [333, 333, 334]);
    });
}

#[test]
fn ctrl_c_ends_a_run_with_its_counts() {
    Bed::bridged(1, |bed| {
        let rx = Link::existing(bed.tester.clone(), "rx0").unwrap();
        let mut tool = start("--tx tx0 --rx rx0 --json --pps 1k --duration 60");
        wait_until("packets come", || rx.received_packets().unwrap() > 50);
        tool.interrupt();
        let [sent, received, lost, ..] = counts(&tool.summary());
        assert!(sent > 0 && sent < 60_000 && received == sent && lost == 0);
    });
}

/// Answers datagrams until an empty one comes.
fn echo(socket: &UdpSocket) {
    let mut buffer = [0; 2048];
    while let (len @ 1.., peer) = socket.recv_from(&mut buffer).unwrap() {
        socket.send_to(&buffer[..len], peer).unwrap();
    }
}

/// The kernel checks each checksum on the way, also of packets in frames that have held an answer.
fn an_echo_gives_every_packet_back(rig: &Rig) {
    let address = (rig.far.ipv4(), 7).into();
    let socket = kernel_socket(&rig.far, address);
    let server = thread::spawn(move || echo(&socket));
    let mode = match rig.mode {
        Mode::Generic => "--mode generic",
        Mode::Native => "--mode native --copy",
        _ => "--zero-copy",
    };
    let flags = format!("--tx near0 {mode} --dst {}:7 --size imix --json", rig.far.ipv4());
    let mut tool = start(&format!("{flags} --count 300 --pps 300 --timeout 20"));
    assert_eq!(counts(&tool.summary())[..4], [300, 300, 0, 0]);
    assert!(tool.messages.contains(&format!("{} mode", rig.mode)), "{}", tool.messages);
    rig.restore_link();
    kernel_socket(&rig.near, (rig.near.ipv4(), 0).into()).send_to(&[], address).unwrap();
    server.join().unwrap();
}
