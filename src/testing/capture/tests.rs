//! The reader, on files built here byte by byte.

use std::io::{self, Cursor, Read, Write};
use std::process::Command;
use std::time::Duration;

use super::input::ByteOrder::{self, Big, Little};
use super::input::MAX_RECORD;
use super::{CaptureReader, FileKind};

const MICRO: u32 = 0xa1b2_c3d4;
const NANO: u32 = 0xa1b2_3c4d;
const PATCHED: u32 = 0xa1b2_cd34;

/// The link type, the time, the length on the wire, and the bytes.
type Seen = (u16, Option<Duration>, usize, Vec<u8>);

impl ByteOrder {
    fn number(self, value: u64, size: usize) -> Vec<u8> {
        match self {
            Little => value.to_le_bytes()[..size].to_vec(),
            Big => value.to_be_bytes()[8 - size..].to_vec(),
        }
    }

    fn words(self, words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|&word| self.number(word.into(), 4)).collect()
    }

    fn halves(self, first: u64, second: u64) -> Vec<u8> {
        [self.number(first, 2), self.number(second, 2)].concat()
    }

    /// Two packets of `len` bytes.
    fn pcap(self, magic: u32, link: u32, len: u32) -> Vec<u8> {
        let header = [self.words(&[magic]), self.halves(2, 4), self.words(&[0, 0, 65535, link])];
        let extra = vec![0; if magic == PATCHED { 8 } else { 0 }];
        let packet = [self.words(&[7, 9, len, len]), extra, vec![1; len as usize]].concat();
        [header.concat(), packet.repeat(2)].concat()
    }

    fn block(self, kind: u32, parts: &[&[u8]]) -> Vec<u8> {
        let body = padded(&parts.concat());
        let len = body.len() as u32 + 12;
        [self.words(&[kind, len]), body, self.words(&[len])].concat()
    }

    fn section(self) -> Vec<u8> {
        self.block(0x0a0d_0d0a, &[&self.words(&[0x1a2b_3c4d]), &self.halves(1, 0), &[0xff; 8]])
    }

    fn interface(self, link: u64, snaplen: u32, options: &[(u64, &[u8])]) -> Vec<u8> {
        let option = |&(code, value): &(u64, &[u8])| {
            [self.halves(code, value.len() as u64), padded(value)].concat()
        };
        let options: Vec<u8> = options.iter().flat_map(option).collect();
        self.block(1, &[&self.halves(link, 0), &self.words(&[snaplen]), &options])
    }

    fn enhanced(self, id: u32, ticks: u64, bytes: &[u8]) -> Vec<u8> {
        let len = bytes.len() as u32;
        self.block(6, &[&self.words(&[id, (ticks >> 32) as u32, ticks as u32, len, len]), bytes])
    }

    /// A section with every kind of packet block, and what it holds.
    fn sample(self) -> (Vec<Vec<u8>>, Vec<Seen>) {
        let back = self.number(-100_i64 as u64, 8);
        let blocks = vec![
            self.section(),
            self.interface(1, 6, &[(2, b"not UTF-8 \xff")]),
            self.interface(1, 0, &[(9, &[9]), (14, &back), (0, &[])]),
            self.block(0xbad, &[b"unknown"]),
            self.enhanced(0, 1_000_002, b"micro"),
            self.enhanced(1, 103_000_000_004, b"nano"),
            self.interface(113, 0, &[(9, &[0x80 | 10]), (13, &[32])]),
            self.enhanced(2, 5 * 1024 + 512, b"binaryFCS!"),
            self.block(3, &[&self.words(&[9]), b"simple"]),
            self.block(2, &[&self.halves(1, 77), &self.words(&[24, 0, 3, 3]), b"old"]),
        ];
        let at = |seconds, nanos| Some(Duration::new(seconds, nanos));
        let packets = vec![
            (1, at(1, 2000), 5, b"micro".to_vec()),
            (1, at(3, 4), 4, b"nano".to_vec()),
            (113, at(5, 500_000_000), 6, b"binary".to_vec()),
            (1, None, 9, b"simple".to_vec()),
            (1, at(3, 79_215_104), 3, b"old".to_vec()),
        ];
        (blocks, packets)
    }
}

