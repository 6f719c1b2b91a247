//! One test for each way in which a driver's profile would otherwise cost packets or soundness.

use std::collections::BTreeSet;

use nix::errno::Errno;

use super::simulator::{Behaviour, MemoryKernel, Profile};
use crate::bind::SocketOptions;
use crate::error::ErrorKind;
use crate::packet::udp::{self, Endpoint};
use crate::queue::Kick;
use crate::socket::{Duplex, Socket};
use crate::umem::{Batch, Framing, Umem, UmemBuilder};
use crate::want::{FallbackKind, Want};

fn named(name: &str) -> Profile {
    name.parse().unwrap()
}

fn with_behaviour(behaviour: Behaviour) -> impl Iterator<Item = &'static Profile> {
    Profile::ALL.iter().filter(move |profile| profile.has(behaviour))
}

fn required() -> SocketOptions {
    SocketOptions::new().zero_copy(Want::Required)
}

fn open_on<F: Framing>(
    profile: &Profile,
    umem: &Umem<F>,
    options: &SocketOptions,
) -> (MemoryKernel, Socket<Duplex, F>) {
    let (kernel, queues) = MemoryKernel::with_profile(profile, umem, options).unwrap();
    (kernel, Socket::new(queues).unwrap())
}

fn open(profile: &Profile, umem: UmemBuilder) -> (MemoryKernel, Socket) {
    open_on(profile, &umem.build().unwrap(), &SocketOptions::new())
}

fn usual() -> UmemBuilder {
    Umem::builder().frames(8192).prefault(false)
}

#[track_caller]
fn assert_copies<F: Framing>(socket: &Socket<Duplex, F>, words: &str) {
    let fallback = socket
        .info()
        .fallbacks()
        .into_iter()
        .find(|fallback| fallback.kind() == FallbackKind::ZeroCopy);
    assert!(
        !socket.info().is_zero_copy() && fallback.as_ref().unwrap().reason().contains(words),
        "{fallback:?}"
    );
}

/// Sends `packets`, and gives what is then on the wire.
fn sent(kernel: &mut MemoryKernel, socket: &mut Socket, mut packets: Batch) -> Vec<Vec<u8>> {
    let mut wire = Vec::new();
    for _ in 0..1000 {
        socket.try_send(&mut packets).unwrap();
        kernel.transmit(usize::MAX, |packet| wire.push(packet.to_vec()));
        kernel.complete(0);
        if packets.is_empty() && socket.try_flush().unwrap() {
            return wire;
        }
    }
    panic!("the flush never ends: {:?}", kernel.faults());
}

#[test]
fn a_name_is_taken_as_typed_or_refused_with_the_choices() {
    assert_eq!(named(" MLX5_core\n").to_string(), "mlx5");
    assert_eq!("gve".parse::<Profile>().unwrap_err().remedy(), "use one of gve_gqi, gve_dqo");
    assert!("mlx4".parse::<Profile>().unwrap_err().remedy().contains("mlx5, ice"));
}

#[test]
fn invented_completions_give_no_frame_two_owners() {
    let (mut kernel, mut socket) =
        open_on(&named("ice"), &usual().build().unwrap(), &SocketOptions::new().tx_ring(64));
    let mut batch = socket.batch(usize::MAX);
    // The first uncover slots that were never written, and the later ones those of the last lap.
    for round in 1..=20 {
        assert_eq!(kernel.redirect(10), 10);
        kernel.complete_all();
        batch.alloc(50, 60).unwrap();
        let packets = std::mem::replace(&mut batch, socket.batch(usize::MAX));
        assert_eq!(sent(&mut kernel, &mut socket, packets).len(), 50);
        kernel.complete_all();
        socket.try_alloc(&mut batch, 1, 60).unwrap();
        batch.clear();
        assert_eq!(socket.info().counters().read().spurious_completions, 10 * round);
    }
    let umem = socket.umem();
    kernel.redirect(10);
    kernel.complete_all();
    drop((socket, kernel, batch));
    assert_eq!(umem.census().pool, 8192);
    let mut all = umem.batch(usize::MAX);
    all.alloc_unzeroed(usize::MAX, 1).unwrap();
    assert_eq!(all.iter().map(<[u8]>::as_ptr).collect::<BTreeSet<_>>().len(), 8192);
}

#[test]
fn invented_completions_free_no_unsent_frame_at_a_close() {
    let umem = usual().build().unwrap();
    let (mut kernel, (fill, mut comp, rx, mut tx)) =
        MemoryKernel::with_profile(&named("ice"), &umem, &SocketOptions::new()).unwrap();
    kernel.redirect(10);
    kernel.complete_all();
    assert_eq!(comp.reap().unwrap(), 0);
    let mut batch = umem.batch(10);
    batch.alloc(10, 60).unwrap();
    tx.send(&mut batch).unwrap();
    tx.kick().unwrap();
    kernel.transmit(0, |_| {});
    let free = umem.census().pool;
    drop((fill, comp, rx, tx));
    assert_eq!(umem.census().pool, free);
}

