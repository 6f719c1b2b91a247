//! Living beside the kernel: copies, giving back, and forwarders.

mod copies;
mod give_back;
mod nat;
mod ports;
mod slow_path;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::thread;

use xskit::testing::Namespace;
use xskit::{ErrorKind, Port};

use crate::rig::{PATIENCE, Rig, search_path, skip};

/// Runs shell commands in `namespace`, and gives all that they print, whether or not they fail.
pub fn output_of(namespace: &Namespace, script: &str) -> String {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("exec 2>&1; {script}")]).env("PATH", search_path());
    String::from_utf8(namespace.run(|| shell.output()).unwrap().unwrap().stdout).unwrap()
}

/// Whether xskit has an interface of its own at the near end.
pub fn has_private_interface(rig: &Rig) -> bool {
    output_of(rig.near.namespace(), "ip link").contains(": xskit")
}

/// False, with the test skipped, on a kernel without tcx.
pub fn can_copy(rig: &Rig) -> bool {
    match Port::builder(rig.near.name(), xskit::Filter::none()).queues([0]).open_copies() {
        Ok(_) => true,
        Err(error) => {
            assert!(
                error.kind() == ErrorKind::Unsupported && error.remedy().contains("6.6"),
                "{error}"
            );
            assert!(!has_private_interface(rig));
            skip("copies need Linux 6.6");
            false
        }
    }
}

pub fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// Sends `bytes` over TCP from `client` to `address` in `server`, which sends them back. It gives the
/// address that the server saw.
pub fn echo_by_tcp(
    client: &Namespace,
    server: &Namespace,
    address: SocketAddr,
    bytes: &[u8],
) -> SocketAddr {
    let listener = server.run(|| TcpListener::bind(address)).unwrap().unwrap();
    let address = listener.local_addr().unwrap();
    let mut asker = client.run(|| TcpStream::connect_timeout(&address, PATIENCE)).unwrap().unwrap();
    let (mut answerer, peer) = listener.accept().unwrap();
    for stream in [&asker, &answerer] {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
    }
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut received = vec![0; bytes.len()];
            answerer.read_exact(&mut received).unwrap();
            answerer.write_all(&received).unwrap();
        });
        asker.write_all(bytes).unwrap();
        let mut echoed = Vec::new();
        asker.read_to_end(&mut echoed).unwrap();
        assert!(echoed == bytes);
    });
    peer
}

/// Ends a run also if the test fails, so that the test's scope can end.
struct StopOnDrop<'a>(&'a xskit::executor::Handle);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop();
    }
}