fn padded(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

const COMPRESSORS: [&str; 6] = ["gzip", "zstd", "pzstd", "xz", "bzip2", "lz4"];

/// What the program itself makes of `bytes`.
fn compressed(program: &str, bytes: &[u8]) -> Vec<u8> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let output = Command::new(program).args(["-1", "-c"]).stdin(file.reopen().unwrap()).output();
    let output =
        output.unwrap_or_else(|error| panic!("{program}: {error}; scripts/test installs it"));
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    compressed("gzip", bytes)
}

/// Gives one byte at a time, as a pipe may.
struct Trickle(Cursor<Vec<u8>>);

impl Read for Trickle {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&mut self.0).take(1).read(buffer)
    }
}

/// A pipe whose writer has gone silent. Where a read would block, it fails.
struct Silent;

impl Read for Silent {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::from_raw_os_error(libc::EAGAIN))
    }
}

/// The packets before the end, and the error if there is one.
fn read_from(source: impl Read + Send + 'static, kind: FileKind) -> (Vec<Seen>, Option<String>) {
    let mut seen = Vec::new();
    let result = CaptureReader::new(source, kind).and_then(|mut reader| {
        while let Some(packet) = reader.next_packet()? {
            assert_eq!(packet.number, seen.len() as u64 + 1);
            seen.push((packet.link_type, packet.time, packet.len, packet.bytes.to_vec()));
        }
        Ok(())
    });
    (seen, result.err().map(|error| error.to_string()))
}

fn read(file: &[u8]) -> (Vec<Seen>, Option<String>) {
    read_from(Cursor::new(file.to_vec()), FileKind::Regular)
}

#[test]
fn pcap_is_read_in_every_variant() {
    for order in [Little, Big] {
        for (magic, nanos) in [(MICRO, 9000), (NANO, 9), (PATCHED, 9000)] {
            let packet = (1, Some(Duration::new(7, nanos)), 21, vec![1; 21]);
            assert_eq!(read(&order.pcap(magic, 1, 21)), (vec![packet.clone(); 2], None));
            let with_fcs = order.pcap(magic, 0x2400_0001, 25);
            assert_eq!(read(&with_fcs), (vec![packet; 2], None));
        }
    }
}

#[test]
fn sections_keep_their_own_order_and_interfaces_compressed_or_not() {
    let (big, packets) = Big.sample();
    let (little, _) = Little.sample();
    let other = [Big.section(), Big.interface(0, 0, &[]), Big.enhanced(0, 0, b"x")].concat();
    let last = (0, Some(Duration::ZERO), 1, b"x".to_vec());
    let expected = ([packets.clone(), packets, vec![last]].concat(), None);
    let parts = [big.concat(), Vec::new(), little.concat(), other];

    let mut files = vec![parts.concat()];
    for program in COMPRESSORS {
        files.push(compressed(program, &parts.concat()));
        files.push(parts.iter().flat_map(|part| compressed(program, part)).collect());
    }
    // xz allows padding after each stream.
    files.push(
        parts.iter().flat_map(|part| [compressed("xz", part), vec![0; 8]].concat()).collect(),
    );
    // A tape or a block device pads the whole file.
    for program in ["gzip", "bzip2"] {
        files.push([compressed(program, &parts.concat()), vec![0; 500]].concat());
    }
    for file in files {
        assert_eq!(read(&file), expected);
        assert_eq!(read_from(Trickle(Cursor::new(file)), FileKind::Pipe), expected);
    }
}

#[test]
fn streams_of_many_blocks_may_follow_each_other() {
    let section =
        [Big.section(), Big.interface(1, 0, &[]), Big.enhanced(0, 0, &[7; 1500]).repeat(400)];
    for program in COMPRESSORS {
        let (seen, error) = read(&compressed(program, &section.concat()).repeat(2));
        assert_eq!((seen.len(), error), (800, None), "{program}");
    }
}

#[test]
fn rubbish_after_a_compressed_stream_costs_none_of_its_packets() {
    for program in COMPRESSORS {
        let file = [compressed(program, &Little.pcap(MICRO, 1, 20)), vec![b'x'; 40]].concat();
        let (seen, error) = read(&file);
        assert_eq!(seen.len(), 2, "{program}: {error:?}");
        assert!(error.unwrap().contains("cannot be decompressed at packet 3"), "{program}");
    }
}

