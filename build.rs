//! Compiles the XDP programs, or takes the shipped objects where no clang can.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

const OBJECTS: [&str; 4] = ["xskit", "hints", "dispatcher", "top"];

fn main() -> Result {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=XSKIT_CLANG");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        println!("cargo::error=xskit is built on AF_XDP, which only Linux has.");
        return Ok(());
    }
    OBJECTS.into_iter().try_for_each(build)
}

fn build(name: &str) -> Result {
    let object = PathBuf::from(env::var("OUT_DIR")?).join(format!("{name}.bpf.o"));
    let clang = env::var("XSKIT_CLANG").unwrap_or_else(|_| "clang".to_owned());
    let little_endian = env::var("CARGO_CFG_TARGET_ENDIAN")? == "little";

    if cfg!(target_os = "linux") && has_bpf_target(&clang) {
        let target = if little_endian { "bpfel" } else { "bpfeb" };
        compile(name, &clang, target, &object)?;
    } else if little_endian {
        std::fs::copy(format!("bpf/{name}.bpf.o"), &object)?;
    } else {
        return Err("the shipped XDP program is little-endian; install clang to build one".into());
    }
    Ok(())
}

#[cfg(target_os = "linux")]
fn compile(name: &str, clang: &str, target: &str, object: &Path) -> Result {
    libbpf_cargo::SkeletonBuilder::new()
        .source(format!("bpf/{name}.bpf.c"))
        .obj(object)
        .clang(clang)
        // The object would otherwise carry the path of this checkout.
        .clang_args(["-target", target, "-fdebug-compilation-dir=."])
        .build()?;
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn compile(_: &str, _: &str, _: &str, _: &Path) -> Result {
    Err("libbpf-cargo runs only on Linux".into())
}

fn has_bpf_target(clang: &str) -> bool {
    let targets = Command::new(clang).arg("--print-targets").output();
    targets.is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains("bpf"))
}
