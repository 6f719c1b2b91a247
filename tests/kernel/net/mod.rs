//! The UDP socket, with the kernel's own stack at the far end.
//!
//! This file has the helpers that the others share. `calls` has the simplest tests. `policy` has those of
//! the firewall, and `twins` compares the socket with a kernel socket on generated hosts.

mod backlog;
mod bans;
mod calls;
mod choice;
mod delivery;
mod dns;
mod dropin;
mod full_table;
mod generic_mode;
mod helpers;
mod interfaces;
mod kernel_path;
mod many_sockets;
pub mod policy;
mod reentry;
mod regaining;
mod resources;
pub mod routes;
mod sending;
mod soak;
mod steer_by;
mod tags;
mod twins;
mod waiting;
mod waking;

use std::net::SocketAddr;
use std::time::Instant;

use xskit::net::{Arrival, Udp, UdpBuilder, UdpSocket};
use xskit::testing::{Link, VethPair};
use xskit::{Mode, Want};

use crate::rig::{PATIENCE, PORT, Rig, bind_when_free, ip, unhide_tags};

/// Runs `test` on this thread, and so in its namespace.
pub fn run<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(test)
}

fn with_both_families(test: impl AsyncFnOnce(&Rig)) {
    Rig::with_veth(VethPair::builder().ipv6(true), Mode::Native, |rig| {
        unhide_tags(&rig.near);
        run(test(rig));
    });
}

pub fn builder(rig: &Rig) -> UdpBuilder<xskit::tokio::Tokio> {
    builder_of(rig)
}

pub fn builder_of<W: Default>(rig: &Rig) -> UdpBuilder<W> {
    unhide_tags(&rig.near);
    let want = |on| if on { Want::Required } else { Want::Never };
    Udp::builder(rig.near.name())
        .native(want(rig.mode != Mode::Generic))
        .zero_copy(want(rig.mode == Mode::ZeroCopy))
        .frames_per_queue(2048)
}

/// On [`PORT`], at any address of either family.
pub fn bind(rig: &Rig) -> UdpSocket {
    let socket = bind_when_free(|| builder(rig).bind(([0; 8], PORT).into()));
    assert_eq!(socket.mode(), rig.mode);
    socket
}

pub async fn next(socket: &UdpSocket) -> (Vec<u8>, Arrival) {
    let mut buffer = vec![0; 65536];
    let received = tokio::time::timeout(PATIENCE, socket.recv_with(&mut buffer)).await;
    let (len, arrival) = received.expect("a datagram").unwrap();
    (buffer[..len].to_vec(), arrival)
}

/// How many datagrams came, and how many left, through the kernel socket.
pub fn via_kernel<W>(socket: &Udp<W>) -> (u64, u64) {
    let statistics = socket.statistics().unwrap();
    (statistics.rx_via_kernel, statistics.tx_via_kernel)
}

/// Sends from `client` until a datagram reaches `socket` without the kernel socket.
async fn until_heard_on_the_fast_path(socket: &UdpSocket, client: &std::net::UdpSocket) {
    let start = Instant::now();
    loop {
        let before = via_kernel(socket);
        client.send(b"fast?").unwrap();
        next(socket).await;
        if via_kernel(socket) == before {
            return;
        }
        assert!(start.elapsed() < PATIENCE, "the filter was never updated");
    }
}

/// What `/proc` says of each thread of this process.
fn thread_statuses() -> Vec<String> {
    let mut statuses = Vec::new();
    for task in std::fs::read_dir("/proc/self/task").unwrap().flatten() {
        // The thread may have ended meanwhile.
        if let Ok(status) = std::fs::read_to_string(task.path().join("status")) {
            statuses.push(status);
        }
    }
    statuses
}

fn canonical(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

/// Changes a setting of the namespace of `link`.
pub fn sysctl(link: &Link, name: &str, value: &str) {
    link.namespace()
        .run(|| std::fs::write(format!("/proc/sys/net/{name}"), value))
        .unwrap()
        .unwrap();
}
