//! Start-up mistakes: each must name its cause and its remedy.

use std::fmt::Debug;

use caps::{CapSet, Capability};
use netlink_packet_core::NlasIterator;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::sys::resource::{Resource, setrlimit};
use xskit::program::CustomProgramBuilder;
use xskit::testing::{Link, VethPair};
use xskit::umem::Hint;
use xskit::{
    Binding, ErrorKind, FallbackKind, Filter, Mode, Port, Program, Socket, SocketOptions, Umem,
    Want,
};

use crate::own_program::STEER;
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
    for &lost in capabilities {
        caps::drop(None, CapSet::Effective, lost).unwrap();
    }
    let result = work();
    for &lost in capabilities {
        caps::raise(None, CapSet::Effective, lost).unwrap();
    }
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
        let _first = rig.socket();
        let umem = rig.umem().build().unwrap();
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
        let features: Vec<_> = port.fallbacks().iter().map(|fallback| fallback.kind()).collect();
        assert_eq!(
            (port.mode(), &features[..2]),
            (Mode::Generic, &[FallbackKind::NativeXdp, FallbackKind::ZeroCopy][..])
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
                let port = builder.clone().umem(Umem::builder()).open().unwrap();
                assert_eq!(port.sockets()[0].umem().frames(), 384);
                drop(port);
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
        let program = rig.program(Filter::none());
        let umem = rig.umem().build().unwrap();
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
                assert_eq!(fallback.kind(), FallbackKind::TxBudget);
                assert_fails(required, ErrorKind::Unsupported, &["XDP_MAX_TX_SKB_BUDGET"]);
            }
            more => panic!("{more:?}"),
        }
    });
}

#[test]
fn the_last_setting_of_zero_copy_mode_wins() {
    Rig::with(Mode::Native, |rig| {
        let required = || rig.port(Filter::none()).zero_copy(Want::Required);
        let silent = SocketOptions::new().rx_ring(64);
        assert_fails(required().options(silent).open(), ErrorKind::Unsupported, &["zero-copy"]);
        for (want, falls_back) in [(Want::Preferred, true), (Want::Never, false)] {
            let through_options = required().options(SocketOptions::new().zero_copy(want));
            let directly =
                rig.port(Filter::none()).options(rig.options().zero_copy(Want::Required));
            for builder in [through_options, directly.zero_copy(want)] {
                let fallbacks = builder.open().unwrap().fallbacks();
                let mut kinds = fallbacks.iter().map(|fallback| fallback.kind());
                assert_eq!(kinds.any(|kind| kind == FallbackKind::ZeroCopy), falls_back);
            }
        }
    });
}

/// Hears of each native program that comes to the near end, however briefly. veth then switches off the far
/// end's segmentation offloads, which the kernel announces before the attach returns.
struct AttachWitness(netlink_sys::Socket);

impl AttachWitness {
    fn at(far: &Link) -> Self {
        let _inside = far.namespace().enter().unwrap();
        let mut socket = netlink_sys::Socket::new(NETLINK_ROUTE).unwrap();
        socket.bind_auto().unwrap();
        socket.add_membership(libc::RTNLGRP_LINK).unwrap();
        socket.set_non_blocking(true).unwrap();
        Self(socket)
    }

    /// Whether there was one since the last call.
    fn has_seen_a_program(&self) -> bool {
        const IFLA_EVENT: u16 = 44;
        const IFLA_EVENT_FEATURES: u32 = 2;
        /// `struct nlmsghdr` and `struct ifinfomsg`.
        const HEADERS: usize = 32;
        let mut has_seen = false;
        while let Ok((message, _)) = self.0.recv_from_full() {
            for attribute in NlasIterator::new(&message[HEADERS..]).map(Result::unwrap) {
                if attribute.kind() == IFLA_EVENT
                    && attribute.value() == IFLA_EVENT_FEATURES.to_ne_bytes()
                {
                    has_seen = true;
                }
            }
        }
        has_seen
    }

    #[track_caller]
    fn assert_refused<T: Debug>(&self, opened: xskit::Result<T>, kind: ErrorKind, words: &str) {
        assert_fails(opened, kind, &[words]);
        assert!(!self.has_seen_a_program(), "a program was attached before the refusal");
    }
}

/// Runs `test` on two queues with an MTU of 3000, and then shows that the witness does hear an attach.
fn with_witness(test: impl FnOnce(&Rig, &AttachWitness)) {
    Rig::with_veth(VethPair::builder().queues(2).mtu(3000), Mode::Native, |rig| {
        let witness = AttachWitness::at(&rig.far);
        test(rig, &witness);
        drop(rig.program(Filter::none()));
        assert!(witness.has_seen_a_program());
    });
}

