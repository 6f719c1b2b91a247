//! A program of the user's own that asks the driver for hints, and the example balancer that has one.

use std::net::{IpAddr, UdpSocket};
use std::thread;

use caps::Capability::{CAP_PERFMON, CAP_SYS_ADMIN};
use libbpf_rs::btf::types::Func;
use libbpf_rs::{Btf, MapCore, MapFlags};
use xskit::program::CustomProgramBuilder;
use xskit::testing::VethPair;
use xskit::{ErrorKind, FallbackKind, Mode, Port, PortBuilder, Want};

use crate::examples::Example;
use crate::hints::{FLOWS, assert_spreads, backends_socket, offload};
use crate::own_program::handle;
use crate::rig::{HEADERS, PATIENCE, PORT, Rig, kernel_socket, skip};
use crate::startup::{assert_fails, without};

const DRIVER: &[u8] = include_bytes!("objects/driver.bpf.o");
const BALANCE: &[u8] = include_bytes!("../../examples/load_balancer/balance.bpf.o");

in_driver_modes!(what_the_driver_lacks_is_a_fallback);

pub fn function(name: &str) -> CustomProgramBuilder {
    CustomProgramBuilder::from_bytes(DRIVER).program(name)
}

fn port(rig: &Rig, name: &str) -> PortBuilder {
    let builder = Port::with_program(rig.near.name(), function(name));
    builder.umem(rig.umem()).options(rig.options())
}

pub fn has_functions() -> bool {
    let kernel = Btf::from_vmlinux().unwrap();
    kernel.type_by_name::<Func<'_>>("bpf_xdp_metadata_rx_vlan_tag").is_some()
}

/// Whether this kernel lets a program ask the driver. If not, it skips the test.
pub fn can_ask_driver() -> bool {
    if !has_functions() {
        skip("it needs Linux 6.8");
        return false;
    }
    true
}

/// The fields of `struct answers`.
fn answers(port: &Port) -> [i32; 5] {
    let map = handle(port.custom_program().unwrap().map("answers").unwrap());
    let bytes = map.lookup(&[0; 4], MapFlags::ANY).unwrap().unwrap();
    std::array::from_fn(|at| i32::from_ne_bytes(bytes.as_chunks().0[at]))
}

/// Sends a packet of `len` bytes, and waits until the port has it.
fn deliver(rig: &Rig, port: &mut Port, len: usize) {
    let sent = vec![7; len - HEADERS];
    rig.client().send(&sent).unwrap();
    let socket = &mut port.sockets_mut()[0];
    while !socket.recv_one_timeout(PATIENCE).unwrap().expect("a packet").ends_with(&sent) {}
}

#[test]
fn a_program_that_calls_the_driver_is_bound_and_gets_its_answers() {
    Rig::with(Mode::Native, |rig| {
        if !can_ask_driver() {
            return;
        }
        let _offload = offload(rig);
        let mut port = port(rig, "asking").open().unwrap();
        let program = port.custom_program().unwrap();
        assert!(program.is_bound_to_device() && program.fallbacks().is_empty());
        deliver(rig, &mut port, 100);
        assert_eq!(answers(&port), [0, 0, 0, 0xabc0_0064_u32 as i32, 0xa007]);
        deliver(rig, &mut port, 101);
        assert_eq!(answers(&port), [0, 0, -libc::ENODATA, 0xabc0_0065_u32 as i32, 0]);
    });
}

fn what_the_driver_lacks_is_a_fallback(rig: &Rig) {
    if !can_ask_driver() {
        return;
    }
    let mut port = port(rig, "asking").open().unwrap();
    assert_eq!(port.mode(), rig.mode);
    deliver(rig, &mut port, 101);
    let kinds = [FallbackKind::RxHash, FallbackKind::RxTimestamp, FallbackKind::RxVlanTag];
    for (kind, status) in kinds.into_iter().zip(answers(&port)) {
        let is_listed = port.fallbacks().iter().any(|fallback| fallback.kind() == kind);
        assert_eq!(is_listed, status == -libc::EOPNOTSUPP, "{kind:?}");
    }
}

#[test]
fn a_bound_program_has_room_to_grow_and_still_works() {
    for lost in [&[][..], &[CAP_SYS_ADMIN, CAP_PERFMON]] {
        Rig::with(Mode::Native, |rig| {
            if can_ask_driver() {
                let mut port = without(lost, || port(rig, "growing").open()).unwrap();
                rig.assert_program_has_not_moved();
                deliver(rig, &mut port, 100);
            }
        });
    }
}

#[test]
fn a_bound_program_keeps_its_flag_for_jumbo_frames() {
    Rig::with_veth(VethPair::builder().mtu(9000), Mode::Native, |_| {
        if can_ask_driver() {
            assert_fails(function("asking").attach("near0"), ErrorKind::MtuTooLarge, &["MTU"]);
            assert!(function("asking_with_frags").attach("near0").unwrap().is_bound_to_device());
        }
    });
}

#[test]
fn only_a_program_that_calls_the_driver_is_refused_where_that_cannot_be_done() {
    Rig::with(Mode::Generic, |rig| {
        let generic = function("asking").native(Want::Never).attach("near0");
        let on_loopback = function("asking").attach("lo");
        if has_functions() {
            let words = ["bpf_xdp_metadata_rx_hash", "native mode"];
            assert_fails(generic, ErrorKind::InvalidInput, &words);
            assert_fails(on_loopback, ErrorKind::Unsupported, &["no native XDP", "lo"]);
        } else {
            let words = ["this kernel has no `bpf_xdp_metadata_rx_", "Linux 6."];
            assert_fails(function("asking").attach("near0"), ErrorKind::Unsupported, &words);
        }

        let mut port = port(rig, "plain").native(Want::Never).open().unwrap();
        assert!(!port.custom_program().unwrap().is_bound_to_device());
        deliver(rig, &mut port, 100);
    });
}

