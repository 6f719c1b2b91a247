//! Why a file cannot be read any further.

use std::{fmt, io};

#[derive(Debug)]
pub enum ReadFault {
    Empty,
    NotACapture,
    /// The decompressor has failed.
    Compressed(io::Error),
    Version(u16),
    CutOff,
    /// A record claims this length, which no capture has.
    Absurd(usize),
    Damaged(&'static str),
    Io(io::Error),
}

impl From<io::Error> for ReadFault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::CutOff,
            _ if error.raw_os_error().is_some() => Self::Io(error),
            _ => Self::Compressed(error),
        }
    }
}

/// Why a capture cannot be read any further. It prints the cause, the place and a remedy.
#[derive(Debug)]
pub struct ReadError {
    pub(super) fault: ReadFault,
    /// The packet that would have come next, or `None` in the file's header.
    pub(super) packet: Option<u64>,
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const REPAIR: &str = "get a fresh copy, or mend it with `pcapfix`";
        let place = self.packet.map_or("in its header".into(), |at| format!("at packet {at}"));
        match &self.fault {
            ReadFault::Empty => write!(f, "it is empty; give a pcap or pcapng file"),
            ReadFault::NotACapture => {
                write!(
                    f,
                    "it is neither pcap nor pcapng, plain or in gzip, zstd, xz, bzip2 or lz4; unpack an \
                     archive first, and convert other formats with `editcap`"
                )
            }
            ReadFault::Compressed(error) => write!(
                f,
                "it cannot be decompressed {place}: {error}; pipe it in from its compressor, or get a fresh copy"
            ),
            ReadFault::Version(major) => {
                write!(f, "its format has the unknown version {major} {place}; try `editcap`")
            }
            ReadFault::CutOff => write!(f, "it is cut off {place}; {REPAIR}"),
            ReadFault::Absurd(len) => {
                write!(f, "it claims an absurd length of {len} bytes {place}; {REPAIR}")
            }
            ReadFault::Damaged(how) => write!(f, "it is damaged {place}: {how}; {REPAIR}"),
            ReadFault::Io(error) => {
                write!(f, "reading failed {place}: {error}; give a readable file")
            }
        }
    }
}

impl std::error::Error for ReadError {}
