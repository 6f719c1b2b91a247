//! Loading `balance.bpf.c`, and telling it of the service.

use std::error::Error;

use aya::maps::{Array, Map, MapData};
use xskit::Port;
use xskit::program::{CustomProgram, CustomProgramBuilder};

use crate::balancer::Mac;

/// The port's sockets get only what the program cannot balance.
pub fn open(
    interface: &str,
    service_port: u16,
    backends: &[Mac],
    with_hints: bool,
) -> Result<Port, Box<dyn Error>> {
    let function = if with_hints { "by_hint" } else { "by_headers" };
    // xskit sees that `by_hint` calls the driver, and binds that program to the interface.
    let builder = CustomProgramBuilder::from_bytes(include_bytes!("balance.bpf.o"));
    let port = Port::with_program(interface, builder.program(function)).open()?;
    let program = port.custom_program().ok_or("the port has no program")?;

    let mut macs = array::<Mac>(program, "backends")?;
    for (index, mac) in (0..).zip(backends) {
        macs.set(index, mac, 0)?;
    }
    // The program passes everything until it has this `struct service`.
    let service = [service_port, backends.len().try_into()?];
    array::<[u16; 2]>(program, "service")?.set(0, service, 0)?;
    Ok(port)
}

fn array<T: aya::Pod>(
    program: &CustomProgram,
    name: &str,
) -> Result<Array<MapData, T>, Box<dyn Error>> {
    let fd = program.map(name).ok_or("the object lacks a map")?.try_clone_to_owned()?;
    Ok(Map::Array(MapData::from_fd(fd)?).try_into()?)
}
