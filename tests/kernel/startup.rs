//! Start-up mistakes: each must name its cause and its remedy.

use std::fmt::Debug;

use caps::{CapSet, Capability};
use nix::sys::resource::{Resource, setrlimit};
use xskit::testing::VethPair;
use xskit::{Binding, ErrorKind, Filter, Mode, Port, Program, Socket, SocketOptions, Umem, Want};

use crate::rig::{PORT, Rig, in_own_process};

#[track_caller]
pub fn assert_fails<T: Debug>(result: xskit::Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "`{word}` is not in: {error}");
    }
}

/// Capabilities belong to a thread, so this leaves the other tests theirs.
pub fn without<T>(capabilities: &[Capability], work: impl FnOnce() -> T) -> T {
    capabilities.iter().for_each(|&lost| caps::drop(None, CapSet::Effective, lost).unwrap());
    let result = work();
    capabilities.iter().for_each(|&lost| caps::raise(None, CapSet::Effective, lost).unwrap());
    result
}

#[test]
fn a_missing_interface_or_queue() {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
        let umem = rig.umem().build().unwrap();
        for name in ["absent0", "", "a-name-that-is-too-long", "nul\0"] {
            assert_fails(Binding::new(name, 0).rx(&umem), ErrorKind::NoSuchDevice, &["ip link"]);
        }
        // The kernel would take the last for queue 0.
        for queue in [2, 1 << 16] {
            let binding = Binding::new("near0", queue);
            assert_fails(binding.rx(&umem), ErrorKind::NoSuchQueue, &["2 receive", "below 2"]);
            assert_fails(binding.tx(&umem), ErrorKind::NoSuchQueue, &["2 transmit"]);
            assert_eq!(binding.tx(&umem).unwrap_err().queue(), Some(queue));
        }
    });
}

#[test]
fn a_busy_queue_costs_no_frame() {
    Rig::with(Mode::Native, |rig| {
        let (_first, umem) = (rig.socket(), rig.umem().build().unwrap());
        assert_fails(
            rig.binding().rx_tx(&umem),
            ErrorKind::Busy,
            &["near0 queue 0", "another AF_XDP socket"],
        );
        assert_eq!(umem.census().pool, umem.frames());
    });
}

#[test]
fn another_program_is_never_replaced() {
    Rig::with(Mode::Native, |rig| {
        let _first = rig.program(Filter::none());
        let id = rig.near.device().unwrap().program_id().unwrap();
        for native in [Want::Preferred, Want::Never] {
            let second = Program::builder(Filter::all()).native(native).attach("near0");
            assert_fails(second, ErrorKind::Busy, &[&format!("id {id}"), "bpftool link detach"]);
        }
        assert_eq!(rig.near.device().unwrap().program_id(), Some(id));
    });
}

#[test]
fn a_missing_zero_copy_mode_gives_a_reason_or_fails_if_required() {
    Rig::with(Mode::Native, |rig| {
        let builder = Port::builder("near0", Filter::udp_port(PORT)).umem(rig.umem());
        let required = builder.clone().options(SocketOptions::new().zero_copy(Want::Required));
        assert_fails(required.open(), ErrorKind::Unsupported, &["veth", "zero-copy"]);
        assert_fails(required.native(Want::Never).open(), ErrorKind::InvalidInput, &["generic"]);

        let port = builder.open().unwrap();
        assert_eq!(port.mode(), Mode::Native);
        assert!(port.fallbacks()[0].to_string().starts_with("no zero-copy: the veth driver"));
        assert_eq!(port.sockets()[0].umem().census().lost, 0);
    });
}

#[test]
fn a_driver_without_xdp_falls_back_to_generic_mode() {
    Rig::with(Mode::Native, |rig| {
        let builder = Port::builder("lo", Filter::none()).umem(rig.umem());
        let builder = builder.options(SocketOptions::new().drop_oversize(true));
        assert_fails(
            builder.clone().native(Want::Required).open(),
            ErrorKind::Unsupported,
            &["native XDP"],
        );
        let port = builder.open().unwrap();
        let features: Vec<_> = port.fallbacks().iter().map(|fallback| fallback.feature()).collect();
        assert_eq!(
            (port.mode(), &features[..2]),
            (Mode::Generic, &["native XDP", "zero-copy"][..])
        );
    });
}

