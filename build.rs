//! Provides the XDP objects, and with the feature `static` the system's archives.

use std::env;
use std::path::{Path, PathBuf};

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

const OBJECTS: [&str; 10] = [
    "xskit",
    "hints",
    "no_formulas",
    "udp",
    "udp_untagged",
    "copy",
    "give_back",
    "dispatcher_v2",
    "dispatcher_v3",
    "top",
];

fn main() -> Result {
    println!("cargo::rerun-if-changed=bpf");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        println!("cargo::error=xskit is built on AF_XDP, which only Linux has.");
        return Ok(());
    }
    #[cfg(all(feature = "static", not(feature = "vendored"), target_os = "linux"))]
    link_archives()?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let little_endian = env::var("CARGO_CFG_TARGET_ENDIAN")? == "little";
    for name in OBJECTS {
        provide(name, little_endian, &out_dir.join(format!("{name}.bpf.o")))?;
    }
    Ok(())
}

/// Writes the shipped object of this `name` to the path `object`.
#[cfg(not(all(feature = "rebuild-bpf", target_os = "linux")))]
fn provide(name: &str, little_endian: bool, object: &Path) -> Result {
    if !little_endian {
        return Err(
            "the shipped XDP objects are little-endian; install clang, and enable `rebuild-bpf`"
                .into(),
        );
    }
    // A copy would keep the permissions of a read-only source, and could not be replaced.
    let shipped = std::fs::read(format!("bpf/{name}.bpf.o"))?;
    std::fs::write(object, shipped)?;
    Ok(())
}

/// Compiles the source of this `name` to the path `object`.
#[cfg(all(feature = "rebuild-bpf", target_os = "linux"))]
fn provide(name: &str, little_endian: bool, object: &Path) -> Result {
    println!("cargo::rerun-if-env-changed=XSKIT_CLANG");
    libbpf_cargo::SkeletonBuilder::new()
        .source(format!("bpf/{name}.bpf.c"))
        .obj(object)
        .clang(env::var("XSKIT_CLANG").unwrap_or_else(|_| "clang".to_owned()))
        // The object would otherwise carry the path of this checkout.
        .clang_args([
            "-target",
            if little_endian { "bpfel" } else { "bpfeb" },
            "-fdebug-compilation-dir=.",
        ])
        .build()
        .map_err(|error| format!("{error:#}; `rebuild-bpf` needs a clang with the BPF target"))?;
    Ok(())
}

/// libbpf's own `static` has rustc look for the archives, which knows no system's directories. The linker does.
#[cfg(all(feature = "static", not(feature = "vendored"), target_os = "linux"))]
fn link_archives() -> Result {
    let libelf = pkg_config::Config::new().statik(true).cargo_metadata(false).probe("libelf")?;
    for path in &libelf.link_paths {
        println!("cargo::rustc-link-search=native={}", path.display());
    }
    for name in &libelf.libs {
        println!("cargo::rustc-link-lib=static:-bundle={name}");
    }
    Ok(())
}
