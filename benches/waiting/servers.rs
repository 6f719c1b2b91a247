//! The contestants. Each notes the age of the packets that it gets, or else sends them back.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use hdrhistogram::Histogram;
use nix::sys::socket::{
    MsgFlags, MultiHeaders, SockaddrIn, recvmmsg, sendmmsg, setsockopt, sockopt,
};
use xskit::executor::{Executor, Wait};
use xskit::packet::udp;
use xskit::testing::VethPair;
use xskit::{Batch, Filter, Port, Socket};

use crate::{PAYLOAD, af_packet, now, pin};

pub const PORT: u16 = 7777;
const BATCH: usize = 64;
/// How often a server looks whether it should stop.
pub const TICK: Duration = Duration::from_millis(250);
/// The executor's default.
const DELAY: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug)]
pub enum Way {
    Executor(Wait),
    Deferred,
    /// These three coalesce for the given time.
    Blocking(Duration),
    Tokio(Duration),
    UdpSocket(Duration),
    AfPacket,
    KernelSocket,
}

pub const WAYS: [(&str, Way); 13] = [
    ("Coalesce", Way::Executor(Wait::Coalesce)),
    ("Coalesce, deferred", Way::Deferred),
    ("Adaptive", Way::Executor(Wait::Adaptive)),
    ("Sleep", Way::Executor(Wait::Sleep)),
    ("Spin", Way::Executor(Wait::Spin)),
    ("BusyPoll", Way::Executor(Wait::BusyPoll)),
    ("blocking, coalescing", Way::Blocking(DELAY)),
    ("tokio", Way::Tokio(Duration::ZERO)),
    ("tokio, coalescing", Way::Tokio(DELAY)),
    ("UdpSocket", Way::UdpSocket(Duration::ZERO)),
    ("UdpSocket, coalescing", Way::UdpSocket(DELAY)),
    ("AF_PACKET V3", Way::AfPacket),
    ("kernel UDP socket", Way::KernelSocket),
];

/// Where the ages go, in nanoseconds. A server without it echoes.
type Ages = Option<Arc<Mutex<Histogram<u64>>>>;

/// Says whether to answer. Each of `packets` ends with its payload.
fn note(ages: &Ages, packets: impl Iterator<Item: Deref<Target = [u8]>>) -> bool {
    let Some(ages) = ages else { return true };
    let (now, mut ages) = (now(), ages.lock().unwrap());
    for packet in packets {
        let stamp = packet[packet.len() - PAYLOAD..].first_chunk().unwrap();
        *ages += now.saturating_sub(u64::from_ne_bytes(*stamp));
    }
    false
}

/// Says whether `batch` now has answers.
fn handle(ages: &Ages, batch: &mut Batch) -> bool {
    let answers = note(ages, batch.iter());
    if answers {
        batch.retain_mut(|packet| udp::reflect(packet).is_ok());
    }
    answers
}

/// Dropping it stops the server.
pub struct Server(Arc<AtomicBool>, Option<JoinHandle<()>>);

impl Server {
    pub fn start(way: Way, veth: &VethPair, core: usize, ages: Ages) -> Self {
        let (stop, (starting, started)) = (Arc::<AtomicBool>::default(), mpsc::channel::<()>());
        let (stopped, name) = (Arc::clone(&stop), veth.near().name().to_owned());
        let thread = thread::spawn(move || {
            pin(core);
            serve(way, &name, ages, &stopped, || drop(starting));
        });
        started.recv().unwrap_err();
        Self(stop, Some(thread))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
        self.1.take().unwrap().join().unwrap();
    }
}

