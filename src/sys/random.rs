//! The kernel's random bytes, for keys.

use std::io;

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

pub(crate) fn bytes<const LEN: usize>() -> io::Result<[u8; LEN]> {
    // Up to this length the kernel never gives fewer.
    const { assert!(LEN <= 256) };
    let mut bytes = [0; LEN];
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes)
}
