//! Benches on in-memory rings. What they measure is a speed, so these tests check only what they run.

use std::panic::{AssertUnwindSafe, catch_unwind};

use criterion::Throughput;
use criterion::measurement::ValueFormatter;
use tempfile::tempdir;
use xskit::testing::bench::{Bench, CoreTime};
use xskit::testing::{Profile, Traffic};

use crate::quick_criterion::quick_criterion;

fn all_benches() -> impl Iterator<Item = Bench> {
    Profile::ALL.iter().map(Bench::on_profile).chain([Bench::in_memory()])
}

#[test]
fn a_handler_gets_the_traffic_in_order_and_may_block_in_sending_on_any_driver() {
    let directory = tempdir().unwrap();
    let traffic =
        Traffic::builder().sizes([64, 300]).source_ports(1..=7).packets(100).build().unwrap();
    let packets: Vec<_> = traffic.packets().collect();
    for bench in all_benches() {
        let mut expected = packets.iter().cycle();
        let mut handled = 0;
        let bench = bench.traffic(&traffic).batch_size(50);
        let counts = bench.run(&mut quick_criterion(directory.path()), "copy", |batch, socket| {
            assert!(batch.len() <= 50 && batch.iter().eq(expected.by_ref().take(batch.len())));
            handled += batch.len() as u64;
            // More than a TX ring holds between two turns of the kernel.
            let mut copies = socket.batch(3 * batch.len());
            while !copies.is_full() {
                socket.alloc_unzeroed(&mut copies, usize::MAX, 60)?;
            }
            socket.send_all(&mut copies)
        });
        let counts = counts.unwrap();
        assert!(handled > 0);
        assert_eq!([counts.rx_packets, counts.tx_packets], [handled, 3 * handled], "{bench:?}");
    }
}

#[test]
fn a_sender_starts_from_the_traffics_packet() {
    let directory = tempdir().unwrap();
    let packet = Traffic::default().first();
    for bench in all_benches() {
        let mut made = 0;
        let counts =
            bench.run_sender(&mut quick_criterion(directory.path()), "push", |batch, socket| {
                made += socket.alloc_unzeroed(batch, 64, packet.len())? as u64;
                assert_eq!(batch.get(0), Some(&packet[..]));
                socket.send_all(batch)?;
                Ok(())
            });
        assert!(made > 0);
        assert_eq!(counts.unwrap().tx_packets, made);
    }
}

#[test]
fn a_bench_that_is_left_out_is_not_set_up() {
    let directory = tempdir().unwrap();
    let filter = criterion::BenchmarkFilter::RejectAll;
    let mut criterion = quick_criterion(directory.path()).with_benchmark_filter(filter);
    let impossible = Bench::in_memory().umem(xskit::Umem::builder().frames(0));
    assert_eq!(impossible.run(&mut criterion, "unused", |_, _| panic!("it ran")), None);
}

#[test]
fn a_bench_that_cannot_go_on_says_why() {
    let directory = tempdir().unwrap();
    let complaint = |run: &mut dyn FnMut(&mut criterion::Criterion<CoreTime>)| {
        let mut criterion = quick_criterion(directory.path());
        let panic = catch_unwind(AssertUnwindSafe(|| run(&mut criterion))).unwrap_err();
        *panic.downcast::<String>().unwrap()
    };

    let mut hoard = Vec::new();
    let message = complaint(&mut |criterion| {
        Bench::in_memory().run(criterion, "hoard", |batch, _| {
            hoard.extend(batch.drain());
            Ok(())
        });
    });
    assert!(message.contains("memory/hoard") && message.contains("send or drop"), "{message}");

    let message = complaint(&mut |criterion| {
        Bench::in_memory().run_sender(criterion, "idle", |_, _| Ok(()));
    });
    assert!(message.contains("no packet moves"), "{message}");

    let message = complaint(&mut |criterion| {
        Bench::in_memory().run(criterion, "fail", |_, _| Err(xskit::Error::other("no zone")));
    });
    assert_eq!(message.matches("no zone").count(), 1, "{message}");

    let jumbo = Traffic::builder().size(9000).build().unwrap();
    let message = complaint(&mut |criterion| {
        Bench::in_memory().traffic(&jumbo).run(criterion, "jumbo", |_, _| Ok(()));
    });
    assert_eq!(message.matches("8996 bytes").count(), 1, "{message}");
}

#[test]
fn a_throughput_is_printed_in_mpps_for_each_core() {
    let text = CoreTime.format_throughput(&Throughput::Elements(1), 40.0);
    assert_eq!(text, "25.000 Mpps/core");
    assert_eq!(CoreTime.format_value(40.0), "40.000 ns");
}