#[test]
fn joined_senders_with_small_rings_overrun_nothing() {
    for profile in with_behaviour(Behaviour::TakesBatches) {
        let options = SocketOptions::new().tx_ring(32);
        let (mut kernel, mut first) = open_on(profile, &usual().build().unwrap(), &options);
        let mut batch = first.batch(32);
        let _senders = [(); 4].map(|()| {
            let mut socket = first.join(&options).unwrap();
            batch.alloc(32, 60).unwrap();
            assert_eq!(socket.try_send(&mut batch).unwrap(), 32);
            socket
        });
        assert_eq!(
            (kernel.transmit(usize::MAX, |_| {}), kernel.faults()),
            (32, &[][..]),
            "{profile}"
        );
    }
}

#[test]
fn a_failed_bind_writes_off_what_the_nic_may_hold() {
    let failing = |errno| Profile { bind_error: Some(errno), ..named("i40e") };
    let (_kernel, socket) = open(&failing(Errno::EIO), usual());
    assert_eq!((socket.info().is_zero_copy(), socket.umem().census().lost), (false, 512));
    assert_copies(&open(&failing(Errno::ENOMEM), usual()).1, "could not map memory");
    let (_kernel, socket) = open(&failing(Errno::EINVAL), usual());
    assert_eq!((socket.info().is_zero_copy(), socket.umem().census().lost), (false, 0));

    let (_kernel, socket) = open(&Profile { has_carrier: false, ..named("stmmac") }, usual());
    assert_copies(&socket, "without carrier");
    assert_eq!(socket.umem().census().lost, 0);
}

#[test]
fn a_stalled_reader_never_cuts_off_the_kernel() {
    let cases = [(64, 1), (512, 1), (1536, 1), (1536, 4), (1700, 1), (8192, 1), (8192, 8)];
    for profile in Profile::ALL {
        for (frames, sharers) in cases {
            let mut options = SocketOptions::new();
            options.sharers = sharers;
            let (mut kernel, mut first) =
                open_on(profile, &usual().frames(frames).build().unwrap(), &options);
            let mut sockets: Vec<_> = (1..sharers).map(|_| first.join(&options).unwrap()).collect();
            sockets.push(first);
            for socket in &sockets {
                assert!(kernel.deliver_to(socket, &[0; 60]), "{profile} with {frames} frames");
                while kernel.deliver_to(socket, &[0; 60]) {}
            }
            assert_eq!(kernel.pass(5000), 5000, "{profile} with {frames} frames for {sharers}");
            let first = sockets.last().unwrap();
            if !first.info().is_zero_copy() {
                assert!(profile.has(Behaviour::FreesByBlock) && frames < 1700, "{profile}");
                assert_copies(first, "can stall");
            }
        }
    }
}

#[test]
fn a_burst_loses_no_packet_at_a_full_ring() {
    for profile in Profile::ALL {
        let (mut kernel, mut socket) = open(profile, usual());
        let mut batch = socket.batch(3000);
        batch.alloc(3000, 60).unwrap();
        assert_eq!(sent(&mut kernel, &mut socket, batch).len(), 3000, "{profile}");
    }
}

#[test]
fn a_kick_is_done_only_if_the_driver_goes_on_alone() {
    for profile in Profile::ALL {
        let umem = usual().build().unwrap();
        let (mut kernel, (_fill, mut comp, _rx, mut tx)) =
            MemoryKernel::with_profile(profile, &umem, &SocketOptions::new()).unwrap();
        let mut batch = umem.batch(2000);
        let mut on_wire = 0;
        batch.alloc(2000, 60).unwrap();
        assert_eq!(tx.send(&mut batch).unwrap(), 2000);
        let mut is_done = false;
        for _ in 0..1000 {
            if !is_done {
                is_done = tx.kick().unwrap() == Kick::Done;
            }
            // The wire is slower than the driver.
            on_wire += kernel.transmit(8, |_| {});
            kernel.complete(0);
            comp.reap().unwrap();
        }
        assert_eq!((is_done, on_wire), (true, 2000), "{profile}");
    }
}

#[test]
fn small_frames_carry_a_full_size_packet() {
    for profile in Profile::ALL {
        let (mut kernel, mut socket) = open(profile, usual().frame_size(2048));
        assert!(kernel.deliver(&[7; 1514]), "{profile}: {:?}", kernel.faults());
        assert_eq!(socket.recv_one().unwrap()[..], [7; 1514]);
        let must_copy =
            profile.has(Behaviour::RoundsRoom) || profile.has(Behaviour::NeedsPageFrames);
        assert_eq!(socket.info().is_zero_copy(), !must_copy, "{profile}");
    }
}

#[test]
fn a_refusal_for_the_frame_size_does_not_advise_a_lower_mtu() {
    let gve = named("gve_gqi").max_mtu(8896);
    for (profile, umem, words) in
        [(gve, usual(), "largest MTU"), (named("ena"), usual().frame_size(2048), "whole page")]
    {
        let error =
            MemoryKernel::with_profile(&profile, &umem.build().unwrap(), &required()).unwrap_err();
        assert!(error.reason().contains(words) && !error.remedy().contains("mtu"), "{error}");
    }
}

