//! Measuring on a private veth pair, with the kernel's CPU time.
//!
//! criterion's own thread is the generator. The server has another core, which it shares with the kernel's
//! thread that receives for it. A sample is the CPU time of every thread but the generator.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use super::measurement::{process_time, thread_time};
use super::memory::Role;
use super::{Bench, BoxError, OPERATION, Rig, Sample, ServerContext, check_fit};
use crate::device::KeptTags;
use crate::diagnostics::{Counters, Counts};
use crate::error::{Error, ErrorKind, Result};
use crate::filter::Filter;
use crate::packet::{ETHERNET_LEN, udp};
use crate::placement::pin_this_thread;
use crate::port::Port;
use crate::socket::{SendOnly, Socket};
use crate::sys::affinity::{self, THIS_THREAD};
use crate::testing::{Link, NapiThreads, Traffic, TrafficCursor, VethPair};
use crate::umem::{Batch, Umem};
use crate::want::FallbackKind;

/// The most packets that the server has yet to read. They fit its ring, so no time goes to dropping packets.
const WINDOW: u64 = 1024;
/// A shorter sample would mostly measure its own start and end.
const FEWEST_PACKETS: u64 = 4 * WINDOW;
const GENERATOR_BATCH: usize = 64;
const NAP: Duration = Duration::from_micros(50);
/// Packets that are neither read nor in a ring after this long have gone elsewhere, such as to the kernel.
const WRITE_OFF: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(20);
/// Link-local, so that they are unlikely to be among the traffic's addresses.
const IPV4_GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 1);
const IPV6_GATEWAY: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

fn stalled(reason: &'static str, remedy: &'static str) -> Error {
    Error::new(ErrorKind::TimedOut, OPERATION, reason, remedy)
}

fn make_pair(traffic: &Traffic) -> Result<VethPair> {
    let mtu = traffic.longest().saturating_sub(ETHERNET_LEN).max(1500);
    VethPair::builder().mtu(mtu as u32).ipv4(false).build()
}

fn only_socket<D: crate::socket::Direction>(port: Port<D>) -> Socket<D> {
    port.into_iter().next().expect("the pair has one queue")
}

fn allowed_cores() -> Result<Vec<usize>> {
    affinity::allowed_cores().map_err(|errno| Error::os(OPERATION, errno))
}

/// Keeps this thread on one core until it is dropped.
struct Pinned(Vec<usize>);

impl Pinned {
    fn to(core: usize) -> Result<Self> {
        let before = allowed_cores()?;
        pin_this_thread(core)?;
        Ok(Self(before))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // This fails only if all of those cores have gone since.
        let _ = affinity::confine(THIS_THREAD, &self.0);
    }
}

/// The thread of a server, which stops when this is dropped.
struct ServerThread<'scope> {
    context: Arc<ServerContext>,
    /// `None` once it has been joined.
    thread: Option<ScopedJoinHandle<'scope, std::result::Result<(), BoxError>>>,
}

