//! Has criterion print how many packets a second your code handles on one core. Needs the `criterion-0_8`
//! feature, and [the manual](crate::manual::how_to::benchmarks) has the recipes.
//!
//! ```no_run
//! use xskit::packet::udp;
//! use xskit::testing::bench::{self, Bench};
//!
//! let mut criterion = bench::criterion();
//! Bench::in_memory().run(&mut criterion, "echo", |batch, socket| {
//!     batch.retain_mut(|packet| udp::reflect(packet).is_ok());
//!     socket.send_all(batch)
//! });
//! criterion.final_summary();
//! ```

// A `Rig` takes the samples that criterion asks for: `memory` has one, and `veth` has two. `server` is what
// a server on veth sees, and `measurement` is what criterion prints.

mod measurement;
mod memory;
mod server;
mod veth;

use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};
pub use measurement::CoreTime;
use memory::{MemoryRig, Role};
pub use server::ServerContext;
use veth::{SenderRig, ServerRig};

use super::{Namespace, Profile, Traffic};
use crate::diagnostics::Counts;
use crate::error::{Error, Result};
use crate::executor::Wait;
use crate::filter::Filter;
use crate::port::Port;
use crate::socket::Socket;
use crate::umem::{Batch, Umem, UmemBuilder};

const OPERATION: &str = "run a bench";

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A criterion that measures [`CoreTime`], with the settings of the command line.
pub fn criterion() -> Criterion<CoreTime> {
    Criterion::default().with_measurement(CoreTime).configure_from_args()
}

/// Where a bench runs, and on what traffic. One iteration is one packet.
///
/// Each `run` call gives the socket's final counts, with which you can assert that the code did its work. It
/// gives `None` if the command line leaves the bench out, or if the bench was skipped.
#[derive(Clone, Debug)]
#[must_use]
pub struct Bench {
    place: Place,
    traffic: Traffic,
    umem: UmemBuilder,
    batch_size: usize,
    wait: Wait,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Memory(Option<Profile>),
    Veth,
}

#[derive(Default)]
struct Sample {
    packets: u64,
    time: Duration,
}

trait Rig {
    /// Has the code handle at least `packets`.
    fn sample(&mut self, packets: u64) -> Result<Sample>;

    fn counts(&self) -> Counts;

    /// Ends the code, if it runs by itself.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Bench {
    /// On in-memory rings, with no privileges. Only your code and xskit's are timed, and the packets are in the
    /// cache.
    pub fn in_memory() -> Self {
        Self::at(Place::Memory(None))
    }

    /// Like [`in_memory`](Self::in_memory), behind the model of a NIC's driver in zero-copy mode.
    pub fn on_profile(profile: &Profile) -> Self {
        Self::at(Place::Memory(Some(*profile)))
    }

    /// On a private veth pair, with the CPU time that the kernel takes to receive and to send. It needs root,
    /// and without that says that it is skipped.
    pub fn on_veth() -> Self {
        Self::at(Place::Veth)
    }

    fn at(place: Place) -> Self {
        Self {
            place,
            traffic: Traffic::default(),
            umem: Umem::builder(),
            batch_size: 64,
            wait: Wait::default(),
        }
    }

    /// The packets that arrive. The default is one UDP packet of 64 bytes, over and over.
    pub fn traffic(mut self, traffic: &Traffic) -> Self {
        self.traffic = traffic.clone();
        self
    }

    /// The settings of the socket's UMEM.
    pub fn umem(mut self, umem: UmemBuilder) -> Self {
        self.umem = umem;
        self
    }

    /// The most packets in each batch. The default is 64, as for the executor.
    pub fn batch_size(mut self, packets: usize) -> Self {
        self.batch_size = packets.max(1);
        self
    }

    /// How the executor waits on veth. In memory nothing waits.
    pub fn wait(mut self, wait: Wait) -> Self {
        self.wait = wait;
        self
    }

    /// Measures a handler of [`Executor::run`](crate::executor::Executor::run), for each packet that it
    /// receives.
    ///
    /// # Panics
    ///
    /// If the handler or the rig fails, since criterion has no other way to end a bench.
    pub fn run(
        &self,
        criterion: &mut Criterion<CoreTime>,
        name: &str,
        handler: impl FnMut(&mut Batch, &mut Socket) -> Result<()> + Send,
    ) -> Option<Counts> {
        if let Place::Memory(profile) = &self.place {
            let start = || MemoryRig::new(self, profile.as_ref(), Role::Receiver, handler);
            return self.measure(criterion, name, start);
        }
        let handler = Mutex::new(Some(handler));
        self.run_server(criterion, name, |server| {
            let port = Port::builder(server.interface(), Filter::all());
            let port = port.umem(self.umem_for(Role::Receiver)).open()?;
            check_fit(&self.traffic, &port.sockets()[0].umem())?;
            server.ready(port.counters());
            let executor = server.executor().wait(self.wait).batch_size(self.batch_size);
            executor.run(port, |_| {
                let mut handler = handler.lock().unwrap_or_else(PoisonError::into_inner);
                handler.take().expect("one queue has one worker")
            })?;
            Ok(())
        })
    }

