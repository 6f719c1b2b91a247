#![forbid(unsafe_code)]
//! Two traffic classes, with a TX ring each on every queue of the NIC. A UDP echo in which the answers
//! to packets marked Expedited Forwarding strictly overtake the others of their queue.
//!
//! Usage: `priority IFACE PORT`

use std::sync::mpsc;
use std::thread;

use xskit::packet::udp;
use xskit::{Binding, Device, Filter, Program, Queues, SocketOptions, Umem};

const BACKLOG: usize = 1024;
/// The most bulk packets that an urgent one can find ahead of it.
const BULK_RING: u32 = 32;

fn is_expedited(packet: &[u8]) -> bool {
    const EXPEDITED_FORWARDING: u8 = 46;
    packet
        .get(12..16)
        .is_some_and(|bytes| bytes[..2] == [8, 0] && bytes[3] >> 2 == EXPEDITED_FORWARDING)
}

/// Spins on one queue of the NIC.
fn serve(umem: &Umem, queues: Queues) -> xskit::Result<()> {
    let (mut fill, mut comp, mut rx, mut urgent_tx) = queues;
    let mut bulk_tx = comp.join_tx(&SocketOptions::new().tx_ring(BULK_RING))?;
    let [mut received, mut urgent, mut bulk] = [(); 3].map(|()| umem.batch(BACKLOG));
    loop {
        let count = rx.recv(&mut received)?;
        received.retain_mut(|packet| udp::reflect(packet).is_ok());
        received.move_if(&mut urgent, |packet| is_expedited(packet))?;
        bulk.append(&mut received)?;
        // What finds its backlog full is dropped.
        received.clear();

        urgent_tx.send(&mut urgent)?;
        urgent_tx.kick()?;
        if urgent.is_empty() && urgent_tx.info().occupancy().tx == 0 {
            bulk_tx.send(&mut bulk)?;
            bulk_tx.kick()?;
        }
        comp.reap()?;
        fill.refill(count)?;
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, interface, udp_port] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: priority IFACE PORT".into());
    };
    let filter = Filter::udp_to(Device::query(interface)?.addresses()?, udp_port.parse()?);
    let program = Program::builder(filter).attach(interface)?;
    let (ended, first_to_end) = mpsc::channel();
    for queue in 0..Device::query(interface)?.rx_queues() {
        let (umem, ended) = (Umem::builder().build()?, ended.clone());
        let (fill, comp, rx, tx) = Binding::new(interface, queue).rx_tx(&umem)?;
        program.register(&rx)?;
        thread::spawn(move || ended.send(serve(&umem, (fill, comp, rx, tx))));
    }
    Ok(first_to_end.recv()??)
}
