//! One module for each command, with its flags, the examples at the end of its help, and `run`.

pub mod bench;
pub mod capture;
pub mod completions;
pub mod demo;
pub mod dump;
pub mod l2fwd;
pub mod probe;
pub mod replay;
pub mod rxdrop;
pub mod selftest;
pub mod top;
pub mod tune;
pub mod txpush;
