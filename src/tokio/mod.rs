//! Sockets for tokio. Needs the `tokio` feature.
//!
//! ```no_run
//! use xskit::{Device, Filter, Port, packet::udp, tokio::AsyncSocket};
//!
//! # async fn serve() -> xskit::Result<()> {
//! let mut tasks = tokio::task::JoinSet::<xskit::Result<()>>::new();
//! let filter = Filter::udp_to(Device::query("eth0")?.addresses()?, 7777);
//! for socket in Port::builder("eth0", filter).open()? {
//!     let mut socket = AsyncSocket::new(socket)?;
//!     tasks.spawn(async move {
//!         let mut batch = socket.batch(64);
//!         loop {
//!             socket.recv(&mut batch).await?;
//!             batch.retain_mut(|packet| udp::reflect(packet).is_ok());
//!             socket.send_all(&mut batch).await?;
//!         }
//!     });
//! }
//! while let Some(ended) = tasks.join_next().await {
//!     ended.expect("a task panicked")?;
//! }
//! # Ok(()) }
//! ```

// Start with `Tokio::poll_wait` in `runtime`. `watched_fd` has what that registers with tokio.
mod runtime;
mod watched_fd;

pub use self::runtime::Tokio;
use crate::socket::Duplex;
use crate::umem::SingleBuffer;

/// An [`AsyncSocket`](crate::socket::AsyncSocket) that tokio wakes. It is `Send + 'static`, works on both
/// runtime flavours, and keeps to tokio's cooperative budget.
///
/// # Examples
///
/// The [module's example](self) serves a whole interface. This one receives with a time limit, on
/// in-memory rings:
///
/// ```
/// use std::time::Duration;
/// use tokio::time::timeout;
/// use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel, tokio::AsyncSocket};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> xskit::Result<()> {
/// let umem = Umem::builder().frames(64).build()?;
/// let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
/// let mut socket = AsyncSocket::new(Socket::new(queues)?)?;
///
/// assert!(timeout(Duration::from_millis(1), socket.recv_one()).await.is_err());
/// kernel.deliver(b"late");
/// assert_eq!(&socket.recv_one().await?[..], b"late");
/// # Ok(()) }
/// ```
pub type AsyncSocket<D = Duplex, F = SingleBuffer> = crate::socket::AsyncSocket<Tokio, D, F>;
