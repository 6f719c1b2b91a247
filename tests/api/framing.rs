//! Code that is generic over `Framing` treats single and multi-buffer batches alike.

use xskit::umem::Framing;
use xskit::{Batch, ErrorKind, Umem};

fn contents<F: Framing>(batch: &Batch<F>) -> Vec<Vec<u8>> {
    batch.packets().map(|pieces| pieces.flatten().copied().collect()).collect()
}

fn push_edit_and_read<F: Framing>(umem: &Umem<F>, lengths: &[usize], pieces: &[usize]) {
    let mut batch = umem.batch(8);
    let mut packets: Vec<Vec<u8>> =
        lengths.iter().map(|&len| (0..len).map(|at| (at % 251) as u8).collect()).collect();
    for packet in &packets {
        batch.push(packet).unwrap();
    }
    assert_eq!(contents(&batch), packets);
    assert_eq!(batch.packets().map(Iterator::count).collect::<Vec<_>>(), pieces);
    assert_eq!(batch.hints().count(), lengths.len());

    for (pieces, packet) in batch.packets_mut().zip(&mut packets) {
        pieces.last().unwrap().resize_unzeroed(1).unwrap();
        let full_pieces = (packet.len() - 1) / umem.max_packet_len();
        packet.truncate(full_pieces * umem.max_packet_len() + 1);
    }
    assert_eq!(contents(&batch), packets);
}

#[test]
fn generic_code_sees_each_packet_whole() {
    let builder = Umem::builder().frames(16);
    push_edit_and_read(&builder.build().unwrap(), &[60, 3840, 1], &[1, 1, 1]);
    push_edit_and_read(&builder.build_multi_buffer().unwrap(), &[60, 9000, 3841], &[1, 3, 2]);
}

/// Why `len` bytes cannot follow one packet in a batch of two, while `held` frames are elsewhere.
fn refusal<F: Framing>(umem: &Umem<F>, held: usize, len: usize) -> ErrorKind {
    let mut other = umem.batch(held);
    for _ in 0..held {
        other.push(b"held").unwrap();
    }
    let mut batch = umem.batch(2);
    batch.push(b"first").unwrap();
    let kind = batch.push(&vec![0; len]).unwrap_err().kind();
    assert_eq!(contents(&batch), [b"first"]);
    kind
}

#[test]
fn a_refused_push_leaves_the_batch_unchanged() {
    let builder = Umem::builder().frames(4);
    let single = builder.build().unwrap();
    let multi = builder.build_multi_buffer().unwrap();
    assert_eq!([refusal(&single, 0, 0), refusal(&multi, 0, 0)], [ErrorKind::InvalidLength; 2]);
    assert_eq!([refusal(&single, 3, 60), refusal(&multi, 3, 60)], [ErrorKind::OutOfFrames; 2]);
    assert_eq!(refusal(&single, 0, 3841), ErrorKind::InvalidLength);
    assert_eq!(refusal(&multi, 0, 3841), ErrorKind::BatchFull);
}
