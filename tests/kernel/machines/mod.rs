//! What takes a machine of its own kind. `scripts/test-kernels` boots one for each module here.

use std::env;

use xskit::{Fallback, FallbackKind, Filter, Mode, Port, Want};

use crate::rig::{PORT, Rig, guest_namespace, payload, skip};

/// Whether this is the guest called `machine`. If not, it skips the test.
fn is_machine(machine: &str) -> bool {
    let is_this = env::var("XSKIT_MACHINE").is_ok_and(|this| this == machine);
    if !is_this {
        skip("it needs a guest of its own; scripts/test-kernels runs it");
    }
    is_this
}

fn on_machine(machine: &str, test: impl FnOnce(&Rig)) {
    if is_machine(machine) {
        Rig::with(Mode::ZeroCopy, test);
    }
}

#[track_caller]
fn reason(fallbacks: &[Fallback], kind: FallbackKind) -> &str {
    let fallback = fallbacks.iter().find(|fallback| fallback.kind() == kind);
    fallback.expect("a fallback").reason()
}

mod cores;
mod icount;
mod igb;
mod placement;

mod bounce {
    use super::*;

    #[test]
    fn a_frame_keeps_its_bytes_when_its_socket_closes() {
        on_machine("bounce", |rig| {
            let builder = Port::builder("near0", Filter::udp_port(PORT)).umem(rig.umem());
            let mut port = builder.open().unwrap();
            rig.client().send(b"ping").unwrap();
            let mut frame = port.sockets_mut()[0].recv_one().unwrap();
            frame.fill(7);
            let fallbacks = port.fallbacks();
            let umem = port.sockets()[0].umem();
            drop(port);
            // This waits until the kernel has let go.
            umem.census();
            assert!(frame.iter().all(|&byte| byte == 7));
            assert!(reason(&fallbacks, FallbackKind::ZeroCopy).contains("bounce buffers"));
            assert!(builder.zero_copy(Want::Required).open().is_err());
        });
    }
}

mod iommu {
    use super::*;

    #[test]
    fn frames_that_cross_pages_get_copy_mode_even_on_huge_pages() {
        on_machine("iommu", |rig| {
            let huge = rig.umem().explicit_huge_pages(Want::Required);
            let crossing = huge.clone().stride(4160);
            for (umem, mode) in [(huge, Mode::ZeroCopy), (crossing, Mode::Native)] {
                let mut port =
                    Port::builder("near0", Filter::udp_port(PORT)).umem(umem).open().unwrap();
                assert_eq!(port.mode(), mode, "{:?}", port.fallbacks());
                rig.client().send(b"ping").unwrap();
                assert_eq!(payload(&mut port.sockets_mut()[0]), b"ping");
                if mode == Mode::Native {
                    assert!(reason(&port.fallbacks(), FallbackKind::ZeroCopy).contains("IOMMU"));
                }
            }
        });
    }
}

mod tap {
    use xskit::Device;
    use xskit::net::UdpSocket;
    use xskit::testing::Link;

    use super::*;
    use crate::remedies::apply;
    use crate::rig::{PATIENCE, ip, wait_until};

    fn sent_on_tap() -> u64 {
        let counters = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
        let (_, row) = counters.split_once("tap0:").unwrap();
        // Eight columns for receiving, then the bytes and the packets sent.
        row.split_whitespace().nth(9).unwrap().parse().unwrap()
    }

    fn on_tap(test: impl FnOnce(&Rig)) {
        on_machine("tap", |rig| {
            let tap = Link::existing(guest_namespace("tap").unwrap(), "tap0").unwrap();
            tap.set_up(true).unwrap();
            test(&Rig::between(tap, rig.far.clone(), Mode::Native));
        });
    }

    #[test]
    fn the_queues_that_a_program_adds_get_sockets() {
        on_tap(|rig| {
            let queues = || Device::query("tap0").unwrap().rx_queues() as usize;
            let before = queues();
            let send_on_each = |zero_copy| {
                let builder = Port::builder("tap0", Filter::all()).zero_copy(zero_copy);
                let mut port = builder.umem(rig.umem()).open().unwrap();
                assert!(queues() > before);
                assert_eq!(port.sockets().len(), queues(), "{port:?}");
                for socket in port.sockets_mut() {
                    let sent = sent_on_tap();
                    socket.send_one(&[2; 60]).unwrap();
                    assert!(socket.flush_timeout(PATIENCE).unwrap());
                    // On a queue in zero-copy mode, the driver does not count what it sends.
                    if zero_copy == Want::Never {
                        wait_until("it has left", || sent_on_tap() > sent);
                    }
                }
                port.fallbacks()
            };
            let fallbacks = send_on_each(Want::Preferred);
            send_on_each(Want::Never);
            assert!(reason(&fallbacks, FallbackKind::ZeroCopy).contains("crash the kernel"));

            ip(&rig.near, "address add 198.19.0.1/24 dev tap0");
            let builder = UdpSocket::builder("tap0").frames_per_queue(1024);
            let sockets = builder.bind_each_queue(([198, 19, 0, 1], PORT).into()).unwrap();
            assert!(queues() > before);
            assert_eq!(sockets.len(), queues());
            drop(sockets);

            apply(rig, reason(&fallbacks, FallbackKind::OwnTxRing));
            assert_eq!(send_on_each(Want::Required), []);
        });
    }

    #[test]
    fn an_offload_that_generic_mode_switches_off_is_reported() {
        on_tap(|rig| {
            let merges = || {
                let offloads = Device::query("tap0").unwrap().interfering_offloads().unwrap();
                offloads.iter().any(|offload| offload.name == "rx-gro-hw")
            };
            assert!(merges());
            let builder =
                Port::builder("tap0", Filter::none()).umem(rig.umem()).native(Want::Never);
            let fallbacks = builder.open().unwrap().fallbacks();
            assert!(!merges());
            apply(rig, reason(&fallbacks, FallbackKind::MergingOffloads));
            assert!(merges());
        });
    }
}
