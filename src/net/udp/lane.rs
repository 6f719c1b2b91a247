//! One socket's share of an endpoint: a receiver and a sender on some of the queues.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::counters::LaneCounts;
use super::datagrams::Datagrams;
use super::interface::MAX_BATCH;
use super::kernel::Kernel;
use super::pace::Burst;
use super::planner::SendPlanner;
use super::receiver::Receiver;
use super::rx_half::RxHalf;
use super::sender::{Sender, TxStall};
use super::settings::Settings;
use super::tx_half::TxHalf;
use super::waiters::Waiters;
use crate::error::Result;
use crate::host::route::RouteReader;
use crate::lock::{Guard, Lock};
use crate::retry;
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
        stall: &Arc<TxStall>,
    ) -> io::Result<Self> {
        let readers = Arc::new(Waiters::new());
        let counters = Arc::<LaneCounts>::default();
        let burst = Arc::<Burst>::default();
        let inbox = Datagrams::new(home.batch(INBOX));
        let staging = home.batch(MAX_BATCH as usize);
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
            let planner = SendPlanner::new()?;
            let routes = RouteReader::new()?;
            self.receiver().sources.routes = Some(routes);
            self.sender().planner = Some(planner);
        }
        Ok(())
    }

    /// Takes `sockets`, which are on the interface with this index.
    pub(super) fn attach(&self, sockets: Vec<Socket>, interface: u32, unfinished_checksums: bool) {
        let tallies = sockets.iter().map(|socket| Arc::clone(socket.info.own_counters()));
        self.counters.sockets.lock().extend(tallies);
        let (receiving, sending): (Vec<_>, Vec<_>) = sockets.into_iter().map(Socket::split).unzip();
        let rx_halves = receiving
            .into_iter()
            .map(|socket| RxHalf::new(socket, interface, unfinished_checksums));
        self.receiver().sources.change_rx_halves(|all| all.extend(rx_halves));
        let tx_halves = sending.into_iter().map(|socket| TxHalf::new(socket, interface));
        self.sender().change_tx_halves(|all| all.extend(tx_halves));
    }

    /// Gives up its sockets on the interfaces for which `is_lost` holds, for the caller to [`close`]. What
    /// they have received can still be read.
    pub(super) fn detach(&self, is_lost: impl Fn(u32) -> bool) -> Vec<RxHalf> {
        let remove =
            |all: &mut Vec<TxHalf>| all.extract_if(.., |half| is_lost(half.interface)).collect();
        let tx_halves: Vec<_> = self.sender().change_tx_halves(remove);
        let deadline = Instant::now() + LINGER;
        for tx_half in tx_halves.into_iter() {
            tx_half.close(deadline, &self.counters);
        }
        self.receiver().take_rx_halves(is_lost)
    }
}

/// That takes a while, so it must not fall to a thread that has just waited on the sockets, and could
/// be reading the kernel's.
pub(super) fn close(rx_halves: Vec<RxHalf>) {
    let sockets: Vec<_> =
        rx_halves.iter().map(|rx_half| Arc::clone(&rx_half.socket.info)).collect();
    close_together(rx_halves);
    retry::until(
        LINGER,
        || sockets.iter().all(|socket| Arc::strong_count(socket) == 1),
        |&is_last| is_last,
    );
    close_together(sockets);
}
