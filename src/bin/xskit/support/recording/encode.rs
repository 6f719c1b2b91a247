//! Turning packets into the bytes of each output format.

use std::cell::RefCell;
use std::io::{self, Write};
use std::rc::Rc;
use std::time::Duration;

use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};

use super::arrival::Arrival;
use super::line::Line;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Format {
    Lines,
    Pcap,
    Pcapng,
}

/// How the capture went, for the end of the file.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub start: Duration,
    pub end: Duration,
    /// Unknown if the sockets failed, or are still open.
    pub dropped: Option<u64>,
}

/// The encoded bytes. They are shared, because a `PcapWriter` gives no access to what it writes to.
#[derive(Clone, Default)]
struct Encoded(Rc<RefCell<Vec<u8>>>);

impl Write for Encoded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

enum Writer {
    Lines,
    Pcap(PcapWriter<Encoded>),
    Pcapng(PcapNgWriter<Encoded>),
}

/// Encodes into memory, whole records at a time, for [`drain`](Self::drain) to hand on.
pub struct Encoder {
    writer: Writer,
    encoded: Encoded,
}

impl Encoder {
    /// Encodes the file's header.
    pub fn new(format: Format, interface: &str, snaplen: u32) -> io::Result<Self> {
        let encoded = Encoded::default();
        let writer = match format {
            Format::Lines => Writer::Lines,
            Format::Pcap => {
                let header = PcapHeader {
                    snaplen,
                    datalink: DataLink::ETHERNET,
                    ts_resolution: PcapTsResolution::NanoSecond,
                    ..PcapHeader::default()
                };
                let writer = PcapWriter::with_header(encoded.clone(), header);
                Writer::Pcap(writer.map_err(io::Error::other)?)
            }
            Format::Pcapng => {
                let mut writer = PcapNgWriter::new(encoded.clone()).map_err(io::Error::other)?;
                let mut block = InterfaceDescriptionBlock::new(DataLink::ETHERNET, snaplen);
                block.options = vec![
                    InterfaceDescriptionOption::IfName(interface.into()),
                    InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
                ];
                writer.write_pcapng_block(block).map_err(io::Error::other)?;
                Writer::Pcapng(writer)
            }
        };
        Ok(Self { writer, encoded })
    }

    pub fn packet(&mut self, arrival: Arrival, bytes: &[u8]) -> io::Result<()> {
        match &mut self.writer {
            Writer::Lines => writeln!(self.encoded, "{}", Line { arrival, bytes }),
            Writer::Pcap(writer) => {
                let packet = PcapPacket::new(arrival.time, arrival.len, bytes);
                let written = writer.write_packet(&packet.map_err(io::Error::other)?);
                written.map(drop).map_err(io::Error::other)
            }
            Writer::Pcapng(writer) => {
                let block = EnhancedPacketBlock {
                    interface_id: 0,
                    timestamp: arrival.time,
                    original_len: arrival.len,
                    data: bytes.into(),
                    options: Vec::from_iter(
                        arrival.direction.map(|it| EnhancedPacketOption::Flags(it as u32)),
                    ),
                };
                writer.write_pcapng_block(block).map(drop).map_err(io::Error::other)
            }
        }
    }

    /// Only pcapng has a place for these.
    pub fn statistics(&mut self, summary: Summary, written: u64) -> io::Result<()> {
        use InterfaceStatisticsOption::{IsbEndTime, IsbIfDrop, IsbStartTime, IsbUsrDeliv};
        let Writer::Pcapng(writer) = &mut self.writer else { return Ok(()) };
        let mut options =
            vec![IsbStartTime(summary.start), IsbEndTime(summary.end), IsbUsrDeliv(written)];
        // Of the format's two drop counts, this is the one that Wireshark shows.
        options.extend(summary.dropped.map(IsbIfDrop));
        let block = InterfaceStatisticsBlock { interface_id: 0, timestamp: summary.end, options };
        writer.write_pcapng_block(block).map(drop).map_err(io::Error::other)
    }

    /// Gives `consume` what was encoded since the last call.
    pub fn drain<T>(&mut self, consume: impl FnOnce(&[u8]) -> T) -> T {
        let mut encoded = self.encoded.0.borrow_mut();
        let result = consume(&encoded);
        encoded.clear();
        result
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use pcap::{Capture, Linktype, Precision};

    use super::*;

    #[test]
    fn libpcap_reads_both_formats_to_the_nanosecond() {
        for format in [Format::Pcap, Format::Pcapng] {
            let time = Duration::new(1_700_000_000, 123_456_789);
            let mut encoder = Encoder::new(format, "eth0", 100).unwrap();
            for len in 97..=100 {
                encoder
                    .packet(
                        Arrival { time, taken: Instant::now(), len: 1500, direction: None },
                        &vec![len as u8; len],
                    )
                    .unwrap();
            }
            encoder.statistics(Summary { start: time, end: time, dropped: Some(3) }, 4).unwrap();
            let mut file = tempfile::NamedTempFile::new().unwrap();
            encoder.drain(|bytes| file.write_all(bytes)).unwrap();

            let mut read = Capture::from_file_with_precision(file.path(), Precision::Nano).unwrap();
            assert_eq!(read.get_datalink(), Linktype::ETHERNET);
            for len in 97..=100 {
                let pcap::Packet { header, data } = read.next_packet().unwrap();
                assert_eq!((header.ts.tv_sec, header.ts.tv_usec), (1_700_000_000, 123_456_789));
                assert_eq!((header.len, data), (1500, &vec![len as u8; len][..]));
            }
            assert_eq!(read.next_packet().err(), Some(pcap::Error::NoMorePackets));
        }
    }
}
