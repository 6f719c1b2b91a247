#![forbid(unsafe_code)]
//! A UDP echo in two stages: the executor's workers receive from every queue, and one other thread answers.
//! Whole batches pass between them, and no packet is copied.
//!
//! Usage: `pipeline IFACE PORT`

use std::{mem, thread};

use crossbeam_channel::bounded;
use xskit::executor::Executor;
use xskit::packet::udp;
use xskit::{Batch, Device, Error, Filter, Port, Umem};

const FRAMES_PER_QUEUE: u32 = 4096;
const BATCH: usize = 64;
const BATCHES_IN_FLIGHT: usize = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, udp_port] = arguments.as_slice() else {
        return Err("usage: pipeline IFACE PORT".into());
    };
    let device = Device::query(interface)?;
    // With one UMEM for all queues, any socket can send what any other has received.
    let frames = device.rx_queues() * FRAMES_PER_QUEUE;
    let umem = Umem::builder().frames(frames).build()?;
    let filter = Filter::udp_to(device.addresses()?, udp_port.parse()?);
    let port = Port::builder(interface, filter).shared_umem(&umem).open()?;
    eprintln!("echoing on {interface} in {} mode", port.mode());
    let mut receivers = Vec::new();
    let mut senders = Vec::new();
    for socket in port {
        let (receiver, sender) = socket.split();
        receivers.push(receiver);
        senders.push(sender);
    }

    // Full batches go to the second stage, and come back empty. So nothing is allocated, and the
    // first stage waits if the second is slow.
    let (to_answer, received) = bounded::<Batch>(BATCHES_IN_FLIGHT);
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
            // The executor keeps an empty batch in exchange for its full one.
            let empty = emptied.recv().map_err(Error::other)?;
            let full = mem::replace(batch, empty);
            to_answer.send(full).map_err(Error::other)
        }
    });
    // Closing the channel ends the second stage. Its error comes first, since it would also have
    // made the first stage fail.
    drop(to_answer);
    let answered = answering.join().map_err(|_| "the second stage panicked")?;
    answered?;
    receiving?;
    Ok(())
}