#[test]
fn a_pipe_that_stalls_holds_back_no_packet_that_has_come() {
    const PACKETS: usize = 2000;
    let capture =
        [Big.section(), Big.interface(1, 0, &[]), Big.enhanced(0, 0, &[0; 1500]).repeat(PACKETS)]
            .concat();
    let write_and_flush = |encoder: &mut dyn Write| {
        encoder.write_all(&capture).unwrap();
        encoder.flush().unwrap();
    };
    // Streams that were flushed, and have no end yet. bzip2 cannot flush a whole block.
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    write_and_flush(&mut gzip);
    let mut zstd = zstd::Encoder::new(Vec::new(), 1).unwrap();
    write_and_flush(&mut zstd);
    let mut xz = liblzma::write::XzEncoder::new(Vec::new(), 0);
    write_and_flush(&mut xz);
    // This encoder writes what it has flushed only at its next call.
    xz.flush().unwrap();
    let mut lz4 =
        lz4::EncoderBuilder::new().block_size(lz4::BlockSize::Max4MB).build(Vec::new()).unwrap();
    write_and_flush(&mut lz4);
    let mut files = vec![
        ("flushed gzip", gzip.get_ref().clone()),
        ("flushed zstd", zstd.get_ref().clone()),
        ("flushed xz", xz.get_ref().clone()),
        ("flushed lz4", lz4.writer().clone()),
    ];
    for program in COMPRESSORS {
        files.push((program, compressed(program, &capture)));
    }
    for (name, file) in files {
        let (seen, error) = read_from(Cursor::new(file).chain(Silent), FileKind::Pipe);
        assert_eq!(seen.len(), PACKETS, "{name}: {error:?}");
        assert!(error.unwrap().starts_with("reading failed"), "{name}");
    }
}

#[test]
fn a_frame_check_sequence_goes_wherever_it_is_declared() {
    for order in [Little, Big] {
        let flags = |fcs: u32| {
            [order.halves(1, 1), padded(b"!"), order.halves(2, 4), order.words(&[fcs << 5 | 1])]
                .concat()
        };
        let packet = |kind, kept: usize, options: &[u8]| {
            let head = order.words(&[0, 0, 0, kept as u32, 9]);
            order.block(kind, &[&head, &padded(&b"frameFCS!"[..kept]), options])
        };
        for (declared, block, len, bytes) in [
            (0, packet(6, 9, &flags(4)), 5, "frame"),
            (0, packet(2, 9, &flags(4)), 5, "frame"),
            (0, packet(6, 7, &flags(4)), 5, "frame"),
            (0, packet(6, 3, &flags(4)), 5, "fra"),
            (0, packet(6, 9, &flags(0)), 9, "frameFCS!"),
            (0, packet(6, 9, &order.halves(2, 400)), 9, "frameFCS!"),
            (4, packet(6, 9, &flags(0)), 5, "frame"),
            (32, packet(6, 9, &flags(2)), 7, "frameFC"),
            (16, packet(6, 9, &[]), 7, "frameFC"),
        ] {
            let file =
                [order.section(), order.interface(1, 0, &[(13, &[declared])]), block].concat();
            assert_eq!(read(&file), (vec![(1, Some(Duration::ZERO), len, bytes.into())], None));
        }
    }
}

#[test]
fn what_libpcap_writes_is_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let dead = ::pcap::Capture::dead(::pcap::Linktype::ETHERNET).unwrap();
    let ts = libc::timeval { tv_sec: 5, tv_usec: 6 };
    let header = ::pcap::PacketHeader { ts, caplen: 3, len: 60 };
    dead.savefile(file.path()).unwrap().write(&::pcap::Packet::new(&header, b"abc"));
    let packet = (1, Some(Duration::new(5, 6000)), 60, b"abc".to_vec());
    assert_eq!(read_from(file.reopen().unwrap(), FileKind::Regular), (vec![packet], None));
}

#[test]
fn a_cut_anywhere_keeps_the_whole_packets_and_names_the_next() {
    let pcap = Big.pcap(NANO, 1, 20);
    let pcap = [&pcap[..24], &pcap[24..60], &pcap[60..]].map(<[u8]>::to_vec).to_vec();
    for records in [Little.sample().0, pcap] {
        for (index, record) in records.iter().enumerate().skip(1) {
            let before = records[..index].concat();
            let (whole, error) = read(&before);
            assert_eq!(error, None);
            for len in 1..record.len() {
                let (seen, error) = read(&[&before, &record[..len]].concat());
                assert_eq!(seen, whole);
                assert!(error.unwrap().contains(&format!("cut off at packet {};", seen.len() + 1)));
            }
        }
        for program in ["gzip", "zstd", "xz", "bzip2", "lz4"] {
            let file = compressed(program, &records.concat());
            for len in 1..file.len() {
                let error = read(&file[..len]).1.unwrap_or_default();
                assert!(error.contains("cut off"), "{program}, {len} of {}: {error}", file.len());
            }
        }
    }
}

