//! What the commands do differently under `--multi-buffer`.

use xskit::executor::AsyncSocket;
use xskit::socket::SendOnly;
use xskit::testing::{Traffic, TrafficCursor};
use xskit::umem::{Framing, MultiBuffer, SingleBuffer, UmemBuilder};
use xskit::{Batch, ErrorKind, PortBuilder, Result, Umem};

/// The room in a frame of the default size.
pub const ONE_FRAME: usize = 3840;
pub const ETHERNET_HEADER: usize = 14;
pub const VLAN_TAG: usize = 4;

/// The bytes at the start of `packet` that the MTU does not count: the Ethernet header, and one VLAN tag.
pub fn bytes_outside_mtu(packet: &[u8]) -> usize {
    let is_tagged = matches!(packet.get(12..ETHERNET_HEADER), Some([0x81, 0x00] | [0x88, 0xa8]));
    if is_tagged { ETHERNET_HEADER + VLAN_TAG } else { ETHERNET_HEADER }
}

/// Lets a command be written once, for both [`SingleBuffer`] and [`MultiBuffer`].
pub trait Framed: Framing + Sized {
    fn port(builder: PortBuilder) -> PortBuilder<Self>;

    fn umem(builder: UmemBuilder) -> Result<Umem<Self>>;

    /// The settings of a UMEM that `traffic` will be sent from.
    fn umem_for(traffic: &Traffic) -> UmemBuilder;

    /// Calls `edit` with each packet, or with its first piece.
    fn edit_headers(batch: &mut Batch<Self>, edit: impl FnMut(&mut [u8]));

    /// Adds from 1 to `count` of the cursor's packets to the empty `batch`. None has over `longest` bytes.
    async fn load(
        socket: &mut AsyncSocket<SendOnly, Self>,
        batch: &mut Batch<Self>,
        count: usize,
        cursor: &mut TrafficCursor,
        longest: usize,
    ) -> Result<()>;
}

impl Framed for SingleBuffer {
    fn port(builder: PortBuilder) -> PortBuilder {
        builder
    }

    fn umem(builder: UmemBuilder) -> Result<Umem> {
        builder.build()
    }

    fn umem_for(traffic: &Traffic) -> UmemBuilder {
        Umem::builder().template(&traffic.first())
    }

    fn edit_headers(batch: &mut Batch, mut edit: impl FnMut(&mut [u8])) {
        for mut packet in batch.iter_mut() {
            edit(&mut packet);
        }
    }

    async fn load(
        socket: &mut AsyncSocket<SendOnly>,
        batch: &mut Batch,
        count: usize,
        cursor: &mut TrafficCursor,
        longest: usize,
    ) -> Result<()> {
        socket.alloc_unzeroed(batch, count, longest).await?;
        cursor.overwrite(batch)
    }
}

impl Framed for MultiBuffer {
    fn port(builder: PortBuilder) -> PortBuilder<Self> {
        builder.multi_buffer()
    }

    fn umem(builder: UmemBuilder) -> Result<Umem<Self>> {
        builder.build_multi_buffer()
    }

    fn umem_for(_: &Traffic) -> UmemBuilder {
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
        cursor: &mut TrafficCursor,
        _: usize,
    ) -> Result<()> {
        if let Err(error) = cursor.push_onto(batch) {
            if error.kind() != ErrorKind::OutOfFrames {
                return Err(error);
            }
            socket.flush().await?;
            cursor.push_onto(batch)?;
        }
        let mut added = 1;
        while added < count && cursor.push_onto(batch).is_ok() {
            added += 1;
        }
        Ok(())
    }
}
