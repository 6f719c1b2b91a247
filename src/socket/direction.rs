//! What a socket can do, as part of its type.

use std::fmt::Debug;

/// Which ways a [`Socket`](super::Socket) moves packets: [`Duplex`], [`RecvOnly`] or [`SendOnly`].
pub trait Direction: sealed::Sealed + Debug + Send + Sync + Unpin + 'static {}

/// The directions that receive.
pub trait Receives: Direction {}

/// The directions that send.
pub trait Sends: Direction {}

/// Receives and sends.
#[derive(Debug)]
pub enum Duplex {}

/// Only receives.
#[derive(Debug)]
pub enum RecvOnly {}

/// Only sends.
#[derive(Debug)]
pub enum SendOnly {}

impl Direction for Duplex {}
impl Direction for RecvOnly {}
impl Direction for SendOnly {}
impl Receives for Duplex {}
impl Receives for RecvOnly {}
impl Sends for Duplex {}
impl Sends for SendOnly {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Duplex {}
    impl Sealed for super::RecvOnly {}
    impl Sealed for super::SendOnly {}
}
