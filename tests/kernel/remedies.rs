//! Each command that an error or `xskit probe` advises is run, and must then have helped.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;
use xskit::testing::{Link, VethPair};
use xskit::umem::Hint;
use xskit::{ErrorKind, Filter, Mode, Port, Program, Want};

use crate::own_program::STEER;
use crate::probe::probe;
use crate::rig::{PATIENCE, PORT, Rig, ip, payload, skip, try_command};
use crate::tool::xskit;

/// Runs each command that follows the word "run" in `remedy`, at the end of the link that it names.
#[track_caller]
pub fn apply(rig: &Rig, remedy: &str) {
    let commands: Vec<_> =
        remedy.split("run `").skip(1).filter_map(|part| part.split_once('`')).collect();
    assert!(!commands.is_empty(), "no command in: {remedy}");
    for (command, rest) in commands {
        let at_peer =
            command.replace("PEER", rig.far.name()).replace(rig.near.name(), rig.far.name());
        if !command.contains("PEER") {
            try_command(rig.near.namespace(), command).unwrap();
        }
        if command.contains("PEER") || rest.starts_with(" and the same at its peer") {
            try_command(rig.far.namespace(), &at_peer).unwrap();
        }
    }
}

fn remedies(id: &str) -> Vec<String> {
    let report = probe("-i near0");
    let findings = report["interfaces"][0]["findings"].as_array().unwrap().iter();
    findings
        .filter(|finding| finding["id"] == id)
        .map(|finding| finding["remedy"].as_str().unwrap().to_owned())
        .collect()
}

fn open_native(rig: &Rig) -> xskit::Result<()> {
    rig.port(Filter::none()).native(Want::Required).open().map(drop)
}

/// After `spoil`, the remedy of the error must make `open` work; and so must probe's, if it has `id`.
#[track_caller]
fn assert_mended<T>(
    queues: u32,
    spoil: impl Fn(&Rig) -> T,
    open: impl Fn(&Rig) -> xskit::Result<()>,
    (kind, id): (ErrorKind, Option<&str>),
) {
    // `None` stands for the error's own remedy.
    let mut advisers = vec![None];
    if id.is_some() {
        advisers.push(id);
    }
    for id in advisers {
        Rig::with_veth(VethPair::builder().queues(queues), Mode::Native, |rig| {
            let _spoilt = spoil(rig);
            let error = open(rig).unwrap_err();
            assert_eq!(error.kind(), kind, "{error}");
            let remedy = match id {
                Some(id) => remedies(id).concat(),
                None => error.remedy().to_owned(),
            };
            apply(rig, &remedy);
            open(rig).unwrap_or_else(|error| panic!("after \"{remedy}\": {error}"));
            // A child that another test has just forked can hold the program of `open` for a moment.
            crate::rig::wait_until(&remedy, || id.is_none_or(|id| remedies(id).is_empty()));
        });
    }
}

fn set_mtus(rig: &Rig, mtu: u32) {
    rig.near.set_mtu(mtu).unwrap();
    rig.far.set_mtu(mtu).unwrap();
}

fn ethtool(link: &Link, option: &str, settings: &str) {
    try_command(link.namespace(), &format!("ethtool {option} {} {settings}", link.name())).unwrap();
}

#[test]
fn a_program_is_removed_whoever_holds_it() {
    let busy = (ErrorKind::Busy, Some("program_attached"));
    for (native, hook) in [(Want::Required, "xdpdrv"), (Want::Never, "xdpgeneric")] {
        let by_link =
            |_: &Rig| Program::builder(Filter::none()).native(native).attach("near0").unwrap();
        assert_mended(1, by_link, open_native, busy);
        let by_netlink = |rig: &Rig| {
            let object = tempfile::NamedTempFile::new().unwrap();
            fs::write(&object, STEER).unwrap();
            ip(
                &rig.near,
                &format!("link set near0 {hook} object {} section xdp", object.path().display()),
            );
        };
        assert_mended(1, by_netlink, open_native, busy);
    }
}