#[test]
fn each_fault_is_named() {
    let pcap = Little.pcap(MICRO, 1, 20);
    let start = [Little.section(), Little.interface(1, 0, &[])].concat();
    let then = |rest: Vec<u8>| [start.clone(), rest].concat();
    let huge = [pcap.clone(), Little.words(&[0, 0, u32::MAX, u32::MAX])].concat();
    let mut bad_checksum = gzip(&pcap);
    *bad_checksum.iter_mut().nth_back(5).unwrap() ^= 1;
    // An xz header that asks for a dictionary of 4 GiB.
    let greedy = b"\xfd7zXZ\0\0\0\xff\x12\xd9\x41\x02\0\x21\x01\x28\0\0\0\xe6\xa0\x11\xb3".to_vec();
    for (file, words) in [
        (vec![], "is empty"),
        (gzip(b""), "is empty"),
        (b"GIF89a".to_vec(), "neither pcap nor pcapng"),
        (greedy, "cannot be decompressed in its header: memory limit"),
        (pcap[..10].to_vec(), "cut off in its header"),
        ([&pcap[..4], &[9; 20]].concat(), "unknown version"),
        (bad_checksum, "cannot be decompressed"),
        (huge, "absurd length of 4294967295 bytes at packet 3"),
        (then(Little.words(&[6, 0xffff_fff0])), "absurd length of 4294967280 bytes at packet 1"),
        (then(Little.words(&[6, 2 << 20])), "absurd length"),
        (then(Little.words(&[6, 8])), "length is invalid"),
        (then(Little.words(&[9, 12, 16])), "two lengths differ"),
        (then(Little.block(6, &[&[0; 16]])), "too short"),
        (then(Little.block(6, &[&Little.words(&[0, 0, 0, 1, 1])])), "longer than its block"),
        (then(Little.enhanced(1, 0, b"x")), "interface is not described"),
        (then(Little.interface(1, 0, &[]).repeat(1 << 16)), "over 65536 interfaces"),
    ] {
        let error = read(&file).1.unwrap();
        assert!(error.contains(words), "{words}: {error}");
    }
}

#[test]
fn a_block_larger_than_the_buffer_is_skipped() {
    let large = Big.block(10, &[&vec![0; 2 * MAX_RECORD]]);
    let file = [Big.section(), Big.interface(1, 0, &[]), large, Big.enhanced(0, 0, b"x")];
    let mut reader = CaptureReader::new(Cursor::new(file.concat()), FileKind::Regular).unwrap();
    assert_eq!(reader.next_packet().unwrap().unwrap().bytes, b"x");
}

#[test]
fn mangled_files_give_packets_or_an_error_and_never_a_panic() {
    let mut random = fastrand::Rng::with_seed(9);
    let pcapng = [Big.sample().0, Little.sample().0].concat().concat();
    let mut seeds = COMPRESSORS.map(|program| compressed(program, &pcapng)).to_vec();
    seeds.extend([pcapng, Big.pcap(NANO, 1, 20), Little.pcap(PATCHED, 1, 3)]);
    let mut accepted = 0;
    let mut refused = 0;
    for round in 0..20_000 {
        let mut file = seeds[round % seeds.len()].clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..file.len() - 4);
            match random.u8(..8) {
                0 => drop(file.drain(at..at + 4)),
                1 | 2 => file[at & !3..][..4].fill([0, 0x7f, 0xff][random.usize(..3)]),
                _ => file[at] = random.u8(..),
            }
        }
        let (seen, error) = read(&file);
        assert!(seen.iter().all(|(_, _, len, bytes)| bytes.len() <= MAX_RECORD.min(*len)));
        if error.is_some() {
            refused += 1;
        } else {
            accepted += 1;
        }
    }
    assert!(accepted > 1000 && refused > 1000, "{accepted} accepted, {refused} refused");
}
