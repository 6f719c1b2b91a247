//! The three workloads on in-memory rings, where the library's own cost shows.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{hint, thread};

use xskit::executor::{Executor, Wait, Worker};
use xskit::packet::{checksum, swap_macs};
use xskit::queue::Queues;
use xskit::testing::{MemoryKernel, Traffic};
use xskit::{Batch, Result, Socket, SocketOptions, Umem};

pub const BATCH: usize = 64;
/// Packets between two turns of the stand-in kernel.
pub const ROUND: usize = 2048;
const LEN: usize = 60;
const BACKEND_SLOTS: usize = 4096;

/// Each is a layer of the library, and what it does. The executor is driven by received packets, so it
/// has no txpush.
pub const WORKLOADS: [(&str, &str); 8] = [
    ("queues", "rxdrop"),
    ("queues", "txpush"),
    ("queues", "l2fwd"),
    ("socket", "rxdrop"),
    ("socket", "txpush"),
    ("socket", "l2fwd"),
    ("executor", "rxdrop"),
    ("executor", "l2fwd"),
];

/// The memory and the threads with which a workload runs.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub stride: u32,
    /// For each socket.
    pub frames: u32,
    /// They share one UMEM, and take a round each in turn. The executor takes just one.
    pub sockets: usize,
    pub kernel: KernelCore,
    /// The frames come round in a random order, as they do in time once a program drops or keeps some.
    pub is_shuffled: bool,
}

/// Where the stand-in kernel runs. The numbers are those of the C program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelCore {
    /// Between rounds, on the application's core. It does not touch the packets.
    Same = 0,
    /// All the time, on another core, and the clock never stops.
    Other = 1,
    /// Between rounds, on another core, where it writes each packet.
    OtherWriting = 2,
}

impl KernelCore {
    pub const ALL: [Self; 3] = [Self::Same, Self::Other, Self::OtherWriting];
}

impl Shape {
    pub const USUAL: Self = Self {
        stride: 4096,
        frames: 4 * ROUND as u32,
        sockets: 1,
        kernel: KernelCore::Same,
        is_shuffled: false,
    };
}

/// Plays the kernel between rounds, and times the rounds.
struct RoundTimer {
    kernels: Vec<MemoryKernel>,
    /// Set to have the other core play a turn, and cleared by that core.
    others_turn: Option<Arc<AtomicBool>>,
    rounds_left: u64,
    resumed: Option<Instant>,
    time: Duration,
}

fn play_kernel(kernel: &mut MemoryKernel, packets: usize) {
    kernel.complete_all();
    kernel.deliver_unwritten(packets, LEN);
}

fn write_round(kernel: &mut MemoryKernel, packet: &[u8]) {
    kernel.complete_all();
    for _ in 0..ROUND {
        kernel.deliver(packet);
    }
}

impl RoundTimer {
    /// Whether there is another round. Instruction counts leave this function out, by its name.
    #[inline(never)]
    fn kernel_turn(&mut self, socket: usize) -> bool {
        if let Some(resumed) = self.resumed {
            self.time += resumed.elapsed();
        }
        if self.rounds_left == 0 {
            self.resumed = None;
            return false;
        }
        self.rounds_left -= 1;
        // With two cores, the other thread has the kernels.
        if let Some(kernel) = self.kernels.get_mut(socket) {
            play_kernel(kernel, ROUND);
        }
        if let Some(turn) = &self.others_turn {
            turn.store(true, Ordering::Release);
            while turn.load(Ordering::Acquire) {
                hint::spin_loop();
            }
        }
        self.resumed = Some(Instant::now());
        true
    }

    /// `step` handles one batch, and says how many packets it had.
    #[inline(never)]
    fn drive<T>(
        &mut self,
        mut states: Vec<T>,
        mut batch: Batch,
        step: impl Fn(&mut T, &mut Batch) -> Result<usize>,
    ) {
        for socket in (0..states.len()).cycle() {
            if !self.kernel_turn(socket) {
                return;
            }
            let state = &mut states[socket];
            let mut handled = 0;
            while handled < ROUND {
                handled += step(state, &mut batch).unwrap();
            }
        }
    }

    fn execute(
        &mut self,
        socket: Socket,
        handle: impl Fn(&mut Batch, &mut Socket) -> Result<()> + Sync,
    ) {
        let executor = Executor::new().wait(Wait::Spin).batch_size(BATCH).drain(Duration::ZERO);
        let control = &executor.handle();
        let timer = &Mutex::new(self);
        let handle = &handle;
        let handler = |_: &Worker| {
            let mut timer = timer.lock().unwrap();
            let mut handled = 0;
            timer.kernel_turn(0);
            move |batch: &mut Batch, socket: &mut Socket| {
                handled += batch.len();
                handle(batch, socket)?;
                if handled >= ROUND {
                    handled = 0;
                    if !timer.kernel_turn(0) {
                        control.stop();
                    }
                }
                Ok(())
            }
        };
        executor.run([socket], handler).unwrap();
    }
}

#[inline]
fn swap_all(batch: &mut Batch) {
    for mut packet in batch.iter_mut() {
        swap_macs(&mut packet);
    }
}

/// A MAC address for each slot of a load balancer's table.
fn backends() -> Box<[[u8; 6]; BACKEND_SLOTS]> {
    Box::new(std::array::from_fn(|slot| [2, 0, 0, 0, 0, (slot % 61) as u8]))
}

