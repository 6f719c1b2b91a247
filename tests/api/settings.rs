//! Bad settings are refused by name, before the interface is even looked up.

use std::io;

use xskit::{Binding, ErrorKind, Filter, Port, SocketOptions, Umem};

#[test]
fn umem_settings() {
    let umem = Umem::builder;
    for (builder, words) in [
        (umem().frames(0), "frames is 0; choose 1 to"),
        (umem().frames(u32::MAX), "choose 1 to 16777216"),
        (umem().frame_size(1024), "frame_size is 1024"),
        (umem().frame_size(3000), "power of two from 2048"),
        (umem().frame_size(1 << 20), "page size"),
        (umem().stride(4100), "multiple of 64"),
        (umem().stride(2048), "from 4096"),
        (umem().frame_size(2048).headroom(1345), "at most 1344"),
        (umem().template(&[0; 3841]), "at most 3840"),
    ] {
        let through_port = Port::builder("absent0", Filter::none()).umem(builder.clone()).open();
        for error in [builder.build().unwrap_err(), through_port.unwrap_err()] {
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words),
                "{error}"
            );
        }
    }
}

#[test]
fn socket_settings() {
    let umem = Umem::builder().frames(8).build().unwrap();
    let options = SocketOptions::new;
    for (options, words) in [
        (options().rx_ring(0), "rx_ring is 0"),
        (options().tx_ring(1000), "tx_ring is 1000"),
        (options().fill_ring(1 << 31), "fill_ring"),
        (options().comp_ring(3), "comp_ring is 3"),
        (options().fill_ring(4).fill_frames(5), "size of the fill ring, 4"),
        (options().tx_budget(31), "from 32"),
        (options().tx_ring(64).tx_budget(65), "TX ring, 64"),
    ] {
        let error = Binding::new("absent0", 0).options(options).rx_tx(&umem).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words),
            "{error}"
        );
    }
}

#[test]
fn an_error_keeps_its_parts_as_an_io_error() {
    let umem = Umem::builder().frames(8).build().unwrap();
    let error = io::Error::from(
        Binding::new("absent0", 3).options(SocketOptions::new().rx_ring(3)).rx(&umem).unwrap_err(),
    );
    assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
    assert_eq!(
        error.to_string(),
        "cannot bind a socket on absent0 queue 3: rx_ring is 3; choose a power of two up to 16777216"
    );
    let inner = error.downcast::<xskit::Error>().unwrap();
    assert_eq!((inner.interface(), inner.queue()), (Some("absent0"), Some(3)));
}

#[test]
fn errors_convert_to_and_from_io_errors() {
    let ours = xskit::Umem::builder().frames(0).build().unwrap_err();
    let text = ours.to_string();
    let back = xskit::Error::from(std::io::Error::from(ours));
    assert_eq!((back.kind(), back.to_string()), (xskit::ErrorKind::InvalidInput, text));
    let foreign = xskit::Error::from(std::io::Error::from_raw_os_error(28));
    assert_eq!((foreign.kind(), foreign.raw_os_error()), (xskit::ErrorKind::Other, Some(28)));
}
