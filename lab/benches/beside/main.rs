//! Living beside the kernel: what copies cost the host, and the NAT example against masquerading. It needs
//! root, tcpdump and nftables.
//!
//! Usage: `cargo build --release --features cli --bin xskit --example nat`, and then
//! `cargo bench -p xskit-lab --bench beside -- copies|nat [ROUNDS]`

mod copies;
mod nat;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use xskit::testing::Namespace;

/// A program that is ended when this is dropped.
struct Running {
    child: Child,
    messages: BufReader<ChildStderr>,
}

impl Running {
    /// Returns at the program's first message.
    fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("{command:?}"))?;
        let messages = BufReader::new(child.stderr.take().context("no pipe")?);
        let mut running = Self { child, messages };
        running.messages.read_line(&mut String::new())?;
        Ok(running)
    }

    /// Ends it as Ctrl-C would, and gives its further messages.
    fn interrupt(mut self) -> Result<String> {
        kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGINT)?;
        let mut messages = String::new();
        self.messages.read_to_string(&mut messages)?;
        ensure!(self.child.wait()?.success(), "{messages}");
        Ok(messages)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Sends one TCP stream from `client` to `address` in `server` for `time`, and says how many bytes arrived.
fn stream(
    client: &Namespace,
    server: &Namespace,
    address: SocketAddr,
    time: Duration,
) -> Result<u64> {
    let listener = server.run(|| TcpListener::bind(address))??;
    let address = listener.local_addr()?;
    let mut sender = client.run(|| TcpStream::connect_timeout(&address, 10 * time))??;
    let (mut receiver, _) = listener.accept()?;
    sender.set_write_timeout(Some(10 * time))?;
    receiver.set_read_timeout(Some(10 * time))?;
    let sending = thread::spawn(move || -> Result<()> {
        let block = vec![0; 128 << 10];
        let start = Instant::now();
        while start.elapsed() < time {
            sender.write_all(&block)?;
        }
        Ok(())
    });
    let mut buffer = vec![0; 128 << 10];
    let mut total = 0;
    while let len @ 1.. = receiver.read(&mut buffer)? {
        total += len as u64;
    }
    sending.join().expect("it does not panic")?;
    Ok(total)
}

fn main() -> Result<()> {
    let is_asked_for = |name| std::env::args().any(|argument| argument == name);
    if is_asked_for("copies") {
        copies::run()?;
    }
    if is_asked_for("nat") {
        nat::run()?;
    }
    Ok(())
}
