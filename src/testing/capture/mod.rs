//! Reading pcap and pcapng as a stream. Needs the `pcap` feature.
//!
//! To load a whole file, use [`Traffic::from_capture`](super::Traffic::from_capture).

// Start with the reader in this file. `pcap` and `pcapng` parse the two formats. They get their bytes from
// `input`, through `compression` if need be. `link` makes Ethernet frames of what they find.
//
// The parsing is written here because neither crate for it will do. pcap-file reports an absurd length
// as an early end of the file, and refuses a packet for a comment that is not UTF-8. pcap-parser
// misreads binary timestamp resolutions and big-endian time offsets.

mod compression;
mod error;
mod input;
mod link;
mod pcap;
mod pcapng;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::Read;
use std::time::Duration;

pub use compression::FileKind;
pub use error::ReadError;
use error::ReadFault;
use input::Input;
use link::LinkType;

/// A packet as the file has it, less any frame check sequence.
#[derive(Debug, Eq, PartialEq)]
pub struct FilePacket<'a> {
    /// Counted from 1, as Wireshark does.
    pub number: u64,
    /// The `LINKTYPE_` number, such as 1 for Ethernet.
    pub link_type: u16,
    /// Since the Unix epoch. A simple packet block has none.
    pub time: Option<Duration>,
    /// The length on the wire, which is more than that of `bytes` if the capture cut it short.
    pub len: usize,
    /// What the capture kept.
    pub bytes: &'a [u8],
}

enum FileFormat {
    Pcap(pcap::FileHeader),
    Pcapng(pcapng::Section),
}

/// Reads the packets of a capture, plain or in gzip, zstd, xz, bzip2 or lz4.
pub struct CaptureReader {
    input: Input,
    format: FileFormat,
    packets: u64,
}

impl CaptureReader {
    /// Tells the format by the first bytes, and reads the file's header.
    ///
    /// # Errors
    ///
    /// If `source` is no capture, or cannot be read.
    pub fn new(source: impl Read + Send + 'static, kind: FileKind) -> Result<Self, ReadError> {
        Self::read_header(source, kind).map_err(|fault| ReadError { fault, packet: None })
    }

    fn read_header(source: impl Read + Send + 'static, kind: FileKind) -> Result<Self, ReadFault> {
        let (mut input, magic) = Input::new(source, kind)?;
        let format = if u32::from_le_bytes(magic) == pcapng::SECTION {
            FileFormat::Pcapng(pcapng::Section::read(&mut input)?)
        } else {
            FileFormat::Pcap(pcap::FileHeader::read(magic, &mut input)?)
        };
        Ok(Self { input, format, packets: 0 })
    }

    /// Checks the link type, if the format has just one for all packets.
    ///
    /// # Errors
    ///
    /// Why none of the packets can [become Ethernet](FilePacket::to_ethernet), in words.
    pub fn check_link_type(&self) -> Result<(), String> {
        if let FileFormat::Pcap(header) = &self.format {
            LinkType::of(header.link.kind)?;
        }
        Ok(())
    }

    /// The next packet, or `None` at the end.
    ///
    /// # Errors
    ///
    /// If the capture is damaged or cut off there, or cannot be read.
    pub fn next_packet(&mut self) -> Result<Option<FilePacket<'_>>, ReadError> {
        let number = self.packets + 1;
        let record = match &mut self.format {
            FileFormat::Pcap(header) => header.next(&mut self.input),
            FileFormat::Pcapng(section) => section.next(&mut self.input),
        };
        let record = record.map_err(|fault| ReadError { fault, packet: Some(number) })?;
        let Some(PacketRecord { link, time, len, start, captured }) = record else {
            return Ok(None);
        };
        self.packets = number;
        // Some writers leave the length on the wire at 0.
        let len = len.max(captured).saturating_sub(link.fcs);
        let bytes = &self.input.buffer()[start..start + captured.min(len)];
        Ok(Some(FilePacket { number, link_type: link.kind, time, len, bytes }))
    }
}

impl fmt::Debug for CaptureReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CaptureReader").field("packets", &self.packets).finish_non_exhaustive()
    }
}

/// What a format's reader found. The packet is in the input's buffer, `captured` bytes from `start`.
struct PacketRecord {
    link: LinkLayer,
    time: Option<Duration>,
    /// On the wire.
    len: usize,
    start: usize,
    captured: usize,
}

#[derive(Clone, Copy)]
struct LinkLayer {
    /// The link type, such as 1 for Ethernet.
    kind: u16,
    /// Bytes of frame check sequence at the end of each packet.
    fcs: usize,
}
