#![forbid(unsafe_code)]
//! A layer-4 load balancer for direct server return. It changes only the Ethernet addresses, so the
//! backends are on the same link, have the service's IP address too, and answer clients themselves.
//!
//! Usage: `load_balancer IFACE PORT [--track] [--hints] BACKEND_MAC...`

mod balancer;

use balancer::{Balancer, Mac};
use xskit::executor::Executor;
use xskit::packet::finish_checksum;
use xskit::{Action, Device, Filter, Hint, Match, Port};

const USAGE: &str = "usage: load_balancer IFACE PORT [--track] [--hints] BACKEND_MAC...";

fn parse_mac(text: &str) -> Option<Mac> {
    let bytes = text.split(':').map(|byte| u8::from_str_radix(byte, 16).ok());
    bytes.collect::<Option<Vec<u8>>>()?.try_into().ok()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, interface, service, rest @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(USAGE.into());
    };
    let (mut track, mut hints, mut backends) = (false, Vec::new(), Vec::new());
    for argument in rest {
        match argument.as_str() {
            "--track" => track = true,
            "--hints" => hints = vec![Hint::Hash, Hint::Headers],
            mac => backends.push(parse_mac(mac).ok_or(USAGE)?),
        }
    }
    if backends.is_empty() {
        return Err(USAGE.into());
    }

    let to_service =
        Match::tcp().or(Match::udp()).and(Match::destination_ports([service.parse()?]));
    let filter = Filter::none().rule(Match::untagged().and(to_service), Action::Socket);
    let port = Port::builder(interface, filter).hints(hints).open()?;
    eprintln!("balancing on {interface} in {} mode", port.mode());
    port.fallbacks().iter().for_each(|fallback| eprintln!("{fallback}"));
    let has_unfinished_checksums = Device::query(interface)?.has_unfinished_checksums();
    // The NIC keeps a flow on one queue, so the workers share nothing.
    Executor::new().run(port, |_worker| {
        let mut balancer = Balancer::new(&backends, track);
        move |batch, socket| {
            batch.retain_mut(|packet| balancer.forward(packet));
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
