//! The ownership guarantees, on in-memory rings.

use std::panic::{AssertUnwindSafe, catch_unwind};

use xskit::queue::Queues;
use xskit::testing::MemoryKernel;
use xskit::{Batch, ErrorKind, Frame, Socket, SocketOptions, Umem};

fn umem() -> Umem {
    Umem::builder().frames(64).build().unwrap()
}

fn rings(umem: &Umem) -> (MemoryKernel, Queues) {
    let options = SocketOptions::new().fill_frames(8).fill_ring(8).rx_ring(8).tx_ring(4);
    MemoryKernel::new(umem, &options).unwrap()
}

/// A batch of one-byte packets.
fn batch_of(umem: &Umem, bytes: &[u8]) -> Batch {
    let mut batch = umem.batch(8);
    for &byte in bytes {
        batch.push(&[byte]).unwrap();
    }
    batch
}

fn contents(batch: &Batch) -> Vec<u8> {
    batch.iter().flatten().copied().collect()
}

#[test]
fn another_umems_frames_are_refused_everywhere_and_stay_put() {
    let ours = umem();
    let theirs = umem();
    let (mut kernel, (mut fill, mut comp, mut rx, mut tx)) = rings(&ours);
    let (_other_kernel, (mut other_fill, ..)) = rings(&theirs);
    let mut foreign = batch_of(&theirs, &[1, 2]);
    let mut own = ours.batch(8);
    assert!(kernel.deliver(&[9]));

    let refusals = [
        tx.send(&mut foreign),
        fill.recycle(&mut foreign),
        rx.recv(&mut theirs.batch(8)),
        comp.alloc(&mut foreign, 1, 1),
        comp.reap_into(&mut other_fill),
        own.append(&mut foreign),
        foreign.move_if(&mut own, |_| true),
    ];
    for (call, result) in refusals.into_iter().enumerate() {
        assert_eq!(
            result.map_err(|error| error.kind()),
            Err(ErrorKind::ForeignUmem),
            "call {call}"
        );
    }
    assert_eq!(contents(&foreign), [1, 2]);

    let refused = own.push_frame(foreign.pop().unwrap()).unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::ForeignUmem);
    assert_eq!(refused.into_inner()[..], [2]);
    assert_eq!(rx.recv(&mut own).unwrap(), 1);
}

#[test]
fn a_full_ring_leaves_the_rest_in_the_batch() {
    let umem = umem();
    let (mut kernel, (mut fill, _comp, mut rx, mut tx)) = rings(&umem);
    let mut batch = batch_of(&umem, &[1, 2, 3, 4, 5, 6]);
    assert_eq!(tx.send(&mut batch).unwrap(), 4);
    assert_eq!(fill.recycle(&mut batch).unwrap(), 0);
    assert!(kernel.deliver(&[9]));
    assert_eq!(rx.recv(&mut batch).unwrap_err().kind(), ErrorKind::BatchNotEmpty);
    assert_eq!(contents(&batch), [5, 6]);

    let mut sent = Vec::<u8>::new();
    kernel.transmit(8, |packet| sent.extend(packet));
    tx.send(&mut batch).unwrap();
    kernel.transmit(8, |packet| sent.extend(packet));
    assert_eq!(sent, [1, 2, 3, 4, 5, 6]);
}

#[test]
fn dropping_returns_frames_and_forgetting_only_leaks() {
    let umem = umem();
    let mut batch = batch_of(&umem, &[1, 2, 3, 4, 5, 6]);
    std::mem::forget(batch.pop());
    let bytes = bytes::Bytes::from(batch.pop().unwrap());
    let mut drain = batch.drain();
    assert_eq!(drain.next().unwrap()[..], [1]);
    drop(drain);
    assert_eq!((batch.len(), umem.census().user), (0, 2));
    drop(bytes);

    batch.push(&[7]).unwrap();
    std::mem::forget(batch.drain());
    drop(batch);
    assert_eq!(umem.census().user, 2);
    assert_eq!(umem.batch(64).alloc(64, 1).unwrap(), 62);
}

