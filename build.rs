//! Provides the XDP objects, and with the feature `static` the system's archives.

use std::env;
use std::path::{Path, PathBuf};

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

const OBJECTS: [&str; 4] = ["xskit", "hints", "dispatcher", "top"];

fn main() -> Result {
    println!("cargo::rerun-if-changed=bpf");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        println!("cargo::error=xskit is built on AF_XDP, which only Linux has.");
        return Ok(());
    }
    #[cfg(all(feature = "static", not(feature = "vendored"), target_os = "linux"))]
    link_archives()?;
    let (out, little_endian) =
        (PathBuf::from(env::var("OUT_DIR")?), env::var("CARGO_CFG_TARGET_ENDIAN")? == "little");
    OBJECTS
        .iter()
        .try_for_each(|name| provide(name, little_endian, &out.join(format!("{name}.bpf.o"))))
}

#[cfg(not(all(feature = "rebuild-bpf", target_os = "linux")))]
fn provide(name: &str, little_endian: bool, object: &Path) -> Result {
    if !little_endian {
        return Err(
            "the shipped XDP objects are little-endian; install clang, and enable `rebuild-bpf`"
                .into(),
        );
    }
    // A copy would keep the permissions of a read-only source, and could not be replaced.
    Ok(std::fs::write(object, std::fs::read(format!("bpf/{name}.bpf.o"))?)?)
}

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
    libelf
        .link_paths
        .iter()
        .for_each(|path| println!("cargo::rustc-link-search=native={}", path.display()));
    libelf.libs.iter().for_each(|name| println!("cargo::rustc-link-lib=static:-bundle={name}"));
    Ok(())
}
