//! Benches on veth. What they measure is a speed, so these tests check only what they run.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use nix::sched::sched_getaffinity;
use nix::unistd::Pid;
use tempfile::tempdir;
use xskit::testing::Traffic;
use xskit::testing::bench::Bench;
use xskit::{Filter, Mode, Port};

use crate::quick_criterion::quick_criterion;
use crate::rig::Rig;

#[test]
fn a_handler_gets_the_traffic_and_the_thread_gets_its_cores_back() {
    Rig::with(Mode::Native, |_| {
        let directory = tempdir().unwrap();
        let cores = || sched_getaffinity(Pid::from_raw(0)).unwrap();
        let before = cores();
        let builder = Traffic::builder().imix().vlans(1..=3).packets(36);
        let traffic = builder.build().unwrap();
        let mut seen = HashSet::new();
        let bench = Bench::on_veth().traffic(&traffic);
        let counts = bench.run(&mut quick_criterion(directory.path()), "back", |batch, socket| {
            seen.extend(batch.iter().map(<[u8]>::to_vec));
            socket.send_all(batch)
        });
        let counts = counts.unwrap();
        assert_eq!(seen, traffic.packets().collect());
        assert_eq!(counts.tx_packets, counts.rx_packets);
        assert_eq!(counts.drops.total(), 0, "{counts:?}");
        assert_eq!(cores(), before);
    });
}

#[test]
fn a_handler_that_stalls_is_sent_no_more_than_its_ring_holds() {
    Rig::with(Mode::Native, |_| {
        let directory = tempdir().unwrap();
        let mut criterion = quick_criterion(directory.path());
        let mut has_stalled = false;
        let counts = Bench::on_veth().run(&mut criterion, "stall", |_, _| {
            if !has_stalled {
                thread::sleep(Duration::from_millis(500));
                has_stalled = true;
            }
            Ok(())
        });
        let counts = counts.unwrap();
        assert!(counts.rx_packets > 0 && counts.drops.total() == 0, "{counts:?}");
    });
}

#[test]
fn a_senders_packets_leave() {
    Rig::with(Mode::Native, |_| {
        let directory = tempdir().unwrap();
        let mut criterion = quick_criterion(directory.path());
        let counts = Bench::on_veth().run_sender(&mut criterion, "push", |batch, socket| {
            socket.alloc_unzeroed(batch, 64, 60)?;
            socket.send_all(batch)
        });
        let counts = counts.unwrap();
        assert!(counts.tx_packets > 0 && counts.drops.total() == 0, "{counts:?}");
    });
}

#[test]
fn a_server_may_leave_some_of_the_traffic_to_the_kernel() {
    Rig::with(Mode::Native, |_| {
        let directory = tempdir().unwrap();
        let traffic = Traffic::builder().destination_ports(1..=2).build().unwrap();
        let bench = Bench::on_veth().traffic(&traffic);
        let counts = bench.run_server(&mut quick_criterion(directory.path()), "half", |server| {
            let port = Port::builder(server.interface(), Filter::udp_port(2)).open()?;
            server.ready(port.counters());
            Ok(server.executor().run(port, |_| |_, _| Ok(()))?)
        });
        assert!(counts.unwrap().rx_packets > 0);
    });
}

#[cfg(feature = "net")]
#[test]
fn a_udp_server_can_answer_any_client_on_its_fast_path() {
    use xskit::net::UdpSocket;

    Rig::with(Mode::Native, |_| {
        let directory = tempdir().unwrap();
        let clients = Traffic::builder().sources([10, 0, 0, 1]..=[10, 0, 0, 99]);
        for builder in [clients, Traffic::builder(), Traffic::builder().ipv6()] {
            let bench = Bench::on_veth().traffic(&builder.build().unwrap());
            let counts =
                bench.run_server(&mut quick_criterion(directory.path()), "echo", |server| {
                    let echo = async {
                        let socket = UdpSocket::bind(server.interface(), server.address()).await?;
                        server.ready(socket.counters());
                        let mut buffer = [0; 100];
                        loop {
                            let (len, peer) = socket.recv_from(&mut buffer).await?;
                            socket.send_to(&buffer[..len], peer).await?;
                        }
                    };
                    let runtime =
                        tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                    runtime.block_on(async {
                        tokio::select! {
                            failed = echo => failed,
                            () = server.stopped() => Ok(()),
                        }
                    })
                });
            let counts = counts.unwrap();
            assert!(counts.tx_packets + 1 >= counts.rx_packets, "{counts:?}");
            assert!(
                counts.tx_via_kernel + counts.rx_via_kernel < counts.rx_packets / 2,
                "{counts:?}"
            );
        }
    });
}

#[test]
fn a_servers_failure_ends_the_bench_with_its_message() {
    Rig::with(Mode::Native, |_| {
        let directory = tempdir().unwrap();
        let before_ready = catch_unwind(AssertUnwindSafe(|| {
            let mut criterion = quick_criterion(directory.path());
            Bench::on_veth().run_server(&mut criterion, "early", |_| Err("no zone".into()))
        }));
        let under_load = catch_unwind(AssertUnwindSafe(|| {
            let mut criterion = quick_criterion(directory.path());
            Bench::on_veth().run(&mut criterion, "late", |_, _| Err(xskit::Error::other("no zone")))
        }));
        for result in [before_ready, under_load] {
            let message = result.unwrap_err().downcast::<String>().unwrap();
            assert!(message.contains("no zone"), "{message}");
        }
    });
}
