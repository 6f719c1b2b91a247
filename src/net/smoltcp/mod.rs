//! A device for the smoltcp TCP/IP stack, which then reads and writes its packets in the frames of
//! the UMEM. See [`PortDevice`].

mod device;
mod inbox;
mod outbox;

pub use device::PortDevice;
pub use inbox::RxToken;
pub use outbox::TxToken;