impl ServerThread<'_> {
    /// Fails if the server has ended.
    fn check(&mut self) -> Result<()> {
        if self.thread.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Ok(());
        }
        self.join()?;
        Err(Error::invalid(OPERATION, "the server has returned", "serve until it is stopped"))
    }

    fn join(&mut self) -> Result<()> {
        let Some(thread) = self.thread.take() else { return Ok(()) };
        let ended = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        ended.map_err(|error| error.downcast().map_or_else(Error::other, |own| *own))
    }

    fn await_ready(&mut self) -> Result<Counters> {
        let start = Instant::now();
        loop {
            if let Some(counters) = self.context.counters() {
                return Ok(counters.clone());
            }
            self.check()?;
            if start.elapsed() > PATIENCE {
                return Err(stalled("the server is not ready", "call `ready` once it has bound"));
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for ServerThread<'_> {
    fn drop(&mut self) {
        self.context.stop();
    }
}

/// Sends the traffic from the far end.
struct Feeder {
    socket: Socket<SendOnly>,
    counters: Counters,
    batch: Batch,
    cursor: TrafficCursor,
    longest: usize,
}

impl Feeder {
    fn open(far: &Link, traffic: &Traffic) -> Result<Self> {
        let umem = Umem::builder().frames(2048).template(&traffic.first());
        let builder = Port::builder(far.name(), Filter::none()).umem(umem);
        let socket = only_socket(far.namespace().run(|| builder.open_senders())??);
        Ok(Self {
            counters: socket.info().counters(),
            batch: socket.batch(GENERATOR_BATCH),
            socket,
            cursor: traffic.cursor().on_own_frames(),
            longest: traffic.longest(),
        })
    }

    fn send(&mut self, packets: u64) -> Result<()> {
        if self.batch.is_empty() {
            self.socket.try_alloc_unzeroed(&mut self.batch, packets as usize, self.longest)?;
            self.cursor.overwrite(&mut self.batch)?;
        }
        self.socket.send_all_timeout(&mut self.batch, WRITE_OFF)?;
        Ok(())
    }

    /// Without those that the link had no room for.
    fn sent(&self) -> u64 {
        let counts = self.counters.read();
        counts.tx_packets - counts.drops.tx_dropped
    }
}

pub(super) struct ServerRig<'scope> {
    /// `None` if the generator's thread does the kernel's receiving.
    napi: Option<NapiThreads>,
    server: ServerThread<'scope>,
    counters: Counters,
    feeder: Feeder,
    /// Packets that were sent, and that the server will never read.
    written_off: u64,
    _pinned: Pinned,
    _tags: Option<KeptTags>,
    _veth: VethPair,
}

impl<'scope> ServerRig<'scope> {
    pub(super) fn start(
        scope: &'scope Scope<'scope, '_>,
        traffic: &Traffic,
        serve: impl FnOnce(&ServerContext) -> std::result::Result<(), BoxError> + Send + 'scope,
    ) -> Result<Self> {
        check_fit(traffic, &Umem::builder().frames(1).build()?)?;
        let (veth, address) = make_host(traffic)?;
        // Where XDP cannot ask the driver for a stripped tag, a UDP socket would receive through the kernel.
        let device = veth.near().device()?;
        let tags = veth.near().namespace().run(|| device.keep_vlan_tags())?.ok();
        let cores = allowed_cores()?;
        let server_core = cores[cores.len() - 1];
        let near = veth.near().clone();
        let context = Arc::new(ServerContext::new(near.name(), address, server_core));
        let servers_context = Arc::clone(&context);
        let thread = scope.spawn(move || {
            pin_this_thread(server_core)?;
            near.namespace().run(|| serve(&servers_context))?
        });
        let mut server = ServerThread { context, thread: Some(thread) };
        let counters = server.await_ready()?;
        for fallback in counters.fallbacks() {
            if fallback.kind() == FallbackKind::FastPath {
                eprintln!("{fallback}");
            }
        }
        let napi = match veth.near().threaded_napi(server_core) {
            Ok(napi) => Some(napi),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                eprintln!("The generator's CPU time is counted too, since xskit {error}.");
                None
            }
            Err(error) => return Err(error),
        };
        let feeder = Feeder::open(veth.far(), traffic)?;
        let pinned = Pinned::to(cores[0])?;
        Ok(Self {
            napi,
            server,
            counters,
            feeder,
            written_off: 0,
            _pinned: pinned,
            _tags: tags,
            _veth: veth,
        })
    }

    fn cpu_time(&self) -> Result<Duration> {
        let Some(napi) = &self.napi else { return Ok(process_time()) };
        let kernel = napi.cpu_time()?;
        let generator = thread_time();
        Ok(process_time() - generator + kernel)
    }

    /// Sends until the server has read `goal` packets in all.
    fn feed_until(&mut self, goal: u64) -> Result<u64> {
        let mut last_read = self.counters.read().rx_packets;
        let mut last_progress = Instant::now();
        let mut last_write_off = last_progress;
        loop {
            let read = self.counters.read().rx_packets;
            if read >= goal {
                return Ok(read);
            }
            let sent = self.feeder.sent();
            // What was written off may have been read after all.
            self.written_off = self.written_off.min(sent.saturating_sub(read));
            let unread = sent.saturating_sub(read + self.written_off);
            let room = WINDOW.min(goal - read).saturating_sub(unread);
            if room > 0 {
                self.feeder.send(room)?;
            } else {
                thread::sleep(NAP);
            }
            if read > last_read {
                last_read = read;
                last_progress = Instant::now();
            } else if last_progress.max(last_write_off).elapsed() > WRITE_OFF {
                if !self.counters.has_unread_packets() {
                    self.written_off += unread;
                }
                last_write_off = Instant::now();
                self.server.check()?;
            }
            if last_progress.elapsed() > PATIENCE {
                let remedy =
                    "check that it takes the traffic's addresses and ports, and keeps no frames";
                return Err(stalled("the server receives nothing", remedy));
            }
        }
    }
}

