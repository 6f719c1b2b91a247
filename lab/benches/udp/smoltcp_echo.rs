//! An echo server on smoltcp's UDP socket, on a port.

use smoltcp::iface::{Config, Interface, SocketSet};
use smoltcp::socket::udp::{PacketBuffer, PacketMetadata, Socket};
use smoltcp::time::Instant;
use smoltcp::wire::{IpAddress, IpCidr, Ipv4Address};
use xskit::Port;
use xskit::net::smoltcp::PortDevice;
use xskit_lab::Control;

use crate::echo::NAP;
use crate::rig::{Napper, PORT, TICK, repeat_until_stopped};

/// The two ends of a veth pair. The filter takes the first from the kernel, with its ARP packets.
const ADDRESS: Ipv4Address = Ipv4Address::new(198, 18, 0, 1);
const GATEWAY: Ipv4Address = Ipv4Address::new(198, 18, 0, 2);
/// Twice the RX ring, since one poll empties that ring into the socket.
const DATAGRAMS: usize = 4096;
const LONGEST_PAYLOAD: usize = 64;

fn buffer() -> PacketBuffer<'static> {
    PacketBuffer::new(vec![PacketMetadata::EMPTY; DATAGRAMS], vec![0; DATAGRAMS * LONGEST_PAYLOAD])
}

/// Queues an answer for each datagram that waits, and says how many there were.
fn echo(socket: &mut Socket<'_>) -> usize {
    let mut payload = [0; LONGEST_PAYLOAD];
    let mut answered = 0;
    while let Ok((len, from)) = socket.recv_slice(&mut payload) {
        // A full buffer drops the answer, as a kernel socket's would.
        let _ = socket.send_slice(&payload[..len], from.endpoint);
        answered += 1;
    }
    answered
}

/// `PortDevice` does not coalesce, so with `naps` the loop does.
pub fn serve(control: Control, naps: bool) {
    let filter = format!("dst host {ADDRESS}").parse().unwrap();
    let mut device = PortDevice::new(Port::builder("near0", filter).open().unwrap()).unwrap();
    let mut stack = Interface::new(Config::new(device.mac().into()), &mut device, Instant::now());
    stack
        .update_ip_addrs(|addresses| addresses.extend([IpCidr::new(IpAddress::Ipv4(ADDRESS), 24)]));
    stack.routes_mut().add_default_ipv4_route(GATEWAY).unwrap();
    let mut socket = Socket::new(buffer(), buffer());
    socket.bind(PORT).unwrap();
    let mut sockets = SocketSet::new(Vec::new());
    let handle = sockets.add(socket);
    let mut napper = Napper::new(NAP);
    repeat_until_stopped(&control, || {
        stack.poll(Instant::now(), &mut device, &mut sockets);
        let answered = echo(sockets.get_mut(handle));
        napper.count(answered);
        if answered > 0 {
            // The next poll sends the answers.
            return;
        }
        if naps && !device.prepare_to_sleep().unwrap().is_zero() {
            napper.nap_if_busy();
        }
        let delay = stack.poll_delay(Instant::now(), &sockets);
        device.wait(delay.or(Some(TICK.into()))).unwrap();
    });
}
