#![forbid(unsafe_code)]
//! A UDP echo in a child that never has a capability. Its parent attaches the program, and passes
//! it the map and an unbound socket for each queue.
//!
//! Usage: `hand_over IFACE PORT`, as root. The child locks 2 MiB a queue, within `ulimit -l`.

use std::error::Error;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};

use xskit::bind::UnboundSocket;
use xskit::executor::Executor;
use xskit::packet::udp;
use xskit::privilege::{receive_descriptors, send_descriptors};
use xskit::program::SocketMap;
use xskit::{Batch, Binding, Device, Filter, Program, Socket, Umem};

const NOBODY: u32 = 65534;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    match arguments.as_slice() {
        [_, flag, interface] if flag == "--child" => child(interface),
        [_, interface, udp_port] => parent(interface, udp_port.parse()?),
        _ => Err("usage: hand_over IFACE PORT".into()),
    }
}

fn parent(interface: &str, udp_port: u16) -> Result<(), Box<dyn Error>> {
    // Only the host's own addresses, or the echo would also answer for hosts that it routes to.
    let addresses = Device::query(interface)?.addresses()?;
    let filter = Filter::udp_to(addresses, udp_port);
    let program = Program::builder(filter).attach(interface)?;
    let (parent_end, child_end) = UnixStream::pair()?;
    // The child is this same program. It loses root's capabilities along with root's user id, and
    // gets its end of the Unix socket as standard input.
    let mut child = Command::new("/proc/self/exe")
        .args(["--child", interface])
        .uid(NOBODY)
        .gid(NOBODY)
        .stdin(OwnedFd::from(child_end))
        .spawn()?;

    // Opening a socket needs a capability, but binding it does not.
    let mut sockets = Vec::new();
    for _ in 0..Device::query(interface)?.rx_queues() {
        sockets.push(UnboundSocket::new()?);
    }
    let mut descriptors = vec![program.socket_map().as_fd()];
    descriptors.extend(sockets.iter().map(AsFd::as_fd));
    send_descriptors(&parent_end, &descriptors)?;
    // Our copies would keep the queues bound after the child has gone.
    drop(sockets);

    // The program stays attached for as long as this process waits.
    let status = child.wait()?;
    Err(format!("the child ended with {status}").into())
}

/// Turns each datagram into its own answer, and sends the answers. It drops damaged datagrams.
fn echo(batch: &mut Batch, socket: &mut Socket) -> xskit::Result<()> {
    batch.retain_mut(|packet| udp::reflect(packet).is_ok());
    socket.send_all(batch)
}

fn child(interface: &str) -> Result<(), Box<dyn Error>> {
    let standard_input = io::stdin().as_fd().try_clone_to_owned()?;
    let mut parent = UnixStream::from(standard_input);
    let mut descriptors = receive_descriptors(&parent)?.into_iter();
    // The map comes first, and then the sockets in the order of their queues.
    let map_descriptor = descriptors.next().ok_or("no map came")?;
    let map = SocketMap::from_fd(map_descriptor)?;
    let mut sockets = Vec::new();
    for (queue, descriptor) in (0..).zip(descriptors) {
        let umem = Umem::builder().frames(512).build()?;
        let unbound = UnboundSocket::from_fd(descriptor)?;
        let queues = Binding::new(interface, queue).socket(unbound).rx_tx(&umem)?;
        let socket = Socket::new(queues)?;
        map.register(&socket)?;
        sockets.push(socket);
    }
    eprintln!("echoing on {interface} in process {}", process::id());

    // When the parent ends, the XDP program goes, and this read returns.
    let executor = Executor::new();
    let handle = executor.handle();
    std::thread::spawn(move || {
        let _ = parent.read(&mut [0]);
        handle.stop();
    });
    executor.run(sockets, |_worker| echo)?;
    Ok(())
}
