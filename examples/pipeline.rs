#![forbid(unsafe_code)]
//! A UDP echo in two stages: pinned workers receive from every queue, and one other thread answers.
//! Whole batches pass between them, and no packet is copied.
//!
//! Usage: `pipeline IFACE PORT`

use std::{mem, thread};

use crossbeam_channel::bounded;
use xskit::executor::Executor;
use xskit::packet::udp;
use xskit::{Device, Error, Filter, Port, Socket, Umem};

const FRAMES_PER_QUEUE: u32 = 4096;
const BATCH: usize = 64;
const BATCHES_IN_FLIGHT: usize = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, interface, udp_port] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: pipeline IFACE PORT".into());
    };
    let device = Device::query(interface)?;
    // With one UMEM for all queues, any socket can send what any other has received.
    let frames = device.rx_queues() * FRAMES_PER_QUEUE;
    let umem = Umem::builder().frames(frames).build()?;
    let filter = Filter::udp_to(device.addresses()?, udp_port.parse()?);
    let port = Port::builder(interface, filter).shared_umem(&umem).open()?;
    eprintln!("echoing on {interface} in {} mode", port.mode());
    let (receivers, mut senders): (Vec<_>, Vec<_>) = port.into_iter().map(Socket::split).unzip();

    // Empty batches travel back, so nothing is allocated, and a slow second stage holds up the first.
    let (to_answer, received) = bounded::<xskit::Batch>(BATCHES_IN_FLIGHT);
    let (to_reuse, emptied) = bounded(BATCHES_IN_FLIGHT + receivers.len());
    for _ in 0..BATCHES_IN_FLIGHT {
        to_reuse.send(umem.batch(BATCH))?;
    }

    let answering = thread::spawn(move || {
        for mut batch in received {
            batch.retain_mut(|packet| udp::reflect(packet).is_ok());
            senders[0].send_all(&mut batch)?;
            to_reuse.send(batch).map_err(Error::other)?;
        }
        senders[0].flush()
    });
    let receiving = Executor::new().batch_size(BATCH).run(receivers, |_worker| {
        |batch, _socket| {
            let full = mem::replace(batch, emptied.recv().map_err(Error::other)?);
            to_answer.send(full).map_err(Error::other)
        }
    });
    drop(to_answer);
    answering.join().map_err(|_| "the second stage panicked")??;
    receiving?;
    Ok(())
}
