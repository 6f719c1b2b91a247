//! Counters that another thread reads, their metrics, and events.

use std::process::Command;

use nix::sys::signal::Signal;
use xskit::executor::Executor;
use xskit::packet::udp;
use xskit::{Action, Counters, Filter, Match, SocketOptions, Want};

use super::*;
use crate::examples::assert_echoes;
use crate::rig::{HEADERS, datagram, kernel_socket, numbered};

fn bytes_of(count: u32) -> u64 {
    (0..count).map(|number| numbered(number).len() as u64).sum()
}

#[test]
fn a_ports_counters_are_read_while_the_executor_has_it_and_outlast_it() {
    with_queues(2, |rig| {
        let filter = Filter::udp_port(PORT).rule(Match::destination_ports([9]), Action::Drop);
        // veth has no zero-copy mode, so preferring it gives the counters a fallback to show.
        let options = SocketOptions::new().rx_ring(64).zero_copy(Want::Preferred);
        let port = rig.port(filter).options(options).open().unwrap();
        let counters = port.counters();
        let client = rig.client();
        let twice: Counters =
            [port.counters(), port.sockets()[0].info().counters()].into_iter().collect();
        client.send_to(&[], (rig.near.ipv4(), 9)).unwrap();
        for _ in 0..70 {
            client.send(&[0; 18]).unwrap();
        }
        wait_until("the ring has overflowed", || counters.read().drops.total() == 7);

        let executor = Executor::new();
        let handle = executor.handle();
        let running = thread::spawn(|| {
            executor.run(port, |_| {
                |batch, socket| {
                    batch.retain_mut(|packet| udp::reflect(packet).is_ok());
                    socket.send_all(batch)
                }
            })
        });
        wait_until("those are answered", || counters.read().tx_packets == 64);
        assert_echoes(rig, 50);
        handle.stop();
        running.join().unwrap().unwrap();
        rig.await_no_program();

        let counts = counters.read();
        let bytes = 64 * 60 + 50 * HEADERS as u64 + bytes_of(50);
        assert_eq!(
            [counts.rx_packets, counts.rx_bytes, counts.tx_packets, counts.tx_bytes],
            [114, bytes, 114, bytes]
        );
        assert_eq!((counts.drops.rx_ring_full, counts.drops.filtered), (6, 1));
        assert!(
            (1..=51).contains(&counts.wakeups) && (51..=114).contains(&counts.kicks),
            "{counts:?}"
        );
        assert!(
            counters.fallbacks().iter().any(|fallback| fallback.kind() == FallbackKind::ZeroCopy)
        );
        assert_eq!(twice.read(), counts);
    });
}

#[test]
fn the_example_serves_prometheus_and_logs_the_mode_the_link_and_fallbacks() {
    with_queues(1, |rig| {
        let Some(first) = udp_server(rig, PORT + 1, &[], Mode::Native) else { return };
        let mut example = Example::spawn("prometheus", ["near0", &PORT.to_string()]).unwrap();
        let mut await_event = |words: [&str; 2]| {
            let line = std::iter::repeat_with(|| example.next_message())
                .find(|line| line.contains(words[0]))
                .unwrap();
            assert!(line.contains(words[1]) && line.contains("interface=\"near0\""), "{line}");
        };
        await_event(["event=\"fallback\"", "no fast path"]);
        assert_echoes(rig, 3);
        first.signal(Signal::SIGTERM);
        await_event(["event=\"mode\"", "native mode"]);
        await_event(["event=\"fallback\"", "no zero-copy: "]);
        await_event(["event=\"fallback_ended\"", "fast path"]);
        rig.far.set_up(false).unwrap();
        await_event(["event=\"link_down\"", "no carrier"]);
        rig.far.set_up(true).unwrap();
        await_event(["event=\"link_up\"", "is up"]);
        rig.restore_link();
        assert_echoes(rig, 10);
        let mut bad = rig.inbound(b"bad");
        bad[HEADERS] ^= 1;
        rig.inject(&[bad]);

        let expected = [
            "xskit_packets_total{interface=\"near0\",direction=\"tx\"} 13\n".to_owned(),
            format!(
                "xskit_bytes_total{{interface=\"near0\",direction=\"rx\"}} {}\n",
                bytes_of(3) + bytes_of(10)
            ),
            "xskit_via_kernel_total{interface=\"near0\",direction=\"rx\"} 3\n".to_owned(),
            "xskit_drops_total{interface=\"near0\",cause=\"bad_checksum\"} 1\n".to_owned(),
        ];
        wait_until("the metrics have it all", || {
            let url = format!("http://127.0.0.1:{PORT}/metrics");
            let page = Command::new("curl")
                .args(["--silent", "--noproxy", "*", &url])
                .output()
                .unwrap()
                .stdout;
            thread::sleep(std::time::Duration::from_millis(100));
            expected.iter().all(|line| String::from_utf8_lossy(&page).contains(line))
        });
    });
}

#[test]
fn both_ends_of_a_take_over_tell_of_it_and_the_counters_cover_both_paths() {
    crate::rig::in_own_process(|| {
        let log = tempfile::NamedTempFile::new().unwrap();
        tracing_subscriber::fmt()
            .with_ansi(false)
            .with_writer(Arc::new(log.reopen().unwrap()))
            .init();
        with_queues(1, |rig| {
            let old = Echo::start(&builder(rig));
            let counters = old.socket.counters();
            let local = kernel_socket(&rig.near, any(0));
            assert_echoes(rig, 5);
            local
                .send_to(b"local", ("::1", PORT))
                .or_else(|_| local.send_to(b"local", ("127.0.0.1", PORT)))
                .unwrap();
            assert_eq!(datagram(&local), b"local");
            drop(builder(rig).bind(any(PORT)).unwrap());
            let _new = Echo::start(&builder(rig));
            old.await_end();
            let counts = counters.read();
            assert_eq!(
                [counts.rx_packets, counts.rx_via_kernel, counts.tx_bytes],
                [6, 1, bytes_of(5) + 5]
            );
            assert!(counts.wakeups > 0 && counts.kicks >= 5, "{counts:?}");
        });
        let log = std::fs::read_to_string(log.path()).unwrap();
        for event in ["handing_over", "take_over_failed", "took_over", "replaced"] {
            assert!(log.contains(&format!("event=\"{event}\"")), "{log}");
        }
    });
}

#[test]
fn a_drop_during_a_take_over_counts_in_one_process() {
    with_queues(1, |rig| {
        let old = builder(rig).bind(any(PORT)).unwrap();
        socket2::SockRef::from(&old).set_recv_buffer_size(4096).unwrap();
        let new = builder(rig).bind(any(PORT)).unwrap();
        let local = kernel_socket(&rig.near, (rig.near.ipv4(), 0).into());
        wait_until("the kernel socket overflows", || {
            local.send_to(&[0; 1000], (rig.near.ipv4(), PORT)).unwrap();
            new.statistics().unwrap().drops.kernel_socket > 0
        });
        assert_eq!(old.statistics().unwrap().drops.kernel_socket, 0);

        // The take-over fails, and so its drops are the old process's after all.
        drop(new);
        wait_until("they are counted", || old.statistics().unwrap().drops.kernel_socket > 0);
    });
}
