//! The contestants. Each notes the age of the packets that it gets, or else sends them back.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use hdrhistogram::Histogram;
use nix::sys::socket::{
    MsgFlags, MultiHeaders, SockaddrIn, recvmmsg, sendmmsg, setsockopt, sockopt,
};
use xskit::executor::{Executor, Wait};
use xskit::packet::udp;
use xskit::testing::VethPair;
use xskit::{Batch, Filter, Port, Socket};
use xskit_lab::{Control, Server};

use crate::af_packet::PacketRing;
use crate::{PAYLOAD, now};

pub const PORT: u16 = 7777;
const BATCH: usize = 64;
/// How often a server looks whether it should stop.
pub const TICK: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contestant {
    Executor(Wait),
    /// The executor, coalescing, with the NIC's interrupts deferred.
    Deferred,
    Blocking,
    /// These two have their default delay, or none.
    Tokio {
        coalesces: bool,
    },
    UdpSocket {
        coalesces: bool,
    },
    AfPacket,
    KernelSocket,
}

pub const CONTESTANTS: [(&str, Contestant); 13] = [
    ("Coalesce", Contestant::Executor(Wait::Coalesce)),
    ("Coalesce, deferred", Contestant::Deferred),
    ("Adaptive", Contestant::Executor(Wait::Adaptive)),
    ("Sleep", Contestant::Executor(Wait::Sleep)),
    ("Spin", Contestant::Executor(Wait::Spin)),
    ("BusyPoll", Contestant::Executor(Wait::BusyPoll)),
    ("blocking calls", Contestant::Blocking),
    ("tokio", Contestant::Tokio { coalesces: true }),
    ("tokio, no delay", Contestant::Tokio { coalesces: false }),
    ("UdpSocket", Contestant::UdpSocket { coalesces: true }),
    ("UdpSocket, no delay", Contestant::UdpSocket { coalesces: false }),
    ("AF_PACKET V3", Contestant::AfPacket),
    ("kernel UDP socket", Contestant::KernelSocket),
];

/// Where the ages go, in nanoseconds. A server without it echoes.
type Ages = Option<Arc<Mutex<Histogram<u64>>>>;

/// Records the ages of `packets`, each of which ends with its payload.
fn record_ages(ages: &Mutex<Histogram<u64>>, packets: impl Iterator<Item: Deref<Target = [u8]>>) {
    let now = now();
    let mut ages = ages.lock().unwrap();
    for packet in packets {
        let stamp = packet[packet.len() - PAYLOAD..].first_chunk().unwrap();
        *ages += now.saturating_sub(u64::from_ne_bytes(*stamp));
    }
}

/// Says whether `batch` now has answers.
fn handle(ages: &Ages, batch: &mut Batch) -> bool {
    if let Some(ages) = ages {
        record_ages(ages, batch.iter());
        return false;
    }
    batch.retain_mut(|packet| udp::reflect(packet).is_ok());
    true
}

impl Contestant {
    pub fn start(self, veth: &VethPair, core: usize, ages: Ages) -> Server {
        let interface = veth.near().name().to_owned();
        Server::start(core, move |control| self.serve(&interface, ages, &control))
    }

    fn serve(self, interface: &str, ages: Ages, control: &Control) {
        match self {
            Self::Executor(wait) => {
                let executor = Executor::new().wait(wait);
                on_executor(executor, open(interface), &ages, control);
            }
            Self::Deferred => {
                let executor = Executor::new().wait(Wait::Coalesce).defer_interrupts(true);
                on_executor(executor, open(interface), &ages, control);
            }
            Self::Blocking => on_thread(open(interface), &ages, control),
            Self::Tokio { coalesces } => {
                let mut socket = open(interface);
                if !coalesces {
                    socket.coalesce(Duration::ZERO);
                }
                on_tokio(serve_packets(socket, ages), control);
            }
            Self::UdpSocket { coalesces } => {
                let mut builder = xskit::net::UdpSocket::builder(interface);
                if !coalesces {
                    builder = builder.coalesce(Duration::ZERO);
                }
                let socket = builder.bind(([0; 4], PORT).into()).unwrap();
                on_tokio(serve_datagrams(socket, ages), control);
            }
            Self::AfPacket => on_af_packet(&ages, control),
            Self::KernelSocket => on_kernel_socket(&ages, control),
        }
    }
}

