//! The host's firewall, NAT, IPsec and traffic control, which hold for the socket as for any other.
//!
//! `rules` checks which rules count as obstacles, and `scenes` what then becomes of real datagrams.

mod bypass;
mod probe;
mod programs;
mod rules;
mod scenes;
mod unprivileged;

use std::net::UdpSocket as KernelSocket;

use quinn::AsyncUdpSocket;
use quinn::udp::Transmit;
use xskit::net::BlockingUdpSocket;
use xskit::net::quinn::QuinnSocket;
use xskit::testing::VethPair;
use xskit::{FallbackKind, Mode};

use super::{builder_of, via_kernel};
use crate::rig::{PATIENCE, PORT, Rig, datagram, skip, try_script, unhide_tags, wait_until};

/// Runs `test` on a link with both IP versions, if the programs that it needs are installed.
pub fn with_programs(programs: &[&str], test: impl FnOnce(&Rig)) {
    Rig::with_veth(VethPair::builder().ipv6(true), Mode::Native, |rig| {
        for program in programs {
            if try_script(rig.near.namespace(), &format!("command -v {program}")).is_err() {
                return skip(format!("it needs {program}"));
            }
        }
        unhide_tags(&rig.near);
        test(rig);
    });
}

/// Runs shell commands at the near end.
#[track_caller]
pub fn configure(rig: &Rig, script: &str) {
    try_script(rig.near.namespace(), script).unwrap();
}

/// The command that makes a base chain of type filter with these rules.
fn nft_chain(family: &str, hook: &str, rules: &str) -> String {
    let name = hook.split(' ').next().unwrap();
    let hook =
        if hook.contains("priority") { hook.to_owned() } else { format!("{hook} priority 0") };
    format!("nft 'table {family} t {{ chain {name} {{ type filter hook {hook}; {rules}; }}; }}'")
}

/// On [`PORT`], at every address.
pub fn bind(rig: &Rig) -> BlockingUdpSocket {
    let socket = builder_of(rig).bind(([0; 8], PORT).into());
    let socket: BlockingUdpSocket = socket.unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// Why the socket is off its fast path, if it is.
pub fn obstacle(socket: &BlockingUdpSocket) -> Option<String> {
    let fallback =
        socket.fallbacks().into_iter().find(|fallback| fallback.kind() == FallbackKind::FastPath);
    fallback.map(|fallback| fallback.reason().to_owned())
}

#[track_caller]
fn await_obstacle(socket: &BlockingUdpSocket, words: &str) {
    let what = format!("a fallback says `{words}`");
    wait_until(&what, || obstacle(socket).is_some_and(|reason| reason.contains(words)));
    assert_eq!(socket.mode(), Mode::Kernel);
}

/// Has `socket` answer `client` once, and says how many of the two datagrams went through the kernel.
#[track_caller]
fn echo(socket: &BlockingUdpSocket, client: &KernelSocket) -> (u64, u64) {
    let (received, sent) = via_kernel(socket);
    client.send(b"query").unwrap();
    let mut buffer = [0; 64];
    let (len, arrival) = socket.recv_with(&mut buffer).unwrap();
    assert_eq!(&buffer[..len], b"query");
    socket.send_with(b"answer", arrival.reply()).unwrap();
    assert_eq!(datagram(client), b"answer");
    (via_kernel(socket).0 - received, via_kernel(socket).1 - sent)
}

#[track_caller]
pub fn assert_fast(rig: &Rig, socket: &BlockingUdpSocket) {
    assert_eq!(obstacle(socket), None);
    assert_eq!(echo(socket, &rig.client()), (0, 0));
    assert_eq!(socket.mode(), rig.mode);
}

#[track_caller]
fn await_fast(rig: &Rig, socket: &BlockingUdpSocket) {
    wait_until("the fast path is back", || obstacle(socket).is_none());
    assert_fast(rig, socket);
}

/// Sends a datagram from `client`, and says whether it has reached `socket`.
fn arrives(rig: &Rig, socket: &BlockingUdpSocket, client: &KernelSocket) -> bool {
    client.send(b"query").unwrap();
    // The ping takes the same queue, so the datagram has been dealt with when it is answered.
    rig.assert_ping_works();
    socket.try_recv_from(&mut [0; 64]).is_ok()
}

/// Has quinn's socket send `contents` to `client`, in datagrams of four bytes.
fn send_segments(socket: &QuinnSocket, client: &KernelSocket, contents: &[u8]) {
    let destination = client.local_addr().unwrap();
    let transmit =
        Transmit { destination, ecn: None, contents, segment_size: Some(4), src_ip: None };
    socket.try_send(&transmit).unwrap();
}
