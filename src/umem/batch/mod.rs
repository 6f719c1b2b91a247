//! The values that own frames, and the views of their packets.

mod alloc;
mod frame;
mod frames;
mod iter;
mod owner;
pub(super) mod packet;
mod pieces;
mod push;
mod single;

pub use frame::Frame;
pub use frames::Drain;
pub use iter::{Iter, IterMut};
pub use owner::Batch;
pub(crate) use owner::Contents;
pub use packet::Packet;
