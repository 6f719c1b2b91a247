//! The UDP socket beside the kernel's, in work done for each second of CPU. Needs root, two cores,
//! and for `dns` Debian's `dnsperf`. Every client is simulated behind a private veth pair.
//!
//! Usage: `cargo bench -p xskit-lab --bench udp [-- [ROUNDS] [PART...]]`. The parts are `calls`,
//! `clients`, `dns` and `quic`, and all run by default.

mod dns;
mod echo;
mod load;
mod quic;
mod rig;

use xskit::testing::VethPair;
use xskit_lab::cpu;

/// It is given the number of rounds, and the server's core.
type Part = fn(usize, usize);

fn main() {
    if let Err(error) = VethPair::builder().build() {
        eprintln!("SKIPPED the UDP benchmark: {error}");
        return;
    }
    let [client_core, server_core, ..] = cpu::allowed_cores()[..] else {
        eprintln!("SKIPPED the UDP benchmark: it needs two cores");
        return;
    };
    let parts: [(&str, Part); 4] = [
        ("calls", echo::calls),
        ("clients", echo::clients),
        ("dns", dns::run),
        ("quic", quic::run),
    ];
    let is_named = |name: &str| std::env::args().any(|argument| argument == name);
    let runs_all = !parts.iter().any(|(name, _)| is_named(name));
    cpu::pin(client_core);
    for (name, run) in parts {
        if runs_all || is_named(name) {
            run(xskit_lab::rounds(5), server_core);
            println!();
        }
    }
}
