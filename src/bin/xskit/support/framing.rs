//! What the commands do differently under `--multi-buffer`.

use xskit::executor::AsyncSocket;
use xskit::socket::SendOnly;
use xskit::umem::{Framing, MultiBuffer, SingleBuffer, UmemBuilder};
use xskit::{Batch, ErrorKind, PortBuilder, Result, Umem};

/// The room in a frame of the default size.
pub const ONE_FRAME: usize = 3840;
pub const ETHERNET_HEADER: usize = 14;
pub const VLAN_TAG: usize = 4;

/// Lets a command be written once, for both [`SingleBuffer`] and [`MultiBuffer`].
pub trait Framed: Framing + Sized {
    fn port(builder: PortBuilder) -> PortBuilder<Self>;

    fn umem(builder: UmemBuilder) -> Result<Umem<Self>>;

    /// The settings of a UMEM that `packet` will be sent from.
    fn umem_for(packet: &[u8]) -> UmemBuilder;

    /// Calls `edit` with each packet, or with its first piece.
    fn edit_headers(batch: &mut Batch<Self>, edit: impl FnMut(&mut [u8]));

    /// Adds from 1 to `count` copies of `packet` to the empty `batch`.
    async fn load(
        socket: &mut AsyncSocket<SendOnly, Self>,
        batch: &mut Batch<Self>,
        count: usize,
        packet: &[u8],
    ) -> Result<()>;
}

impl Framed for SingleBuffer {
    fn port(builder: PortBuilder) -> PortBuilder {
        builder
    }

    fn umem(builder: UmemBuilder) -> Result<Umem> {
        builder.build()
    }

    fn umem_for(packet: &[u8]) -> UmemBuilder {
        Umem::builder().template(packet)
    }

    fn edit_headers(batch: &mut Batch, mut edit: impl FnMut(&mut [u8])) {
        for mut packet in batch.iter_mut() {
            edit(&mut packet);
        }
    }

    /// Every frame already holds the packet, as the UMEM's template, so nothing is copied.
    async fn load(
        socket: &mut AsyncSocket<SendOnly>,
        batch: &mut Batch,
        count: usize,
        packet: &[u8],
    ) -> Result<()> {
        socket.alloc_unzeroed(batch, count, packet.len()).await?;
        Ok(())
    }
}

impl Framed for MultiBuffer {
    fn port(builder: PortBuilder) -> PortBuilder<Self> {
        builder.multi_buffer()
    }

    fn umem(builder: UmemBuilder) -> Result<Umem<Self>> {
        builder.build_multi_buffer()
    }

    fn umem_for(_: &[u8]) -> UmemBuilder {
        Umem::builder()
    }

    fn edit_headers(batch: &mut Batch<Self>, mut edit: impl FnMut(&mut [u8])) {
        for mut pieces in batch.packets_mut() {
            if let Some(mut first) = pieces.next() {
                edit(&mut first);
            }
        }
    }

    /// Any frame may serve as any piece, so these packets are copied each time.
    async fn load(
        socket: &mut AsyncSocket<SendOnly, Self>,
        batch: &mut Batch<Self>,
        count: usize,
        packet: &[u8],
    ) -> Result<()> {
        if let Err(error) = batch.push(packet) {
            if error.kind() != ErrorKind::OutOfFrames {
                return Err(error);
            }
            socket.flush().await?;
            batch.push(packet)?;
        }
        let mut added = 1;
        while added < count && batch.push(packet).is_ok() {
            added += 1;
        }
        Ok(())
    }
}
