#![forbid(unsafe_code)]
//! Two traffic classes, with a TX ring each on every queue of the NIC. A UDP echo in which the answers
//! to packets marked Expedited Forwarding strictly overtake the others of their queue.
//!
//! Usage: `priority IFACE PORT`

use std::sync::mpsc;
use std::thread;

use xskit::packet::udp;
use xskit::queue::Queues;
use xskit::{Binding, Device, Filter, Program, SocketOptions, Umem};

/// The most packets of each class that wait for room in their TX ring.
const BACKLOG: usize = 1024;
/// The most bulk packets that an urgent one can find ahead of it.
const BULK_RING: u32 = 32;

/// Whether this is an IPv4 packet whose DSCP is Expedited Forwarding.
fn is_expedited(packet: &[u8]) -> bool {
    const IPV4: [u8; 2] = [0x08, 0x00];
    const EXPEDITED_FORWARDING: u8 = 46;
    // The EtherType follows two MAC addresses, and the type of service is the second byte of IPv4.
    let Some(&[type_high, type_low, _version, type_of_service]) = packet.get(12..16) else {
        return false;
    };
    [type_high, type_low] == IPV4 && type_of_service >> 2 == EXPEDITED_FORWARDING
}

/// Spins on one queue of the NIC.
fn serve(umem: &Umem, queues: Queues) -> xskit::Result<()> {
    let (mut fill, mut comp, mut rx, mut urgent_tx) = queues;
    // A second TX ring on the same queue. Its frames come back through the same completion ring.
    let mut bulk_tx = comp.join_tx(&SocketOptions::new().tx_ring(BULK_RING))?;
    let mut received = umem.batch(BACKLOG);
    let mut urgent = umem.batch(BACKLOG);
    let mut bulk = umem.batch(BACKLOG);
    loop {
        let count = rx.recv(&mut received)?;
        received.retain_mut(|packet| udp::reflect(packet).is_ok());
        received.move_if(&mut urgent, |packet| is_expedited(packet))?;
        bulk.append(&mut received)?;
        // These packets found their backlog full, and are dropped.
        received.clear();

        urgent_tx.send(&mut urgent)?;
        urgent_tx.kick()?;
        // Bulk packets go only once the kernel has taken every urgent one.
        if urgent.is_empty() && urgent_tx.info().occupancy().tx == 0 {
            bulk_tx.send(&mut bulk)?;
            bulk_tx.kick()?;
        }

        // Sent frames go to the pool, and the pool replaces the frames that were received into.
        comp.reap()?;
        fill.refill(count)?;
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, udp_port] = arguments.as_slice() else {
        return Err("usage: priority IFACE PORT".into());
    };
    // Only the host's own addresses, or the echo would also answer for hosts that it routes to.
    let addresses = Device::query(interface)?.addresses()?;
    let filter = Filter::udp_to(addresses, udp_port.parse()?);
    let program = Program::builder(filter).attach(interface)?;
    let (result_sender, results) = mpsc::channel();
    for queue in 0..Device::query(interface)?.rx_queues() {
        let umem = Umem::builder().build()?;
        let (fill, comp, rx, tx) = Binding::new(interface, queue).rx_tx(&umem)?;
        program.register(&rx)?;
        let result_sender = result_sender.clone();
        thread::spawn(move || result_sender.send(serve(&umem, (fill, comp, rx, tx))));
    }
    // The program ends with the first thread that fails.
    let first_result = results.recv()?;
    Ok(first_result?)
}
