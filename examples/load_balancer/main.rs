#![forbid(unsafe_code)]
//! A layer-4 load balancer for direct server return. It changes only the Ethernet addresses, so the
//! backends are on the same link, have the service's IP address too, and answer clients themselves.
//!
//! Usage: `load_balancer IFACE PORT [--track | --in-kernel] [--hints] BACKEND_MAC...`
//!
//! With `--in-kernel` an XDP program of its own does the balancing. That program cannot finish the checksums of
//! a client on the same machine.

mod balancer;
mod in_kernel;

use balancer::{Balancer, Mac};
use xskit::executor::Executor;
use xskit::packet::finish_checksum;
use xskit::umem::Hint;
use xskit::{Action, Device, Filter, Match, Port};

const USAGE: &str =
    "usage: load_balancer IFACE PORT [--track | --in-kernel] [--hints] BACKEND_MAC...";

fn parse_mac(text: &str) -> Option<Mac> {
    let mut bytes = Vec::new();
    for digits in text.split(':') {
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
    }
    bytes.try_into().ok()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, service, rest @ ..] = arguments.as_slice() else {
        return Err(USAGE.into());
    };
    let mut track = false;
    let mut is_in_kernel = false;
    let mut hints = Vec::new();
    let mut backends = Vec::new();
    for argument in rest {
        match argument.as_str() {
            "--track" => track = true,
            "--in-kernel" => is_in_kernel = true,
            "--hints" => hints = vec![Hint::Hash, Hint::Headers],
            mac => backends.push(parse_mac(mac).ok_or(USAGE)?),
        }
    }
    if backends.is_empty() || (track && is_in_kernel) {
        return Err(USAGE.into());
    }

    let service_port: u16 = service.parse()?;
    let port = if is_in_kernel {
        in_kernel::open(interface, service_port, &backends, !hints.is_empty())?
    } else {
        let tcp_or_udp = Match::tcp().or(Match::udp());
        let to_service = tcp_or_udp.and(Match::destination_ports([service_port]));
        let filter = Filter::none().rule(Match::untagged().and(to_service), Action::Socket);
        Port::builder(interface, filter).hints(hints).open()?
    };
    eprintln!("balancing on {interface} in {} mode", port.mode());
    for fallback in port.fallbacks() {
        eprintln!("{fallback}");
    }
    let has_unfinished_checksums = Device::query(interface)?.has_unfinished_checksums();
    // The NIC keeps a flow on one queue, so the workers share nothing.
    Executor::new().run(port, |_worker| {
        let mut balancer = Balancer::new(&backends, track);
        move |batch, socket| {
            batch.retain_mut(|packet| balancer.forward(packet));
            // A client on the same machine leaves its checksums for a NIC to finish.
            if has_unfinished_checksums {
                for pieces in batch.packets_mut() {
                    finish_checksum(pieces);
                }
            }
            socket.send_all(batch)
        }
    })?;
    Ok(())
}
