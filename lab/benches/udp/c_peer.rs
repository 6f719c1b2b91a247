//! An echo server in C from `peers/`, as a child process.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, thread};

use xskit_lab::{Control, cpu};

use crate::echo::{BATCH, NAP};
use crate::rig::{PORT, TICK};

/// The peer speaks the protocol of `compare/contestant.rs`.
pub fn serve(control: Control, program: &str) {
    let peers = env::var_os("XSKIT_PEERS").expect("scripts/bench names the built peers");
    let core = cpu::allowed_cores()[0].to_string();
    let mut child = Command::new(Path::new(&peers).join(program))
        .env("BENCH_WORKLOAD", "l2fwd")
        .env("BENCH_VARIANT", "any-client")
        .env("BENCH_INTERFACE", "near0")
        .env("BENCH_QUEUES", "1")
        .env("BENCH_BATCH", BATCH.to_string())
        .env("BENCH_CORES", &core)
        .env("BENCH_SPARE_CORE", &core)
        .env("BENCH_PORT", PORT.to_string())
        .env("BENCH_NAP_MICROS", NAP.as_micros().to_string())
        .env("BENCH_PACKET", "/dev/null")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    // It answers once its socket is bound.
    writeln!(child.stdin.as_mut().unwrap()).unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    control.ready_in(&child);
    while !control.should_stop() {
        thread::sleep(TICK);
    }
    // This closes its input first, which ends it.
    assert!(child.wait().unwrap().success(), "the peer {program} failed");
}
