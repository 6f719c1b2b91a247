#![forbid(unsafe_code)]
//! A NAT for IPv4, beside the host's own traffic. The hosts behind INSIDE share the address of OUTSIDE.
//!
//! It follows the host's routes and neighbours, but does not ask the host's firewall. Leave `ip_forward`
//! off, so that no packet leaves untranslated while this program is not running. The host must keep its own
//! sockets off the ports from 61000 up, as it does by default.
//!
//! It has 4,536 ports for each protocol, and so takes about that many sockets in a minute. If an inside host
//! does not answer ARP, the kernel's error to the outside shows that host's address.
//!
//! Either interface may be a VLAN that is named like `eth0.7`. The two must be on different NICs.
//!
//! Usage: `nat INSIDE OUTSIDE`

mod link;
mod tables;
mod translator;

use std::error::Error;
use std::net::Ipv4Addr;

use link::Link;
use tables::{PUBLIC_PORTS, Tables};
use translator::{INSIDE, OUTSIDE, Translator};
use xskit::executor::Executor;
use xskit::filter::Prefix;
use xskit::packet::ip::ICMP;
use xskit::route::Router;
use xskit::{Match, Umem};

const FRAMES_PER_QUEUE: u32 = 4096;
const BATCH_SIZE: usize = 64;
/// The batch for the kernel comes after those for the two links.
const KERNEL: usize = 2;

/// Where a packet goes next.
enum Verdict {
    /// Out of the link with this number.
    Send(usize),
    /// It is for the host.
    GiveBack,
    /// It is dropped, or the kernel has a copy to send.
    Done,
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, inside, outside] = arguments.as_slice() else {
        return Err("usage: nat INSIDE OUTSIDE".into());
    };
    let links = [Link::find(inside)?, Link::find(outside)?];
    let [inside, outside] = &links;

    // The host's own traffic stays with the kernel wherever a filter can tell it apart.
    let multicast = Prefix::new(Ipv4Addr::new(224, 0, 0, 0).into(), 4)?;
    let not_forwarded = [inside.address.into(), outside.address.into(), multicast];
    let outbound = !Match::destination(not_forwarded);
    let maybe_ours = Match::destination_ports(PUBLIC_PORTS).or(Match::protocol(ICMP));
    let inbound = maybe_ours.or(Match::fragment()).and(Match::destination([outside.address]));

    let queues = inside.nic.rx_queues() + outside.nic.rx_queues();
    let umem = Umem::builder().frames(queues * FRAMES_PER_QUEUE).build()?;
    let ports = [inside.open(outbound, &umem)?, outside.open(inbound, &umem)?];
    // While this one lives, the workers' routers can do all that took a capability to set up.
    let _first_router = Router::new()?;
    xskit::privilege::drop_capabilities()?;
    eprintln!("the hosts behind {} now appear as {}", arguments[1], outside.address);

    let tables = Tables::new();
    Executor::new().batch_size(BATCH_SIZE).run_ports(ports, |_worker| {
        let router = Router::new().expect("a worker can have a router");
        let mut translator = Translator::new(&links, &tables, router);
        let mut sorted = [INSIDE, OUTSIDE, KERNEL].map(|_| umem.batch(BATCH_SIZE));
        move |batch, ports| {
            let arrival = ports.arrival();
            translator.read_clock();
            batch.sort_into(&mut sorted, |packet| match translator.forward(packet, arrival) {
                Verdict::Send(link) => Some(link),
                Verdict::GiveBack => Some(KERNEL),
                Verdict::Done => None,
            })?;
            for link in [INSIDE, OUTSIDE] {
                ports.try_send(link, &mut sorted[link])?;
                // A router drops what its link has no room for.
                sorted[link].clear();
            }
            ports.give_back(&mut sorted[KERNEL])
        }
    })?;
    Ok(())
}
