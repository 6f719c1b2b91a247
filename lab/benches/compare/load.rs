//! The generator. Unlike `xskit::testing::Generator` it is pinned, feeds several queues, and can be
//! paced and counted while it runs.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use xskit::socket::SendOnly;
use xskit::testing::Link;
use xskit::{Filter, Port, Socket, Umem};
use xskit_lab::cpu;

const BATCH: usize = 256;
/// Half of a veth's ring, which leaves room for a receiver that wakes late.
const PACED_BATCH: usize = 128;
const SLICE: Duration = Duration::from_millis(20);

/// The generator at work. It begins by sending as fast as it can.
#[derive(Default)]
pub struct Load {
    sent: AtomicU64,
    /// In packets a second, or 0 for no limit.
    pace: AtomicU64,
}

impl Load {
    pub fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    pub fn set_pace(&self, mpps: Option<f64>) {
        self.pace.store(mpps.map_or(0, |mpps| (mpps * 1e6) as u64), Relaxed);
    }
}

/// Calls `work` while `core` sends each of `flows` from a queue of its own. `work` runs on that core too,
/// where an overloaded contestant cannot hold it up.
pub fn under<T: Send>(
    far: &Link,
    flows: &[Vec<u8>],
    core: usize,
    work: impl FnOnce(&Load) -> Result<T> + Send,
) -> Result<T> {
    let mut sockets = Vec::new();
    for (queue, packet) in (0..).zip(flows) {
        let builder = Port::builder(far.name(), Filter::none()).queues([queue]);
        let builder = builder.umem(Umem::builder().frames(2048).template(packet));
        sockets.extend(far.namespace().run(|| builder.open_senders())??);
    }
    let load = Load::default();
    let stop = AtomicBool::new(false);
    let send = |sockets: Vec<Socket<SendOnly>>| -> Result<()> {
        cpu::pin(core);
        let mut senders: Vec<_> =
            sockets.into_iter().map(|socket| (socket.batch(BATCH), socket)).collect();
        let mut due = Instant::now();
        while !stop.load(Relaxed) {
            let now = Instant::now();
            if now < due {
                continue;
            }
            let mut burst = BATCH;
            let pace = load.pace.load(Relaxed);
            if pace > 0 {
                burst = PACED_BATCH;
                let interval = Duration::from_secs_f64((burst * flows.len()) as f64 / pace as f64);
                // Catching up after a delay would overflow the receiver's ring.
                due = now.max(due + interval);
            }
            for ((batch, socket), packet) in senders.iter_mut().zip(flows) {
                let added = socket.try_alloc_unzeroed(batch, burst, packet.len())?;
                socket.send_all_timeout(batch, SLICE)?;
                load.sent.fetch_add(added as u64, Relaxed);
            }
        }
        Ok(())
    };
    if sockets.is_empty() {
        return work(&load);
    }
    thread::scope(|scope| {
        let generator = scope.spawn(|| send(sockets));
        let worker = scope.spawn(|| {
            let _stopper = StopOnDrop(&stop);
            cpu::pin(core);
            work(&load)
        });
        generator.join().expect("the generator panicked")?;
        worker.join().expect("the measurement panicked")
    })
}

/// Ends the load after a panic too.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
