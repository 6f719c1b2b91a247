//! For the library's own tests that need a real kernel.

use std::io::{self, Write};
use std::{env, thread};

use super::VethPair;
use crate::error::ErrorKind;

pub(crate) fn skip(why: &str) {
    let test = thread::current();
    // Writing to the stream itself gets past the capture.
    writeln!(io::stderr(), "\nSKIPPED {}: {why}", test.name().unwrap_or("a test")).unwrap();
}

/// Runs `test` in the near namespace of a new pair.
pub(crate) fn on_veth(test: impl FnOnce(&VethPair)) {
    match VethPair::builder().ipv6(true).build() {
        Ok(veth) => veth.near().namespace().run(|| test(&veth)).unwrap(),
        Err(error) => {
            let may_skip = env::var_os("XSKIT_REQUIRE_KERNEL").is_none();
            assert!(may_skip && error.kind() == ErrorKind::PermissionDenied, "{error}");
            skip("it needs root; scripts/test runs it");
        }
    }
}
