//! Tests of the public API that need no privileges.

mod framing;
mod headers;
mod hints;
mod manual;
mod misuse;
mod ownership;
mod profiles;
mod settings;
mod structure;
mod syntax;
mod tasks;
#[cfg(feature = "cli")]
mod tool;
mod udp;
