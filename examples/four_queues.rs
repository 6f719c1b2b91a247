#![forbid(unsafe_code)]
//! The four queues by hand: sends each UDP packet for a port on queue 0 back where it came from,
//! with its MAC addresses swapped. It spins, and so keeps one core busy.
//!
//! Usage: `four_queues IFACE PORT`

use xskit::packet::swap_macs;
use xskit::{Binding, Filter, Program, Umem};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, interface, udp_port] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: four_queues IFACE PORT".into());
    };
    let umem = Umem::builder().build()?;
    let (mut fill, mut comp, mut rx, mut tx) = Binding::new(interface, 0).rx_tx(&umem)?;
    let program = Program::builder(Filter::udp_port(udp_port.parse()?)).attach(interface)?;
    program.register(&rx)?;

    let mut batch = umem.batch(64);
    loop {
        rx.recv(&mut batch)?;
        for mut packet in &mut batch {
            swap_macs(&mut packet);
        }
        // A full TX ring leaves packets in the batch, and only reaping makes room.
        loop {
            tx.send(&mut batch)?;
            tx.kick()?;
            comp.reap_into(&mut fill)?;
            if batch.is_empty() {
                break;
            }
        }
    }
}
