#![forbid(unsafe_code)]
//! A bridge between two interfaces, with a thread for each queue and direction. Both interfaces
//! are on one UMEM, so no packet is copied between them.
//!
//! The bridge takes all of their traffic, so give it interfaces that the host does not use. It
//! switches their stripping of VLAN tags off, and stripping stays off if a signal ends it.
//!
//! Usage: `bridge IFACE IFACE`

use std::sync::mpsc;
use std::thread;

use xskit::packet::finish_checksum;
use xskit::socket::{RecvOnly, SendOnly};
use xskit::{Device, Filter, Port, Socket, Umem};

const FRAMES_PER_QUEUE: u32 = 4096;

/// A socket refills its fill ring with only as many frames as it has received, so one-way traffic
/// cannot leave the other direction without frames.
fn forward(mut from: Socket<RecvOnly>, mut to: Socket<SendOnly>) -> xskit::Result<()> {
    let has_unfinished_checksums =
        Device::query(from.info().interface())?.has_unfinished_checksums();
    let mut batch = from.batch(64);
    loop {
        from.recv(&mut batch)?;
        // A kernel that sends over a veth leaves its checksums for a NIC to finish.
        if has_unfinished_checksums {
            for pieces in batch.packets_mut() {
                finish_checksum(pieces);
            }
        }
        to.send_all(&mut batch)?;
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, left, right] = arguments.as_slice() else {
        return Err("usage: bridge IFACE IFACE".into());
    };
    let left_device = Device::query(left)?;
    let right_device = Device::query(right)?;
    let queues = left_device.rx_queues();
    if queues != right_device.rx_queues() {
        return Err("give both interfaces the same number of queues, with `ethtool -L`".into());
    }

    let umem = Umem::builder().frames(2 * queues * FRAMES_PER_QUEUE).build()?;
    // A packet whose tag the NIC had stripped would leave in the wrong VLAN.
    let tag_guards = [left_device.keep_vlan_tags(), right_device.keep_vlan_tags()];
    let left_port = Port::builder(left, Filter::all()).shared_umem(&umem).open()?;
    let right_port = Port::builder(right, Filter::all()).shared_umem(&umem).open()?;
    // A NIC otherwise drops the packets for other hosts' MAC addresses.
    let _promiscuous = [left_device.promiscuous()?, right_device.promiscuous()?];
    eprintln!("bridging {left} and {right}");
    for guard in &tag_guards {
        if let Err(error) = guard {
            eprintln!("use these links only without VLANs: {error}");
        }
    }

    let (result_sender, results) = mpsc::channel();
    for (left_socket, right_socket) in left_port.into_iter().zip(right_port) {
        let (from_left, to_left) = left_socket.split();
        let (from_right, to_right) = right_socket.split();
        for (from, to) in [(from_left, to_right), (from_right, to_left)] {
            let result_sender = result_sender.clone();
            thread::spawn(move || result_sender.send(forward(from, to)));
        }
    }
    // The program ends with the first thread that fails.
    let first_result = results.recv()?;
    Ok(first_result?)
}
