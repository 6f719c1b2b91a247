//! Hints and metadata on in-memory rings: they stay with their packet, and with no other.

use xskit::metadata::{self, Metadata};
use xskit::queue::Queues;
use xskit::testing::MemoryKernel;
use xskit::umem::{Hints, UmemBuilder, VlanTag};
use xskit::{ErrorKind, SocketOptions, Umem, rx_metadata};

const OBJECT: &[u8] = include_bytes!("../kernel/objects/metadata.bpf.o");

rx_metadata! {
    #[derive(Debug, PartialEq)]
    struct Verdict = "verdict" { cookie: u64, len: u32, source: [u8; 6], r#type: i16 }
}

fn all_hints() -> Hints {
    let mut hints = Hints::default();
    hints.hash = Some(0);
    hints.timestamp = Some(1 << 40);
    hints.vlan = Some(VlanTag { tpid: 0x8100, tci: 0xa007 });
    hints.ether_type = Some(0x0800);
    hints.network_offset = Some(14);
    hints.protocol = Some(17);
    hints.transport_offset = Some(34);
    hints
}

/// So few frames that each comes round again at once.
fn rings(builder: UmemBuilder) -> (Umem, MemoryKernel, Queues) {
    let umem = builder.frames(4).build().unwrap();
    let (kernel, queues) =
        MemoryKernel::new(&umem, &SocketOptions::new().rx_ring(2).fill_frames(2)).unwrap();
    (umem, kernel, queues)
}

#[test]
fn hints_follow_their_packet_through_resizing_and_moves() {
    for stride in [4096, 4160] {
        let (umem, mut kernel, (_fill, _comp, mut rx, _tx)) =
            rings(Umem::builder().rx_hints(true).stride(stride));
        let mut batch = umem.batch(2);
        let mut other = umem.batch(2);
        assert!(kernel.deliver(&[1; 60]));
        assert!(kernel.deliver_with_hints(&[2; 60], all_hints()));
        rx.recv(&mut batch).unwrap();
        assert_eq!(batch.get_mut(0).unwrap().hints(), Hints::default());
        assert_eq!(batch.move_if(&mut other, |packet| packet.hints() == all_hints()).unwrap(), 1);

        let mut frame = other.pop().unwrap();
        frame.packet_mut().grow_front(100).unwrap().fill(0xff);
        let mut expected = all_hints();
        expected.network_offset = Some(114);
        expected.transport_offset = Some(134);
        assert_eq!(frame.hints(), expected);
        frame.packet_mut().shrink_front(115).unwrap();
        expected.network_offset = None;
        expected.transport_offset = Some(19);
        assert_eq!(frame.hints(), expected);
        frame.packet_mut().resize(19).unwrap();
        assert_eq!(frame.hints().transport_offset, None);
        assert_eq!(frame.hints().vlan.map(|tag| (tag.id(), tag.priority())), Some((7, 5)));
    }
}

#[test]
fn a_shared_batch_gives_each_packets_hints_and_struct_in_order() {
    let (umem, mut kernel, (_fill, _comp, mut rx, _tx)) = rings(Umem::builder().rx_hints(true));
    let mut batch = umem.batch(3);
    assert!(kernel.deliver(&[1; 60]));
    assert!(kernel.deliver_with_hints(&[2; 60], all_hints()));
    rx.recv(&mut batch).unwrap();
    batch.push(&[3; 60]).unwrap();
    assert!(batch.hints().eq([Hints::default(), all_hints(), Hints::default()]));
    assert!(batch.metadata::<Verdict>().eq([None, None, None]));

    rx_metadata! { struct Tenant = "tenant" { id: u32 } }
    let (umem, mut kernel, (_fill, _comp, mut rx, _tx)) =
        rings(Umem::builder().rx_metadata::<Tenant>());
    let mut batch = umem.batch(2);
    assert!(kernel.deliver_with_metadata(&[1; 60], &7_u32.to_ne_bytes()));
    assert!(kernel.deliver(&[2; 60]));
    rx.recv(&mut batch).unwrap();
    assert!(batch.metadata::<Tenant>().map(|tenant| Some(tenant?.id)).eq([Some(7), None]));
    assert!(batch.hints().eq([Hints::default(); 2]));
}

#[test]
fn no_way_back_to_the_kernel_leaves_stale_hints() {
    // What the bundled program writes last. A peer could put it in a packet.
    let marker = 0x5ac3_0018_u32.to_ne_bytes();
    for way in ["recycle", "pool", "send"] {
        let (umem, mut kernel, (mut fill, mut comp, mut rx, mut tx)) =
            rings(Umem::builder().rx_hints(true));
        let mut batch = umem.batch(1);
        for round in 0..30 {
            let mut hints = Hints::default();
            if round % 3 == 0 {
                hints = all_hints();
                assert!(kernel.deliver_with_hints(&[0; 60], hints));
            } else {
                assert!(kernel.deliver(&[0; 60]));
            }
            rx.recv(&mut batch).unwrap();
            let mut packet = batch.get_mut(0).unwrap();
            assert_eq!(packet.hints(), hints, "{way}, round {round}");
            let front = packet.grow_front(28).unwrap();
            front.fill(0xff);
            front[24..].copy_from_slice(&marker);
            let returned = match way {
                "recycle" => fill.recycle(&mut batch),
                "pool" => {
                    batch.clear();
                    fill.refill(1)
                }
                _ => {
                    tx.send(&mut batch).unwrap();
                    kernel.complete_all();
                    comp.reap_into(&mut fill)
                }
            };
            assert_eq!(returned.unwrap(), 1);
        }
    }
}

#[test]
fn a_new_packet_in_a_used_frame_has_no_hints() {
    let (umem, mut kernel, (_fill, _comp, mut rx, _tx)) = rings(Umem::builder().rx_hints(true));
    let mut batch = umem.batch(4);
    assert!(kernel.deliver_with_hints(&[0; 60], all_hints()));
    rx.recv(&mut batch).unwrap();
    batch.clear();
    assert_eq!(batch.alloc_unzeroed(4, 60).unwrap(), 3);
    assert!(batch.iter_mut().all(|packet| packet.hints() == Hints::default()));
}

#[test]
fn a_struct_is_read_only_as_the_type_of_its_umem() {
    rx_metadata! { struct SameSize = "verdict" { words: [u64; 3] } }
    let (umem, mut kernel, (_fill, _comp, mut rx, _tx)) =
        rings(Umem::builder().rx_metadata::<Verdict>());
    let parts: [&[u8]; 5] =
        [&7_u64.to_ne_bytes(), &60_u32.to_ne_bytes(), b"source", &(-2_i16).to_ne_bytes(), &[9; 4]];
    let bytes = parts.concat();
    assert!(!kernel.deliver_with_metadata(&[0; 60], &bytes[..20]));
    assert!(!kernel.deliver_with_hints(&[0; 60], all_hints()));
    assert!(kernel.deliver_with_metadata(&[0; 60], &bytes));
    let mut batch = umem.batch(1);
    rx.recv(&mut batch).unwrap();
    let frame = batch.pop().unwrap();
    assert_eq!(
        frame.metadata(),
        Some(Verdict { cookie: 7, len: 60, source: *b"source", r#type: -2 })
    );
    assert!(frame.metadata::<SameSize>().is_none());
    assert_eq!(frame.hints(), Hints::default());
}

#[test]
fn a_size_that_no_program_can_write_is_refused() {
    rx_metadata! { struct Odd = "odd" { bytes: [u8; 6] } }
    rx_metadata! { struct Large = "large" { bytes: [u8; 212] } }
    for builder in [Umem::builder().rx_metadata::<Odd>(), Umem::builder().rx_metadata::<Large>()] {
        assert!(builder.build().unwrap_err().remedy().contains("multiple of 4, from 4 to 208"));
    }
}

#[track_caller]
fn assert_differs<T: Metadata>(object: &[u8], words: &str) {
    let error = metadata::check::<T>(object).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    assert!(error.reason().contains(words), "{error}");
}

#[test]
fn each_difference_from_the_programs_struct_is_named() {
    macro_rules! differs {
        ($words:literal, $($declaration:tt)+) => {{
            rx_metadata! { $($declaration)+ }
            assert_differs::<S>(OBJECT, $words);
        }};
    }
    metadata::check::<Verdict>(OBJECT).unwrap();
    differs!("`len` is u32 in the program and u16 in Rust",
        struct S = "verdict" { cookie: u64, len: u16, source: [u8; 6], r#type: i16 });
    differs!("`type` is i16 in the program and u16 in Rust",
        struct S = "verdict" { cookie: u64, len: u32, source: [u8; 6], r#type: u16 });
    differs!("`source` is [u8; 6] in the program and [u16; 3] in Rust",
        struct S = "verdict" { cookie: u64, len: u32, source: [u16; 3], r#type: i16 });
    differs!("`source` is at byte 12 in the program and 14 in Rust",
        struct S = "verdict" { cookie: u64, len: u32, r#type: i16, source: [u8; 6] });
    differs!("`type` is missing in Rust",
        struct S = "verdict" { cookie: u64, len: u32, source: [u8; 6] });
    differs!("`more` is missing in the program",
        struct S = "verdict" { cookie: u64, len: u32, source: [u8; 6], r#type: i16, more: u8 });
    differs!("24 bytes in the program and 32 in Rust", #[repr(align(16))]
        struct S = "verdict" { cookie: u64, len: u32, source: [u8; 6], r#type: i16 });
    differs!("`low` is a bit-field", struct S = "bits" { low: u32 });
    differs!("no `struct other`", struct S = "other" { cookie: u64 });
    assert_differs::<Verdict>(&OBJECT[..100], "cannot read the object");
    assert_differs::<Verdict>(&[], "cannot read the object");
}