#[test]
fn an_mtu_is_lowered_far_enough() {
    let too_large = |id| (ErrorKind::MtuTooLarge, id);
    assert_mended(1, |rig| set_mtus(rig, 3600), open_native, too_large(Some("native_mtu")));
    assert_mended(1, |rig| rig.far.set_mtu(9000).unwrap(), open_native, too_large(None));
    let open_any = |rig: &Rig| rig.port(Filter::none()).native(Want::Preferred).open().map(drop);
    assert_mended(1, |rig| set_mtus(rig, 9000), open_any, too_large(Some("frame_mtu")));
}

#[test]
fn queues_are_made_to_fit() {
    let fewer = |rig: &Rig| {
        ethtool(&rig.far, "-L", "tx 2");
        ethtool(&rig.near, "-L", "tx 2");
    };
    assert_mended(4, fewer, open_native, (ErrorKind::NoSuchQueue, Some("uneven_queues")));
    let fewer_than_its_peer = |rig: &Rig| ethtool(&rig.near, "-L", "rx 2 tx 2");
    assert_mended(4, fewer_than_its_peer, open_native, (ErrorKind::Unsupported, None));
    let open_last =
        |rig: &Rig| rig.port(Filter::none()).native(Want::Never).queues([3]).open().map(drop);
    assert_mended(4, fewer_than_its_peer, open_last, (ErrorKind::NoSuchQueue, None));
}

#[test]
fn a_link_is_switched_on() {
    let has_link = |rig: &Rig| rig.near.device()?.wait_for_carrier(Duration::from_millis(100));
    let switch_off = |rig: &Rig| rig.near.set_up(false).unwrap();
    assert_mended(1, switch_off, has_link, (ErrorKind::TimedOut, Some("down")));
}

#[test]
fn offloads_are_switched_off() {
    Rig::with(Mode::Native, |rig| {
        ethtool(&rig.near, "-K", "gro on");
        let offloads = rig.near.device().unwrap().interfering_offloads().unwrap();
        assert!(offloads.len() > 4, "{offloads:?}");
        for offload in &offloads {
            apply(rig, &offload.to_string());
        }
        // From here, the peer's settings cannot be seen.
        let left = rig.near.device().unwrap().interfering_offloads().unwrap();
        for offload in left {
            assert!(offload.remedy.as_ref().unwrap().contains("PEER"), "{offload}");
        }
    });
}

#[test]
fn a_peer_is_made_to_finish_its_checksums() {
    Rig::with(Mode::Native, |rig| {
        let mut socket = rig.socket();
        let client = rig.client();
        let mut checksum = || {
            client.send(b"ping").unwrap();
            socket.recv_one_timeout(PATIENCE).unwrap().unwrap()[40..42].to_vec()
        };
        let finished = &rig.inbound(b"ping")[40..42];
        assert_ne!(checksum(), finished);
        apply(rig, &remedies("unfinished_checksums").concat());
        assert_eq!(checksum(), finished);
    });
}

#[test]
fn a_peer_is_made_to_leave_its_vlan_tags_in() {
    Rig::with(Mode::Native, |rig| {
        if try_command(rig.far.namespace(), "ip link add link far0 name tagged type vlan id 10")
            .is_err()
        {
            return skip("it needs VLANs; scripts/test-kernels has them");
        }
        ip(&rig.far, "address add 198.19.0.2/24 dev tagged");
        ip(&rig.far, "link set tagged up");
        ip(&rig.far, "neighbour add 198.19.0.1 lladdr 02:00:00:00:00:01 dev tagged");
        let client = crate::rig::kernel_socket(&rig.far, ([198, 19, 0, 2], 0).into());
        let mut port = rig.port(Filter::all()).open().unwrap();
        let mut is_tagged = || {
            client.send_to(b"ping", ("198.19.0.1", PORT)).unwrap();
            loop {
                let packet = port.sockets_mut()[0].recv_one_timeout(PATIENCE).unwrap().unwrap();
                if packet.ends_with(b"ping") {
                    return packet[12..16] == [0x81, 0, 0, 10];
                }
            }
        };
        assert!(!is_tagged());
        let offloads = rig.near.device().unwrap().interfering_offloads().unwrap();
        apply(rig, &offloads.iter().find(|offload| offload.name == "rxvlan").unwrap().to_string());
        assert!(is_tagged());
    });
}

