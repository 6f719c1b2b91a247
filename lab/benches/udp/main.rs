//! The UDP socket beside the kernel's, in work done for each second of CPU. Needs root, two cores,
//! for `sockets` `nft`, and for `dns` Debian's `dnsperf`. Every client is simulated behind a private veth pair.
//!
//! Usage: `cargo bench -p xskit-lab --bench udp [-- [ROUNDS] [PART...]]`. The parts are `calls`,
//! `clients`, `sockets`, `dns` and `quic`, and all run by default. The part `saturation` needs the peers
//! that `scripts/bench` builds, and runs only if it is named.
//!
//! For a profiler, `XSKIT_BENCH_SERVER=batches` runs that one server of `calls` for five seconds and nothing
//! else. A wrong name lists the right ones. `XSKIT_BENCH_RATE` then sets the queries a second.

mod c_peer;
mod dns;
mod echo;
mod load;
mod quic;
mod rig;
mod saturation;
mod smoltcp_echo;
mod sockets;

/// It is given the number of rounds, and the server's core.
type Part = fn(usize, usize);

fn main() {
    let Some(server_core) = xskit_lab::become_client("the UDP benchmark") else { return };
    if let Ok(id) = std::env::var("XSKIT_BENCH_SERVER") {
        echo::alone(&id, server_core);
        return;
    }
    let parts: [(&str, Part); 6] = [
        ("saturation", saturation::run),
        ("calls", echo::calls),
        ("clients", echo::clients),
        ("sockets", sockets::run),
        ("dns", dns::run),
        ("quic", quic::run),
    ];
    let is_named = |name: &str| std::env::args().any(|argument| argument == name);
    let runs_all = !parts.iter().any(|(name, _)| is_named(name));
    for (name, run) in parts {
        if is_named(name) || (runs_all && name != "saturation") {
            run(xskit_lab::rounds(5), server_core);
            println!();
        }
    }
}
