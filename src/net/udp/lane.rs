//! One socket's share of an endpoint: a receiver and a sender on some of the queues.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::datagrams::Datagrams;
use super::inlet::Inlet;
use super::interface::MAX_BATCH;
use super::kernel::Kernel;
use super::outlet::Outlet;
use super::pace::Burst;
use super::planner::Planner;
use super::receiver::Receiver;
use super::sender::{Sender, Stall};
use super::settings::Settings;
use super::statistics::LaneCounts;
use super::waiters::Waiters;
use crate::error::Result;
use crate::lock::{Guard, Lock};
use crate::retry;
use crate::route::Reader;
use crate::socket::{Socket, close_together};
use crate::umem::Umem;

const INBOX: usize = 64;
/// How long a socket that closes waits for the driver to take its last packets.
const LINGER: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Lane {
    receiver: Lock<Receiver>,
    sender: Lock<Sender>,
    /// Those who wait to receive. They enter while they hold `receiver`.
    pub(super) readers: Arc<Waiters>,
    pub(super) writers: Waiters,
    pub(super) counters: Arc<LaneCounts>,
    burst: Arc<Burst>,
}

impl Lane {
    /// `home` is the UMEM of batches that have had no packet yet.
    pub(super) fn new(
        settings: &Settings,
        delay: Duration,
        home: &Umem,
        kernel: &Arc<Kernel>,
        stall: &Arc<Stall>,
    ) -> io::Result<Self> {
        let (readers, counters) = (Arc::new(Waiters::new()), Arc::<LaneCounts>::default());
        let burst = Arc::<Burst>::default();
        let (inbox, staging) = (Datagrams::new(home.batch(INBOX)), home.batch(MAX_BATCH as usize));
        let receiver = Receiver::new(
            settings.listener.clone(),
            inbox,
            (delay, burst.clone()),
            kernel.clone(),
            readers.clone(),
            counters.clone(),
        )?;
        let sender = Sender::new(
            settings.clone(),
            staging,
            (delay, burst.clone()),
            kernel.clone(),
            stall.clone(),
            counters.clone(),
        );
        Ok(Self {
            receiver: Lock::new(receiver),
            sender: Lock::new(sender),
            readers,
            writers: Waiters::new(),
            counters,
            burst,
        })
    }

    #[inline]
    pub(super) fn receiver(&self) -> Guard<'_, Receiver> {
        let Burst { goes_on, has_held_replies } = &*self.burst;
        if has_held_replies.load(Ordering::Relaxed) && !goes_on.load(Ordering::Relaxed) {
            // A failure is counted.
            let _ = self.sender().flush();
        }
        self.receiver.lock()
    }

    #[inline]
    pub(super) fn sender(&self) -> Guard<'_, Sender> {
        self.sender.lock()
    }

    pub(super) fn set_settings(&self, settings: &Settings) {
        self.receiver().sources.set_listener(settings.listener.clone());
        self.sender().settings = settings.clone();
    }

    /// Does what can fail of [`attach`](Self::attach).
    pub(super) fn prepare(&self) -> Result<()> {
        if self.sender().planner.is_none() {
            let (planner, routes) = (Planner::new()?, Reader::new()?);
            self.receiver().sources.routes = Some(routes);
            self.sender().planner = Some(planner);
        }
        Ok(())
    }

    /// Takes `sockets`, which are on the interface with this index.
    pub(super) fn attach(&self, sockets: Vec<Socket>, interface: u32, unfinished_checksums: bool) {
        let tallies = sockets.iter().map(|socket| Arc::clone(socket.info.tally()));
        self.counters.sockets.lock().extend(tallies);
        let (receiving, sending): (Vec<_>, Vec<_>) = sockets.into_iter().map(Socket::split).unzip();
        let inlets =
            receiving.into_iter().map(|it| Inlet::new(it, interface, unfinished_checksums));
        self.receiver().sources.change_inlets(|all| all.extend(inlets));
        let outlets = sending.into_iter().map(|it| Outlet::new(it, interface));
        self.sender().change_outlets(|all| all.extend(outlets));
    }

    /// Gives up its sockets on the interfaces for which `is_lost` holds, for the caller to [`close`]. What
    /// they have received can still be read.
    pub(super) fn detach(&self, is_lost: impl Fn(u32) -> bool) -> Vec<Inlet> {
        let remove =
            |all: &mut Vec<Outlet>| all.extract_if(.., |it| is_lost(it.interface)).collect();
        let outlets: Vec<_> = self.sender().change_outlets(remove);
        let deadline = Instant::now() + LINGER;
        outlets.into_iter().for_each(|outlet| outlet.close(deadline, &self.counters));
        self.receiver().take_inlets(is_lost)
    }
}

/// That takes a while, so it must not fall to a thread that has just waited on the sockets, and could
/// be reading the kernel's.
pub(super) fn close(inlets: Vec<Inlet>) {
    let sockets: Vec<_> = inlets.iter().map(|inlet| Arc::clone(&inlet.socket.info)).collect();
    close_together(inlets);
    retry::until(
        LINGER,
        || sockets.iter().all(|it| Arc::strong_count(it) == 1),
        |&is_last| is_last,
    );
    close_together(sockets);
}