    /// Measures code that makes packets, for each packet that it sends. `sender` is called over and over with
    /// the same batch. Nothing arrives, and the traffic's first packet is the UMEM's template.
    ///
    /// # Panics
    ///
    /// As for [`run`](Self::run).
    pub fn run_sender(
        &self,
        criterion: &mut Criterion<CoreTime>,
        name: &str,
        sender: impl FnMut(&mut Batch, &mut Socket) -> Result<()>,
    ) -> Option<Counts> {
        if let Place::Memory(profile) = &self.place {
            let start = || MemoryRig::new(self, profile.as_ref(), Role::Sender, sender);
            return self.measure(criterion, name, start);
        }
        self.measure(criterion, name, || SenderRig::new(self, sender))
    }

    /// Measures a whole server [on veth](Self::on_veth), for each packet that it receives. All threads of the
    /// process count, and of this bench's settings only the traffic applies.
    ///
    /// `serve` runs on a thread and a core of its own, in the link's namespace. It opens its socket, calls
    /// [`ready`](ServerContext::ready), and serves until it is [stopped](ServerContext::stopped).
    ///
    /// # Panics
    ///
    /// As for [`run`](Self::run), or if the bench is not on veth.
    pub fn run_server(
        &self,
        criterion: &mut Criterion<CoreTime>,
        name: &str,
        serve: impl FnOnce(&ServerContext) -> std::result::Result<(), BoxError> + Send,
    ) -> Option<Counts> {
        assert!(matches!(self.place, Place::Veth), "a server needs a link; use `Bench::on_veth`");
        thread::scope(|scope| {
            self.measure(criterion, name, || ServerRig::start(scope, &self.traffic, serve))
        })
    }

    fn umem_for(&self, role: Role) -> UmemBuilder {
        match role {
            Role::Receiver => self.umem.clone(),
            Role::Sender => self.umem.clone().template(&self.traffic.first()),
        }
    }

    /// `start` is called only if criterion runs the bench.
    fn measure<R: Rig>(
        &self,
        criterion: &mut Criterion<CoreTime>,
        name: &str,
        start: impl FnOnce() -> Result<R>,
    ) -> Option<Counts> {
        let place = match self.place {
            Place::Memory(None) => "memory".to_owned(),
            Place::Memory(Some(profile)) => profile.to_string(),
            Place::Veth => "veth".to_owned(),
        };
        if let Place::Veth = self.place
            && let Err(error) = Namespace::new()
        {
            eprintln!("SKIPPED {place}/{name}: {error}");
            return None;
        }
        let fail = |error: Error| -> ! {
            match std::error::Error::source(&error) {
                Some(source) => panic!("{place}/{name}: {error}: {source}"),
                None => panic!("{place}/{name}: {error}"),
            }
        };
        let mut start = Some(start);
        let mut rig = None;
        let mut group = criterion.benchmark_group(&place);
        // Each sample has a cost of its own, which would bend the line through samples of growing size.
        group.throughput(Throughput::Elements(1)).sampling_mode(SamplingMode::Flat);
        group.bench_function(name, |bencher| {
            if let Some(start) = start.take() {
                rig = Some(start().unwrap_or_else(|error| fail(error)));
            }
            let rig = rig.as_mut().expect("it has been started");
            bencher.iter_custom(|packets| {
                let sample = rig.sample(packets).unwrap_or_else(|error| fail(error));
                sample.time.mul_f64(packets as f64 / sample.packets as f64)
            });
        });
        let mut rig = rig?;
        rig.finish().unwrap_or_else(|error| fail(error));
        let counts = rig.counts();
        if counts.rx_packets > 0 {
            // A forwarder that finds no route is fast too, and its rate alone would not show that.
            let percent = counts.tx_packets as f64 / counts.rx_packets as f64 * 100.0;
            eprintln!("{:24}sent:   {percent:.0} for each 100 received", "");
        }
        group.finish();
        Some(counts)
    }
}

fn check_fit(traffic: &Traffic, umem: &Umem) -> Result<()> {
    let room = umem.max_packet_len();
    if traffic.longest() <= room {
        return Ok(());
    }
    let reason =
        format!("a packet has {} bytes, and a frame has room for {room}", traffic.longest());
    Err(Error::invalid(OPERATION, reason, "use shorter packets"))
}
