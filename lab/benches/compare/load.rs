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

/// Calls `work` while `core` sends each of `flows` from a queue of its own, and counts them. Without
/// `mpps` it sends as fast as it can.
pub fn under<T>(
    far: &Link,
    flows: &[Vec<u8>],
    core: usize,
    mpps: Option<f64>,
    work: impl FnOnce(&AtomicU64) -> Result<T>,
) -> Result<T> {
    let mut sockets = Vec::new();
    for (queue, packet) in (0..).zip(flows) {
        let builder = Port::builder(far.name(), Filter::none()).queues([queue]);
        let builder = builder.umem(Umem::builder().frames(2048).template(packet));
        sockets.extend(far.namespace().run(|| builder.open_senders())??);
    }
    let sent = AtomicU64::new(0);
    let stop = AtomicBool::new(false);
    let send = |sockets: Vec<Socket<SendOnly>>| -> Result<()> {
        cpu::pin(core);
        let mut senders: Vec<_> =
            sockets.into_iter().map(|socket| (socket.batch(BATCH), socket)).collect();
        let burst = if mpps.is_some() { PACED_BATCH } else { BATCH };
        let interval = mpps.map_or(0.0, |mpps| (burst * flows.len()) as f64 / (mpps * 1e6));
        let mut due = Instant::now();
        while !stop.load(Relaxed) {
            let now = Instant::now();
            if now < due {
                continue;
            }
            // Catching up after a delay would overflow the receiver's ring.
            due = now.max(due + Duration::from_secs_f64(interval));
            for ((batch, socket), packet) in senders.iter_mut().zip(flows) {
                let added = socket.try_alloc_unzeroed(batch, burst, packet.len())?;
                socket.send_all_timeout(batch, SLICE)?;
                sent.fetch_add(added as u64, Relaxed);
            }
        }
        Ok(())
    };
    if sockets.is_empty() {
        return work(&sent);
    }
    thread::scope(|scope| {
        let generator = scope.spawn(|| send(sockets));
        let stopper = StopOnDrop(&stop);
        let result = work(&sent);
        drop(stopper);
        generator.join().expect("the generator panicked")?;
        result
    })
}

/// Ends the load after a panic too.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
