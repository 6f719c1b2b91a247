//! The socket on in-memory rings, for counting its instructions.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::admission::Admission;
use super::builder::UdpBuilder;
use super::namespace::{Lingering, Namespace};
use super::path::{self, Opened};
use super::prepared::PreparedBind;
use super::socket::Udp;
use super::stack::Stack;
use crate::bind::SocketOptions;
use crate::host::policy::Cleared;
use crate::port::UdpRings;
use crate::socket::Socket;
use crate::testing::MemoryKernel;
use crate::umem::Umem;

const FRAMES: u32 = 8192;

impl<W: Default> UdpBuilder<W> {
    /// Binds a socket whose one queue is served by the in-memory kernel. The interface lends it only its addresses
    /// and routes. No program is attached, the host's policy is not read, and the watchdog leaves the rings alone.
    #[doc(hidden)]
    pub fn bind_in_memory(&self, address: SocketAddr) -> io::Result<(Udp<W>, MemoryKernel)> {
        let mut bind: PreparedBind = self.prepare(address)?;
        let namespace = Namespace::find_or_start(&bind.kernel)?;
        let umem = Umem::builder().frames(FRAMES).build()?;
        let (kernel, queues) =
            MemoryKernel::new(&umem, &UdpRings::size(SocketOptions::new(), FRAMES))?;
        let device = path::find(&bind.config.interfaces[0])?;
        let stack = Stack::in_memory(&device, &bind.config, Socket::new(queues)?, &namespace)?;
        let (_, stack) = Lingering::new(Arc::new(stack), Duration::ZERO);
        bind.settings.listener.cleared = Cleared::All;
        bind.admission = Some(Admission {
            namespace,
            opened: vec![Ok(Opened { stack, instead: None })],
            clearance: None,
        });
        Ok((bind.finish()?, kernel))
    }
}