/// A load balancer's work: it checks the IPv4 header, hashes the flow, and addresses the packet to the
/// flow's backend.
#[inline]
fn balance(packet: &mut [u8], backends: &[[u8; 6]; BACKEND_SLOTS]) {
    let headers = packet.first_chunk_mut::<42>().unwrap();
    assert!(headers[12..15] == [0x08, 0x00, 0x45] && checksum(&headers[14..34]) == [0, 0]);
    // FNV-1a, of the addresses and the ports.
    let mut hash: u32 = 0x811c_9dc5;
    for &byte in &headers[26..38] {
        hash = (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    }
    headers[..6].copy_from_slice(&backends[hash as usize % BACKEND_SLOTS]);
}

#[inline(always)]
fn forward(queues: &mut Queues, batch: &mut Batch, edit: impl Fn(&mut Batch)) -> Result<usize> {
    let (fill, comp, rx, tx) = queues;
    comp.reap_into(fill)?;
    if batch.is_empty() {
        rx.recv(batch)?;
        edit(batch);
    }
    let sent = tx.send(batch)?;
    tx.kick()?;
    Ok(sent)
}

/// Has the pool give its first `count` frames in a random order.
fn shuffle(umem: &Umem, count: usize) {
    let mut all = umem.batch(umem.census().pool);
    all.alloc_unzeroed(all.capacity(), LEN).unwrap();
    let mut frames: Vec<_> = all.drain().collect();
    fastrand::Rng::with_seed(1).shuffle(&mut frames[..count]);
}

/// The time that the application takes for `rounds` rounds.
pub fn run(workload: (&str, &str), shape: Shape, rounds: u64) -> Duration {
    let packet = Traffic::default().first();
    let umem = Umem::builder()
        .frames(shape.frames * shape.sockets as u32)
        .stride(shape.stride)
        .template(&packet)
        .build()
        .unwrap();
    if shape.is_shuffled {
        shuffle(&umem, shape.frames as usize / 2);
    }
    // Spare fill frames cover those that a forwarder gets back only in the next round.
    let options = SocketOptions::new().rx_ring(ROUND as u32).fill_frames(shape.frames / 2);
    let mut kernels = Vec::new();
    let mut kernels_on_other_core = Vec::new();
    let mut queues = Vec::new();
    for _ in 0..shape.sockets {
        let (kernel, socket_queues) = MemoryKernel::new(&umem, &options).unwrap();
        queues.push(socket_queues);
        if shape.kernel == KernelCore::Same {
            kernels.push(kernel);
        } else {
            kernels_on_other_core.push(kernel);
        }
    }
    let stop = &AtomicBool::new(false);
    let turn = Arc::new(AtomicBool::new(false));
    let mut timer = RoundTimer {
        kernels,
        others_turn: None,
        rounds_left: rounds,
        resumed: None,
        time: Duration::ZERO,
    };
    if shape.kernel == KernelCore::OtherWriting {
        timer.others_turn = Some(Arc::clone(&turn));
    }
    thread::scope(|scope| {
        scope.spawn(move || {
            while !kernels_on_other_core.is_empty() && !stop.load(Ordering::Relaxed) {
                for kernel in &mut kernels_on_other_core {
                    if shape.kernel == KernelCore::Other {
                        play_kernel(kernel, BATCH);
                    } else if turn.load(Ordering::Acquire) {
                        write_round(kernel, &packet);
                        turn.store(false, Ordering::Release);
                    }
                }
            }
        });
        play(&mut timer, workload, queues, umem.batch(BATCH));
        stop.store(true, Ordering::Relaxed);
    });
    timer.time
}

fn sockets(queues: Vec<Queues>) -> Vec<Socket> {
    queues.into_iter().map(|queues| Socket::new(queues).unwrap()).collect()
}

fn play(timer: &mut RoundTimer, workload: (&str, &str), queues: Vec<Queues>, batch: Batch) {
    match workload {
        ("queues", "rxdrop") => timer.drive(queues, batch, |(fill, _, rx, _), batch| {
            rx.recv(batch)?;
            fill.recycle(batch)
        }),
        ("queues", "txpush") => timer.drive(queues, batch, |(_, comp, _, tx), batch| {
            comp.alloc_unzeroed(batch, BATCH, LEN)?;
            let sent = tx.send(batch)?;
            tx.kick()?;
            Ok(sent)
        }),
        ("queues", "l2fwd") => {
            timer.drive(queues, batch, |queues, batch| forward(queues, batch, swap_all))
        }
        ("queues", "balance") => {
            let backends = backends();
            let balance_all = |batch: &mut Batch| {
                for mut packet in batch.iter_mut() {
                    balance(&mut packet, &backends);
                }
            };
            timer.drive(queues, batch, |queues, batch| forward(queues, batch, balance_all));
        }
        ("socket", "rxdrop") => timer.drive(sockets(queues), batch, |socket, batch| {
            let received = socket.try_recv(batch)?;
            socket.recycle(batch)?;
            Ok(received)
        }),
        ("socket", "txpush") => timer.drive(sockets(queues), batch, |socket, batch| {
            socket.try_alloc_unzeroed(batch, BATCH, LEN)?;
            socket.try_send(batch)
        }),
        ("socket", "l2fwd") => timer.drive(sockets(queues), batch, |socket, batch| {
            if batch.is_empty() {
                socket.try_recv(batch)?;
                swap_all(batch);
            }
            socket.try_send(batch)
        }),
        ("executor", "rxdrop") => {
            timer.execute(sockets(queues).remove(0), |batch, socket| socket.recycle(batch))
        }
        ("executor", "l2fwd") => timer.execute(sockets(queues).remove(0), |batch, socket| {
            swap_all(batch);
            socket.send_all(batch)
        }),
        unknown => panic!("there is no workload {unknown:?}"),
    }
}
