//! Opening a port that gets copies: an ordinary port on a private veth, to which tc clones the packets.

use super::config::{PortConfig, ProgramSource};
use super::open::open_port;
use super::opened::Port;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::program::{Copier, CopyVeth};
use crate::socket::RecvOnly;
use crate::umem::Framing;
use crate::want::Want;

const OPERATION: &str = "open a port for copies";
/// More would only cost memory.
const MOST_QUEUES: u32 = 1024;

pub(super) fn open_copies<F: Framing>(
    interface: &str,
    config: &PortConfig,
) -> Result<Port<RecvOnly, F>> {
    let located = |error: Error| error.on(interface);
    config.validate().map_err(located)?;
    refuse_settings_for_taking(config).map_err(located)?;
    let device = Device::query(interface)?;
    if !device.has_ethernet_header() {
        let reason = "the interface's packets have no Ethernet header";
        let remedy = "watch it with tcpdump, or copy from the Ethernet interface that carries it";
        return Err(located(Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy)));
    }
    let queues = count_queues(config, &device).map_err(located)?;

    let mut on_veth = config.clone();
    on_veth.is_for_copies = true;
    on_veth.native = Want::Required;
    on_veth.set_zero_copy(Want::Never);
    // One merged packet comes as dozens of copies, and the sockets need no frames for sending.
    on_veth.options.has_deepest_rx_ring = config.shared_umem.is_none();
    let veth = CopyVeth::new(&device, queues)?;
    let port: Port<RecvOnly, F> = veth.at_far_end(|| open_port(interface, &on_veth))?;

    let program = port.program().expect("its filter is the bundled program's");
    let copier = Copier::start(&device, veth, program).map_err(located)?;
    for socket in port.sockets() {
        copier.add(socket.info());
    }
    let resources = port.sockets()[0].port_resources().expect("the socket is a port's");
    resources.copier.get_or_init(|| copier);
    Ok(port)
}

fn refuse_settings_for_taking(config: &PortConfig) -> Result<()> {
    let setting = if !matches!(config.program, ProgramSource::Bundled(_)) {
        "a program of your own"
    } else if config.zero_copy() == Want::Required {
        "zero-copy mode"
    } else if config.is_replaceable || config.takes_over {
        "a take-over"
    } else if config.is_dumpable {
        "`dumpable`"
    } else if config.sharing.starts_chain {
        "libxdp's chain"
    } else if config.gives_back {
        "`give_back`"
    } else {
        return Ok(());
    };
    let reason = format!("{setting} suits only a port that takes packets");
    Err(Error::invalid(OPERATION, reason, "leave that setting out, or use `open_receivers`"))
}

fn count_queues(config: &PortConfig, device: &Device) -> Result<u32> {
    let Some(queues) = &config.queues else { return Ok(device.rx_queues().min(MOST_QUEUES)) };
    let count = queues.len().min(MOST_QUEUES as usize) as u32;
    if queues.iter().copied().eq(0..count) {
        return Ok(count);
    }
    let reason =
        "copies are spread over the sockets by their flows, and not by the interface's queues";
    let remedy = format!("ask for n sockets with `queues(0..n)`, where n is at most {MOST_QUEUES}");
    Err(Error::invalid(OPERATION, reason, remedy))
}
