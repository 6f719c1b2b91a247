//! Compiles the XDP program, or takes the shipped object where no clang can.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const SOURCE: &str = "bpf/xskit.bpf.c";
const SHIPPED: &str = "bpf/xskit.bpf.o";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=XSKIT_CLANG");
    let object = PathBuf::from(env::var("OUT_DIR")?).join("xskit.bpf.o");
    let clang = env::var("XSKIT_CLANG").unwrap_or_else(|_| "clang".to_owned());
    let little_endian = env::var("CARGO_CFG_TARGET_ENDIAN")? == "little";

    if has_bpf_target(&clang) {
        let target = if little_endian { "bpfel" } else { "bpfeb" };
        libbpf_cargo::SkeletonBuilder::new()
            .source(SOURCE)
            .obj(&object)
            .clang(&clang)
            // The object would otherwise carry the path of this checkout.
            .clang_args(["-target", target, "-fdebug-compilation-dir=."])
            .build()?;
    } else if little_endian {
        std::fs::copy(SHIPPED, &object)?;
    } else {
        return Err("the shipped XDP program is little-endian; install clang to build one".into());
    }
    Ok(())
}

fn has_bpf_target(clang: &str) -> bool {
    let targets = Command::new(clang).arg("--print-targets").output();
    targets.is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains("bpf"))
}
