#![forbid(unsafe_code)]
//! A UDP echo on every queue, under a program that libbpf-rs loads and attaches. xskit sees only its map.
//!
//! Usage: `own_program IFACE PORT`

use std::os::fd::AsFd;

use libbpf_rs::{MapCore, MapFlags, ObjectBuilder};
use xskit::executor::Executor;
use xskit::packet::udp;
use xskit::{Device, Port, SocketMap};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, interface, udp_port] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: own_program IFACE PORT".into());
    };
    // Copied, because libelf wants the object aligned.
    let bytes = include_bytes!("steer.bpf.o").to_vec();
    let object = ObjectBuilder::default().open_memory(&bytes)?.load()?;
    let map = |name| object.maps().find(|map| map.name() == name).ok_or("a map is missing");
    let key = udp_port.parse::<u16>()?.to_ne_bytes();
    map("ports")?.update(&key, &0_u64.to_ne_bytes(), MapFlags::ANY)?;
    let program = object.progs_mut().next().ok_or("the program is missing")?;
    let device = Device::query(interface)?;
    let _link = program.attach_xdp(device.index().try_into()?)?;

    let sockets = SocketMap::from_fd(map("sockets")?.as_fd().try_clone_to_owned()?)?;
    let port = Port::with_socket_map(interface, sockets).open()?;
    // The program takes the port at any address, and only the host's own are to answer.
    let addresses = device.addresses()?;
    let is_for_host = |packet: &[u8]| {
        udp::parse(packet).is_ok_and(|parsed| addresses.contains(&parsed.destination.address.ip()))
    };
    Executor::new().run(port, |_worker| {
        |batch, socket| {
            batch.retain_mut(|packet| is_for_host(packet) && udp::reflect(packet).is_ok());
            socket.send_all(batch)
        }
    })?;
    Ok(())
}
