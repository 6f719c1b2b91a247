#![forbid(unsafe_code)]
//! The shortest receiver: prints the length of each UDP packet for a port, on queue 0.
//!
//! Usage: `receive IFACE PORT`

use xskit::{Filter, Port};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, interface, udp_port] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: receive IFACE PORT".into());
    };
    let mut port =
        Port::builder(interface, Filter::udp_port(udp_port.parse()?)).queues([0]).open()?;
    loop {
        let packet = port.sockets_mut()[0].recv_one()?;
        println!("{} bytes", packet.len());
    }
}
