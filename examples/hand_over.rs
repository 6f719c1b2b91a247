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

use xskit::executor::Executor;
use xskit::packet::udp;
use xskit::privilege::{receive_descriptors, send_descriptors};
use xskit::{Batch, Binding, Device, Filter, Program, Socket, SocketMap, Umem, UnboundSocket};

const NOBODY: u32 = 65534;

fn main() -> Result<(), Box<dyn Error>> {
    match &std::env::args().collect::<Vec<_>>()[..] {
        [_, flag, interface] if flag == "--child" => child(interface),
        [_, interface, udp_port] => parent(interface, udp_port.parse()?),
        _ => Err("usage: hand_over IFACE PORT".into()),
    }
}

fn parent(interface: &str, udp_port: u16) -> Result<(), Box<dyn Error>> {
    let filter = Filter::udp_to(Device::query(interface)?.addresses()?, udp_port);
    let program = Program::builder(filter).attach(interface)?;
    let (ours, theirs) = UnixStream::pair()?;
    // Root loses its capabilities with its user id.
    let mut child = Command::new("/proc/self/exe")
        .args(["--child", interface])
        .uid(NOBODY)
        .gid(NOBODY)
        .stdin(OwnedFd::from(theirs))
        .spawn()?;

    let queues = 0..Device::query(interface)?.rx_queues();
    let sockets = queues.map(|_| UnboundSocket::new()).collect::<Result<Vec<_>, _>>()?;
    let mut descriptors = vec![program.socket_map().as_fd()];
    descriptors.extend(sockets.iter().map(AsFd::as_fd));
    send_descriptors(&ours, &descriptors)?;
    // Our copies would keep the queues bound after the child has gone.
    drop(sockets);

    // The program stays attached for as long as this process waits.
    Err(format!("the child ended with {}", child.wait()?).into())
}

fn child(interface: &str) -> Result<(), Box<dyn Error>> {
    let mut parent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut descriptors = receive_descriptors(&parent)?.into_iter();
    let map = SocketMap::from_fd(descriptors.next().ok_or("no map came")?)?;
    let mut sockets = Vec::new();
    for (queue, fd) in (0..).zip(descriptors) {
        let umem = Umem::builder().frames(512).build()?;
        let binding = Binding::new(interface, queue).socket(UnboundSocket::from_fd(fd)?);
        let socket = Socket::new(binding.rx_tx(&umem)?)?;
        map.register(&socket)?;
        sockets.push(socket);
    }
    eprintln!("echoing on {interface} in process {}", process::id());

    // The stream ends when the parent does, and with it the program.
    let executor = Executor::new();
    let handle = executor.handle();
    std::thread::spawn(move || {
        let _ = parent.read(&mut [0]);
        handle.stop();
    });
    let echo = |batch: &mut Batch, socket: &mut Socket| {
        batch.retain_mut(|packet| udp::reflect(packet).is_ok());
        socket.send_all(batch)
    };
    executor.run(sockets, |_| echo)?;
    Ok(())
}
