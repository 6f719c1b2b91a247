//! A guest whose clock advances by one nanosecond for each instruction. The time that the kernel records for a
//! BPF program is then a count of instructions, with those of the kernel's functions that it calls.

use std::fs;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};

use xskit::testing::VethPair;
use xskit::{Action, Filter, Match, Mode, Program};

use super::is_machine;
use crate::own_hints::{balancer, can_ask_driver, connected_client, function};
use crate::rig::{PORT, Rig, wait_until};

const PACKETS: usize = 101;

/// How often `program` has run, and for how long in all.
fn runs_and_time(program: &OwnedFd) -> (u64, u64) {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_raw_fd())).unwrap();
    let field = |name: &str| {
        let value = info.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        value.trim().parse().unwrap()
    };
    (field("run_cnt:"), field("run_time_ns:"))
}

/// What the near end's program takes for a packet of IPv4, and for one of IPv6.
fn instructions(rig: &Rig) -> [u64; 2] {
    let id = rig.near.device().unwrap().program_id().unwrap();
    let program = libbpf_rs::Program::fd_from_id(id).unwrap();
    [false, true].map(|is_ipv6| {
        let client = connected_client(rig, is_ipv6);
        let mut counts = Vec::new();
        for _ in 0..PACKETS {
            let (runs, time) = runs_and_time(&program);
            client.send(&[0; 18]).unwrap();
            wait_until("the program has run", || runs_and_time(&program).0 > runs);
            counts.push(runs_and_time(&program).1 - time);
        }
        // An interrupt or a stray packet adds to a few.
        counts.sort_unstable();
        assert!(counts[3 * PACKETS / 4] - counts[PACKETS / 4] <= 1, "{counts:?}");
        counts[PACKETS / 2]
    })
}

/// `scripts/bench balancer` publishes the lines that start with `FIGURE`.
#[test]
fn the_balancer_in_the_kernel_is_counted_with_and_without_hints() {
    if !is_machine("icount") {
        return;
    }
    fs::write("/proc/sys/kernel/bpf_stats_enabled", "1").unwrap();
    Rig::with_veth(VethPair::builder().ipv6(true), Mode::Native, |rig| {
        assert!(can_ask_driver());
        let empty = function("empty").attach(rig.near.name()).unwrap();
        let overhead = instructions(rig);
        drop(empty);

        let sink = Filter::none().rule(Match::destination_ports([PORT]), Action::Drop);
        let sink = Program::builder(sink);
        let sink = rig.far.namespace().run(|| sink.attach(rig.far.name())).unwrap().unwrap();
        let [own_hash, hint] = [&[][..], &["--hints"]].map(|flags| {
            rig.await_no_program();
            let example = balancer(rig, flags).expect("the example is built");
            // Nothing can come back through its sockets.
            example.signal(nix::sys::signal::Signal::SIGSTOP);
            instructions(rig)
        });
        let all = 4 * PACKETS as u64;
        wait_until("all were balanced", || sink.statistics().unwrap().drop == all);

        let mut table =
            "\nFIGURE | Packet | Its own hash | The driver's hash | Rate with the hint |\n\
                         FIGURE |---|---|---|---|\n"
                .to_owned();
        for (at, name) in ["IPv4", "IPv6"].into_iter().enumerate() {
            let without = own_hash[at] - overhead[at];
            let with = hint[at] - overhead[at];
            let ratio = without as f64 / with as f64;
            table += &format!("FIGURE | {name} | {without} | {with} | {ratio:.2} |\n");
        }
        io::stderr().write_all(table.as_bytes()).unwrap();
    });
}