fn serve(way: Way, name: &str, ages: Ages, stop: &AtomicBool, ready: impl FnOnce()) {
    let open = |delay| -> Socket {
        let port = Port::builder(name, Filter::udp_port(PORT)).open().unwrap();
        let mut socket = port.into_iter().next().unwrap();
        socket.coalesce(delay);
        socket
    };
    match way {
        Way::Executor(wait) => {
            execute(Executor::new().wait(wait), open(Duration::ZERO), &ages, stop, ready)
        }
        Way::Deferred => {
            let executor = Executor::new().wait(Wait::Coalesce).defer_interrupts(true);
            execute(executor, open(Duration::ZERO), &ages, stop, ready);
        }
        Way::Blocking(delay) => {
            let mut socket = open(delay);
            let mut batch = socket.batch(BATCH);
            ready();
            while !stop.load(Relaxed) {
                socket.recv_timeout(&mut batch, TICK).unwrap();
                if handle(&ages, &mut batch) {
                    socket.send_all(&mut batch).unwrap();
                }
                socket.recycle(&mut batch).unwrap();
            }
        }
        Way::Tokio(delay) => {
            let socket = open(delay);
            on_tokio(stop, ready, async move {
                let mut socket = xskit::tokio::AsyncSocket::new(socket).unwrap();
                let mut batch = socket.batch(BATCH);
                loop {
                    socket.recv(&mut batch).await.unwrap();
                    if handle(&ages, &mut batch) {
                        socket.send_all(&mut batch).await.unwrap();
                    }
                    socket.recycle(&mut batch).unwrap();
                }
            });
        }
        Way::UdpSocket(delay) => {
            let builder = xskit::net::UdpSocket::builder(name).coalesce(delay);
            let socket = builder.bind(([0; 4], PORT).into()).unwrap();
            on_tokio(stop, ready, async move {
                let mut batch = socket.batch(BATCH);
                loop {
                    socket.recv_batch(&mut batch).await.unwrap();
                    if note(&ages, batch.iter_mut()) {
                        batch.iter_mut().for_each(|mut datagram| datagram.reply());
                        socket.send_batch(&mut batch).await.unwrap();
                    }
                }
            });
        }
        Way::AfPacket => {
            let mut ring = af_packet::Ring::open();
            ready();
            while !stop.load(Relaxed) {
                ring.next_block(|packets| _ = note(&ages, packets));
            }
        }
        Way::KernelSocket => with_kernel_socket(&ages, stop, ready),
    }
}

fn execute(
    executor: Executor,
    socket: Socket,
    ages: &Ages,
    stop: &AtomicBool,
    ready: impl FnOnce(),
) {
    let workers = executor.handle();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                thread::sleep(TICK);
            }
            workers.stop();
        });
        ready();
        let handler = |batch: &mut Batch, socket: &mut Socket| match handle(ages, batch) {
            true => socket.send_all(batch),
            false => Ok(()),
        };
        executor.run([socket], |_| &handler).unwrap();
    });
}

fn on_tokio(
    stop: &AtomicBool,
    ready: impl FnOnce(),
    task: impl Future<Output = ()> + Send + 'static,
) {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let task = tokio::spawn(task);
        ready();
        while !stop.load(Relaxed) {
            tokio::time::sleep(TICK).await;
        }
        assert!(!task.is_finished());
    });
}

fn with_kernel_socket(ages: &Ages, stop: &AtomicBool, ready: impl FnOnce()) {
    let socket = std::net::UdpSocket::bind(("0.0.0.0", PORT)).unwrap();
    socket.set_read_timeout(Some(TICK)).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20)).unwrap();
    let (fd, mut headers) =
        (socket.as_raw_fd(), MultiHeaders::<SockaddrIn>::preallocate(BATCH, None));
    let mut outgoing = MultiHeaders::preallocate(BATCH, None);
    let mut buffers = [[0; PAYLOAD]; BATCH];
    ready();
    while !stop.load(Relaxed) {
        let mut slices = buffers.each_mut().map(|buffer| [IoSliceMut::new(buffer)]);
        let Ok(received) = recvmmsg(fd, &mut headers, &mut slices, MsgFlags::MSG_WAITFORONE, None)
        else {
            continue;
        };
        let (count, source) = received.fold((0, None), |(count, _), one| (count + 1, one.address));
        if note(ages, buffers[..count].iter().map(|buffer| &buffer[..])) {
            let answers = buffers.each_ref().map(|buffer| [IoSlice::new(buffer)]);
            sendmmsg(fd, &mut outgoing, &answers[..count], [source; BATCH], [], MsgFlags::empty())
                .unwrap();
        }
    }
}
