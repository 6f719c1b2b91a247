//! Choosing and checking the shape of a UMEM.

use std::ptr;
use std::sync::Arc;

use super::layout::{Layout, MAX_FRAMES, MAX_STRIDE, STRIDE_UNIT};
use super::memory::{NumaNode, OPERATION, Placement};
use super::metadata::Metadata;
use super::metadata::format::{self, RxFormat};
use super::{Framing, MultiBuffer, Region, Umem};
use crate::error::{Error, ErrorKind, Result};

use crate::sys::{abi, process};
use crate::want::Want;

const DEFAULT_FRAMES: u32 = 8192;
/// The default shrinks to fit the memlock limit. If not even this many fit, building fails.
const FEWEST_DEFAULT_FRAMES: u32 = 64;
/// The kernel's `XDP_UMEM_MIN_CHUNK_SIZE`.
const MIN_FRAME_SIZE: u32 = 2048;
/// The kernel can refuse to register a UMEM whose headroom leaves less of a frame than this.
const MIN_ROOM_AFTER_HEADROOM: u32 = 704;

/// Settings for a [`Umem`].
///
/// ```
/// let umem = xskit::Umem::builder().frames(1024).frame_size(2048).headroom(64).build()?;
/// assert_eq!(umem.max_packet_len(), 2048 - 256 - 64);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct UmemBuilder {
    /// `None` for the default, which depends on the memlock limit at the time of building.
    frames: Option<u32>,
    /// What that default is where no limit applies.
    default_frames: u32,
    frame_size: u32,
    /// `None` for the frame size.
    stride: Option<u32>,
    headroom: u32,
    template: Vec<u8>,
    tx_metadata: bool,
    rx_format: Option<RxFormat>,
    placement: Placement,
}

impl Default for UmemBuilder {
    fn default() -> Self {
        Self {
            frames: None,
            default_frames: DEFAULT_FRAMES,
            frame_size: 4096,
            stride: None,
            headroom: 0,
            template: Vec::new(),
            tx_metadata: false,
            rx_format: None,
            placement: Placement {
                explicit_huge: Want::Never,
                transparent_huge: Want::Never,
                node: None,
                prefault: false,
            },
        }
    }
}

impl Umem {
    /// Starts from the default settings.
    pub fn builder() -> UmemBuilder {
        UmemBuilder::default()
    }
}

impl UmemBuilder {
    /// The number of frames, from 1 to 2^24.
    ///
    /// The default is 8192, and a [`Port`](crate::Port) takes more if the NIC's RX ring needs them.
    /// Without `CAP_IPC_LOCK` the default shrinks to fit the memlock limit.
    pub fn frames(mut self, frames: u32) -> Self {
        self.frames = Some(frames);
        self
    }

    /// The size of a frame: a power of two from 2048 to the page size. The default is 4096.
    pub fn frame_size(mut self, bytes: u32) -> Self {
        self.frame_size = bytes;
        self
    }

    /// The distance from one frame to the next: a multiple of 64, no less than the frame size,
    /// which is the default.
    ///
    /// A stride such as 4160 spreads packet headers over more cache sets. It makes frames cross
    /// pages, which rules out zero-copy mode unless they are
    /// [explicit huge pages](Self::explicit_huge_pages).
    pub fn stride(mut self, bytes: u32) -> Self {
        self.stride = Some(bytes);
        self
    }

    /// Room in front of each packet, on top of the 256 bytes that XDP reserves and that
    /// [`Packet::grow_front`](super::Packet::grow_front) can also use. The default is 0.
    pub fn headroom(mut self, bytes: u32) -> Self {
        self.headroom = bytes;
        self
    }

    /// Writes `packet` into every frame once, so that
    /// [`Batch::alloc_unzeroed`](super::Batch::alloc_unzeroed) yields it ready to send.
    pub fn template(mut self, packet: &[u8]) -> Self {
        self.template = packet.to_vec();
        self
    }

    /// Makes room for the requests of [`Packet::request_checksum`](super::Packet::request_checksum)
    /// and its like, which takes 24 bytes from each packet's headroom. Off by default.
    pub fn tx_metadata(mut self, on: bool) -> Self {
        self.tx_metadata = on;
        self
    }