#[test]
fn the_tool_names_its_own_flag_for_a_large_mtu() {
    Rig::with_veth(VethPair::builder().ipv4(false).mtu(9000), Mode::Native, |rig| {
        let rxdrop =
            |more| xskit(&format!("rxdrop -i near0 --duration 0.01 {more}")).output().unwrap();
        let message = String::from_utf8(rxdrop("").stderr).unwrap();
        let flag =
            message.split("add `").nth(1).and_then(|rest| rest.split('`').next()).expect(&message);
        if rig.port(Filter::none()).multi_buffer().open().is_ok() {
            assert!(rxdrop(flag).status.success());
        }
        apply(rig, &message);
        assert!(rxdrop("").status.success());
    });
}

/// A copy of the tool that anyone can run. It is beside the tool, since /tmp may ignore capabilities.
fn public_copy() -> TempDir {
    let tool = Path::new(env!("CARGO_BIN_EXE_xskit"));
    let directory = tempfile::tempdir_in(tool.parent().unwrap()).unwrap();
    // Not from this process: a child that another test forks would keep the file busy.
    assert!(Command::new("cp").arg(tool).arg(directory.path()).status().unwrap().success());
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
    directory
}

/// Probes as a user after running `ulimit`, unless that fails. The shell is root, and so gets into
/// the directory whatever lies above it.
fn probe_as_nobody(copy: &TempDir, ulimit: &str) -> Option<Value> {
    let probe = "/usr/bin/setpriv --reuid=65534 ./xskit probe --json -i near0 --bind";
    let script = format!("{ulimit} || exit 77; exec {probe}");
    let output = Command::new("sh").args(["-c", &script]).current_dir(copy).output().unwrap();
    if output.status.code() == Some(77) {
        return None;
    }
    Some(serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}")))
}

fn advised_command<'a>(part: &'a Value, id: &str) -> Option<&'a str> {
    let finding =
        part["findings"].as_array().unwrap().iter().find(|finding| finding["id"] == id)?;
    finding["remedy"].as_str()?.split('`').nth(1)
}

#[test]
fn the_advised_capabilities_suffice() {
    Rig::with(Mode::Native, |rig| {
        let copy = public_copy();
        let report = probe_as_nobody(&copy, "ulimit -l 64").unwrap();
        let setcap = advised_command(&report, "socket").unwrap();
        try_command(rig.near.namespace(), &format!("{setcap} {}/xskit", copy.path().display()))
            .unwrap();
        let report = probe_as_nobody(&copy, "ulimit -l 64").unwrap();
        assert!(report["interfaces"][0]["bound"] == true, "{report:#}");
    });
}

#[test]
fn the_advised_memlock_limit_suffices() {
    Rig::with(Mode::Native, |_| {
        let copy = public_copy();
        let report = probe_as_nobody(&copy, "ulimit -l 64").unwrap();
        let ulimit = advised_command(&report["interfaces"][0], "memlock").unwrap();
        let Some(report) = probe_as_nobody(&copy, ulimit) else {
            return skip("it needs CAP_SYS_RESOURCE; scripts/test-kernels runs it");
        };
        assert_eq!(advised_command(&report["interfaces"][0], "memlock"), None, "{ulimit}");
    });
}

#[test]
fn an_interface_with_no_driver_name_is_spoken_of_in_plain_words() {
    Rig::with(Mode::Native, |rig| {
        let error = Program::builder(Filter::none()).hints([Hint::Hash]).attach("lo").unwrap_err();
        if !error.reason().contains("native XDP") {
            return skip(error);
        }
        assert!(error.reason().starts_with("its driver has no"), "{error}");
        let mut port =
            Port::builder("near0", Filter::udp_port(PORT)).hints([Hint::Headers]).open().unwrap();
        rig.client().send(b"ping").unwrap();
        assert_eq!(payload(&mut port.sockets_mut()[0]), b"ping");
    });
}
