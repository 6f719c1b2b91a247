//! In libxdp's chain, beside `xdp-filter`.

use std::fs;
use std::process::Command;
use std::time::Duration;

use libbpf_rs::query::{ProgInfoIter, ProgInfoQueryOptions};
use libbpf_rs::{MapCore, MapFlags, MapHandle};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use xskit::diagnostics::RunningFilter;
use xskit::{Action, ErrorKind, Filter};

use super::restarts::while_attached;
use super::*;
use crate::examples::assert_echoes;
use crate::rig::{datagram, kernel_socket, second_process, skip, try_command};

const BLOCKED: u16 = 4444;

/// Gives this thread, and what it starts, a BPF file system of their own where libxdp looks.
fn mount_own_bpffs() {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
    mount(Some("bpf"), "/sys/fs/bpf", Some("bpf"), MsFlags::empty(), NONE).unwrap();
}

fn drop_everything_until_killed() {
    let port = xskit::Port::builder("near0", Filter::none().otherwise(Action::Drop));
    let _port = port.umem(xskit::Umem::builder().frames(512)).open().unwrap();
    eprintln!("dropping");
    thread::sleep(crate::rig::PATIENCE * 10);
}

/// The names of the programs in the chain, as libxdp lists them.
fn members() -> Vec<String> {
    let status = Command::new("/usr/sbin/xdp-loader").args(["status", "near0"]).output().unwrap();
    let mut names = Vec::new();
    for line in String::from_utf8(status.stdout).unwrap().lines() {
        // A member's line has its priority, and then its name.
        if let Some(member) = line.strip_prefix(" =>") {
            names.push(member.split_whitespace().nth(1).unwrap().to_owned());
        }
    }
    names
}

fn is_answered_from(rig: &Rig, port: u16) -> bool {
    let client = kernel_socket(&rig.far, (rig.far.ipv4(), port).into());
    client.send_to(b"?", (rig.near.ipv4(), PORT)).unwrap();
    // These echoes take the same queue and come later, so any answer has come by their end.
    assert_echoes(rig, 2);
    client.set_read_timeout(Some(Duration::from_millis(1))).unwrap();
    client.recv(&mut [0; 8]).is_ok()
}

#[test]
fn xdp_filter_comes_before_and_after_and_a_killed_member_does_no_harm() {
    let Some(dropper) = second_process(drop_everything_until_killed) else { return };
    with_queues(1, |rig| {
        mount_own_bpffs();
        let run = |line: &str| try_command(rig.near.namespace(), line).unwrap();
        let load_filter = || {
            run("xdp-filter load near0 --features udp");
            run(&format!("xdp-filter port {BLOCKED} --mode src"));
        };
        let bound = builder(rig).start_chain(true).bind(any(PORT));
        let first = match bound.map_err(xskit::Error::from) {
            Err(error)
                if error.kind() == ErrorKind::Unsupported
                    && error.reason().contains("extension") =>
            {
                return skip(error);
            }
            bound => Echo::on(bound.unwrap()),
        };
        let both = ["xdpfilt_alw_udp", "xskit_chained"];
        while_attached(rig, || {
            assert!(is_answered_from(rig, BLOCKED));
            load_filter();
            assert!(members() == both && !is_answered_from(rig, BLOCKED), "{:?}", members());
            drop(first);
            wait_until("the socket's program has left", || members() == both[..1]);

            // What a killed server leaves in the chain still knows its port.
            drop(udp_server(rig, PORT, &[], Mode::Native));
            let ordinary = kernel_socket(&rig.near, any(PORT));
            rig.client().send(b"for the kernel").unwrap();
            assert_eq!(datagram(&ordinary), b"for the kernel");
            drop(ordinary);

            let mut dropper = Example::of(&mut dropper());
            assert_eq!(dropper.next_message(), "dropping\n");
            drop(dropper);
            rig.assert_ping_works();
            assert_eq!(members(), both);
        });

        // It finds the chain unasked, and removes what was left there.
        let old = Echo::start(&builder(rig));
        let load = load(rig, PORT);
        assert!(members() == both && !is_answered_from(rig, BLOCKED), "{:?}", members());
        let new = Echo::start(&builder(rig));
        old.await_end();
        new.await_fast_path();
        let programs = || RunningFilter::all_on(&rig.near.device().unwrap()).unwrap().len();
        wait_until("the old program has left", || programs() == 1);
        run("xdp-filter unload near0");
        assert!(members() == both[1..] && is_answered_from(rig, BLOCKED), "{:?}", members());
        new.await_fast_path();
        assert_flawless(load);
        drop(new);
        rig.await_no_program();
        wait_until("nothing is pinned", || fs::read_dir("/sys/fs/bpf/xdp").unwrap().count() == 0);
    });
}

fn start_a_chain_until_killed() {
    let port = xskit::Port::builder("near0", Filter::none()).start_chain(true);
    match port.umem(xskit::Umem::builder().frames(512)).open() {
        Ok(_port) => {
            eprintln!("started");
            thread::sleep(crate::rig::PATIENCE * 10);
        }
        Err(error) => eprintln!("{error}"),
    }
}

/// The version in the settings of the dispatcher that is attached.
fn version_of_chain(rig: &Rig) -> u8 {
    let id = rig.near.device().unwrap().program_id().unwrap();
    let options = ProgInfoQueryOptions::default().include_map_ids(true);
    let dispatcher = ProgInfoIter::with_query_opts(options).find(|program| program.id == id);
    let settings = MapHandle::from_map_id(dispatcher.unwrap().map_ids[0]).unwrap();
    settings.lookup(&[0; 4], MapFlags::ANY).unwrap().unwrap()[1]
}

#[test]
fn a_new_chain_has_the_installed_version_and_keeps_it() {
    let Some(starter) = second_process(start_a_chain_until_killed) else { return };
    with_queues(1, |rig| {
        mount_own_bpffs();
        let installed = tempfile::tempdir().unwrap();
        let object = include_bytes!("../../../bpf/dispatcher_v3.bpf.o");
        fs::write(installed.path().join("xdp-dispatcher.o"), object).unwrap();
        let mut starter = Example::of(starter().env("LIBXDP_OBJECT_PATH", installed.path()));
        let mut message = starter.next_message();
        while message.starts_with("libbpf:") {
            message = starter.next_message();
        }
        if message.contains("extension") {
            return skip(message.trim());
        }
        assert_eq!(message, "started\n");
        assert_eq!(version_of_chain(rig), 3);
        drop(starter);

        // This process sees another libxdp, or none.
        let echo = Echo::start(&builder(rig));
        let load = load(rig, PORT);
        echo.await_fast_path();
        assert_flawless(load);
        assert_eq!(version_of_chain(rig), 3);
    });
}
