//! A file's bytes, decompressed if need be, in pieces of bounded size.

use std::io::{self, Cursor, Read};

use super::compression::{Bytes, decompressed};
use super::error::Fault;

/// Four times the largest packet that libpcap writes, which leaves room for options.
pub const MAX_RECORD: usize = 1 << 20;

pub struct Input {
    source: Bytes,
    buffer: Vec<u8>,
}

impl Input {
    /// Also gives the first four bytes of the capture.
    pub fn new(source: impl Read + Send + 'static) -> Result<(Self, [u8; 4]), Fault> {
        let mut input = Self { source: Box::new(source), buffer: Vec::new() };
        let magic = input.first_word()?.ok_or(Fault::Empty)?;
        input.source = decompressed(magic, Cursor::new(magic).chain(input.source));
        let magic = input.first_word()?.ok_or(Fault::Empty)?;
        Ok((input, magic))
    }

    /// The start of a record, or `None` if the file ends just before it.
    pub fn first_word(&mut self) -> Result<Option<[u8; 4]>, Fault> {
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

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Replaces the buffer's contents with the next `len` bytes.
    pub fn fill(&mut self, len: usize) -> Result<(), Fault> {
        if len > MAX_RECORD {
            return Err(Fault::Absurd(len));
        }
        self.buffer.resize(len, 0);
        Ok(self.source.read_exact(&mut self.buffer)?)
    }

    pub fn buffer(&self) -> &[u8] {
        &self.buffer
    }

    pub fn skip(&mut self, len: usize) -> Result<(), Fault> {
        let skipped = io::copy(&mut self.source.by_ref().take(len as u64), &mut io::sink())?;
        if skipped == len as u64 { Ok(()) } else { Err(Fault::CutOff) }
    }
}