#[test]
fn a_panic_in_a_callback_loses_nothing() {
    let umem = umem();
    let mut batch = batch_of(&umem, &[1, 2, 3, 4, 5]);
    let mut odd = umem.batch(8);
    let is_odd = |packet: &mut xskit::Packet<'_>| {
        assert_ne!(packet[0], 4, "on purpose");
        packet[0] % 2 == 1
    };
    assert!(catch_unwind(AssertUnwindSafe(|| batch.move_if(&mut odd, is_odd))).is_err());
    assert_eq!((contents(&batch), contents(&odd)), (vec![2, 4, 5], vec![1, 3]));
    assert!(catch_unwind(AssertUnwindSafe(|| batch.retain_mut(is_odd))).is_err());
    assert_eq!(batch.len(), 3);
    drop((batch, odd));
    assert_eq!(umem.census().pool, 64);
}

#[test]
fn packets_move_between_batches_in_order_and_in_place() {
    let umem = umem();
    let mut batch = batch_of(&umem, &[1, 2, 3, 4, 5, 6, 7]);
    let mut small = umem.batch(2);
    let place = batch.get(1).unwrap().as_ptr();
    assert_eq!(batch.move_if(&mut small, |packet| packet[0] % 2 == 0).unwrap(), 2);
    assert_eq!(small.get(0).unwrap().as_ptr(), place);
    batch.retain_mut(|packet| packet[0] != 3);
    assert_eq!(batch.append(&mut small).unwrap(), 2);
    assert_eq!(contents(&batch), [1, 5, 6, 7, 2, 4]);
}

#[test]
fn growing_zero_fills_unless_told_otherwise() {
    let umem = Umem::builder().frames(1).build().unwrap();
    let mut batch = umem.batch(1);
    batch.push(&[0xff; 100]).unwrap();
    batch.clear();
    batch.alloc_unzeroed(1, 50).unwrap();
    let mut packet = batch.get_mut(0).unwrap();
    packet.resize_unzeroed(60).unwrap();
    packet.resize(70).unwrap();
    packet.shrink_front(5).unwrap();
    packet.grow_front(2).unwrap();
    assert_eq!(packet[..], [&[0; 2][..], &[0xff; 55], &[0; 10]].concat());
    batch.clear();
    batch.alloc(1, 100).unwrap();
    assert_eq!(batch.get(0).unwrap(), [0; 100]);
}

#[test]
fn a_packet_stays_within_its_frame_and_is_never_empty() {
    for stride in [2048, 2112] {
        let umem =
            Umem::builder().frames(3).frame_size(2048).stride(stride).headroom(9).build().unwrap();
        let mut batch = umem.batch(3);
        for len in [0, umem.max_packet_len() + 1, usize::MAX] {
            assert_eq!(batch.alloc(1, len).unwrap_err().kind(), ErrorKind::InvalidLength);
        }
        batch.alloc(3, 10).unwrap();
        let mut packet = batch.get_mut(1).unwrap();
        assert_eq!((packet.headroom(), packet.tailroom()), (265, 2048 - 275));
        assert!(packet.shrink_front(10).is_err());
        for len in [0, 2048 - 264, usize::MAX] {
            assert!(packet.resize(len).is_err(), "{len}");
        }
        for count in [266, usize::MAX] {
            assert!(packet.grow_front(count).is_err(), "{count}");
        }
        packet.grow_front(265).unwrap();
        packet.resize(2048).unwrap();
        packet.fill(1);
        assert!(packet.extend_from_slice(&[1]).is_err());
        assert_eq!([batch.get(0).unwrap(), batch.get(2).unwrap()], [[0; 10]; 2]);
    }
}

#[test]
fn a_full_batch_and_an_empty_pool_are_told_apart() {
    let umem = Umem::builder().frames(2).build().unwrap();
    let mut first = umem.batch(1);
    let mut second = umem.batch(2);
    first.push(&[1]).unwrap();
    assert_eq!(first.push(&[2]).unwrap_err().kind(), ErrorKind::BatchFull);
    second.push(&[3]).unwrap();
    assert_eq!(second.push(&[4]).unwrap_err().kind(), ErrorKind::OutOfFrames);
    assert_eq!(first.push_frame(second.pop().unwrap()).unwrap_err().into_inner()[..], [3]);
}

