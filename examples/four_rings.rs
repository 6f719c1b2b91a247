#![forbid(unsafe_code)]
//! The fill, completion, RX and TX rings by hand: sends each UDP packet for a port back where it
//! came from, with its MAC addresses swapped. One spinning thread serves all of the NIC's queues.
//!
//! Usage: `four_rings IFACE PORT`

use xskit::packet::swap_macs;
use xskit::{
    Batch, Binding, CompQueue, Device, FillQueue, Filter, Program, RxQueue, TxQueue, Umem,
};

/// Our ends of the four rings of one of the NIC's queues.
struct Rings {
    /// Gives the kernel empty frames to receive into.
    fill: FillQueue,
    /// Brings the received packets.
    rx: RxQueue,
    /// Takes the packets to send.
    tx: TxQueue,
    /// Brings back the frames of packets that have been sent.
    comp: CompQueue,
    /// Owns the packets between the RX ring and the TX ring.
    batch: Batch,
}

impl Rings {
    /// Moves each frame on by one step. None of these calls waits.
    fn turn(&mut self) -> xskit::Result<()> {
        // A full TX ring leaves packets in the batch. They must go before new ones can come.
        if self.batch.is_empty() {
            self.rx.recv(&mut self.batch)?;
            for mut packet in &mut self.batch {
                swap_macs(&mut packet);
            }
        }
        self.tx.send(&mut self.batch)?;
        // The kernel looks at the TX ring only when it is told to.
        self.tx.kick()?;
        // Each received packet used up a frame of the fill ring, and the sent frames replace those.
        self.comp.reap_into(&mut self.fill)?;
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, udp_port] = arguments.as_slice() else {
        return Err("usage: four_rings IFACE PORT".into());
    };
    let filter = Filter::udp_port(udp_port.parse()?);
    let program = Program::builder(filter).attach(interface)?;

    let mut all_rings = Vec::new();
    for queue in 0..Device::query(interface)?.rx_queues() {
        let umem = Umem::builder().build()?;
        // Binding also fills the fill ring for the first time.
        let (fill, comp, rx, tx) = Binding::new(interface, queue).rx_tx(&umem)?;
        // From here on, the program sends this queue's matching packets to the socket.
        program.register(&rx)?;
        all_rings.push(Rings { fill, rx, tx, comp, batch: umem.batch(64) });
    }

    loop {
        for rings in &mut all_rings {
            rings.turn()?;
        }
    }
}
