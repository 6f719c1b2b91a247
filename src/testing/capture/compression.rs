//! Undoing gzip, zstd, xz, bzip2 and lz4.
//!
//! The crates that tell the format by themselves lack lz4, and a bound on the memory that xz asks for.

use std::io::{self, BufRead, BufReader, Read};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use liblzma::bufread::XzDecoder;
use liblzma::stream::Stream;

/// The same as zstd's own limit, and twice what `xz -9` asks for.
const MAX_XZ_MEMORY: u64 = 128 << 20;
const LARGEST_LZ4_BLOCK: usize = 4 << 20;
/// The most bytes that one byte of gzip can become.
const GZIP_RATIO: usize = 1032;

/// How much a decoder gets at a time. It is small, so that the progress bar does not run far ahead.
const INPUT_BUFFER: usize = LARGEST_LZ4_BLOCK / GZIP_RATIO;
const OUTPUT_BUFFER: usize = 8 << 10;
/// All decoders but zstd's read more input before they hand over what did not fit the last output. If a
/// pipe then stalls, packets that have come would be held back. This is room for all that one read of gzip
/// or lz4 can become. xz and bzip2 leave input unread while they have much to hand over.
const PIPE_OUTPUT_BUFFER: usize = LARGEST_LZ4_BLOCK;

pub type ByteStream = Box<dyn Read + Send>;

/// What a capture is read from.
#[derive(Clone, Copy, Debug)]
pub enum FileKind {
    /// A file that has all of its bytes already.
    Regular,
    /// A read may block for ever.
    Pipe,
}

/// The contents of `source`, which starts with `magic`. Several compressed streams may follow each other,
/// as after `cat a.gz b.gz`.
pub fn decompressed(
    magic: [u8; 4],
    source: impl Read + Send + 'static,
    kind: FileKind,
) -> io::Result<ByteStream> {
    let mut output_buffer = match kind {
        FileKind::Regular => OUTPUT_BUFFER,
        FileKind::Pipe => PIPE_OUTPUT_BUFFER,
    };
    let buffered = |source| BufReader::with_capacity(INPUT_BUFFER, source);
    let decoder: ByteStream = match magic {
        [0x1f, 0x8b, ..] => {
            let first = GzDecoder::new(buffered(source));
            let next =
                |ended: GzDecoder<_>| Ok(skip_padding(ended.into_inner())?.map(GzDecoder::new));
            Box::new(Concatenated { current: Some(first), next })
        }
        // The second is a frame to skip, with which pzstd starts.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            output_buffer = OUTPUT_BUFFER;
            Box::new(zstd::Decoder::with_buffer(buffered(source))?)
        }
        [0xfd, b'7', b'z', b'X'] => {
            let first = xz_decoder(buffered(source))?;
            Box::new(Concatenated { current: Some(first), next: next_xz_stream })
        }
        [b'B', b'Z', b'h', _] => {
            let first = BzDecoder::new(buffered(source));
            let next =
                |ended: BzDecoder<_>| Ok(skip_padding(ended.into_inner())?.map(BzDecoder::new));
            Box::new(Concatenated { current: Some(first), next })
        }
        [0x04, 0x22, 0x4d, 0x18] => {
            let first = lz4::Decoder::new(buffered(source))?;
            Box::new(Concatenated { current: Some(first), next: next_lz4_frame })
        }
        _ => return Ok(Box::new(source)),
    };
    Ok(Box::new(BufReader::with_capacity(output_buffer, decoder)))
}

/// Reads one compressed stream after another, each with a decoder of its own.
struct Concatenated<D> {
    /// `None` after the last stream, and after an error between two streams.
    current: Option<D>,
    /// Takes a decoder that has ended, and gives the next one if more input follows.
    next: fn(D) -> io::Result<Option<D>>,
}

impl<D: Read> Read for Concatenated<D> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = &mut self.current {
            let count = decoder.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            let ended = self.current.take().expect("it was just read");
            self.current = (self.next)(ended)?;
        }
        Ok(0)
    }
}

/// lz4's decoder stops after one frame. Only `finish` tells whether that frame was cut off.
fn next_lz4_frame<R: BufRead>(ended: lz4::Decoder<R>) -> io::Result<Option<lz4::Decoder<R>>> {
    let (mut source, ending) = ended.finish();
    if ending.is_err() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    if peek(&mut source)?.is_none() {
        return Ok(None);
    }
    Ok(Some(lz4::Decoder::new(source)?))
}

fn xz_decoder<R: BufRead>(source: R) -> io::Result<XzDecoder<R>> {
    let stream = Stream::new_stream_decoder(MAX_XZ_MEMORY, 0)?;
    Ok(XzDecoder::new_stream(source, stream))
}

/// liblzma can go on to the next stream by itself. But if that is damaged, its reader then discards the end
/// of the stream before.
fn next_xz_stream<R: BufRead>(ended: XzDecoder<R>) -> io::Result<Option<XzDecoder<R>>> {
    skip_padding(ended.into_inner())?.map(xz_decoder).transpose()
}

/// Passes over the zeros that xz, gzip and bzip2 accept after a stream. `None` if nothing else follows.
fn skip_padding<R: BufRead>(mut source: R) -> io::Result<Option<R>> {
    loop {
        match peek(&mut source)? {
            None => return Ok(None),
            Some(0) => source.consume(1),
            Some(_) => return Ok(Some(source)),
        }
    }
}

fn peek(source: &mut impl BufRead) -> io::Result<Option<u8>> {
    loop {
        match source.fill_buf() {
            Ok(bytes) => return Ok(bytes.first().copied()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
