//! A file's bytes, decompressed if need be, in pieces of bounded size; and the numbers in them.

use std::io::{self, Cursor, Read};

use super::compression::{ByteStream, FileKind, decompressed};
use super::error::ReadFault;

/// Four times the largest packet that libpcap writes, which leaves room for options.
pub const MAX_RECORD: usize = 1 << 20;

pub struct Input {
    source: ByteStream,
    buffer: Vec<u8>,
}

impl Input {
    /// Also gives the first four bytes of the capture.
    pub fn new(
        source: impl Read + Send + 'static,
        kind: FileKind,
    ) -> Result<(Self, [u8; 4]), ReadFault> {
        let mut input = Self { source: Box::new(source), buffer: Vec::new() };
        let magic = input.first_word()?.ok_or(ReadFault::Empty)?;
        input.source = decompressed(magic, Cursor::new(magic).chain(input.source), kind)?;
        let magic = input.first_word()?.ok_or(ReadFault::Empty)?;
        Ok((input, magic))
    }

    /// The start of a record, or `None` if the file ends just before it.
    pub fn first_word(&mut self) -> Result<Option<[u8; 4]>, ReadFault> {
        let mut word = [0; 4];
        // Not `read_exact`, whose error at the end is also that of a cut-off compressed stream.
        let count = loop {
            match self.source.read(&mut word) {
                Ok(0) => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        self.source.read_exact(&mut word[count..])?;
        Ok(Some(word))
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], ReadFault> {
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Replaces the buffer's contents with the next `len` bytes.
    pub fn fill(&mut self, len: usize) -> Result<(), ReadFault> {
        if len > MAX_RECORD {
            return Err(ReadFault::Absurd(len));
        }
        self.buffer.resize(len, 0);
        Ok(self.source.read_exact(&mut self.buffer)?)
    }

    pub fn buffer(&self) -> &[u8] {
        &self.buffer
    }

    pub fn skip(&mut self, len: usize) -> Result<(), ReadFault> {
        let skipped = io::copy(&mut self.source.by_ref().take(len as u64), &mut io::sink())?;
        if skipped == len as u64 { Ok(()) } else { Err(ReadFault::CutOff) }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    /// The order in which `bytes` spell `magic`.
    pub fn of(bytes: [u8; 4], magic: u32) -> Option<Self> {
        if bytes == magic.to_le_bytes() {
            Some(Self::Little)
        } else if bytes == magic.to_be_bytes() {
            Some(Self::Big)
        } else {
            None
        }
    }

    /// The `N` bytes at `at`, least significant first.
    pub fn field<const N: usize>(self, bytes: &[u8], at: usize) -> Result<[u8; N], ReadFault> {
        let field = bytes.get(at..).and_then(<[u8]>::first_chunk);
        let mut field = *field.ok_or(ReadFault::Damaged("a block is too short for its fields"))?;
        if self == Self::Big {
            field.reverse();
        }
        Ok(field)
    }

    pub fn u16(self, bytes: &[u8], at: usize) -> Result<u16, ReadFault> {
        self.field(bytes, at).map(u16::from_le_bytes)
    }

    pub fn u32(self, bytes: &[u8], at: usize) -> Result<u32, ReadFault> {
        self.field(bytes, at).map(u32::from_le_bytes)
    }
}
