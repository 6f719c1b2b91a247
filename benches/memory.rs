//! The three workloads on in-memory rings, where the library's own cost shows.
//!
//! The clock runs only while the application works, not while the stand-in kernel does.

mod common;

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use xskit::packet::swap_macs;
use xskit::testing::MemoryKernel;
use xskit::{Batch, Queues, Socket, SocketOptions, Umem};

const BATCH: usize = 64;
/// Packets in each iteration, and frames in rotation.
const ROUND: usize = 2048;

/// Benches `step`, which handles one batch, on what `prepare` makes of the queues.
fn workload<T>(
    criterion: &mut Criterion,
    name: &str,
    prepare: impl Fn(Queues) -> T,
    step: impl Fn(&mut T, &mut Batch) -> xskit::Result<usize>,
) {
    let packet = common::small_packet();
    let umem = Umem::builder().frames(4 * ROUND as u32).template(&packet).build().unwrap();
    // Spare fill frames cover those that a forwarder gets back only in the next round.
    let options = SocketOptions::new().rx_ring(ROUND as u32).fill_frames(2 * ROUND as u32);
    let (mut kernel, queues) = MemoryKernel::new(&umem, &options).unwrap();
    let (mut state, mut batch) = (prepare(queues), umem.batch(BATCH));

    let mut group = criterion.benchmark_group("memory");
    group.throughput(Throughput::Elements(ROUND as u64));
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|rounds| {
            let mut time = Duration::ZERO;
            for _ in 0..rounds {
                kernel.complete_all();
                kernel.deliver_unwritten(ROUND, packet.len());
                let start = Instant::now();
                let handled: usize =
                    (0..ROUND / BATCH).map(|_| step(&mut state, &mut batch).unwrap()).sum();
                time += start.elapsed();
                assert_eq!(black_box(handled), ROUND);
            }
            time
        });
    });
}

fn swap_all(batch: &mut Batch) {
    batch.iter_mut().for_each(|mut packet| swap_macs(&mut packet));
}

fn queues(criterion: &mut Criterion) {
    let len = common::small_packet().len();
    workload(
        criterion,
        "queues/rxdrop",
        |queues| queues,
        |(fill, _, rx, _), batch| {
            rx.recv(batch)?;
            fill.recycle(batch)
        },
    );
    workload(
        criterion,
        "queues/txpush",
        |queues| queues,
        |(_, comp, _, tx), batch| {
            comp.alloc_unzeroed(batch, BATCH, len)?;
            let sent = tx.send(batch)?;
            tx.kick().map(|_| sent)
        },
    );
    workload(
        criterion,
        "queues/l2fwd",
        |queues| queues,
        |(fill, comp, rx, tx), batch| {
            comp.reap_into(fill)?;
            rx.recv(batch)?;
            swap_all(batch);
            let sent = tx.send(batch)?;
            tx.kick().map(|_| sent)
        },
    );
}

fn socket(criterion: &mut Criterion) {
    let len = common::small_packet().len();
    let socket = |queues| Socket::new(queues).unwrap();
    workload(criterion, "socket/rxdrop", socket, |socket, batch| {
        let received = socket.try_recv(batch)?;
        socket.recycle(batch).map(|()| received)
    });
    workload(criterion, "socket/txpush", socket, |socket, batch| {
        socket.try_alloc_unzeroed(batch, BATCH, len)?;
        socket.try_send(batch)
    });
    workload(criterion, "socket/l2fwd", socket, |socket, batch| {
        socket.try_recv(batch)?;
        swap_all(batch);
        socket.try_send(batch)
    });
}

criterion_group!(benches, queues, socket);
criterion_main!(benches);
