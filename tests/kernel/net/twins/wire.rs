//! The far end of a link, which sends hand-made packets and sees every byte that comes.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{
    AddressFamily, LinkAddr, MsgFlags, SockFlag, SockProtocol, SockType, bind, recv, send,
    setsockopt, socket, sockopt,
};
use nix::sys::time::TimeVal;
use xskit::packet::checksum;
use xskit::testing::Link;

use crate::rig::{PATIENCE, PORT};

pub struct Wire {
    socket: OwnedFd,
    /// An IPv4 address of the near end.
    near: [u8; 4],
}

/// What a packet has that is chosen at random: its IPv4 id, or its IPv6 flow label.
#[derive(Clone, Copy, Debug)]
pub enum Random {
    Id(u16),
    Label(u32),
    OfFragment,
}

impl Wire {
    pub fn new(far: &Link, near: [u8; 4]) -> Self {
        let open = || {
            let socket = socket(
                AddressFamily::Packet,
                SockType::Raw,
                SockFlag::SOCK_CLOEXEC,
                SockProtocol::EthAll,
            )
            .unwrap();
            bind(socket.as_raw_fd(), &link_address(far.name())).unwrap();
            socket
        };
        let socket = far.namespace().run(open).unwrap();
        setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20)).unwrap();
        setsockopt(&socket, sockopt::ReceiveTimeout, &TimeVal::new(PATIENCE.as_secs() as _, 0))
            .unwrap();
        Self { socket, near }
    }

    pub fn send(&self, packet: &[u8]) {
        send(self.socket.as_raw_fd(), packet, MsgFlags::empty()).unwrap();
    }

    /// Waits until the near end has dealt with all that was sent, and gives the UDP packets that came
    /// from it. An ARP probe is answered whatever the routes are, and on one core it overtakes nothing.
    pub fn settle(&self) -> Vec<(Vec<u8>, Random)> {
        let own = [2, 0, 0, 0, 7, 7];
        let arp_request = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
        self.send(&[&[0xff; 6][..], &own, &arp_request, &own, &[0; 10], &self.near].concat());
        let mut packets = Vec::new();
        let mut buffer = vec![0; 1 << 16];
        loop {
            let len = recv(self.socket.as_raw_fd(), &mut buffer, MsgFlags::empty()).unwrap();
            if buffer[..6] == own && buffer[12..14] == [8, 6] {
                return packets;
            }
            packets.extend(without_random(buffer[..len].to_vec()));
        }
    }
}

fn link_address(name: &str) -> LinkAddr {
    for entry in nix::ifaddrs::getifaddrs().unwrap() {
        if entry.interface_name == name
            && let Some(address) = entry.address
            && let Some(address) = address.as_link_addr()
        {
            return *address;
        }
    }
    panic!("there is no interface {name}");
}

/// Zeroes what the packet has at random, and gives that beside it. `None` unless it is UDP, or a fragment.
fn without_random(mut packet: Vec<u8>) -> Option<(Vec<u8>, Random)> {
    let random = match (&packet[12..14], packet[20], packet[23]) {
        ([8, 0], flags, 17) => {
            assert_eq!(checksum(&packet[14..34]), [0, 0]);
            let id = u16::from_be_bytes([packet[18], packet[19]]);
            // The id, and the header's checksum.
            packet[18..20].fill(0);
            packet[24..26].fill(0);
            if flags & 0x3f == 0 && packet[21] == 0 { Random::Id(id) } else { Random::OfFragment }
        }
        ([0x86, 0xdd], next @ (17 | 44), _) => {
            let label = u32::from_be_bytes([0, packet[15] & 15, packet[16], packet[17]]);
            packet[15] &= 0xf0;
            packet[16..18].fill(0);
            // A fragment header has an id too.
            if next == 44 {
                packet[58..62].fill(0);
            }
            Random::Label(label)
        }
        _ => return None,
    };
    forget_random_port(&mut packet);
    Some((packet, random))
}

/// NAT settles a clash between two flows with a random source port. That becomes 0, as does the checksum.
fn forget_random_port(packet: &mut [u8]) {
    let udp = match (packet[12], packet[20], packet[21]) {
        (8, flags, 0) if flags & 0x1f == 0 => 34,
        (0x86, 17, _) => 54,
        _ => return,
    };
    let port = u16::from_be_bytes([packet[udp], packet[udp + 1]]);
    if port >= 1024 && !(PORT..=PORT + 1).contains(&port) {
        packet[udp..][..2].fill(0);
        packet[udp + 6..][..2].fill(0);
    }
}
