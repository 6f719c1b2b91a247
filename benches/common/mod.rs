//! The three classic workloads, by size and by batch.

use criterion::Criterion;
use xskit::packet::swap_macs;
use xskit::testing::Traffic;
use xskit::testing::bench::{Bench, CoreTime};
use xskit::{Batch, Socket};

/// What the handler leaves in the batch is dropped.
pub fn rxdrop(_: &mut Batch, _: &mut Socket) -> xskit::Result<()> {
    Ok(())
}

pub fn l2fwd(batch: &mut Batch, socket: &mut Socket) -> xskit::Result<()> {
    swap_all(batch);
    socket.send_all(batch)
}

pub fn swap_all(batch: &mut Batch) {
    for mut packet in batch {
        swap_macs(&mut packet);
    }
}

/// Runs all three, each under its name and then `case`.
pub fn run_all(criterion: &mut Criterion<CoreTime>, bench: Bench, traffic: &Traffic, case: &str) {
    let bench = bench.traffic(traffic);
    bench.run(criterion, &format!("rxdrop/{case}"), rxdrop);

    let mut cursor = traffic.cursor().on_own_frames();
    bench.run_sender(criterion, &format!("txpush/{case}"), |batch, socket| {
        socket.alloc_unzeroed(batch, batch.capacity(), traffic.longest())?;
        cursor.overwrite(batch)?;
        socket.send_all(batch)
    });

    if let Some(counts) = bench.run(criterion, &format!("l2fwd/{case}"), l2fwd) {
        assert_eq!(counts.tx_packets, counts.rx_packets);
    }
}

/// Each case changes one thing from 64 bytes in batches of 64.
pub fn by_size_and_batch(criterion: &mut Criterion<CoreTime>, bench: &Bench) -> xskit::Result<()> {
    for size in [64, 1518] {
        let traffic = Traffic::builder().size(size).build()?;
        run_all(criterion, bench.clone(), &traffic, &format!("size {size}"));
    }
    run_all(criterion, bench.clone(), &Traffic::builder().imix().build()?, "size imix");
    for packets in [1, 8, 256] {
        let bench = bench.clone().batch_size(packets);
        run_all(criterion, bench, &Traffic::default(), &format!("batch {packets}"));
    }
    Ok(())
}
