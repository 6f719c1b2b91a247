#![forbid(unsafe_code)]
//! A UDP echo on every queue, under a program that libbpf-rs loads and attaches. xskit sees only its map.
//!
//! Usage: `own_program IFACE PORT`

use std::os::fd::AsFd;

use libbpf_rs::{MapCore, MapFlags, ObjectBuilder};
use xskit::executor::Executor;
use xskit::packet::udp;
use xskit::program::SocketMap;
use xskit::{Device, Port};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, udp_port] = arguments.as_slice() else {
        return Err("usage: own_program IFACE PORT".into());
    };
    let udp_port: u16 = udp_port.parse()?;

    // The bytes are copied, because libelf wants the object aligned.
    let bytes = include_bytes!("steer.bpf.o").to_vec();
    let object = ObjectBuilder::default().open_memory(&bytes)?.load()?;
    let find_map = |name| object.maps().find(|map| map.name() == name).ok_or("a map is missing");

    // The program takes the UDP ports that are keys of this map. The value counts a port's packets.
    let count: u64 = 0;
    find_map("ports")?.update(&udp_port.to_ne_bytes(), &count.to_ne_bytes(), MapFlags::ANY)?;

    // The program stays attached for as long as the link is kept.
    let program = object.progs_mut().next().ok_or("the program is missing")?;
    let device = Device::query(interface)?;
    let _link = program.attach_xdp(device.index().try_into()?)?;

    // xskit opens a socket on each queue, and puts it in the program's map.
    let map_descriptor = find_map("sockets")?.as_fd().try_clone_to_owned()?;
    let socket_map = SocketMap::from_fd(map_descriptor)?;
    let port = Port::with_socket_map(interface, socket_map).open()?;

    // The program takes the UDP port at any address, but the echo answers only at the host's own.
    let addresses = device.addresses()?;
    let is_for_host = |packet: &[u8]| match udp::parse(packet) {
        Ok(parsed) => addresses.contains(&parsed.destination.address.ip()),
        Err(_) => false,
    };
    Executor::new().run(port, |_worker| {
        |batch, socket| {
            batch.retain_mut(|packet| is_for_host(packet) && udp::reflect(packet).is_ok());
            socket.send_all(batch)
        }
    })?;
    Ok(())
}
