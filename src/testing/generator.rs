//! A bounded stream of packets from a thread of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Link;
use crate::error::{Error, Result};
use crate::filter::Filter;
use crate::port::Port;
use crate::socket::{SendOnly, Socket};
use crate::umem::Umem;

const BATCH: usize = 64;
const SLICE: Duration = Duration::from_millis(50);

/// Sends one packet over and over, as fast as one core can, from queue 0 of a [`Link`].
///
/// It stops at its limit, and when it is dropped. It then waits until the driver has the queue back.
/// On veth its thread also does the kernel's work for the receiving end, so it is usually what limits
/// the rate.
///
/// ```no_run
/// use std::time::Duration;
/// use xskit::packet::udp;
/// use xskit::testing::{Generator, VethPair};
///
/// let veth = VethPair::builder().build()?;
/// let packet = udp::build(veth.far().endpoint(7777), veth.near().endpoint(7777), b"load")?;
/// let generator = Generator::start(veth.far(), &packet, 1_000_000, Duration::from_secs(5))?;
/// println!("{} sent", generator.wait()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Generator {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Result<u64>>>,
}

impl Generator {
    /// Starts sending `packet`, until `count` have gone or `duration` has passed.
    ///
    /// # Errors
    ///
    /// As for [`PortBuilder::open_senders`](crate::PortBuilder::open_senders).
    pub fn start(from: &Link, packet: &[u8], count: u64, duration: Duration) -> Result<Self> {
        let builder = Port::builder(from.name(), Filter::none()).queues([0]);
        let builder = builder.umem(Umem::builder().frames(2048).template(packet));
        let port = from.namespace().run(|| builder.open_senders())??;
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let len = packet.len();
        let namespace = from.namespace().clone();
        let send = move || {
            let start = Instant::now();
            let more = || !stopped.load(Ordering::Relaxed) && start.elapsed() < duration;
            let mut socket = port.into_iter().next().expect("it has queue 0");
            let umem = socket.umem();
            let sent = send(&mut socket, len, count, more);
            drop(socket);
            // A driver resets its queue as the kernel releases it, a little after the close, and drops
            // what is in it. The census waits for that, so that the caller's next packets are safe.
            namespace.run(|| umem.census())?;
            sent
        };
        let thread = thread::Builder::new().name("xskit-generator".to_owned()).spawn(send);
        let thread = thread.map_err(|error| Error::io("start a generator", &error))?;
        Ok(Self { stop, thread: Some(thread) })
    }

    /// Waits for the limit, and says how many packets were sent.
    ///
    /// # Errors
    ///
    /// Any that sending met.
    pub fn wait(mut self) -> Result<u64> {
        let Some(thread) = self.thread.take() else { return Ok(0) };
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Stops now, and says how many packets were sent.
    ///
    /// # Errors
    ///
    /// Any that sending met.
    pub fn stop(self) -> Result<u64> {
        self.stop.store(true, Ordering::Relaxed);
        self.wait()
    }
}

fn send(
    socket: &mut Socket<SendOnly>,
    len: usize,
    count: u64,
    more: impl Fn() -> bool,
) -> Result<u64> {
    let mut batch = socket.batch(BATCH);
    let mut taken = 0;
    while (taken < count || !batch.is_empty()) && more() {
        let wanted = (count - taken).min(BATCH as u64) as usize;
        taken += socket.try_alloc_unzeroed(&mut batch, wanted, len)? as u64;
        socket.send_all_timeout(&mut batch, SLICE)?;
    }
    socket.flush_timeout(Duration::from_secs(1))?;
    Ok(taken - (batch.len() + socket.info().occupancy().tx) as u64)
}

impl Drop for Generator {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
