#![forbid(unsafe_code)]
//! A UDP echo on queue 0 in two stages: a pinned worker receives, and another thread answers.
//! Whole batches pass between them, and no packet is copied.
//!
//! Usage: `pipeline IFACE PORT`

use std::{mem, thread};

use crossbeam_channel::bounded;
use xskit::executor::Executor;
use xskit::packet::udp;
use xskit::{Error, Filter, Port};

const BATCH: usize = 64;
const BATCHES_IN_FLIGHT: usize = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, interface, udp_port] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: pipeline IFACE PORT".into());
    };
    let port = Port::builder(interface, Filter::udp_port(udp_port.parse()?)).queues([0]).open()?;
    eprintln!("echoing on {interface} in {} mode", port.mode());
    let (receiver, mut sender) = port.into_iter().next().ok_or("no socket")?.split();

    // Empty batches travel back, so nothing is allocated, and a slow second stage holds up the first.
    let (to_answer, received) = bounded::<xskit::Batch>(BATCHES_IN_FLIGHT);
    let (to_reuse, emptied) = bounded(BATCHES_IN_FLIGHT + 1);
    for _ in 0..BATCHES_IN_FLIGHT {
        to_reuse.send(receiver.batch(BATCH))?;
    }

    let answering = thread::spawn(move || {
        for mut batch in received {
            batch.retain_mut(|packet| udp::reflect(packet).is_ok());
            sender.send_all(&mut batch)?;
            to_reuse.send(batch).map_err(Error::other)?;
        }
        sender.flush()
    });
    let receiving = Executor::new().batch_size(BATCH).run([receiver], |_worker| {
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