    /// Keeps the [`Hints`](crate::umem::Hints) of received packets, in 24 bytes for each frame. Off by
    /// default; a [`Port`](crate::Port) that asks for hints switches it on for its own UMEMs.
    ///
    /// Packets come with hints or with [a struct of yours](Self::rx_metadata): the later call wins.
    pub fn rx_hints(mut self, on: bool) -> Self {
        if on {
            self.rx_format = Some(RxFormat::hints());
        } else if self.rx_format.is_some_and(|format| format.is_hints()) {
            self.rx_format = None;
        }
        self
    }

    /// Keeps the `T` that your own XDP program puts before each packet, for
    /// [`Packet::metadata`](super::Packet::metadata). Its size is a multiple of 4, up to 208 bytes.
    /// Before Linux 6.8 a program can write only 28.
    pub fn rx_metadata<T: Metadata>(mut self) -> Self {
        self.rx_format = Some(RxFormat::of::<T>());
        self
    }

    /// Whether to use 2 MiB pages from those that the administrator has reserved. They are tried
    /// before transparent ones. By default, never.
    pub fn explicit_huge_pages(mut self, want: Want) -> Self {
        self.placement.explicit_huge = want;
        self
    }

    /// Whether to ask for transparent huge pages. By default, never.
    ///
    /// ```
    /// use xskit::umem::Pages;
    /// use xskit::{Umem, Want};
    ///
    /// let umem = Umem::builder().frames(512).transparent_huge_pages(Want::Preferred).build()?;
    /// if umem.pages() == Pages::Normal {
    ///     println!("{}", umem.fallbacks()[0]);
    /// }
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn transparent_huge_pages(mut self, want: Want) -> Self {
        self.placement.transparent_huge = want;
        self
    }

    /// Takes the memory from this NUMA node alone. By default a [`Port`](crate::Port) prefers the
    /// node of each queue's [worker](crate::placement), or else its NIC's. Otherwise the kernel chooses.
    pub fn numa_node(mut self, node: u32) -> Self {
        self.placement.node = Some(NumaNode { id: node, is_required: true });
        self
    }

    /// Gives every page its memory while building. Otherwise that happens at the first bind or use.
    pub fn prefault(mut self, on: bool) -> Self {
        self.placement.prefault = on;
        self
    }

    /// Has the default number of frames be at least `frames`, if the memlock limit allows that.
    pub(crate) fn raise_default_frames(&mut self, frames: u32) {
        self.default_frames = self.default_frames.max(frames).min(MAX_FRAMES);
    }

    /// Prefers this NUMA node, unless the user has chosen one.
    pub(crate) fn near(mut self, node: Option<u32>) -> Self {
        if self.placement.node.is_none() {
            self.placement.node = node.map(|id| NumaNode { id, is_required: false });
        }
        self
    }

    /// Maps the memory. It is pinned, and counts against the memlock limit, once a socket binds.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] for a setting out of range, and [`ErrorKind::ResourceLimit`]
    /// if the memory cannot be had or the default size cannot fit the memlock limit.
    /// [`ErrorKind::Unsupported`] for huge pages that were required.
    pub fn build(&self) -> Result<Umem> {
        self.build_for_framing()
    }

    /// Like [`build`](Self::build), for packets that may span several frames. Every socket on the
    /// UMEM is bound for that.
    ///
    /// ```
    /// let umem = xskit::Umem::builder().frames(64).build_multi_buffer()?;
    /// umem.batch(8).push(&[0; 9000])?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The same as those of [`build`](Self::build).
    pub fn build_multi_buffer(&self) -> Result<Umem<MultiBuffer>> {
        self.build_for_framing()
    }

    /// [`build`](Self::build) or [`build_multi_buffer`](Self::build_multi_buffer), whichever `F` asks for.
    pub(crate) fn build_for_framing<F: Framing>(&self) -> Result<Umem<F>> {
        let planned = self.planned_layout(1, process::memlock_limit(), F::MULTI)?;
        let memory = self.placement.map(|pages| planned.on_pages(pages).bytes())?;
        let layout = planned.on_pages(memory.pages);
        let region = Region::new(layout, memory, self.rx_format);
        if !self.template.is_empty() {
            for index in 0..layout.frames {
                let start = layout.base_of_index(index) + u64::from(layout.packet_offset());
                // SAFETY: the template fits a frame, and no frame has left the pool yet.
                unsafe {
                    let packet = region.base().add(start as usize).as_ptr();
                    ptr::copy_nonoverlapping(self.template.as_ptr(), packet, self.template.len());
                }
            }
        }
        Ok(Umem::from_region(Arc::new(region)))
    }

