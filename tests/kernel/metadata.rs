//! A struct from a program of the user's own.

use xskit::program::CustomProgramBuilder;
use xskit::{ErrorKind, Mode, Socket, Want, rx_metadata};

use crate::rig::{PATIENCE, Rig, skip};
use crate::startup::assert_fails;

const OBJECT: &[u8] = include_bytes!("objects/metadata.bpf.o");

rx_metadata! {
    #[derive(Debug, PartialEq)]
    struct Verdict = "verdict" { cookie: u64, len: u32, source: [u8; 6], r#type: i16 }
}

in_every_mode!(a_struct_is_checked_and_comes_with_its_own_packet_only);

fn a_struct_is_checked_and_comes_with_its_own_packet_only(rig: &Rig) {
    rx_metadata! {
        struct Narrow = "verdict" { cookie: u64, len: u16, source: [u8; 6], r#type: i16 }
    }
    let native = if rig.mode == Mode::Generic { Want::Never } else { Want::Required };
    let program =
        match CustomProgramBuilder::from_bytes(OBJECT).native(native).attach(rig.near.name()) {
            Err(error) if error.reason().contains("bpf_xdp_adjust_meta") => {
                return skip(error.reason());
            }
            program => program.unwrap(),
        };
    let bind = |umem: xskit::umem::UmemBuilder| {
        Socket::new(rig.binding().rx_tx(&umem.build().unwrap()).unwrap()).unwrap()
    };
    assert_fails(
        program.socket_map().register(&bind(rig.umem().rx_metadata::<Narrow>())),
        ErrorKind::InvalidInput,
        &["struct verdict", "`len` is u32 in the program and u16 in Rust"],
    );

    // On veth, few enough frames that each is used again, with and without a struct.
    let frames = if rig.mode == Mode::ZeroCopy { 2048 } else { 16 };
    let mut socket = bind(rig.umem().frames(frames).rx_metadata::<Verdict>());
    let client = rig.client();
    rig.await_carrier();
    rig.restore_link();
    program.socket_map().register(&socket).unwrap();
    for number in 0..100 {
        let payload = vec![0xee; 100 + number / 3];
        client.send(&payload).unwrap();
        // The program redirects everything, so other packets can come between.
        let frame = loop {
            let frame = socket.recv_one_timeout(PATIENCE).unwrap().unwrap();
            if frame.ends_with(&payload) {
                break frame;
            }
        };
        let cookie = 0x0102_0304_0506_0708;
        let len = frame.len() as u32;
        let expected = Verdict { cookie, len, source: rig.far.mac(), r#type: -2 };
        // The program writes its struct only before packets of even length.
        let expected = if len.is_multiple_of(2) { Some(expected) } else { None };
        assert_eq!(frame.metadata(), expected);
    }
}
