//! One reader over both formats.

use std::io::Read;
use std::time::Duration;

use super::error::ReadError;
use super::input::Input;
use super::record::Record;
use super::{pcap, pcapng};

/// A packet as the file has it, less any frame check sequence.
#[derive(Debug, Eq, PartialEq)]
pub struct Packet<'a> {
    /// Counted from 1, as Wireshark does.
    pub number: u64,
    pub link_type: u16,
    /// Since the Unix epoch. A simple packet block has none.
    pub time: Option<Duration>,
    /// The length on the wire, which is more than that of `bytes` if the capture cut it short.
    pub len: usize,
    pub bytes: &'a [u8],
}

enum Format {
    Pcap(pcap::Header),
    Pcapng(pcapng::Section),
}

pub struct Reader {
    input: Input,
    format: Format,
    packets: u64,
}

impl Reader {
    /// Tells the format by the first bytes, and reads the file's header.
    pub fn new(source: impl Read + Send + 'static) -> Result<Self, ReadError> {
        let open = || {
            let (mut input, magic) = Input::new(source)?;
            let format = if u32::from_le_bytes(magic) == pcapng::SECTION {
                Format::Pcapng(pcapng::Section::read(&mut input)?)
            } else {
                Format::Pcap(pcap::Header::read(magic, &mut input)?)
            };
            Ok(Self { input, format, packets: 0 })
        };
        open().map_err(|fault| ReadError { fault, packet: None })
    }

    /// The link type of all packets, if the format has just one.
    pub fn link_type(&self) -> Option<u16> {
        match &self.format {
            Format::Pcap(header) => Some(header.link.kind),
            Format::Pcapng(_) => None,
        }
    }

    pub fn next(&mut self) -> Result<Option<Packet<'_>>, ReadError> {
        let number = self.packets + 1;
        let record = match &mut self.format {
            Format::Pcap(header) => header.next(&mut self.input),
            Format::Pcapng(section) => section.next(&mut self.input),
        };
        let record = record.map_err(|fault| ReadError { fault, packet: Some(number) })?;
        let Some(Record { link, time, len, start, captured }) = record else { return Ok(None) };
        self.packets = number;
        // Some writers leave the length on the wire at 0.
        let len = len.max(captured).saturating_sub(link.fcs);
        let bytes = &self.input.buffer()[start..start + captured.min(len)];
        Ok(Some(Packet { number, link_type: link.kind, time, len, bytes }))
    }
}
