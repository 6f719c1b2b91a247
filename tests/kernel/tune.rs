//! `xskit tune` and its journal, on veth. The settings that only a NIC has are in `machines`.

#![expect(unsafe_code, reason = "a child must ask to be traced between `fork` and `exec`")]

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use xskit::testing::{Link, VethPair};
use xskit::{Filter, Mode};

use crate::rig::{Rig, ip, search_path};
use crate::settings::{INTERFACES, deferral, with_sysfs};
use crate::tool::xskit;

/// Runs shell commands beside `link`, and gives what they print.
#[track_caller]
pub fn shell(link: &Link, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).env("PATH", search_path());
    printed(with_sysfs(link, || command.output().unwrap()))
}

#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn command(link: &Link, arguments: &str) -> Command {
    xskit(&format!("tune -i {} {arguments}", link.name()))
}

fn try_tune(link: &Link, arguments: &str) -> Output {
    link.namespace().run(|| command(link, arguments).output()).unwrap().unwrap()
}

#[track_caller]
pub fn tune(link: &Link, arguments: &str) -> String {
    printed(try_tune(link, arguments))
}

#[track_caller]
pub fn refusal(link: &Link, arguments: &str) -> String {
    let output = try_tune(link, arguments);
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

pub fn journal_of(link: &Link) -> PathBuf {
    let path = format!("{INTERFACES}/{}", link.name());
    let inode = with_sysfs(link, || fs::metadata(path).unwrap().ino());
    format!("/run/xskit/interface-{inode}").into()
}

/// Kills `xskit tune` just before or after one of its calls that write or rename a file: at the `stop`th
/// of those moments from when it has a journal. It says false if the command ended before.
pub fn kill_tune_at(link: &Link, arguments: &str, stop: usize) -> bool {
    let journal = journal_of(link);
    let _inside = link.namespace().enter().unwrap();
    let mut command = command(link, arguments);
    command.stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(ptrace::traceme()?)) };
    let pid = Pid::from_raw(command.spawn().unwrap().id().cast_signed());
    let mut stops = 0;
    loop {
        if let WaitStatus::Exited(_, code) = waitpid(pid, None).unwrap() {
            assert_eq!(code, 0);
            return false;
        }
        if is_at_a_change(pid) && journal.exists() {
            stops += 1;
            if stops == stop {
                kill(pid, Signal::SIGKILL).unwrap();
                waitpid(pid, None).unwrap();
                return true;
            }
        }
        ptrace::syscall(pid, None).unwrap();
    }
}

fn is_at_a_change(pid: Pid) -> bool {
    #[cfg(target_arch = "x86_64")]
    const RENAME: libc::c_long = libc::SYS_rename;
    #[cfg(not(target_arch = "x86_64"))]
    const RENAME: libc::c_long = libc::SYS_renameat;
    let call = fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap();
    let number = call.split(' ').next().unwrap().trim().parse();
    number.is_ok_and(|number| [libc::SYS_write, RENAME].contains(&number))
}

/// The numbers of RX and TX queues, and the settings of deferral.
fn state(link: &Link) -> [u32; 4] {
    let device = link.device().unwrap();
    let [polls, timeout] = deferral(link);
    [device.rx_queues(), device.tx_queues(), polls, timeout]
}

const FRESH: [u32; 4] = [4, 4, 0, 0];
const TUNED: [u32; 4] = [2, 2, 2, 20_000];
const APPLY: &str = "--queues 2 --apply";

fn on_four_queues(test: impl FnOnce(&Rig)) {
    Rig::with_veth(VethPair::builder().queues(4), Mode::Native, test);
}

#[test]
fn it_prints_commands_that_do_what_apply_does_and_changes_nothing() {
    on_four_queues(|rig| {
        let script = tune(&rig.near, "--queues 2");
        assert!(script.contains("\nethtool -L near0 rx 2 tx 2\n"), "{script}");
        assert_eq!(state(&rig.near), FRESH);
        assert!(!journal_of(&rig.near).exists());
        shell(&rig.near, &script);
        assert_eq!(state(&rig.near), TUNED);
        assert_eq!(tune(&rig.near, APPLY), "# There is nothing to change.\n");
        assert_eq!(tune(&rig.near, "--undo"), "# There is nothing to undo.\n");
    });
}

#[test]
fn a_name_stays_one_word_in_the_commands() {
    on_four_queues(|rig| {
        ip(&rig.near, "link set near0 down");
        ip(&rig.near, "link set near0 name a';false;'$b up");
        let link = Link::existing(rig.near.namespace().clone(), "a';false;'$b").unwrap();
        shell(&link, &tune(&link, "--queues 2"));
        assert_eq!(state(&link), TUNED);
    });
}