#[test]
fn an_idle_sending_half_does_not_starve_the_receiving_one() {
    let umem = Umem::builder().frames(4).build().unwrap();
    let (mut kernel, queues) =
        MemoryKernel::new(&umem, &SocketOptions::new().fill_frames(4).rx_ring(4)).unwrap();
    let (mut receiver, mut sender) = Socket::new(queues).unwrap().split();
    let mut batch = umem.batch(4);
    for _ in 0..3 {
        assert_eq!(kernel.deliver_unwritten(9, 60), 4);
        assert_eq!(receiver.try_recv(&mut batch).unwrap(), 4);
        sender.send_all(&mut batch).unwrap();
        kernel.complete_all();
        assert_eq!(receiver.try_recv(&mut batch).unwrap(), 0);
    }
}

#[test]
fn refilling_leaves_the_frames_for_sending_in_the_pool() {
    let umem = Umem::builder().frames(4096).build().unwrap();
    let options = SocketOptions::new().fill_frames(3840);
    let (mut kernel, queues) = MemoryKernel::new(&umem, &options).unwrap();
    let mut socket = Socket::new(queues).unwrap();
    let mut batch = umem.batch(300);
    for _ in 0..5 {
        assert!(kernel.deliver(&[1]));
        assert_eq!(socket.try_recv(&mut batch).unwrap(), 1);
        assert_eq!(socket.try_alloc(&mut batch, 256, 60).unwrap(), 256);
        assert_eq!(socket.try_send(&mut batch).unwrap(), 257);
        kernel.complete_all();
        assert_eq!(socket.try_recv(&mut batch).unwrap(), 0);
        assert_eq!(socket.info().occupancy().fill, 3840);
    }
}

#[test]
fn a_socket_is_made_of_one_binds_queues() {
    let umem = umem();
    let (_, (fill, comp, rx, _)) = rings(&umem);
    let (_, (.., tx)) = rings(&umem);
    assert_eq!(Socket::new((fill, comp, rx, tx)).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_frame_is_dropped_on_another_thread() {
    let umem = umem();
    let frame: Frame = batch_of(&umem, &[1]).pop().unwrap();
    assert_eq!(std::thread::spawn(move || frame[0]).join().unwrap(), 1);
    assert_eq!(umem.census().pool, 64);
}

#[test]
fn packets_of_several_pieces_move_whole() {
    let umem = Umem::builder().frames(12).frame_size(2048).build_multi_buffer().unwrap();
    let mut batch = umem.batch(12);
    let mut small = umem.batch(4);
    let shape = |batch: &Batch<xskit::umem::MultiBuffer>| -> Vec<Vec<u8>> {
        batch.packets().map(|pieces| pieces.map(|piece| piece[0]).collect()).collect()
    };
    for (byte, pieces) in [(1, 3), (2, 2), (3, 1), (4, 3)] {
        batch.push(&vec![byte; pieces * 1792]).unwrap();
    }
    assert_eq!(small.push(&[5; 4 * 1792]).unwrap_err().kind(), ErrorKind::OutOfFrames);
    assert_eq!((small.len(), umem.census().pool), (0, 3));

    assert_eq!(small.append(&mut batch).unwrap(), 1);
    assert_eq!(batch.append(&mut small).unwrap(), 1);
    assert_eq!(batch.move_if(&mut small, |pieces| pieces.len() == 3).unwrap(), 1);
    assert_eq!(shape(&batch), [vec![2, 2], vec![3], vec![1, 1, 1]]);
    assert_eq!(shape(&small), [vec![4, 4, 4]]);
    batch.retain_mut(|pieces| pieces.len() != 2);
    assert_eq!(shape(&batch), [vec![3], vec![1, 1, 1]]);
    batch.truncate(1);
    assert_eq!((shape(&batch), umem.census().user), (vec![vec![3]], 4));
}
