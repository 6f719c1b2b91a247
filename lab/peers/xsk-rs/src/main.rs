//! xsk-rs at its default sizes, spinning on one queue. It speaks the protocol of
//! `lab/benches/compare/contestant.rs`.

use std::collections::VecDeque;
use std::error::Error;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::{env, fs, hint, mem, process, thread};

use xsk_rs::config::{BindFlags, SocketConfig, UmemConfig, XdpFlags};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, Socket, TxQueue, Umem};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const FRAMES: u32 = 4096;
const RING: usize = 2048;

static RECEIVED: AtomicU64 = AtomicU64::new(0);
static STOPPING: AtomicBool = AtomicBool::new(false);

/// Every descriptor is of `umem`, and is in one place only: one of the queues, or this program.
/// That is what each `unsafe` call on them asks for.
struct Queues {
    umem: Umem,
    fill: FillQueue,
    comp: CompQueue,
    rx: RxQueue,
    tx: TxQueue,
}

impl Queues {
    fn txpush(&mut self, mut frames: Vec<FrameDesc>, batch: usize, packet: &[u8]) -> Result {
        for frame in &mut frames {
            unsafe { self.umem.data_mut(frame) }.cursor().write_all(packet)?;
        }
        // A completion has lost its length, so the prebuilt descriptor is looked up by address.
        let frame_size = UmemConfig::default().frame_size().get() as usize;
        let mut free: VecDeque<_> = frames.iter().copied().collect();
        let mut pending = Vec::new();
        let mut done = vec![FrameDesc::default(); RING];
        while !STOPPING.load(Relaxed) {
            if pending.is_empty() {
                pending.extend(free.drain(..batch.min(free.len())));
            }
            let sent = unsafe { self.tx.produce_and_wakeup(&pending) }?;
            pending.drain(..sent);
            let completed = unsafe { self.comp.consume(&mut done) };
            free.extend(done[..completed].iter().map(|frame| frames[frame.addr() / frame_size]));
        }
        Ok(())
    }

    fn refill(&mut self, frames: &[FrameDesc]) {
        while !frames.is_empty() && unsafe { self.fill.produce(frames) } == 0 {
            if STOPPING.load(Relaxed) {
                return;
            }
        }
    }

    fn receive(&mut self, frames: &[FrameDesc], batch: usize, forward: bool) -> Result {
        self.refill(&frames[..RING]);
        let mut batch = frames[..batch].to_vec();
        let mut done = frames[..RING].to_vec();
        let mut total = 0;
        let mut in_flight = 0;
        while !STOPPING.load(Relaxed) {
            let count = unsafe { self.rx.consume(&mut batch) };
            let packets = &mut batch[..count];
            if count == 0 {
                if self.fill.needs_wakeup() {
                    self.fill.wakeup(self.rx.fd_mut(), 0)?;
                }
                hint::spin_loop();
            } else if forward {
                for frame in &mut *packets {
                    let mut data = unsafe { self.umem.data_mut(frame) };
                    let (destination, source) = data.contents_mut()[..12].split_at_mut(6);
                    destination.swap_with_slice(source);
                }
                // The TX ring has a slot for every frame in use.
                in_flight += unsafe { self.tx.produce(packets) };
            } else {
                self.refill(packets);
            }
            if in_flight > 0 {
                if self.tx.needs_wakeup() {
                    self.tx.wakeup()?;
                }
                let completed = unsafe { self.comp.consume(&mut done) };
                self.refill(&done[..completed]);
                in_flight -= completed;
            }
            total += count as u64;
            RECEIVED.store(total, Relaxed);
        }
        Ok(())
    }
}

fn pin(core: usize) -> io::Result<()> {
    // SAFETY: all zeros are an empty set, and its true size is passed.
    let result = unsafe {
        let mut set = mem::zeroed();
        libc::CPU_SET(core, &mut set);
        libc::sched_setaffinity(0, size_of_val(&set), &set)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn answer() {
    for _ in io::stdin().lines().map_while(io::Result::ok) {
        println!("RX-packets: {}", RECEIVED.load(Relaxed));
    }
    STOPPING.store(true, Relaxed);
}

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| {
        eprintln!("{name} is not set; run this through scripts/bench");
        process::exit(1)
    })
}

fn main() -> Result {
    let (umem, frames) = Umem::new(UmemConfig::default(), FRAMES.try_into()?, false)?;
    let config = SocketConfig::builder()
        .xdp_flags(XdpFlags::XDP_FLAGS_DRV_MODE)
        .bind_flags(BindFlags::XDP_USE_NEED_WAKEUP)
        .build();
    // SAFETY: the UMEM is not shared.
    let (tx, rx, rings) =
        unsafe { Socket::new(config, &umem, &setting("BENCH_INTERFACE").parse()?, 0) }?;
    let (fill, comp) = rings.ok_or("the first socket has no fill queue")?;
    let mut queues = Queues { umem, fill, comp, rx, tx };

    // The thread that answers inherits this core.
    pin(setting("BENCH_SPARE_CORE").parse()?)?;
    thread::spawn(answer);
    let cores = setting("BENCH_CORES");
    let first_core = cores.split(' ').next().unwrap_or_default();
    pin(first_core.parse()?)?;
    let batch = setting("BENCH_BATCH").parse()?;
    match setting("BENCH_WORKLOAD").as_str() {
        "txpush" => queues.txpush(frames, batch, &fs::read(setting("BENCH_PACKET"))?),
        workload => queues.receive(&frames, batch, workload == "l2fwd"),
    }
}
