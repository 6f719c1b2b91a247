//! The versions of libxdp's protocol, and which of them the installed libxdp speaks.
//!
//! libxdp changes only a chain of exactly its own version. So a chain keeps the version that it has, and
//! a new one gets that of the libxdp which may be used on it later.

use std::env;
use std::path::{Path, PathBuf};

use libbpf_rs::Btf;
use libbpf_rs::btf::ReferencesType;
use libbpf_rs::btf::types::{Array, Ptr, Var};

use crate::sys::bpf;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Version {
    V2 = 2,
    /// It adds chains that are bound to their device.
    V3 = 3,
}

impl Version {
    pub(super) fn from_number(number: usize) -> Option<Self> {
        match number {
            2 => Some(Self::V2),
            3 => Some(Self::V3),
            _ => None,
        }
    }

    /// That of libxdp's own dispatcher, or 2 if none is installed.
    pub(super) fn installed() -> Self {
        let in_directory =
            |directory: &PathBuf| Self::of_object(&directory.join("xdp-dispatcher.o"));
        object_directories().iter().find_map(in_directory).unwrap_or(Self::V2)
    }

    fn of_object(path: &Path) -> Option<Self> {
        let btf = bpf::quietly(|| Btf::from_path(path)).ok()?;
        // The number is the length of the array that this variable points to.
        let variable = btf.type_by_name::<Var<'_>>("dispatcher_version")?;
        let pointer = Ptr::try_from(variable.referenced_type()).ok()?;
        let array = Array::try_from(pointer.referenced_type()).ok()?;
        Self::from_number(array.capacity())
    }
}

/// Where libxdp is told to look for its objects, and then where it is usually installed.
fn object_directories() -> Vec<PathBuf> {
    let mut directories = Vec::from_iter(env::var_os("LIBXDP_OBJECT_PATH").map(PathBuf::from));
    let debians = format!("lib/{}-linux-gnu", env::consts::ARCH);
    for prefix in ["/usr/local", "/usr"] {
        for libraries in ["lib", "lib64", &debians] {
            directories.push(Path::new(prefix).join(libraries).join("bpf"));
        }
    }
    directories
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_tells_its_version() {
        let version_of = |name| Version::of_object(&Path::new(env!("OUT_DIR")).join(name));
        assert_eq!(version_of("dispatcher_v2.bpf.o"), Some(Version::V2));
        assert_eq!(version_of("dispatcher_v3.bpf.o"), Some(Version::V3));
        assert_eq!(version_of("xskit.bpf.o"), None);
        assert_eq!(version_of("missing.o"), None);
    }
}