#[test]
fn a_gve_that_offers_jumbo_frames_copies() {
    for name in ["gve_gqi", "gve_dqo"] {
        let (mut kernel, mut socket) = open(&named(name).max_mtu(8896), usual());
        assert_copies(&socket, "largest MTU");
        assert!(kernel.deliver(&[7; 1514]));
        assert_eq!(socket.recv_one().unwrap()[..], [7; 1514]);
    }
}

#[test]
fn no_bind_takes_the_hosts_link_down_unless_zero_copy_mode_is_required() {
    for profile in Profile::ALL {
        let used = Profile { is_used_by_host: true, ..*profile };
        // Nothing tells gve's two queue formats apart.
        let may_drop_link = with_behaviour(Behaviour::DropsLinkAtBind)
            .any(|dropping| dropping.driver == profile.driver);
        let (_kernel, socket) = open(&used, usual());
        if may_drop_link {
            assert_copies(&socket, "the host uses the interface");
        } else {
            assert!(socket.info().is_zero_copy(), "{profile}");
        }
        let (_kernel, socket) = open_on(&used, &usual().build().unwrap(), &required());
        assert!(socket.info().is_zero_copy(), "{profile}");
    }
}

#[test]
fn a_jumbo_packet_is_whole_or_an_error() {
    for profile in with_behaviour(Behaviour::FillsTail).map(|profile| profile.mtu(9000)) {
        let received = |profile: &Profile, options: SocketOptions| {
            let umem = usual().build_multi_buffer().unwrap();
            let (mut kernel, mut socket) = open_on(profile, &umem, &options);
            assert!(kernel.deliver(&[7; 9000]));
            let frame = socket.recv_one().map_err(|error| error.kind());
            (socket, frame.map(|frame| frame.pieces().flatten().eq(&[7; 9000])))
        };
        let (socket, is_whole) = received(&profile, SocketOptions::new());
        assert_copies(&socket, "overwrite");
        assert_eq!(is_whole, Ok(true));
        assert_eq!(received(&profile, required()).1, Err(ErrorKind::Unsupported));
        assert_eq!(received(&Profile { behaviours: &[], ..profile }, required()).1, Ok(true));
    }
}

#[test]
fn a_missing_program_is_told_from_a_missing_carrier() {
    for profile in Profile::ALL {
        let umem = usual().build().unwrap();
        let (mut kernel, (_fill, _comp, _rx, mut tx)) =
            MemoryKernel::with_profile(profile, &umem, &SocketOptions::new()).unwrap();
        kernel.set_carrier(false);
        let expected = if profile.without_carrier.is_some() { Kick::LinkDown } else { Kick::Done };
        assert_eq!(tx.kick().unwrap(), expected, "{profile}");
        kernel.set_carrier(true);
        kernel.set_program(false);
        match tx.kick() {
            Ok(kick) => {
                assert!(kick == Kick::Done && profile.without_program.is_none(), "{profile}")
            }
            Err(error) => {
                assert!(error.reason().contains("native XDP program"), "{profile}: {error}")
            }
        }
        assert!(tx.info().is_up().unwrap(), "{profile}");
    }
}

#[test]
fn the_bytes_before_a_packet_ask_for_nothing() {
    for profile in with_behaviour(Behaviour::ReadsAnyRequest) {
        let (mut kernel, mut socket) = open(profile, usual().tx_metadata(true));
        let mut batch = socket.batch(1);
        batch.push(&[0xff; 100]).unwrap();
        // As when a tunnel's header is taken off.
        batch.get_mut(0).unwrap().shrink_front(40).unwrap();
        assert_eq!(sent(&mut kernel, &mut socket, batch), [[0xff; 60]]);
        assert_eq!(kernel.faults(), [""; 0], "{profile}");
    }
}

#[test]
fn a_requested_checksum_is_finished() {
    let end =
        |host| Endpoint { mac: [2, 0, 0, 0, 0, host], address: ([198, 18, 0, host], 7).into() };
    let packet = udp::build(end(1), end(2), &[7; 100]).unwrap();
    let (mut kernel, mut socket) = open(&named("mlx5"), usual().tx_metadata(true));
    let mut batch = socket.batch(1);
    batch.push(&packet).unwrap();
    udp::request_checksum(&mut batch.get_mut(0).unwrap()).unwrap();
    assert_eq!(sent(&mut kernel, &mut socket, batch), [packet]);
    assert_eq!(socket.info().fallbacks()[0].kind(), FallbackKind::ChecksumOffload);
}

#[test]
fn a_bare_ethernet_header_is_sent() {
    for profile in Profile::ALL {
        let (mut kernel, mut socket) = open(profile, usual());
        let mut batch = socket.batch(1);
        batch.push(&[7; 14]).unwrap();
        let wire = sent(&mut kernel, &mut socket, batch).concat();
        assert!(
            wire.starts_with(&[7; 14]) && wire[14..].iter().all(|&byte| byte == 0),
            "{profile}"
        );
    }
}
