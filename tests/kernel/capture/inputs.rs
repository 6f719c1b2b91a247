//! `xskit replay`, on the files that people bring.

use std::fs;
use std::io::Write;

use pcap::Linktype;
use tempfile::tempdir;
use xskit::Mode;

use super::replay::{sent, traffic};
use super::{Tool, pcap_of, pcap_with};
use crate::rig::{Rig, datagram, numbered};

#[test]
fn cooked_raw_and_loopback_files_reach_a_socket_one_after_another() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let client = rig.client();
        let packets = traffic(rig, 6);
        let cooked = [&[0, 4, 0, 1, 0, 6][..], &[9; 8], &[8, 0]].concat();
        let cooked_2 = [&[8, 0, 0, 0, 0, 0, 0, 1, 0, 1, 4, 6][..], &[9; 8]].concat();
        let elsewhere = [&[2; 12][..], &[8, 0]].concat();
        let headers: [(_, &[u8]); 5] = [
            (Linktype::LINUX_SLL, &cooked),
            (Linktype::LINUX_SLL2, &cooked_2),
            (Linktype::IPV4, &[]),
            (Linktype::NULL, &[2, 0, 0, 0]),
            (Linktype::ETHERNET, &elsewhere),
        ];
        for (number, (link, header)) in headers.into_iter().enumerate() {
            let mut other = packets[5].clone();
            other[22] = 1;
            let records = [&other, &packets[number]].map(|packet| [header, &packet[14..]].concat());
            let file = pcap_with(link, records.iter().map(|record| (0, &record[..], 0)));
            fs::write(directory.path().join(number.to_string()), file).unwrap();
        }
        let mac = rig.far.mac().map(|byte| format!("{byte:02x}")).join(":");
        let command = format!("replay 0 1 2 3 4 --loop 2 --json --dst-mac {mac}");
        let mut tool = Tool::spawn(rig, directory.path(), &command, Some("ip[8] > 1"));
        assert_eq!(tool.summary()["packets"], 10);
        for number in 0..10 {
            assert_eq!(datagram(&client), numbered(number % 5));
        }
    });
}

#[test]
fn a_truncated_packet_is_skipped_padded_or_sent() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let client = rig.client();
        let payload = [[7; 30], [0; 30]].concat();
        let file = pcap_with(Linktype::ETHERNET, [(0, &rig.outbound(&payload)[..72], 30)]);
        fs::write(directory.path().join("trace"), file).unwrap();
        let replay =
            |more| Tool::spawn(rig, directory.path(), &format!("replay trace --json {more}"), None);
        assert_eq!(sent(&replay("").ends(1, &["truncated to 72 of 102", "--truncated pad"])), 0);
        assert_eq!(sent(&replay("--truncated send").ends(0, &[])), 1);
        assert_eq!(sent(&replay("--truncated pad").ends(0, &[])), 1);
        assert_eq!(datagram(&client), payload);
    });
}

/// Each would take hours otherwise.
#[test]
fn stray_stamps_and_long_gaps_do_not_hold_a_replay_up() {
    const HOUR: i64 = 3_600_000_000;
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let packet = rig.outbound(b"x");
        for (times, more, words) in [
            ([HOUR, HOUR + 10, 0, HOUR + 20], "--timing", "did not wait for 1 "),
            ([0, 10, HOUR, 20], "--timing", "did not wait for 1 "),
            ([0, HOUR, HOUR + 10, HOUR + 20], "--timing", "did not wait for 1 "),
            ([0, 10, 20, HOUR], "--timing", "did not wait for 1 "),
            ([0, HOUR, 2 * HOUR, 3 * HOUR], "--max-gap 0.01", ""),
            ([0, HOUR, 2 * HOUR, 3 * HOUR], "--speed 1e6", ""),
        ] {
            let file = pcap_with(Linktype::ETHERNET, times.map(|time| (time, &packet[..], 0)));
            fs::write(directory.path().join("trace"), file).unwrap();
            let mut tool =
                Tool::spawn(rig, directory.path(), &format!("replay trace --json {more}"), None);
            assert_eq!(sent(&tool.ends(0, &[words])), 4);
        }
    });
}

#[test]
fn a_file_that_expands_without_end_takes_constant_memory() {
    Rig::with(Mode::Native, |rig| {
        // In zstd: a frame with a window of 128 KiB, and a block that is stored as it is.
        let stored =
            |bytes: &[u8]| [&((bytes.len() as u32) << 3).to_le_bytes()[..3], bytes].concat();
        let directory = tempdir().unwrap();
        let client = rig.client();
        let file = pcap_of(&traffic(rig, 1));
        let mut tool = Tool::spawn(rig, directory.path(), "replay - --json", Some("udp"));
        let mut pipe = tool.child.stdin.take().unwrap();
        pipe.write_all(&[&[0x28, 0xb5, 0x2f, 0xfd, 0, 0x38][..], &stored(&file[..24])].concat())
            .unwrap();
        // A packet of 128 KiB that the filter leaves out, in one block that repeats a byte.
        let large = [
            stored(&[0, 0, 1_u32 << 17, 1 << 17].map(u32::to_ne_bytes).concat()),
            vec![0x02, 0, 0x10, 0],
        ];
        let mut peak_kib_after = |packets| {
            let blocks = [large.concat().repeat(packets), stored(&file[24..])];
            pipe.write_all(&blocks.concat()).unwrap();
            assert_eq!(datagram(&client), numbered(0));
            tool.peak_kib()
        };
        let early = peak_kib_after(20);
        let late = peak_kib_after(800);
        assert!(late < early + 8192, "100 MiB more took it from {early} to {late} KiB");
        tool.interrupt();
        assert_eq!(sent(&tool.ends(0, &[])), 2);
    });
}
