//! The peers that are XDP programs.

use std::path::Path;
use std::process::Command;

/// Compiles `source`, a file in `peers/`, with clang and gives the object.
pub fn compile(source: &str, flags: &[&str]) -> Vec<u8> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(source);
    let headers = format!("-I/usr/include/{}-linux-gnu", std::env::consts::ARCH);
    let mut clang = Command::new("clang");
    clang.args(["-O2", "-g", "-target", "bpf", &headers, "-o", "-"]).args(flags);
    clang.arg("-c").arg(path);
    let built = clang.output().expect("clang runs");
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    built.stdout
}
