//! Filter files as users save them, and names with control characters.

use std::fmt::Write;
use std::fs;

use serde_json::Value;
use tempfile::tempdir;
use xskit::Mode;

use crate::capture::{Tool, packets_in, pcap_of};
use crate::filters::Sample;
use crate::rig::{Rig, ip};
use crate::tool::xskit;

/// 2,500 hosts, of which the last is 192.0.2.1.
fn list_of_hosts() -> String {
    let mut text = "# Gästenetz (updated daily\n\n".to_owned();
    for number in 1..2500 {
        writeln!(text, "host 100.64.{}.{} or  # ticket {number}", number / 256, number % 256)
            .unwrap();
    }
    text + "host 192.0.2.1\n"
}

#[test]
fn a_filter_file_is_taken_however_it_was_saved() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let listed = Sample::v4(9).bytes();
        let unlisted = Sample::udp("192.0.2.7", "198.51.100.2", [1024, 9]).bytes();
        let packets = [unlisted, listed.clone()];
        fs::write(directory.path().join("trace"), pcap_of(&packets)).unwrap();

        let text = list_of_hosts();
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1 = text.chars().map(|letter| letter as u8).collect();
        for saved in [windows.into_bytes(), utf16, latin1, text.into_bytes()] {
            fs::write(directory.path().join("hosts"), saved).unwrap();
            let mut replay =
                Tool::spawn(rig, directory.path(), "replay trace -F hosts --json", None);
            assert_eq!(replay.summary()["packets"], 1);
        }

        let line = "capture -F hosts -w out --count 1";
        let mut capture = Tool::spawn(rig, directory.path(), line, None).ready();
        rig.inject(&packets);
        capture.ends(0, &[]);
        assert_eq!(packets_in(&directory.path().join("out")), [listed]);
    });
}

#[test]
fn a_bad_filter_file_is_explained() {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("typo"), "# ours\nhost 10.0.0.1 or\nhots 10.0.0.2").unwrap();
    for (arguments, words) in [
        ("-F typo", "`hots` at line 3, column 1"),
        ("-F absent", "No such file"),
        ("-F /dev/zero", "over 16 MiB"),
        ("--filter udp -F /dev/null", "add a condition"),
    ] {
        let mut command = xskit(&format!("rxdrop -i absent0 {arguments}"));
        let output = command.current_dir(directory.path()).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(words), "{message}");
    }
}

#[test]
fn control_characters_in_names_are_escaped() {
    // An escape, the one-byte form of `ESC [`, and an override of the writing direction.
    const NAME: &str = "a\u{1b}\u{9b}\u{202e}";
    const ESCAPED: &str = r"a\u{1b}\u{9b}\u{202e}";
    Rig::with(Mode::Native, |rig| {
        rig.near.set_up(false).unwrap();
        ip(&rig.near, &format!("link set near0 name {NAME}"));
        ip(&rig.near, &format!("link set {NAME} up"));
        let directory = tempdir().unwrap();
        let file = format!("{NAME}\nforged");
        fs::write(directory.path().join(&file), pcap_of(&[vec![0; 2000]])).unwrap();

        let run = |line: &str, last: &str| {
            let mut command = xskit(line);
            let output = command.arg(last).current_dir(directory.path()).output().unwrap();
            let printed = String::from_utf8([&output.stderr[..], &output.stdout].concat()).unwrap();
            assert!(
                printed.chars().all(|letter| matches!(letter, '\n' | ' '..='~')),
                "{printed:?}"
            );
            (printed, output.stdout)
        };
        let replay = format!("replay -i {NAME}");
        let (printed, _) = run(&replay, &file);
        assert!(printed.contains(&format!(r"{ESCAPED}\nforged: skipping packet 1")), "{printed}");
        for (line, last) in [
            (&replay[..], NAME),
            ("rxdrop -i", NAME),
            ("capture --filter udp --duration 0.01 -i", NAME),
            ("capture --filter udp -i lo -w", &format!("{NAME}/out")),
            ("selftest --far lo --near", NAME),
            ("dump -i", NAME),
        ] {
            let (printed, _) = run(line, last);
            assert!(printed.contains(ESCAPED), "{line}: {printed}");
        }
        for line in ["txpush -i lo --count", "rxdrop -i lo --filter", "rxdrop -i lo -F", ""] {
            let (printed, _) = run(line, NAME);
            assert!(printed.starts_with("error: "), "{line}: {printed}");
        }
        let (_, summary) = run("txpush --count 1 --json -i", NAME);
        assert_eq!(serde_json::from_slice::<Value>(&summary).unwrap()["interface"], NAME);
    });
}
