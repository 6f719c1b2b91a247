//! A link with xskit at its near end and the kernel's own stack at the far one, and the helpers that
//! all kernel tests share.

use std::io::{self, Write};
use std::net::{SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use nix::sys::socket::{
    AddressFamily, SockFlag, SockProtocol, SockType, setsockopt, socket, sockopt,
};
use xskit::device::KeptTags;
use xskit::packet::udp;
use xskit::testing::{Entered, Generator, Link, Namespace, VethBuilder, VethPair};
use xskit::umem::UmemBuilder;
use xskit::{
    Binding, Device, ErrorKind, Filter, Mode, Port, PortBuilder, Program, Socket, SocketOptions,
    Umem, Want,
};

pub const PORT: u16 = 7777;
/// Only a failing test ever waits this long, even in a guest on a slow machine.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// Ethernet, IPv4 and UDP.
pub const HEADERS: usize = 42;

/// Makes a test for each of the listed modes out of a function that takes a `&Rig`.
macro_rules! in_modes {
    ($test:ident: $($name:ident = $mode:ident),+) => {
        mod $test {$(
            #[test]
            fn $name() {
                crate::rig::Rig::with(xskit::Mode::$mode, super::$test);
            }
        )+}
    };
}

macro_rules! in_every_mode {
    ($($test:ident),+ $(,)?) => {
        $(in_modes!($test: generic = Generic, native = Native, zero_copy = ZeroCopy);)+
    };
}

/// For what only a driver can do.
macro_rules! in_driver_modes {
    ($($test:ident),+ $(,)?) => {$(in_modes!($test: native = Native, zero_copy = ZeroCopy);)+};
}

fn test_name() -> String {
    thread::current().name().unwrap_or("a test").to_owned()
}

/// Says that the current test did not run. Writing to the stream itself gets past the capture.
pub fn skip(why: impl fmt::Display) {
    let line = format!("\nSKIPPED {}: {why}\n", test_name());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Runs `test` in a process of its own, for one that changes or measures the whole process.
pub fn in_own_process(test: impl FnOnce()) {
    const MARKER: &str = "XSKIT_OWN_PROCESS";
    if env::var_os(MARKER).is_some() {
        test();
        return;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child.args(["--exact", &test_name()]).env(MARKER, "1").output().unwrap();
    std::io::stderr().write_all(&output.stderr).unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{}\n{report}", output.status);
}

/// For a test that needs a second process: gives the command that starts one, in which this call runs
/// `other` and gives `None`.
pub fn second_process(other: impl FnOnce()) -> Option<impl Fn() -> Command> {
    const MARKER: &str = "XSKIT_SECOND_PROCESS";
    if env::var_os(MARKER).is_some() {
        other();
        return None;
    }
    let name = test_name();
    Some(move || {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", &name, "--nocapture"]).env(MARKER, "1");
        command
    })
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// A count for a long loop. `XSKIT_SLOWDOWN` divides it, for an emulator or a sanitizer.
pub fn scaled(count: u32) -> u32 {
    match env::var("XSKIT_SLOWDOWN") {
        Ok(factor) => count / factor.parse::<u32>().unwrap(),
        Err(_) => count,
    }
}

/// A payload whose length and every byte depend on `number`.
pub fn numbered(number: u32) -> Vec<u8> {
    let mut payload = number.to_be_bytes().to_vec();
    for index in 0..14 + number % 900 {
        payload.push((index.wrapping_mul(31) ^ number) as u8);
    }
    payload
}

/// The test's thread stays in the near namespace while this lives.
pub struct Rig {
    pub near: Link,
    pub far: Link,
    pub mode: Mode,
    _inside: Entered,
}

impl Rig {
    /// Runs `test` on a new veth pair, or in zero-copy mode on a guest's NICs. It skips what cannot run.
    pub fn with(mode: Mode, test: impl FnOnce(&Self)) {
        if mode == Mode::ZeroCopy {
            Self::with_nics(test);
        } else {
            Self::with_veth(VethPair::builder(), mode, test);
        }
    }

    pub fn between(near: Link, far: Link, mode: Mode) -> Self {
        let _inside = near.namespace().enter().unwrap();
        Self { near, far, mode, _inside }
    }

    /// Uses the two NICs that a guest has wired together, each in a namespace of its own.
    fn with_nics(test: impl FnOnce(&Self)) {
        static IN_USE: Mutex<()> = Mutex::new(());
        let Some(near) = guest_namespace("near") else { return };
        let _only_user = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        let far = guest_namespace("far").unwrap();
        let near = Link::existing(near, "near0").unwrap();
        near.set_up(true).unwrap();
        let far = Link::existing(far, "far0").unwrap();
        far.set_up(true).unwrap();
        let rig = Self::between(near, far, Mode::ZeroCopy);
        // Undoes whatever the last test left.
        rig.restore_link();
        rig.near.set_neighbour(rig.far.ipv4().into(), rig.far.mac()).unwrap();
        rig.far.set_neighbour(rig.near.ipv4().into(), rig.near.mac()).unwrap();
        test(&rig);
    }

    pub fn with_veth(builder: VethBuilder, mode: Mode, test: impl FnOnce(&Self)) {
        match builder.build() {
            Ok(veth) => test(&Self::between(veth.near().clone(), veth.far().clone(), mode)),
            Err(error) => {
                let may_skip = env::var_os("XSKIT_REQUIRE_KERNEL").is_none();
                assert!(may_skip && error.kind() == ErrorKind::PermissionDenied, "{error}");
                skip("it needs root; scripts/test runs it");
            }
        }
    }

    fn native(&self) -> Want {
        if self.mode == Mode::Generic { Want::Never } else { Want::Required }
    }

    pub fn options(&self) -> SocketOptions {
        let want = if self.mode == Mode::ZeroCopy { Want::Required } else { Want::Never };
        SocketOptions::new().zero_copy(want)
    }

    /// Smaller than the default, so that frames come round again soon.
    pub fn umem(&self) -> UmemBuilder {
        Umem::builder().frames(2048)
    }

    pub fn binding(&self) -> Binding {
        Binding::new(self.near.name(), 0).options(self.options())
    }

    pub fn program(&self, filter: Filter) -> Program {
        Program::builder(filter).native(self.native()).attach(self.near.name()).unwrap()
    }

    pub fn port(&self, filter: Filter) -> PortBuilder {
        Port::builder(self.near.name(), filter)
            .native(self.native())
            .options(self.options())
            .umem(self.umem())
    }

    /// The socket on queue 0, which gets UDP to [`PORT`].
    pub fn socket(&self) -> Socket {
        self.socket_with(self.umem(), self.options())
    }

    pub fn socket_with(&self, umem: UmemBuilder, options: SocketOptions) -> Socket {
        let port = self
            .port(Filter::udp_port(PORT))
            .queues([0])
            .umem(umem)
            .options(options)
            .open()
            .unwrap();
        assert_eq!(port.mode(), self.mode);
        port.into_iter().next().unwrap()
    }

    /// An ordinary kernel socket on [`PORT`] at the far end, connected to the same port here.
    pub fn client(&self) -> UdpSocket {
        let client = kernel_socket(&self.far, (self.far.ipv4(), PORT).into());
        client.connect((self.near.ipv4(), PORT)).unwrap();
        client
    }

    /// A packet from here to the [`client`](Self::client).
    pub fn outbound(&self, payload: &[u8]) -> Vec<u8> {
        udp::build(self.near.endpoint(PORT), self.far.endpoint(PORT), payload).unwrap()
    }

    /// A packet from the [`client`](Self::client) to here.
    pub fn inbound(&self, payload: &[u8]) -> Vec<u8> {
        udp::build(self.far.endpoint(PORT), self.near.endpoint(PORT), payload).unwrap()
    }

    /// A bind or an attach by hand may reset a NIC.
    pub fn await_carrier(&self) {
        self.near.device().unwrap().wait_for_carrier(PATIENCE).unwrap();
    }

    /// Floods [`PORT`] from the far end until it is dropped.
    pub fn flood(&self) -> Generator {
        Generator::start(&self.far, &self.inbound(&[0; 18]), u64::MAX, PATIENCE).unwrap()
    }

    /// Switches the near end on again, and waits until the kernel's own packets pass.
    pub fn restore_link(&self) {
        self.near.set_up(true).unwrap();
        let local = kernel_socket(&self.near, (self.near.ipv4(), 0).into());
        local.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
        let probe = kernel_socket(&self.far, (self.far.ipv4(), 0).into());
        wait_until("the link is back", || {
            probe.send_to(b"probe", local.local_addr().unwrap()).is_ok()
                && local.recv(&mut [0; 8]).is_ok()
        });
        // igb can receive before it has a carrier, without which it does not send.
        self.near.device().unwrap().wait_for_carrier(PATIENCE).unwrap();
    }

    /// It waits, since a child that another test has just forked holds a dropped program's link until its exec.
    #[track_caller]
    pub fn await_no_program(&self) {
        wait_until("no program is attached", || self.near.device().unwrap().program_id().is_none());
    }

    /// Pings the near end's kernel from the far end.
    pub fn assert_ping_works(&self) {
        const IPV4_HEADER: usize = 20;
        const ECHO_REPLY: u8 = 0;
        const ECHO_REQUEST: [u8; 8] = [8, 0, 0xf7, 0xff, 0, 0, 0, 0];
        let open = || {
            socket(AddressFamily::Inet, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::Icmp)
        };
        // The standard library has no raw socket, but its UDP socket has the calls that one needs.
        let ping = UdpSocket::from(self.far.namespace().run(open).unwrap().unwrap());
        ping.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        let mut reply = [0xff; 64];
        wait_until("a ping is answered", || {
            ping.send_to(&ECHO_REQUEST, (self.near.ipv4(), 0)).unwrap();
            ping.recv(&mut reply).is_ok() && reply[IPV4_HEADER] == ECHO_REPLY
        });
    }

    /// Checks that the near end's program has a spare page. One that the verifier has had to move has none, and
    /// can crash the kernel if it is bound to its device.
    #[track_caller]
    pub fn assert_program_has_not_moved(&self) {
        let id = self.near.device().unwrap().program_id().unwrap();
        let mut bpftool = Command::new("bpftool");
        bpftool.args(["-j", "prog", "show", "id", &id.to_string()]).env("PATH", search_path());
        let output = bpftool.output().unwrap();
        let shown: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        let bytes = |field: &str| shown[field].as_u64().unwrap();
        assert!(bytes("bytes_memlock") >= bytes("bytes_xlated") + 4096, "{shown}");
    }

    /// Puts hand-made packets on the wire from the far end.
    pub fn inject(&self, packets: &[Vec<u8>]) {
        let umem = Umem::builder().frames(64).build().unwrap();
        let options = SocketOptions::new().zero_copy(Want::Never);
        let binding = Binding::new(self.far.name(), 0).options(options);
        let queues = self.far.namespace().run(|| binding.tx(&umem)).unwrap().unwrap();
        let mut socket = Socket::sender(queues).unwrap();
        for packet in packets {
            socket.send_one(packet).unwrap();
        }
        assert!(socket.flush_timeout(PATIENCE).unwrap());
    }
}

/// Keeps VLAN tags in the packets of `link` from now on, if that can be done. A UDP socket whose program
/// cannot ask the driver for them would otherwise receive through the kernel.
pub fn unhide_tags(link: &Link) {
    static KEPT: Mutex<Vec<KeptTags>> = Mutex::new(Vec::new());
    if let Ok(Ok(kept)) = link.namespace().run(|| Device::query(link.name())?.keep_vlan_tags()) {
        KEPT.lock().unwrap().push(kept);
    }
}

/// Runs a command whose words are separated by spaces in `namespace`, and gives its complaint if it fails.
pub fn try_command(namespace: &Namespace, line: &str) -> Result<(), String> {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    run_command(namespace, command.args(words), line)
}

/// Runs shell commands in `namespace` up to the first that fails, and gives the complaint of that one.
pub fn try_script(namespace: &Namespace, script: &str) -> Result<(), String> {
    run_command(namespace, Command::new("sh").args(["-ec", script]), script)
}

/// Where to look for the administrator's programs.
pub fn search_path() -> String {
    format!("{}:/usr/sbin", env::var("PATH").unwrap_or("/bin".to_owned()))
}

fn run_command(namespace: &Namespace, command: &mut Command, line: &str) -> Result<(), String> {
    command.env("PATH", search_path());
    let output = namespace.run(|| command.output()).unwrap();
    let output = output.unwrap_or_else(|error| panic!("{line}: {error}"));
    if output.status.success() {
        return Ok(());
    }
    Err(format!("{line}: {}", String::from_utf8_lossy(&output.stderr).trim()))
}

/// Runs `ip` in the namespace of `link`.
#[track_caller]
pub fn ip(link: &Link, arguments: &str) {
    try_command(link.namespace(), &format!("ip {arguments}")).unwrap();
}

/// One of the namespaces that a guest keeps its NICs in. Elsewhere this skips the test.
pub fn guest_namespace(name: &str) -> Option<Namespace> {
    let Some(directory) = env::var_os("XSKIT_NIC_NAMESPACES") else {
        skip("it needs zero-copy NICs; scripts/test-kernels runs it");
        return None;
    };
    Some(Namespace::open(PathBuf::from(directory).join(name)).unwrap())
}

/// Repeats `bind` while its port is in use. A closed socket keeps its port while another test's child is
/// between `fork` and `exec`.
pub fn bind_when_free<T>(mut bind: impl FnMut() -> io::Result<T>) -> T {
    let mut bound = bind();
    wait_until("the port is free", || {
        let is_in_use = matches!(&bound, Err(error) if error.kind() == io::ErrorKind::AddrInUse);
        if is_in_use {
            bound = bind();
        }
        !is_in_use
    });
    bound.unwrap()
}

/// An ordinary UDP socket in the namespace of `link`, with room for any burst that a test sends.
pub fn kernel_socket(link: &Link, address: SocketAddr) -> UdpSocket {
    let socket = bind_when_free(|| link.namespace().run(|| UdpSocket::bind(address)).unwrap());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20)).unwrap();
    socket
}

/// The payload of the next datagram.
#[track_caller]
pub fn datagram(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = [0; 2048];
    let len = socket.recv(&mut buffer).expect("a datagram for the kernel socket");
    buffer[..len].to_vec()
}

/// The payload of the next IPv4 packet.
#[track_caller]
pub fn payload<D: xskit::socket::Receives>(socket: &mut Socket<D>) -> Vec<u8> {
    let packet = socket.recv_one_timeout(PATIENCE).unwrap().expect("a packet for the socket");
    let payload = udp::parse(&packet).unwrap().payload.to_vec();
    // Nothing may follow it, but for a NIC's padding up to Ethernet's minimum.
    let len = HEADERS + payload.len();
    assert!([len, len.max(60)].contains(&packet.len()), "{} bytes for {len}", packet.len());
    payload
}
