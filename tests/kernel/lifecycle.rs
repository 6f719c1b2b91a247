//! Closing, in any order, and opening again.

use std::any::Any;
use std::os::fd::AsFd;

use xskit::{ErrorKind, Filter, Mode, Umem};

use crate::rig::{HEADERS, PATIENCE, PORT, Rig, datagram, numbered, payload, scaled, wait_until};

in_every_mode!(
    every_drop_order_frees_the_queue,
    the_program_stays_while_any_socket_half_lives,
    closing_returns_unread_packets_and_completions_at_once,
    a_frame_outlives_everything,
);

fn permutations(items: &[usize]) -> Vec<Vec<usize>> {
    if items.is_empty() {
        return vec![Vec::new()];
    }
    let mut all = Vec::new();
    for &first in items {
        let rest: Vec<_> = items.iter().copied().filter(|&item| item != first).collect();
        for tail in permutations(&rest) {
            all.push([vec![first], tail].concat());
        }
    }
    all
}

/// Drops the UMEM and the four queues in each of their 120 orders, and a batch in each position.
fn every_drop_order_frees_the_queue(rig: &Rig) {
    let program = rig.program(Filter::udp_port(PORT));
    let client = rig.client();
    let orders = permutations(&[0, 1, 2, 3, 4]).into_iter().enumerate();
    for (round, order) in orders.step_by(120 / scaled(120) as usize) {
        let umem = Umem::builder().frames(512).build().unwrap();
        let (fill, comp, mut rx, tx) = rig.binding().rx_tx(&umem).unwrap();
        program.register(&rx).unwrap();
        rig.await_carrier();
        let mut batch = umem.batch(4);
        let expected = numbered(round as u32);
        client.send(&expected).unwrap();
        wait_until("the new socket receives", || rx.recv(&mut batch).unwrap() == 1);

        let mut batch = Some(batch);
        let mut parts: [Option<Box<dyn Any>>; 5] = [
            Some(Box::new(umem)),
            Some(Box::new(fill)),
            Some(Box::new(comp)),
            Some(Box::new(rx)),
            Some(Box::new(tx)),
        ];
        for (step, index) in order.into_iter().enumerate() {
            if step == round % 6 {
                batch = None;
            }
            parts[index] = None;
            if let Some(batch) = &batch {
                assert_eq!(batch.get(0).unwrap()[HEADERS..], expected);
            }
        }
    }
}

fn the_program_stays_while_any_socket_half_lives(rig: &Rig) {
    let attached = || rig.near.device().unwrap().program_id().is_some();
    let (mut receiver, sender) = rig.socket().split();
    drop(sender);
    rig.client().send(&numbered(5)).unwrap();
    assert_eq!(payload(&mut receiver), numbered(5));
    assert!(attached());
    drop(receiver);
    wait_until("the program is gone", || !attached());
}

fn closing_returns_unread_packets_and_completions_at_once(rig: &Rig) {
    let mut socket = rig.socket();
    let client = rig.client();
    let umem = socket.umem();
    let lent = umem.census().kernel;
    for number in 0..10 {
        client.send(&numbered(number)).unwrap();
    }
    socket.send_one(&rig.outbound(b"unreaped")).unwrap();
    assert_eq!(datagram(&client), b"unreaped");
    wait_until("both rings have entries", || {
        let rings = socket.info().occupancy();
        (rings.rx, rings.comp) == (10, 1)
    });
    // With this, the kernel keeps all other frames.
    let _duplicate = socket.as_fd().try_clone_to_owned().unwrap();
    drop(socket);
    let census = umem.census();
    assert_eq!((census.lost, census.kernel, census.user), (lent - 10, 0, 0));
}

fn a_frame_outlives_everything(rig: &Rig) {
    let mut socket = rig.socket();
    rig.client().send(&numbered(9)).unwrap();
    let bytes = bytes::Bytes::from(socket.recv_one_timeout(PATIENCE).unwrap().unwrap());
    drop(socket);
    let mut next = rig.socket();
    rig.client().send(&numbered(10)).unwrap();
    assert_eq!(payload(&mut next), numbered(10));
    assert_eq!(bytes[HEADERS..], numbered(9));
}

#[test]
fn a_umem_used_up_by_closed_sockets_names_the_remedies() {
    Rig::with(Mode::Native, |rig| {
        let umem = Umem::builder().frames(64).build().unwrap();
        let _duplicate = rig.binding().rx(&umem).unwrap().1.as_fd().try_clone_to_owned().unwrap();
        for error in [rig.binding().rx(&umem).unwrap_err(), rig.binding().tx(&umem).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::OutOfFrames);
            assert!(error.remedy().contains("duplicate") && error.remedy().ends_with("a new Umem"));
        }
    });
}