fn open(interface: &str) -> Socket {
    let port = Port::builder(interface, Filter::udp_port(PORT)).open().unwrap();
    port.into_iter().next().unwrap()
}

fn on_thread(mut socket: Socket, ages: &Ages, control: &Control) {
    let mut batch = socket.batch(BATCH);
    control.ready();
    while !control.should_stop() {
        socket.recv_timeout(&mut batch, TICK).unwrap();
        if handle(ages, &mut batch) {
            socket.send_all(&mut batch).unwrap();
        }
        socket.recycle(&mut batch).unwrap();
    }
}

fn on_executor(executor: Executor, socket: Socket, ages: &Ages, control: &Control) {
    let workers = executor.handle();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !control.should_stop() {
                thread::sleep(TICK);
            }
            workers.stop();
        });
        control.ready();
        let handler = |batch: &mut Batch, socket: &mut Socket| {
            if handle(ages, batch) {
                socket.send_all(batch)?;
            }
            Ok(())
        };
        executor.run([socket], |_| &handler).unwrap();
    });
}

async fn serve_packets(socket: Socket, ages: Ages) {
    let mut socket = xskit::tokio::AsyncSocket::new(socket).unwrap();
    let mut batch = socket.batch(BATCH);
    loop {
        socket.recv(&mut batch).await.unwrap();
        if handle(&ages, &mut batch) {
            socket.send_all(&mut batch).await.unwrap();
        }
        socket.recycle(&mut batch).unwrap();
    }
}

async fn serve_datagrams(socket: xskit::net::UdpSocket, ages: Ages) {
    let mut batch = socket.batch(BATCH);
    loop {
        socket.recv_batch(&mut batch).await.unwrap();
        if let Some(ages) = &ages {
            record_ages(ages, batch.iter_mut());
            continue;
        }
        for mut datagram in batch.iter_mut() {
            datagram.reply();
        }
        socket.send_batch(&mut batch).await.unwrap();
    }
}

fn on_tokio(task: impl Future<Output = ()> + Send + 'static, control: &Control) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let task = tokio::spawn(task);
        control.ready();
        while !control.should_stop() {
            tokio::time::sleep(TICK).await;
        }
        assert!(!task.is_finished());
    });
}

fn on_af_packet(ages: &Ages, control: &Control) {
    let ages = ages.as_ref().expect("it cannot echo");
    let mut ring = PacketRing::open();
    control.ready();
    while !control.should_stop() {
        ring.next_block(|packets| record_ages(ages, packets));
    }
}

fn on_kernel_socket(ages: &Ages, control: &Control) {
    let socket = std::net::UdpSocket::bind(("0.0.0.0", PORT)).unwrap();
    socket.set_read_timeout(Some(TICK)).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20)).unwrap();
    let fd = socket.as_raw_fd();
    let mut incoming = MultiHeaders::<SockaddrIn>::preallocate(BATCH, None);
    let mut outgoing = MultiHeaders::preallocate(BATCH, None);
    let mut buffers = [[0; PAYLOAD]; BATCH];
    control.ready();
    while !control.should_stop() {
        let mut slices = buffers.each_mut().map(|buffer| [IoSliceMut::new(buffer)]);
        let Ok(received) = recvmmsg(fd, &mut incoming, &mut slices, MsgFlags::MSG_WAITFORONE, None)
        else {
            continue;
        };
        let mut count = 0;
        // There is only one client.
        let mut client = None;
        for message in received {
            count += 1;
            client = message.address;
        }
        if let Some(ages) = ages {
            record_ages(ages, buffers[..count].iter().map(|buffer| &buffer[..]));
        } else {
            let answers = buffers.each_ref().map(|buffer| [IoSlice::new(buffer)]);
            sendmmsg(fd, &mut outgoing, &answers[..count], [client; BATCH], [], MsgFlags::empty())
                .unwrap();
        }
    }
}
