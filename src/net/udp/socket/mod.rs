//! The socket that applications use.

pub(super) mod base;
mod blocking;
#[cfg(feature = "net")]
mod framed;
mod futures;
mod local;
mod nonblocking;
mod options;
mod polling;
#[cfg(feature = "quinn-0_11")]
mod quic;
#[cfg(feature = "net")]
mod tokio;

pub use base::Udp;
pub(super) use blocking::ThreadWatcher;
pub use blocking::{BlockingUdpSocket, OnThreads};
#[cfg(feature = "net")]
pub use framed::UdpFramed;
pub use local::LocalUdpSocket;
pub use options::MtuDiscovery;

#[cfg(feature = "net")]
pub use self::tokio::UdpSocket;