impl Rig for ServerRig<'_> {
    fn sample(&mut self, packets: u64) -> Result<Sample> {
        let read_before = self.counters.read().rx_packets;
        let time_before = self.cpu_time();
        let read = self.feed_until(read_before + packets.max(FEWEST_PACKETS))?;
        // A server that has failed takes the kernel's thread with it, and its own error says more.
        self.server.check()?;
        let time = self.cpu_time()?.saturating_sub(time_before?);
        Ok(Sample { packets: read - read_before, time })
    }

    fn counts(&self) -> Counts {
        self.counters.read()
    }

    fn finish(&mut self) -> Result<()> {
        self.server.context.stop();
        self.server.join()
    }
}

/// A pair whose near end is the destination of the traffic's first packet, if that is untagged UDP to one host. Its
/// answers go to the Ethernet address that the packet came from, and the far end drops them at once.
fn make_host(traffic: &Traffic) -> Result<(VethPair, SocketAddr)> {
    let first = traffic.first();
    let parsed = udp::parse(&first).ok();
    let is_for_one_host = |to: udp::Endpoint| {
        let address = to.address.ip();
        let is_for_group = to.mac[0] & 1 == 1 || address.is_multicast();
        !is_for_group && !address.is_unspecified() && !address.is_loopback() && to.mac != [0; 6]
    };
    let veth = make_pair(traffic)?;
    let Some(parsed) = parsed.filter(|parsed| is_for_one_host(parsed.destination)) else {
        return Ok((veth, (Ipv4Addr::UNSPECIFIED, 0).into()));
    };
    let address = parsed.destination.address;
    let near = veth.near();
    near.set_mac(parsed.destination.mac)?;
    near.set_ipv6(address.is_ipv6())?;
    near.add_lone_address(address.ip())?;
    let gateway = if address.is_ipv6() { IPV6_GATEWAY.into() } else { IPV4_GATEWAY.into() };
    near.set_neighbour(gateway, parsed.source.mac)?;
    near.add_default_route(gateway)?;
    Ok((veth, address))
}

/// A sender on criterion's own thread, in whose system calls the kernel does all of its work.
pub(super) struct SenderRig<H> {
    sender: H,
    socket: Socket,
    batch: Batch,
    _veth: VethPair,
}

impl<H> SenderRig<H> {
    pub(super) fn new(bench: &Bench, sender: H) -> Result<Self> {
        let veth = make_pair(&bench.traffic)?;
        let near = veth.near();
        let builder = Port::builder(near.name(), Filter::none()).umem(bench.umem_for(Role::Sender));
        let socket = only_socket(near.namespace().run(|| builder.open())??);
        Ok(Self { sender, batch: socket.batch(bench.batch_size), socket, _veth: veth })
    }
}

impl<H: FnMut(&mut Batch, &mut Socket) -> Result<()>> Rig for SenderRig<H> {
    fn sample(&mut self, packets: u64) -> Result<Sample> {
        let sent = |counts: Counts| counts.tx_packets - counts.drops.tx_dropped;
        let calls = FEWEST_PACKETS.div_ceil(self.batch.capacity() as u64);
        let sent_before = sent(self.counts());
        let time_before = thread_time();
        let mut sample = Sample::default();
        while sample.packets < packets {
            for _ in 0..calls {
                (self.sender)(&mut self.batch, &mut self.socket)?;
            }
            let so_far = sent(self.counts()) - sent_before;
            if so_far == sample.packets {
                let remedy = "send some in each call, none of them longer than the traffic's";
                return Err(stalled("the sender sends no packet", remedy));
            }
            sample.packets = so_far;
        }
        sample.time = thread_time() - time_before;
        Ok(sample)
    }

    fn counts(&self) -> Counts {
        self.socket.info().counters().read()
    }
}