#[test]
fn an_mtu_too_large_for_the_driver_or_the_frames() {
    Rig::with_veth(VethPair::builder().mtu(9000), Mode::Native, |rig| {
        let attach = Program::builder(Filter::none()).native(Want::Required).attach("near0");
        assert_fails(attach, ErrorKind::MtuTooLarge, &["9000", "mtu 3506"]);
        let umem = rig.umem().frame_size(2048).build().unwrap();
        assert_fails(
            rig.binding().rx(&umem),
            ErrorKind::MtuTooLarge,
            &["9000", "1792", "mtu 1774"],
        );
        assert!(rig.binding().options(rig.options().drop_oversize(true)).rx(&umem).is_ok());
    });
}

#[test]
fn missing_capabilities_are_named() {
    Rig::with(Mode::Native, |rig| {
        let umem = rig.umem().build().unwrap();
        let bound = without(&[Capability::CAP_NET_RAW], || rig.binding().rx(&umem));
        assert_fails(bound, ErrorKind::PermissionDenied, &["CAP_NET_RAW"]);
        let attach = || Program::builder(Filter::none()).attach("near0");
        for lost in [Capability::CAP_BPF, Capability::CAP_NET_ADMIN] {
            let attached = without(&[Capability::CAP_SYS_ADMIN, lost], attach);
            assert_fails(attached, ErrorKind::PermissionDenied, &[&lost.to_string()]);
        }
        // The capabilities that the errors ask for are enough.
        without(&[Capability::CAP_SYS_ADMIN, Capability::CAP_PERFMON], || rig.socket());
    });
}

#[test]
fn the_default_size_fits_the_memlock_limit_or_names_it() {
    in_own_process(|| {
        Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
            without(&[Capability::CAP_IPC_LOCK], || {
                setrlimit(Resource::RLIMIT_MEMLOCK, 4 << 20, 4 << 20).unwrap();
                let builder = rig.port(Filter::none());
                assert_eq!(
                    builder.clone().umem(Umem::builder()).open().unwrap().sockets()[0]
                        .umem()
                        .frames(),
                    384
                );
                assert_fails(
                    builder.open(),
                    ErrorKind::ResourceLimit,
                    &["8192 KiB", "4096 KiB", "ulimit -l"],
                );
                setrlimit(Resource::RLIMIT_MEMLOCK, 64 << 10, 64 << 10).unwrap();
                assert_fails(
                    Umem::builder().build(),
                    ErrorKind::ResourceLimit,
                    &["64 KiB", "CAP_IPC_LOCK"],
                );
            });
        });
    });
}

#[test]
fn sockets_that_cannot_be_registered() {
    Rig::with(Mode::Native, |rig| {
        let (program, umem) = (rig.program(Filter::none()), rig.umem().build().unwrap());
        let sender = Socket::sender(rig.binding().tx(&umem).unwrap()).unwrap();
        assert_fails(program.register(&sender), ErrorKind::InvalidInput, &["only sends"]);
        let loopback = Binding::new("lo", 0).options(rig.options().drop_oversize(true));
        let (_fill, rx) = loopback.rx(&umem).unwrap();
        assert_fails(program.register(&rx), ErrorKind::InvalidInput, &["attached to near0"]);
    });
}

#[test]
fn the_tx_budget_degrades_by_default_and_fails_if_required() {
    Rig::with(Mode::Native, |rig| {
        let umem = rig.umem().build().unwrap();
        let lacking = rig.binding().tx(&umem).unwrap().1.info().fallbacks().to_vec();
        let required = rig.binding().options(rig.options().tx_budget(64)).tx(&umem);
        match &lacking[..] {
            [] => assert!(required.is_ok()),
            [fallback] => {
                assert_eq!(fallback.feature(), "TX budget");
                assert_fails(required, ErrorKind::Unsupported, &["XDP_MAX_TX_SKB_BUDGET"]);
            }
            more => panic!("{more:?}"),
        }
    });
}

#[test]
fn a_ports_zero_copy_setting_wins_over_its_options_in_either_order() {
    Rig::with(Mode::Native, |rig| {
        let port = || rig.port(Filter::none());
        let required = port().zero_copy(Want::Required).options(rig.options());
        assert_fails(required.open(), ErrorKind::Unsupported, &["zero-copy"]);
        let has_fallback = |want| {
            let port = port().options(rig.options().zero_copy(Want::Required)).zero_copy(want);
            let port = port.open().unwrap();
            port.fallbacks().iter().any(|one| one.kind() == xskit::FallbackKind::ZeroCopy)
        };
        assert_eq!([Want::Preferred, Want::Never].map(has_fallback), [true, false]);
    });
}
