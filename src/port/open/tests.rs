//! The order of binding and attaching, on a veth whose plan is made for another driver.

use std::net::UdpSocket;

use super::*;
use crate::bind::{Binding, Directions};
use crate::port::PortBuilder;
use crate::testing::{Model, VethPair, on_veth};
use crate::umem::Umem;

const PORT: u16 = 7777;

fn builder() -> PortBuilder {
    Port::builder("near0", Filter::udp_port(PORT)).umem(Umem::builder().frames(64))
}

fn open_as(driver: &'static str, port: &PortBuilder) -> Result<Port> {
    let device = Model { name: "near0", driver, ..Model::default() }.device();
    let environment = Environment::read(&port.config, &device)?;
    open(&plan::plan(&port.config, Directions::Both, &device, &environment)?, None)
}

#[test]
fn ice_binds_before_it_attaches() {
    on_veth(|_| {
        // Both steps will fail, so the error shows which comes first.
        let _program = Program::builder(Filter::none()).attach("near0").unwrap();
        let umem = Umem::builder().frames(64).build().unwrap();
        let _queues = Binding::new("near0", 0).rx(&umem).unwrap();
        let reason = |driver| open_as(driver, &builder()).unwrap_err().reason().to_owned();
        assert!(reason("ice").contains("another AF_XDP socket"));
        assert!(reason("i40e").contains("another XDP program"));
    });
}

#[test]
fn ice_closes_its_queues_only_with_the_program() {
    on_veth(|veth| {
        let address = (veth.near().ipv4(), PORT);
        let send = |payload: &[u8]| {
            let from_far = || UdpSocket::bind("0.0.0.0:0")?.send_to(payload, address);
            veth.far().namespace().run(from_far).unwrap().unwrap();
        };
        let mut port = open_as("ice", &builder()).unwrap();
        send(b"for the port");
        let packet = port.sockets_mut()[0].recv_one_timeout(CARRIER_WAIT).unwrap();
        assert!(packet.unwrap().ends_with(b"for the port"));

        let program = Arc::clone(port.program().unwrap());
        drop(port);
        // A queue that was closed would be free within the time that a bind waits.
        let umem = Umem::builder().frames(64).build().unwrap();
        assert_eq!(Binding::new("near0", 0).rx(&umem).unwrap_err().kind(), ErrorKind::Busy);
        let kernel_socket = UdpSocket::bind(address).unwrap();
        kernel_socket.set_read_timeout(Some(CARRIER_WAIT)).unwrap();
        send(b"for the kernel");
        assert_eq!(kernel_socket.recv(&mut [0; 64]).unwrap(), b"for the kernel".len());

        drop(program);
        assert_eq!(veth.near().device().unwrap().program_id(), None);
        Binding::new("near0", 0).rx(&umem).unwrap();
    });
}

#[test]
fn the_host_uses_an_interface_with_an_address() {
    on_veth(|veth| assert!(veth.near().device().unwrap().is_used_by_host()));
    let Ok(bare) = VethPair::builder().ipv4(false).build() else { return };
    let is_used = || bare.near().device().unwrap().is_used_by_host();
    assert!(!bare.near().namespace().run(is_used).unwrap());
}