#[test]
fn no_program_is_attached_for_settings_that_cannot_work() {
    with_witness(|rig, witness| {
        let port = || rig.port(Filter::none());
        let with_options = |options| port().options(options);
        let small = Umem::builder().frames(64).build().unwrap();
        let custom = Port::with_program("near0", CustomProgramBuilder::from_bytes(STEER));
        let doomed = [
            (with_options(rig.options().rx_ring(3)), ErrorKind::InvalidInput, "rx_ring is 3"),
            (port().umem(rig.umem().frame_size(3000)), ErrorKind::InvalidInput, "frame_size"),
            (port().queues([0, 2]), ErrorKind::NoSuchQueue, "queue 2"),
            (port().umem(rig.umem().frame_size(2048)), ErrorKind::MtuTooLarge, "3000"),
            (with_options(rig.options().fill_frames(2049)), ErrorKind::OutOfFrames, "2049 frames"),
            (
                with_options(rig.options().fill_frames(40)).shared_umem(&small),
                ErrorKind::OutOfFrames,
                "queue 1",
            ),
            (
                port().hints([Hint::Headers]).shared_umem(&small),
                ErrorKind::InvalidInput,
                "rx_hints",
            ),
            (port().umem(rig.umem().numa_node(1000)), ErrorKind::InvalidInput, "NUMA node 1000"),
            (custom.sockets_per_queue(129), ErrorKind::InvalidInput, "256 entries"),
        ];
        for (builder, kind, words) in doomed {
            witness.assert_refused(builder.open(), kind, words);
        }
    });
}

#[test]
fn no_program_is_attached_for_a_required_feature_that_is_missing() {
    with_witness(|rig, witness| {
        let requiring = |options| rig.port(Filter::none()).options(options).open();
        let checksums = rig.options().checksum_offload(Want::Required);
        witness.assert_refused(requiring(checksums), ErrorKind::Unsupported, "tx_metadata");
        let batches = rig.options().xmit_batch(8);
        witness.assert_refused(requiring(batches), ErrorKind::Unsupported, "XMIT_BATCH");

        let umem = rig.umem().build().unwrap();
        if rig.binding().options(rig.options().tx_budget(64)).tx(&umem).is_err() {
            let budget = rig.options().tx_budget(64);
            witness.assert_refused(requiring(budget), ErrorKind::Unsupported, "SKB_BUDGET");
        }
        // An older kernel does not tell, and only the bind finds out.
        if rig.near.device().unwrap().features().unwrap().is_some() {
            let zero_copy = rig.options().zero_copy(Want::Required);
            witness.assert_refused(requiring(zero_copy), ErrorKind::Unsupported, "zero-copy");
        }
    });
}

#[test]
fn no_program_is_attached_without_the_capabilities() {
    with_witness(|rig, witness| {
        for lost in [Capability::CAP_NET_RAW, Capability::CAP_BPF, Capability::CAP_NET_ADMIN] {
            let open = || rig.port(Filter::none()).open();
            let opened = without(&[Capability::CAP_SYS_ADMIN, lost], open);
            witness.assert_refused(opened, ErrorKind::PermissionDenied, &lost.to_string());
        }
    });
}

#[test]
fn no_program_is_attached_over_the_memlock_limit() {
    in_own_process(|| {
        with_witness(|rig, witness| {
            let open = |umem| {
                without(&[Capability::CAP_IPC_LOCK], || rig.port(Filter::none()).umem(umem).open())
            };
            setrlimit(Resource::RLIMIT_MEMLOCK, 4 << 20, 4 << 20).unwrap();
            // Either queue's UMEM would fit alone.
            let three_mib = Umem::builder().frames(768);
            witness.assert_refused(open(three_mib), ErrorKind::ResourceLimit, "2 Umems");
            setrlimit(Resource::RLIMIT_MEMLOCK, 64 << 10, 64 << 10).unwrap();
            witness.assert_refused(open(Umem::builder()), ErrorKind::ResourceLimit, "64 KiB");
        });
    });
}

#[cfg(feature = "udp")]
#[test]
fn no_program_is_attached_for_a_udp_socket_that_cannot_work() {
    with_witness(|_, witness| {
        let bind = || {
            let builder = xskit::net::BlockingUdpSocket::builder("near0").queues([2]);
            builder.bind(([0, 0, 0, 0], PORT).into()).map_err(xskit::Error::from)
        };
        witness.assert_refused(bind(), ErrorKind::NoSuchQueue, "queue 2");
    });
}