    fn layout(&self, frames: u32) -> Layout {
        Layout::new(frames, self.frame_size, self.stride.unwrap_or(self.frame_size), self.headroom)
    }

    /// The layout of each of `umems` UMEMs that must fit `memlock_limit` together. It maps nothing.
    pub(crate) fn planned_layout(
        &self,
        umems: usize,
        memlock_limit: Option<u64>,
        multi_buffer: bool,
    ) -> Result<Layout> {
        self.validate()?;
        let frames = match self.frames {
            Some(frames) => frames,
            None => self.frames_within(memlock_limit, umems)?,
        };
        let mut layout = self.layout(frames);
        layout.multi_buffer = multi_buffer;
        if self.tx_metadata {
            layout.reserved = size_of::<abi::TxMetadata>() as u32;
        }
        Ok(layout)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let invalid =
            |reason: String, remedy: String| Err(Error::invalid(OPERATION, reason, remedy));
        let Self { frame_size, headroom, .. } = *self;
        if let Some(frames) = self.frames
            && !(1..=MAX_FRAMES).contains(&frames)
        {
            return invalid(format!("frames is {frames}"), format!("choose 1 to {MAX_FRAMES}"));
        }
        let page = process::page_size();
        if !frame_size.is_power_of_two() || !(MIN_FRAME_SIZE..=page).contains(&frame_size) {
            return invalid(
                format!("frame_size is {frame_size}"),
                format!("choose a power of two from {MIN_FRAME_SIZE} to the page size, {page}"),
            );
        }
        let stride = self.stride.unwrap_or(frame_size);
        if !stride.is_multiple_of(STRIDE_UNIT) || !(frame_size..=MAX_STRIDE).contains(&stride) {
            return invalid(
                format!("stride is {stride}"),
                format!("choose a multiple of {STRIDE_UNIT} from {frame_size} to {MAX_STRIDE}"),
            );
        }
        let most_headroom = frame_size - MIN_ROOM_AFTER_HEADROOM;
        if headroom > most_headroom {
            return invalid(
                format!("headroom is {headroom}"),
                format!("choose at most {most_headroom} for {frame_size}-byte frames"),
            );
        }
        if self.placement.explicit_huge == Want::Required
            && self.placement.transparent_huge == Want::Required
        {
            return invalid(
                "both kinds of huge pages are required".into(),
                "require one at most".into(),
            );
        }
        if let Some(RxFormat { name, size, .. }) = self.rx_format
            && !(size.is_multiple_of(4) && (4..=format::MAX_SIZE).contains(&size))
        {
            return invalid(
                format!("the RX metadata `{name}` has {size} bytes"),
                format!("give it a multiple of 4, from 4 to {}", format::MAX_SIZE),
            );
        }
        let room = self.layout(1).max_packet_len();
        if self.template.len() > room {
            return invalid(
                format!("the template has {} bytes", self.template.len()),
                format!("use at most {room}, or larger frames"),
            );
        }
        Ok(())
    }

    /// The default number of frames for each of `umems` UMEMs that must fit `memlock_limit` together.
    fn frames_within(&self, memlock_limit: Option<u64>, umems: usize) -> Result<u32> {
        let Some(limit) = memlock_limit else { return Ok(self.default_frames) };
        // The limit is summed over all of a user's processes, so leave them a quarter.
        let bytes_per_frame = self.layout(1).bytes() * umems as u64;
        let fitting = limit / 4 * 3 / bytes_per_frame;
        if fitting >= FEWEST_DEFAULT_FRAMES.into() {
            return Ok(fitting.min(self.default_frames.into()) as u32);
        }
        let needed = (bytes_per_frame * u64::from(FEWEST_DEFAULT_FRAMES)).div_ceil(3) * 4;
        Err(Error::new(
            ErrorKind::ResourceLimit,
            OPERATION,
            format!(
                "the memlock limit is {} KiB, and the smallest useful size needs {} KiB",
                limit / 1024,
                needed.div_ceil(1024)
            ),
            "raise `ulimit -l` (LimitMEMLOCK= in systemd), or grant CAP_IPC_LOCK",
        ))
    }
}
