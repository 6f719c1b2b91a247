//! The UDP socket beside the kernel's, in work done for each second of CPU. Needs root, two cores,
//! and for `dns` Debian's `dnsperf`. Every client is simulated behind a private veth pair.
//!
//! Usage: `cargo bench --bench udp [-- [ROUNDS] [PART...]]`. The parts are `calls`, `clients`, `dns` and
//! `quic`, and all run by default.

mod dns;
mod echo;
mod load;
mod quic;
mod rig;
#[path = "../common/turns.rs"]
mod turns;

/// It is given the number of rounds, and the server's core.
type Part = fn(usize, usize);

fn main() {
    let cores = match rig::cores() {
        Ok(cores) => cores,
        Err(why) => return eprintln!("SKIPPED the UDP benchmark: {why}"),
    };
    let parts: [(&str, Part); 4] = [
        ("calls", echo::calls),
        ("clients", echo::clients),
        ("dns", dns::run),
        ("quic", quic::run),
    ];
    let is_named = |name: &str| std::env::args().any(|argument| argument == name);
    let runs_all = !parts.iter().any(|(name, _)| is_named(name));
    rig::pin(cores[0]);
    for (_, run) in parts.into_iter().filter(|(name, _)| runs_all || is_named(name)) {
        run(turns::rounds(5), cores[1]);
        println!();
    }
}