/// Opens `new` in the place of `old`, which is read until it must stop.
fn take_over(old: Port, new: PortBuilder) -> Port {
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut socket = old.into_iter().next().unwrap();
            while socket.recv_one_timeout(PATIENCE).is_ok_and(|packet| packet.is_some()) {}
        });
        new.take_over(true).open().unwrap()
    })
}

#[test]
fn a_bound_program_takes_over_from_any_native_one_and_is_taken_over() {
    Rig::with(Mode::Native, |rig| {
        if !can_ask_driver() {
            return;
        }
        let replaceable = |name| port(rig, name).replaceable(true);
        let mut serving = replaceable("plain").native(Want::Never).open().unwrap();
        let refused = replaceable("asking").take_over(true).open();
        assert_fails(refused, ErrorKind::Unsupported, &["generic mode"]);
        deliver(rig, &mut serving, 100);
        drop(serving);
        rig.await_no_program();

        let mut serving = replaceable("plain").open().unwrap();
        for name in ["asking", "asking", "plain"] {
            serving = take_over(serving, replaceable(name));
            deliver(rig, &mut serving, 100);
            let [.., hash, _] = answers(&serving);
            assert_eq!(hash != 0, name == "asking");
        }
    });
}

/// Runs the example in the kernel, with three backends.
pub fn balancer(rig: &Rig, flags: &[&str]) -> Option<Example> {
    let service = PORT.to_string();
    let backends = ["02:00:00:00:02:01", "02:00:00:00:02:02", "02:00:00:00:02:03"];
    let arguments = [&[rig.near.name(), &service, "--in-kernel"], flags, &backends].concat();
    let mut example = Example::spawn("load_balancer", arguments)?;
    let message = example.next_message();
    assert!(message.starts_with("balancing"), "{message}");
    Some(example)
}

/// Its packets have their hash before veth gets them, as they would from a NIC.
pub fn connected_client(rig: &Rig, is_ipv6: bool) -> UdpSocket {
    let [from, to]: [IpAddr; 2] = if is_ipv6 {
        [rig.far.ipv6().into(), rig.near.ipv6().into()]
    } else {
        [rig.far.ipv4().into(), rig.near.ipv4().into()]
    };
    let client = kernel_socket(&rig.far, (from, 0).into());
    client.connect((to, PORT)).unwrap();
    client
}

fn assert_spreads_clients(rig: &Rig, far: &mut xskit::Socket, is_ipv6: bool) {
    let clients = Vec::from_iter((0..FLOWS).map(|_| connected_client(rig, is_ipv6)));
    assert_spreads(rig, far, |_, flow, payload| {
        clients[usize::from(flow)].send(payload).unwrap();
    });
}

#[test]
fn the_example_balances_in_the_kernel_while_its_process_is_stopped() {
    for flags in [&[][..], &["--hints"]] {
        Rig::with_veth(VethPair::builder().ipv6(true), Mode::Native, |rig| {
            if !flags.is_empty() && !can_ask_driver() {
                return;
            }
            let Some(example) = balancer(rig, flags) else { return };
            example.signal(nix::sys::signal::Signal::SIGSTOP);
            let mut far = backends_socket(rig);
            assert_spreads_clients(rig, &mut far, false);
            assert_spreads_clients(rig, &mut far, true);
            rig.assert_ping_works();
        });
    }
}

#[test]
fn the_example_chooses_the_backend_by_the_drivers_hash() {
    Rig::with(Mode::Native, |rig| {
        if !can_ask_driver() {
            return;
        }
        let Some(_example) = balancer(rig, &["--hints"]) else { return };
        let mut far = backends_socket(rig);
        // Every flow gets a hash just above two thirds of the range. An odd length means no tag.
        let _offload = offload(rig);
        for _flow in 0..20 {
            connected_client(rig, false).send(&[0; 19]).unwrap();
            assert_eq!(far.recv_one_timeout(PATIENCE).unwrap().unwrap()[..6], [2, 0, 0, 0, 2, 3]);
        }
    });
}

#[test]
fn the_examples_programs_load_without_further_capabilities() {
    Rig::with(Mode::Native, |rig| {
        for name in ["by_headers", "by_hint"] {
            if name == "by_hint" && !can_ask_driver() {
                return;
            }
            let builder = CustomProgramBuilder::from_bytes(BALANCE).program(name);
            drop(without(&[CAP_SYS_ADMIN, CAP_PERFMON], || builder.attach("near0")).unwrap());
            rig.await_no_program();
        }
    });
}

/// The guests' NICs have no hash, so their packets go to the example's sockets.
mod the_example_hashes_what_the_nic_has_not {
    use super::*;

    #[test]
    fn zero_copy() {
        Rig::with(Mode::ZeroCopy, |rig| {
            let Some(_example) = balancer(rig, &["--hints"]) else { return };
            let mut far = backends_socket(rig);
            rig.await_carrier();
            assert_spreads_clients(rig, &mut far, false);
        });
    }
}
