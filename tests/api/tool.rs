//! What the `xskit` tool does without touching any interface.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::process::{Command, Output, Stdio};

/// Every flag of every command, with `=` if it takes a value and then any choices. Scripts depend on
/// these, so a flag is added here with its documentation, and is never taken out.
const FLAGS: [(&str, &[&str]); 13] = [
    ("probe", &["-i --interface= --bind --udp-port= --json"]),
    ("tune", &["-i --interface= --queues= --apply --undo --json"]),
    ("top", &["-i --interface= --interval= --once --json"]),
    ("dump", &["-i --interface=", FILTER, RECORD]),
    ("rxdrop", &[PORT, WAIT, RUN, FILTER, INTAKE]),
    ("l2fwd", &[PORT, WAIT, RUN, FILTER, INTAKE, "--to="]),
    ("txpush", &[PORT, WAIT, RUN, MACS, TRAFFIC, "--pps="]),
    (
        "bench",
        &[
            MACS,
            TRAFFIC,
            "--tx= --rx= --pps= --count= --duration= --search --chart= --timeout= --gateway= --json",
            "--cores= --rx-cores= --batch= --mode=auto,native,generic --zero-copy --copy --multi-buffer",
        ],
    ),
    (
        "capture",
        &[PORT, WAIT, FILTER, INTAKE, RECORD, "--take --timestamps=auto,nic,program,batch"],
    ),
    (
        "replay",
        &[
            PORT,
            FILTER,
            MACS,
            "--pps= --timing --speed= --max-gap= --loop= --truncated=skip,pad,send --json",
        ],
    ),
    ("selftest", &["--near= --far= --json"]),
    ("demo", &["--json"]),
    ("completions", &[]),
];
const PORT: &str =
    "-i --interface= --queue= --mode=auto,native,generic --zero-copy --copy --multi-buffer";
const WAIT: &str = "--wait=spin,busy-poll,threaded-busy-poll,sleep,adaptive,coalesce --delay= \
                    --defer-interrupts --deferral-timeout=";
const RUN: &str = "--duration= --count= --batch= --cores= --json";
const FILTER: &str = "--filter= -F --filter-file=";
const INTAKE: &str = "--take-management --allow-stripped-tags";
const RECORD: &str =
    "-w --write= --snaplen= --count= --duration= --rotate-size= --rotate-time= --max-files=";
const TRAFFIC: &str = "--size=imix --src= --dst= --ipv6 --vlan= --flows= --seed= --pcap=";
const MACS: &str = "--src-mac= --dst-mac=";

const DEFAULTS: [(&str, &str, &str); 9] = [
    ("top", "--interval", "1"),
    ("rxdrop", "--mode", "auto"),
    ("rxdrop", "--batch", "256"),
    ("rxdrop", "--wait", "coalesce"),
    ("l2fwd", "--wait", "adaptive"),
    ("txpush", "--wait", "adaptive"),
    ("capture", "--snaplen", "262144"),
    ("replay", "--loop", "1"),
    ("replay", "--truncated", "skip"),
];

fn xskit(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_xskit")).args(arguments).output().unwrap()
}

/// The flags in the help of `command`, as [`FLAGS`] has them but without their values, and the line of
/// help for each.
fn flags_in_help(command: &str) -> BTreeMap<String, String> {
    let help = String::from_utf8(xskit(&[command, "-h"]).stdout).unwrap();
    // Where the flags are long, their help starts on the next line.
    let help = help.replace("\n          ", "  ");
    let mut flags = BTreeMap::new();
    for line in help.lines().map(str::trim).filter(|line| line.starts_with('-')) {
        // Such as `-w, --write <FILE>  Write pcap`.
        let (mut usage, _) = line.split_once("  ").unwrap();
        if let Some((short, rest)) = usage.split_once(", ") {
            flags.insert(short.to_owned(), line.to_owned());
            usage = rest;
        }
        let long = match usage.split_once(" <") {
            Some((name, _)) => format!("{name}="),
            None => usage.to_owned(),
        };
        flags.insert(long, line.to_owned());
    }
    flags
}

#[test]
fn each_command_has_exactly_its_documented_flags() {
    for (command, groups) in FLAGS {
        let mut found = flags_in_help(command);
        for entry in groups.iter().flat_map(|group| group.split(' ')).chain(["-h", "--help"]) {
            let (flag, values) = entry.split_at(entry.find('=').map_or(entry.len(), |at| at + 1));
            assert!(found.remove(flag).is_some(), "{command} lacks {flag}");
            for value in values.split_terminator(',') {
                // A bad value is refused before the help is printed.
                let output = xskit(&[command, &format!("{flag}{value}"), "--help"]);
                assert!(output.status.success(), "{command} refuses {flag}{value}");
            }
        }
        assert!(found.is_empty(), "{command} has flags that are not listed here: {found:#?}");
    }
    for flag in ["-V", "--version"] {
        assert!(xskit(&[flag]).stdout.starts_with(b"xskit "), "{flag}");
    }
}

#[test]
fn flags_have_their_documented_defaults() {
    for (command, flag, default) in DEFAULTS {
        let help = &flags_in_help(command)[&format!("{flag}=")];
        assert!(help.contains(&format!("[default: {default}]")), "{command}: {help}");
    }
}

fn completions(shell: &str, stdout: impl Into<Stdio>) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xskit"));
    command.args(["completions", shell]).stdout(stdout).output().unwrap()
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        let output = completions(shell, Stdio::piped());
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        assert!(String::from_utf8(output.stdout).unwrap().contains("dst-mac"), "{shell}");
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_a_full_disk_does_not() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let closed = completions("bash", writer);
    assert_eq!(closed.status.code(), Some(141));
    assert_eq!(closed.stderr, b"");

    let full = completions("bash", File::options().write(true).open("/dev/full").unwrap());
    let message = String::from_utf8_lossy(&full.stderr);
    assert!(full.status.code() == Some(1) && message.contains("No space left"), "{message}");
}
