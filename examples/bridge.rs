#![forbid(unsafe_code)]
//! A bridge between queue 0 of two interfaces. Both are on one UMEM, so no packet is copied between
//! them. It takes all of their traffic: give it interfaces that the host does not use.
//!
//! Usage: `bridge IFACE IFACE`

use std::sync::mpsc;
use std::thread;

use xskit::{Device, Filter, Port, RecvOnly, SendOnly, Socket, Umem};

/// Each side takes back only as many frames as it has received into, so one-way traffic cannot
/// drain the pool towards the other.
fn forward(mut from: Socket<RecvOnly>, mut to: Socket<SendOnly>) -> xskit::Result<()> {
    let mut batch = from.batch(64);
    loop {
        from.recv(&mut batch)?;
        to.send_all(&mut batch)?;
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, left, right] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: bridge IFACE IFACE".into());
    };
    let umem = Umem::builder().frames(16384).build()?;
    let open = |name| -> Result<_, Box<dyn std::error::Error>> {
        let port = Port::builder(name, Filter::all()).queues([0]).shared_umem(&umem).open()?;
        Ok((
            port.into_iter().next().ok_or("no socket")?.split(),
            Device::query(name)?.promiscuous()?,
        ))
    };
    let (((from_left, to_left), _left), ((from_right, to_right), _right)) =
        (open(left)?, open(right)?);
    eprintln!("bridging {left} and {right}");

    let (ended, first_to_end) = mpsc::channel();
    for (from, to) in [(from_left, to_right), (from_right, to_left)] {
        let ended = ended.clone();
        thread::spawn(move || ended.send(forward(from, to)));
    }
    Ok(first_to_end.recv()??)
}
