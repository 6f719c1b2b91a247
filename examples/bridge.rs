#![forbid(unsafe_code)]
//! A bridge between two interfaces, with a thread for each queue and direction. Both are on one
//! UMEM, so no packet is copied between them. It takes all of their traffic: give it interfaces
//! that the host does not use. It switches their stripping of VLAN tags off, and a signal leaves that so.
//!
//! Usage: `bridge IFACE IFACE`

use std::sync::mpsc;
use std::thread;

use xskit::packet::finish_checksum;
use xskit::{Device, Filter, Port, RecvOnly, SendOnly, Socket, Umem};

const FRAMES_PER_QUEUE: u32 = 4096;

/// A socket refills its fill ring with only as many frames as it has received, so one-way traffic
/// cannot leave the other direction without frames.
fn forward(mut from: Socket<RecvOnly>, mut to: Socket<SendOnly>) -> xskit::Result<()> {
    let has_unfinished_checksums =
        Device::query(from.info().interface())?.has_unfinished_checksums();
    let mut batch = from.batch(64);
    loop {
        from.recv(&mut batch)?;
        if has_unfinished_checksums {
            for pieces in batch.packets_mut() {
                finish_checksum(pieces);
            }
        }
        to.send_all(&mut batch)?;
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, left, right] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: bridge IFACE IFACE".into());
    };
    let devices = [Device::query(left)?, Device::query(right)?];
    let queues = devices[0].rx_queues();
    if queues != devices[1].rx_queues() {
        return Err("give both interfaces the same number of queues, with `ethtool -L`".into());
    }
    let umem = Umem::builder().frames(2 * queues * FRAMES_PER_QUEUE).build()?;
    // A packet whose tag the NIC had stripped would leave in the wrong VLAN.
    let tags = devices.each_ref().map(Device::keep_vlan_tags);
    let open = |name| Port::builder(name, Filter::all()).shared_umem(&umem).open();
    let pairs = open(left)?.into_iter().zip(open(right)?);
    let _promiscuous = [devices[0].promiscuous()?, devices[1].promiscuous()?];
    eprintln!("bridging {left} and {right}");
    for error in tags.iter().filter_map(|kept| kept.as_ref().err()) {
        eprintln!("use these links only without VLANs: {error}");
    }

    let (ended, first_to_end) = mpsc::channel();
    for (left, right) in pairs {
        let ((from_left, to_left), (from_right, to_right)) = (left.split(), right.split());
        for (from, to) in [(from_left, to_right), (from_right, to_left)] {
            let ended = ended.clone();
            thread::spawn(move || ended.send(forward(from, to)));
        }
    }
    Ok(first_to_end.recv()??)
}
