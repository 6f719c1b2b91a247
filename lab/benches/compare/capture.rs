//! A pcap file of bounded size, written as the C peers write theirs.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use xskit::Batch;

const LIMIT: usize = 64 << 20;
const FILE_HEADER: u64 = 24;
const RECORD_HEADER: usize = 16;

pub struct PcapFile {
    file: BufWriter<File>,
    bytes: usize,
}

impl PcapFile {
    pub fn create(path: &str) -> io::Result<Self> {
        let mut file = BufWriter::with_capacity(1 << 20, File::create(path)?);
        // Nanosecond timestamps, version 2.4, Ethernet.
        let header = [0xa1b2_3c4d, 0x0004_0002, 0, 0, 65535, 1];
        file.write_all(header.map(u32::to_le_bytes).as_flattened())?;
        Ok(Self { file, bytes: 0 })
    }

    /// The file starts again at its limit.
    pub fn write(&mut self, batch: &Batch) -> io::Result<()> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        for packet in batch {
            if self.bytes + RECORD_HEADER + packet.len() > LIMIT {
                self.file.seek(SeekFrom::Start(FILE_HEADER))?;
                self.file.get_ref().set_len(FILE_HEADER)?;
                self.bytes = 0;
            }
            let len = packet.len() as u32;
            let record = [now.as_secs() as u32, now.subsec_nanos(), len, len];
            self.file.write_all(record.map(u32::to_le_bytes).as_flattened())?;
            self.file.write_all(packet)?;
            self.bytes += RECORD_HEADER + packet.len();
        }
        Ok(())
    }
}
