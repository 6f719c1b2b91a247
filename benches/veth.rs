//! The three workloads on the real kernel, over a private veth pair. Needs root.
//!
//! One generator thread feeds rxdrop and l2fwd. It also does the kernel's receive work, so it
//! limits their rates.

mod common;

use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use xskit::packet::swap_macs;
use xskit::testing::{Generator, VethPair};
use xskit::{Batch, Filter, Port, Socket, Umem, Want};

const BATCH: usize = 256;
const PACKETS_PER_ITERATION: u64 = 4096;
const LOAD_LIMIT: Duration = Duration::from_secs(120);

/// Handles one batch, and says how many packets it had.
type Step = fn(&mut Socket, &mut Batch) -> xskit::Result<usize>;

fn rxdrop(socket: &mut Socket, batch: &mut Batch) -> xskit::Result<usize> {
    let received = socket.try_recv(batch)?;
    socket.recycle(batch)?;
    Ok(received)
}

fn txpush(socket: &mut Socket, batch: &mut Batch) -> xskit::Result<usize> {
    let added = socket.try_alloc_unzeroed(batch, BATCH, 60)?;
    socket.send_all(batch)?;
    Ok(added)
}

fn l2fwd(socket: &mut Socket, batch: &mut Batch) -> xskit::Result<usize> {
    let received = socket.try_recv(batch)?;
    for mut packet in batch.iter_mut() {
        swap_macs(&mut packet);
    }
    socket.send_all(batch)?;
    Ok(received)
}

fn measure(
    veth: &VethPair,
    socket: &mut Socket,
    step: Step,
    loaded: bool,
    iterations: u64,
) -> Duration {
    let packet = common::small_packet();
    let mut batch = socket.batch(BATCH);
    let _load = if loaded {
        Some(Generator::start(veth.far(), &packet, u64::MAX, LOAD_LIMIT).unwrap())
    } else {
        None
    };
    // Packets that piled up before the clock starts would come for free.
    for _ in 0..socket.info().occupancy().rx.div_ceil(BATCH) {
        rxdrop(socket, &mut batch).unwrap();
    }
    let start = Instant::now();
    let mut packets = 0;
    while packets < iterations * PACKETS_PER_ITERATION {
        packets += step(socket, &mut batch).unwrap() as u64;
        assert!(start.elapsed() < LOAD_LIMIT, "the packets stopped");
    }
    start.elapsed()
}

fn workloads(criterion: &mut Criterion) {
    let veth = match VethPair::builder().ipv4(false).build() {
        Ok(veth) => veth,
        Err(error) => {
            eprintln!("SKIPPED the veth benchmarks: {error}");
            return;
        }
    };
    let _inside = veth.near().namespace().enter().unwrap();
    let mut group = criterion.benchmark_group("veth");
    group.throughput(Throughput::Elements(PACKETS_PER_ITERATION)).sample_size(20);
    for native in [Want::Required, Want::Never] {
        let umem = Umem::builder().template(&common::small_packet());
        let mut port = Port::builder(veth.near().name(), Filter::all())
            .native(native)
            .umem(umem)
            .open()
            .unwrap();
        let mode = port.mode();
        let steps: [(&str, Step, bool); 3] =
            [("txpush", txpush, false), ("rxdrop", rxdrop, true), ("l2fwd", l2fwd, true)];
        for (name, step, loaded) in steps {
            group.bench_function(format!("{mode}/{name}"), |bencher| {
                bencher.iter_custom(|count| {
                    measure(&veth, &mut port.sockets_mut()[0], step, loaded, count)
                });
            });
        }
    }
}

criterion_group!(benches, workloads);
criterion_main!(benches);
