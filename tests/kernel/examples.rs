//! The examples, run as a user would.

use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use xskit::Mode;
use xskit::packet::udp;
use xskit::testing::VethPair;

use crate::rig::{HEADERS, PORT, Rig, datagram, kernel_socket, numbered, skip, wait_until};

/// A running example, killed when this is dropped.
pub struct Example(Child);

impl Example {
    pub fn spawn<'a>(name: &str, arguments: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let mut command = Command::new(Self::path(name)?);
        Some(Self::of(command.args(arguments)))
    }

    pub fn of(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    pub fn path(name: &str) -> Option<PathBuf> {
        // Cargo has no variable for an example's path, and builds examples only for a whole run.
        let path = PathBuf::from(env!("CARGO_BIN_EXE_xskit")).with_file_name("examples").join(name);
        if !path.exists() {
            skip("the examples are not built; run all tests, or `cargo build --examples`");
            return None;
        }
        Some(path)
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().unwrap()
    }

    /// Waits for it to exit, and gives the rest of its standard output and of its messages.
    #[track_caller]
    pub fn finish(mut self, code: i32) -> (String, String) {
        wait_until("it exits", || self.status().is_some());
        let out = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        let messages = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        assert_eq!(self.status().unwrap().code(), Some(code), "{messages}");
        (out, messages)
    }

    /// Returns once the example takes packets.
    pub fn start(name: &str, rig: &Rig) -> Option<Self> {
        let local = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
        local.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        let example = Self::spawn(name, [rig.near.name(), &PORT.to_string()])?;
        let probe = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        wait_until("the example has taken the port from the kernel", || {
            probe.send_to(&[0; 18], (rig.near.ipv4(), PORT)).unwrap();
            local.recv(&mut [0; 32]).is_err()
        });
        Some(example)
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_raw(self.0.id() as i32);
        kill(pid, signal).unwrap();
        if signal == Signal::SIGSTOP {
            waitpid(pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
        }
    }

    pub fn has_message(&self) -> bool {
        let mut fds = [PollFd::new(self.0.stderr.as_ref().unwrap().as_fd(), PollFlags::POLLIN)];
        poll(&mut fds, PollTimeout::ZERO).unwrap() > 0
    }

    pub fn next_message(&mut self) -> String {
        let mut line = String::new();
        // Byte by byte, so that the later ones stay in the pipe.
        BufReader::with_capacity(1, self.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(!line.is_empty(), "it has ended: {:?}", self.status());
        line
    }
}

impl Drop for Example {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn assert_echoes(rig: &Rig, flows: u32) {
    for number in 0..flows {
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        client.connect((rig.near.ipv4(), PORT)).unwrap();
        client.send(&numbered(number)).unwrap();
        assert_eq!(datagram(&client), numbered(number));
    }
}

#[cfg(feature = "tokio")]
#[test]
fn tokio_echo_serves_every_queue_spares_arp_and_fails_with_its_device() {
    Rig::with_veth(VethPair::builder().queues(3), Mode::Native, |rig| {
        let Some(mut example) = Example::start("tokio_echo", rig) else { return };
        assert!(example.next_message().starts_with("echoing"));
        assert_echoes(rig, 100);

        // This makes the far end forget its neighbour, so the next packet needs ARP.
        rig.far.set_up(false).unwrap();
        rig.far.set_up(true).unwrap();
        rig.restore_link();
        assert_echoes(rig, 10);
        rig.assert_ping_works();

        rig.near.delete().unwrap();
        wait_until("the example exits", || example.status().is_some());
        assert!(!example.0.wait().unwrap().success());
        assert!(example.next_message().contains("was deleted"));
    });
}

/// veth spreads flows over its queues, so an example that skips a queue misses some of many flows.
fn with_three_queues(test: impl Fn(&Rig)) {
    Rig::with_veth(VethPair::builder().queues(3), Mode::Native, test);
}

/// Packets for a queue with no socket go to the kernel, so this fails if the example skips one.
fn wait_for_every_queue(rig: &Rig) {
    let local = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
    local.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
    wait_until("no flow reaches the kernel", || {
        while local.recv(&mut [0; 32]).is_ok() {}
        for _ in 0..100 {
            let probe = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
            probe.send_to(&[0; 18], (rig.near.ipv4(), PORT)).unwrap();
        }
        local.recv(&mut [0; 32]).is_err()
    });
}

#[test]
fn pipeline_priority_and_own_program_echo_on_every_queue() {
    for name in ["pipeline", "priority", "own_program"] {
        with_three_queues(|rig| {
            let Some(_example) = Example::start(name, rig) else { return };
            wait_for_every_queue(rig);
            assert_echoes(rig, 100);
        });
    }
}

#[test]
fn receive_prints_lengths_from_every_queue() {
    with_three_queues(|rig| {
        let Some(mut example) = Example::start("receive", rig) else { return };
        wait_for_every_queue(rig);
        for _ in 0..100 {
            let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
            client.send_to(&[0; 58], (rig.near.ipv4(), PORT)).unwrap();
        }
        let lines = BufReader::new(example.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        // The probes of the two waits are 60 bytes long.
        let lines: Vec<_> = lines.filter(|line| line != "60 bytes").take(100).collect();
        assert_eq!(lines, ["100 bytes"; 100]);
    });
}

#[test]
fn four_rings_sends_back_from_every_queue() {
    with_three_queues(|rig| {
        let Some(_example) = Example::start("four_rings", rig) else { return };
        wait_for_every_queue(rig);
        // Only the MAC addresses are swapped, so this is addressed to come back to the client.
        let client = rig.client();
        let mut packet = rig.outbound(b"round trip");
        xskit::packet::swap_macs(&mut packet);
        rig.inject(&[packet]);
        assert_eq!(datagram(&client), b"round trip");
    });
}

#[test]
fn the_echoes_answer_neither_for_other_hosts_nor_damaged_datagrams() {
    let mut names = vec!["pipeline", "priority", "own_program", "drop_capabilities", "hand_over"];
    if cfg!(feature = "tokio") {
        names.push("tokio_echo");
    }
    for name in names {
        Rig::with(Mode::Native, |rig| {
            let Some(_example) = Example::start(name, rig) else { return };
            let client = kernel_socket(&rig.far, (rig.far.ipv4(), PORT).into());
            let mut other_host = rig.near.endpoint(PORT);
            other_host.address.set_ip([198, 19, 0, 99].into());
            let for_other = udp::build(rig.far.endpoint(PORT), other_host, b"other").unwrap();
            let mut damaged = rig.inbound(b"damaged");
            damaged[HEADERS] ^= 1;
            rig.inject(&[for_other, damaged, rig.inbound(b"intact")]);
            assert_eq!(datagram(&client), b"intact", "{name}");
        });
    }
}

#[cfg(feature = "net")]
#[test]
fn udp_server_takes_over_from_another_user_only_if_named() {
    use xskit::Want;
    use xskit::net::BlockingUdpSocket;

    use crate::rig::{PATIENCE, bind_when_free};

    const NOBODY: u32 = 65534;
    Rig::with(Mode::Native, |rig| {
        let port = PORT.to_string();
        let spawn =
            |flags: &[&str]| Example::spawn("udp_server", [&["near0", &port], flags].concat());
        let Some(unknown) = spawn(&["--take-over-from", "no such user"]) else { return };
        assert!(unknown.finish(1).1.contains("cannot find the user no such user"));

        let mut spellings = vec![NOBODY.to_string()];
        // A guest has no list of users.
        if let Ok(Some(user)) = nix::unistd::User::from_uid(NOBODY.into()) {
            spellings.push(user.name);
        }
        for user in spellings {
            let bind_as_nobody = || {
                rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(NOBODY)).unwrap();
                let builder = BlockingUdpSocket::builder("near0").fast_path(Want::Preferred);
                let builder = builder.replaceable(true);
                bind_when_free(|| builder.bind(([0; 8], PORT).into()))
            };
            std::thread::scope(|scope| {
                let old = scope.spawn(bind_as_nobody).join().unwrap();
                let (_, refusal) = spawn(&["--take-over"]).unwrap().finish(1);
                assert!(refusal.contains("another user"), "{refusal}");

                old.set_read_timeout(Some(PATIENCE)).unwrap();
                let ended = scope.spawn(move || old.recv_from(&mut [0; 8]).unwrap_err().kind());
                let mut new = spawn(&["--take-over-from", &user]).unwrap();
                assert!(new.next_message().starts_with("echoing"));
                assert_eq!(ended.join().unwrap(), std::io::ErrorKind::ConnectionAborted);
                assert_echoes(rig, 3);
            });
        }
    });
}

/// The relay, and the server at the far end that it relays to.
#[cfg(feature = "net")]
fn start_relay(rig: &Rig, limits: &[&str]) -> Option<(Example, std::net::UdpSocket)> {
    crate::rig::unhide_tags(&rig.near);
    let upstream = kernel_socket(&rig.far, (rig.far.ipv4(), PORT + 1).into());
    let port = PORT.to_string();
    let address = upstream.local_addr().unwrap().to_string();
    let mut relay = Example::spawn("udp_relay", [&["near0", &port, &address], limits].concat())?;
    assert_eq!(relay.next_message(), "relaying on near0 in native mode\n");
    Some((relay, upstream))
}

/// Sends `payload` through the relay and back, and gives the port of its session.
#[cfg(feature = "net")]
#[track_caller]
fn echo_through_relay(
    rig: &Rig,
    client: &std::net::UdpSocket,
    upstream: &std::net::UdpSocket,
    payload: &[u8],
) -> u16 {
    client.send_to(payload, (rig.near.ipv4(), PORT)).unwrap();
    let mut buffer = [0; 2048];
    let (len, session) = upstream.recv_from(&mut buffer).expect("a relayed datagram");
    assert_eq!(&buffer[..len], payload);
    upstream.send_to(payload, session).unwrap();
    assert_eq!(datagram(client), payload);
    session.port()
}

#[cfg(feature = "net")]
#[test]
fn udp_relay_gives_each_client_a_socket_up_to_its_limit() {
    with_three_queues(|rig| {
        let Some((_relay, upstream)) = start_relay(rig, &["50", "600"]) else { return };
        let new_client = || kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        let clients: Vec<_> = (0..50).map(|_| new_client()).collect();
        let session_ports = || -> Vec<u16> {
            let numbered_clients = clients.iter().zip(0..);
            let echo =
                |(client, number)| echo_through_relay(rig, client, &upstream, &numbered(number));
            numbered_clients.map(echo).collect()
        };
        let ports = session_ports();
        assert_eq!(ports.iter().collect::<std::collections::BTreeSet<_>>().len(), clients.len());

        // If this were relayed, the server would get it in the place of a later datagram.
        new_client().send_to(b"one too many", (rig.near.ipv4(), PORT)).unwrap();
        assert_eq!(session_ports(), ports);
    });
}

#[cfg(feature = "net")]
#[test]
fn udp_relay_ends_an_idle_session_and_has_room_again() {
    Rig::with(Mode::Native, |rig| {
        let Some((mut relay, upstream)) = start_relay(rig, &["1", "2"]) else { return };
        for payload in [&b"first"[..], b"second"] {
            let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
            echo_through_relay(rig, &client, &upstream, payload);
            // Fallbacks may come first.
            let mut message = String::new();
            while !message.starts_with("the session") {
                message = relay.next_message();
            }
            assert!(message.ends_with("was idle\n"), "{message}");
        }
    });
}
