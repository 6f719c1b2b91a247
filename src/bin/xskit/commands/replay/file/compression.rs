//! Undoing gzip, zstd, xz, bzip2 and lz4.
//!
//! The crates that tell the format by themselves lack lz4, and a bound on the memory that xz asks for.

use std::io::{self, BufReader, Read};
use std::pin::Pin;
use std::task::{Context, Poll};

use async_compression::futures::bufread::{
    BzDecoder, GzipDecoder, Lz4Decoder, XzDecoder, ZstdDecoder,
};
use futures_util::FutureExt;
use futures_util::io::{AsyncRead, AsyncReadExt, BufReader as AsyncBufReader};

/// Small, so that the progress bar does not run far ahead in a compressed file.
const BUFFER: usize = 8 << 10;
/// The same as zstd's own limit, and twice what `xz -9` asks for.
const MAX_MEMORY: u64 = 128 << 20;

pub type Bytes = Box<dyn Read + Send>;

/// A decoder's input. It says that it is not ready before each read, which may block or fail, so that the
/// decoder first hands over what it has.
struct Pausing<R>(R, bool);

impl<R: Read + Unpin> AsyncRead for Pausing<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.1 = !self.1;
        if self.1 { Poll::Pending } else { Poll::Ready(self.0.read(buffer)) }
    }
}

/// A decoder, whose pause is an error that every reader retries.
struct Blocking<D>(D);

impl<D: AsyncRead + Unpin> Read for Blocking<D> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).now_or_never().unwrap_or(Err(io::ErrorKind::Interrupted.into()))
    }
}

/// The contents of `source`, which starts with `magic`.
pub fn decompressed(magic: [u8; 4], source: impl Read + Send + Unpin + 'static) -> Bytes {
    macro_rules! through {
        ($new:expr) => {{
            let mut decoder = $new(AsyncBufReader::with_capacity(BUFFER, Pausing(source, false)));
            decoder.multiple_members(true);
            Box::new(BufReader::with_capacity(BUFFER, Blocking(decoder)))
        }};
    }
    match magic {
        [0x1f, 0x8b, ..] => through!(GzipDecoder::new),
        // The second is a frame to skip, with which pzstd starts.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => through!(ZstdDecoder::new),
        [0xfd, b'7', b'z', b'X'] => through!(|it| XzDecoder::with_mem_limit(it, MAX_MEMORY)),
        [b'B', b'Z', b'h', _] => through!(BzDecoder::new),
        [0x04, 0x22, 0x4d, 0x18] => through!(Lz4Decoder::new),
        _ => Box::new(source),
    }
}
