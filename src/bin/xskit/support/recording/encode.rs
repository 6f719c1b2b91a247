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

use super::Reception;
use super::line::Line;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum OutputFormat {
    Lines,
    Pcap,
    Pcapng,
}

/// How the capture went, for the end of the file.
#[derive(Clone, Copy, Debug)]
pub struct FileStatistics {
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

enum FormatWriter {
    Lines,
    Pcap(PcapWriter<Encoded>),
    Pcapng(PcapNgWriter<Encoded>),
}

/// Encodes into memory, whole records at a time, for [`drain`](Self::drain) to hand on.
pub struct Encoder {
    writer: FormatWriter,
    encoded: Encoded,
}

impl Encoder {
    /// Encodes the file's header.
    pub fn new(format: OutputFormat, interface: &str, snaplen: u32) -> io::Result<Self> {
        let encoded = Encoded::default();
        let writer = match format {
            OutputFormat::Lines => FormatWriter::Lines,
            OutputFormat::Pcap => {
                let header = PcapHeader {
                    snaplen,
                    datalink: DataLink::ETHERNET,
                    ts_resolution: PcapTsResolution::NanoSecond,
                    ..PcapHeader::default()
                };
                let writer = PcapWriter::with_header(encoded.clone(), header);
                FormatWriter::Pcap(writer.map_err(io::Error::other)?)
            }
            OutputFormat::Pcapng => {
                let mut writer = PcapNgWriter::new(encoded.clone()).map_err(io::Error::other)?;
                let mut block = InterfaceDescriptionBlock::new(DataLink::ETHERNET, snaplen);
                block.options = vec![
                    InterfaceDescriptionOption::IfName(interface.into()),
                    InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
                ];
                writer.write_pcapng_block(block).map_err(io::Error::other)?;
                FormatWriter::Pcapng(writer)
            }
        };
        Ok(Self { writer, encoded })
    }

    pub fn packet(&mut self, reception: Reception, bytes: &[u8]) -> io::Result<()> {
        match &mut self.writer {
            FormatWriter::Lines => writeln!(self.encoded, "{}", Line { reception, bytes }),
            FormatWriter::Pcap(writer) => {
                let packet = PcapPacket::new(reception.time, reception.len, bytes)
                    .map_err(io::Error::other)?;
                writer.write_packet(&packet).map_err(io::Error::other)?;
                Ok(())
            }
            FormatWriter::Pcapng(writer) => {
                let mut options = Vec::new();
                if let Some(direction) = reception.direction {
                    options.push(EnhancedPacketOption::Flags(direction as u32));
                }
                let block = EnhancedPacketBlock {
                    interface_id: 0,
                    timestamp: reception.time,
                    original_len: reception.len,
                    data: bytes.into(),
                    options,
                };
                writer.write_pcapng_block(block).map_err(io::Error::other)?;
                Ok(())
            }
        }
    }

    /// Only pcapng has a place for these.
    pub fn statistics(&mut self, summary: FileStatistics, written: u64) -> io::Result<()> {
        use InterfaceStatisticsOption::{IsbEndTime, IsbIfDrop, IsbStartTime, IsbUsrDeliv};
        let FormatWriter::Pcapng(writer) = &mut self.writer else { return Ok(()) };
        let mut options =
            vec![IsbStartTime(summary.start), IsbEndTime(summary.end), IsbUsrDeliv(written)];
        // Of the format's two drop counts, this is the one that Wireshark shows.
        if let Some(dropped) = summary.dropped {
            options.push(IsbIfDrop(dropped));
        }
        let block = InterfaceStatisticsBlock { interface_id: 0, timestamp: summary.end, options };
        writer.write_pcapng_block(block).map_err(io::Error::other)?;
        Ok(())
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
        for format in [OutputFormat::Pcap, OutputFormat::Pcapng] {
            let time = Duration::new(1_700_000_000, 123_456_789);
            let mut encoder = Encoder::new(format, "eth0", 100).unwrap();
            for len in 97..=100 {
                let reception =
                    Reception { time, taken: Instant::now(), len: 1500, direction: None };
                encoder.packet(reception, &vec![len as u8; len]).unwrap();
            }
            encoder
                .statistics(FileStatistics { start: time, end: time, dropped: Some(3) }, 4)
                .unwrap();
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
