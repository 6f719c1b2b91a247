#![forbid(unsafe_code)]
//! Answers every HTTP request on port 80 with one file, through smoltcp and not the kernel's TCP.
//!
//! Usage: `http_server IFACE ADDRESS/PREFIX FILE [GATEWAY]`, with a free IPv4 address of the
//! interface's network. The kernel keeps its own addresses and their traffic.

use std::error::Error;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp;
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::Ipv4Cidr;
use xskit::net::smoltcp::PortDevice;
use xskit::{Filter, Port};

const USAGE: &str = "usage: http_server IFACE ADDRESS/PREFIX FILE [GATEWAY]";
/// smoltcp has no backlog: each connection needs a socket that listens.
const CONNECTIONS: usize = 16;
const END_OF_REQUEST: u32 = u32::from_be_bytes(*b"\r\n\r\n");

struct Connection {
    handle: SocketHandle,
    /// The last four bytes of the request so far.
    tail: u32,
    /// How many bytes of the response smoltcp has taken.
    sent: usize,
}

impl Connection {
    fn new(sockets: &mut SocketSet<'_>) -> Self {
        let receive_buffer = tcp::SocketBuffer::new(vec![0; 4096]);
        let send_buffer = tcp::SocketBuffer::new(vec![0; 256 * 1024]);
        let mut socket = tcp::Socket::new(receive_buffer, send_buffer);
        socket.set_timeout(Some(Duration::from_secs(60)));
        socket.set_ack_delay(None);
        Self { handle: sockets.add(socket), tail: 0, sent: 0 }
    }

    /// Does whatever can be done without waiting.
    fn serve(&mut self, socket: &mut tcp::Socket, response: &[u8]) -> Result<(), Box<dyn Error>> {
        if !socket.is_open() {
            self.tail = 0;
            self.sent = 0;
            socket.listen(80)?;
        }
        // The request is read only to find the empty line at its end.
        while socket.can_recv() {
            socket.recv(|bytes| {
                for &byte in &*bytes {
                    if self.tail != END_OF_REQUEST {
                        self.tail = self.tail << 8 | u32::from(byte);
                    }
                }
                (bytes.len(), ())
            })?;
        }
        if self.tail == END_OF_REQUEST && socket.may_send() {
            self.sent += socket.send_slice(&response[self.sent..])?;
        }
        // The client has closed its side before finishing the request.
        let abandoned = self.tail != END_OF_REQUEST && socket.state() == tcp::State::CloseWait;
        if abandoned || self.sent == response.len() {
            socket.close();
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, address, file, gateway @ ..] = arguments.as_slice() else {
        return Err(USAGE.into());
    };
    let address: Ipv4Cidr = address.parse().map_err(|()| USAGE)?;
    let body = std::fs::read(file)?;
    let head =
        format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    let response = [head.into_bytes(), body].concat();

    // This matches ARP for the address too, which smoltcp needs.
    let filter: Filter = format!("dst host {}", address.address()).parse()?;
    let port = Port::builder(interface, filter).open()?;
    let mut device = PortDevice::new(port)?;
    let mut config = Config::new(device.mac().into());
    config.random_seed = fastrand::u64(..);
    let mut stack = Interface::new(config, &mut device, Instant::now());
    stack.update_ip_addrs(|addresses| addresses.extend([address.into()]));
    if let Some(gateway) = gateway.first() {
        stack.routes_mut().add_default_ipv4_route(gateway.parse()?)?;
    }

    let mut sockets = SocketSet::new(Vec::new());
    let mut connections = Vec::new();
    for _ in 0..CONNECTIONS {
        connections.push(Connection::new(&mut sockets));
    }
    eprintln!("serving {file} at http://{}/", address.address());
    loop {
        for connection in &mut connections {
            connection.serve(sockets.get_mut(connection.handle), &response)?;
        }
        // This sends what the last poll has written, and sleeps until there is more to do.
        device.wait(stack.poll_delay(Instant::now(), &sockets))?;
        stack.poll(Instant::now(), &mut device, &mut sockets);
    }
}