#[test]
fn undo_goes_back_to_before_the_first_apply() {
    on_four_queues(|rig| {
        let applied = tune(&rig.near, "--queues 2 --apply --json");
        let applied: serde_json::Value = serde_json::from_str(&applied).unwrap();
        assert_eq!(applied["changes"][0]["command"], "ethtool -L near0 rx 2 tx 2");
        assert_eq!(state(&rig.near), TUNED);
        tune(&rig.near, "--queues 3 --apply");
        assert_eq!(state(&rig.near), [3, 3, 2, 20_000]);
        assert!(tune(&rig.near, "--undo").contains("\nethtool -L near0 rx 4 tx 4\n"));
        assert_eq!(state(&rig.near), FRESH);
        assert!(!journal_of(&rig.near).exists());
    });
}

#[test]
fn undo_works_after_a_kill_at_any_step_of_apply_or_of_undo() {
    on_four_queues(|rig| {
        // So that each NAPI instance has settings too.
        shell(&rig.near, "ethtool -K near0 gro on");
        for killed in [APPLY, "--undo"] {
            let mut states = Vec::new();
            for stop in 1.. {
                if killed != APPLY {
                    tune(&rig.near, APPLY);
                }
                let was_killed = kill_tune_at(&rig.near, killed, stop);
                states.push(state(&rig.near));
                tune(&rig.near, "--undo");
                assert_eq!(state(&rig.near), FRESH, "{killed} was killed at {stop}");
                assert!(!journal_of(&rig.near).exists());
                if !was_killed {
                    break;
                }
            }
            states.dedup();
            assert_eq!(states.len(), 4, "three settings change, one at a time: {states:?}");
        }
    });
}

#[test]
fn what_someone_else_has_changed_since_stays() {
    on_four_queues(|rig| {
        tune(&rig.near, APPLY);
        shell(&rig.near, "ethtool -L near0 tx 3; echo 5 > /sys/class/net/near0/gro_flush_timeout");
        let undone = tune(&rig.near, "--undo");
        assert!(undone.contains("# gro_flush_timeout stays"), "{undone}");
        assert_eq!(state(&rig.near), [4, 3, 0, 5]);
        assert!(!journal_of(&rig.near).exists());
    });
}

#[test]
fn a_journal_belongs_to_one_interface_and_not_to_its_name_or_index() {
    on_four_queues(|tuned| {
        tune(&tuned.near, APPLY);
        let by_hand = "ethtool -L near0 rx 2 tx 2; cd /sys/class/net/near0; \
                       echo 2 > napi_defer_hard_irqs; echo 20000 > gro_flush_timeout";
        let index = tuned.near.device().unwrap().index();
        on_four_queues(|other| {
            assert_eq!(other.near.device().unwrap().index(), index);
            shell(&other.near, by_hand);
            tune(&other.near, "--undo");
            assert_eq!(state(&other.near), TUNED);
        });

        ip(&tuned.near, "link set near0 down");
        ip(&tuned.near, "link set near0 name renamed0");
        let renamed = Link::existing(tuned.near.namespace().clone(), "renamed0").unwrap();
        tune(&renamed, "--undo");
        assert_eq!(state(&renamed), FRESH);

        ip(&renamed, "link set renamed0 name near0 up");
        tune(&tuned.near, APPLY);
        let old_journal = journal_of(&tuned.near);
        let address = shell(&tuned.near, "cat /sys/class/net/near0/address");
        let same = format!("index {index} address {} numrxqueues 4 numtxqueues 4", address.trim());
        shell(&tuned.near, &format!("ip link del near0; ip link add near0 {same} type veth"));
        shell(&tuned.near, by_hand);
        tune(&tuned.near, "--undo");
        assert_eq!(state(&tuned.near), TUNED);
        fs::remove_dir_all(old_journal).unwrap();
    });
}

#[test]
fn the_queues_do_not_change_under_a_socket() {
    on_four_queues(|rig| {
        let open =
            || rig.port(Filter::none()).native(xskit::Want::Never).queues([1]).open().unwrap();
        let port = open();
        assert!(refusal(&rig.near, APPLY).contains("queue 1 has an AF_XDP socket"));
        assert_eq!(state(&rig.near), FRESH);
        drop(port);
        tune(&rig.near, APPLY);
        rig.await_no_program();
        let port = open();
        assert!(refusal(&rig.near, "--undo").contains("queue 1 has an AF_XDP socket"));
        drop(port);
        tune(&rig.near, "--undo");
        assert_eq!(state(&rig.near), FRESH);
    });
}

#[test]
fn what_cannot_be_done_is_refused_with_a_remedy() {
    on_four_queues(|rig| {
        assert!(refusal(&rig.near, "--queues 5 --apply").contains("choose 1 to 4"));
        ip(&rig.near, "link set near0 down");
        assert!(refusal(&rig.near, APPLY).contains("switch it on"));
        assert!(!journal_of(&rig.near).exists());
    });
}
