//! Running a trial, and telling the device's loss from the tester's own.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use xskit::executor::{Executor, Handle, Wait};
use xskit::{Counters, Program};

use super::args::BenchArgs;
use super::path::{TestPath, is_veth};
use super::ports::{Cores, Ports};
use super::readings::{CpuReading, InterfaceDrops};
use super::tally::{SeenNumbers, Tally, TrialPlan};
use super::trial::{Load, Trial};
use super::workers::{SendOrder, SendReport, SendSettings, Workers};
use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::interrupt::Interrupt;
use crate::support::limit::{Pacer, PacketCounter, Rate};

/// How often a trial looks at its workers.
const POLL: Duration = Duration::from_millis(5);
/// How long the senders, or the tester's own rings, may be stuck.
const PATIENCE: Duration = Duration::from_secs(5);
/// A trial that has all its packets listens for repeats of them for half its timeout, up to this.
const LONGEST_WAIT_FOR_REPEATS: Duration = Duration::from_secs(1);
/// How many polls pass between two checks that the interfaces are up.
const POLLS_PER_LINK_CHECK: u64 = 50;

pub struct Tester<'a> {
    path: &'a TestPath,
    interrupt: &'a Interrupt,
    workers: &'a Workers,
    have_workers_ended: &'a dyn Fn() -> bool,
    executors: [Handle; 2],
    orders: Vec<mpsc::Sender<SendOrder>>,
    program: Arc<Program>,
    sending: Counters,
    receiving: Counters,
    /// The number of the last trial. It wraps.
    trial: u8,
    /// The highest latency of the earlier trials.
    slowest_packet: Duration,
}

/// The tester's own counters so far.
struct OwnCounts {
    /// The packets that the XDP program has found to be the tester's.
    arrived: u64,
    read: u64,
    /// Those of `arrived` that are known to have found no room in a socket.
    socket_drops: u64,
    /// Any packets that the NIC dropped before the program saw them.
    nic_drops: u64,
    refused_by_kicks: u64,
    refused_by_interface: u64,
}

/// Starts the workers on `ports`, and has `work` run trials on them.
pub fn with_tester<F: Framed, T>(
    args: &BenchArgs,
    path: &TestPath,
    ports: Ports<F>,
    interrupt: &Interrupt,
    work: impl FnOnce(&mut Tester<'_>) -> Result<T>,
) -> Result<T> {
    let Ports { senders, receivers, program, run, traffic, cores, promiscuous: _kept } = ports;
    let settings = SendSettings {
        traffic: &traffic,
        batch_size: args.batch.into(),
        has_own_frames: !path.is_echo(),
    };
    let sending = senders.iter().map(|socket| socket.info().counters()).collect();
    let receiving = receivers.iter().map(|socket| socket.info().counters()).collect();
    let receiver_threads = cores.receiving.len().min(receivers.len());
    let (workers, orders) = Workers::new(run, senders.len(), &receivers);

    let send_executor = Executor::new().wait(Wait::Adaptive).cores(cores.sending.clone());
    let receive_executor = Executor::new().wait(way_to_wait(args, &cores));
    let receive_executor = receive_executor.cores(cores.receiving.clone()).batch_size(256);
    let executors = [send_executor.handle(), receive_executor.handle()];
    thread::scope(|scope| {
        let send_thread = scope.spawn(|| {
            let _inside = path.tx.enter()?;
            workers.send(send_executor, senders, &settings)
        });
        let receive_thread = scope.spawn(|| {
            let _inside = path.rx().enter()?;
            workers.receive(receive_executor, receivers)
        });
        let have_workers_ended = || send_thread.is_finished() || receive_thread.is_finished();
        let mut tester = Tester {
            path,
            interrupt,
            workers: &workers,
            have_workers_ended: &have_workers_ended,
            executors,
            orders,
            program,
            sending,
            receiving,
            trial: 0,
            slowest_packet: Duration::ZERO,
        };
        let result = tester.await_workers(receiver_threads).and_then(|()| work(&mut tester));
        drop(tester);
        // A worker's own error says more than that it has ended.
        for thread in [send_thread, receive_thread] {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        result
    })
}

fn way_to_wait(args: &BenchArgs, cores: &Cores) -> Wait {
    if args.pps.is_none() && !args.searches() {
        // At full speed the packets wait in queues anyway, and the rate is what counts.
        Wait::Coalesce
    } else if cores.are_shared() {
        // A receiver that spins would hold up the sender on its core.
        Wait::Sleep
    } else {
        Wait::Adaptive
    }
}

impl Tester<'_> {
    fn await_workers(&self, receiver_threads: usize) -> Result<()> {
        while !self.workers.have_senders_started()
            || self.workers.started_receivers.load(Relaxed) < receiver_threads
        {
            self.check_workers()?;
            thread::sleep(POLL);
        }
        Ok(())
    }

    fn check_workers(&self) -> Result<()> {
        if (self.have_workers_ended)() {
            return Err("a worker has ended early; please report this bug".into());
        }
        Ok(())
    }

    /// Sends `load`, and waits for the packets until none has come for `timeout`, and for twice as long as the
    /// slowest packet so far took. Ctrl-C ends the sending.
    /// `show` is given the packets sent and received so far, now and then.
    pub fn run(
        &mut self,
        load: Load,
        timeout: Duration,
        show: &mut dyn FnMut(u64, u64),
    ) -> Result<Trial> {
        let start = Instant::now();
        self.trial = self.trial.wrapping_add(1);
        let before = self.own_counts()?;
        let seen = self.orders.iter().map(|_| SeenNumbers::new()).collect();
        let now = self.workers.clock.now();
        let plan = Arc::new(TrialPlan::new(self.trial, seen, now, load.duration));
        for mut tally in self.workers.tallies() {
            *tally = Some(Tally::new(Arc::clone(&plan)));
        }

        let cpu_before = CpuReading::now()?;
        let (handed_over, slowest) = self.send(load, show)?;
        let cpu = CpuReading::now()?;
        let after = self.await_stragglers(handed_over, &before, timeout)?;

        let mut total = Tally::new(plan);
        for mut tally in self.workers.tallies() {
            total.add(&tally.take().expect("each socket was given one"));
        }
        self.slowest_packet = self.slowest_packet.max(total.highest_latency());
        self.path.check_up()?;
        let missing = handed_over.saturating_sub(total.received);
        let refused = after.refused_since(&before).min(missing);
        let tester_dropped = after.dropped_since(&before).min(missing - refused);
        Ok(Trial {
            load,
            sent: handed_over - refused,
            received: total.received,
            lost: missing - refused - tester_dropped,
            duplicated: total.duplicated,
            reordered: total.reordered,
            damaged: total.damaged,
            tester_dropped,
            refused,
            latency: total.latency(),
            queue_growth: total.queue_growth(),
            send_time: slowest.time,
            held_back: slowest.held_back,
            is_on_veth: is_veth(&self.path.tx),
            receive_time: total.span(),
            whole_time: start.elapsed(),
            busy_cores: cpu.busy_cores_since(&cpu_before),
            tester_cores: cpu.process_cores_since(&cpu_before),
        })
    }

    /// Gives how many packets the senders handed to their interface, and the report of the slowest.
    fn send(&self, load: Load, show: &mut dyn FnMut(u64, u64)) -> Result<(u64, SendReport)> {
        let (done, reports) = mpsc::channel();
        let counters = self.give_orders(load, &done);
        let handed_over = || counters.iter().map(|counter| counter.packets()).sum::<u64>();
        let gap = load.pps.map_or(0.0, |pps| counters.len() as f64 / pps);
        let mut patience =
            Duration::try_from_secs_f64(gap).unwrap_or(Duration::MAX).saturating_add(PATIENCE);
        let mut stuck_for = Duration::ZERO;
        let mut last_progress = (0, 0);
        let mut polls = 0;
        let mut reported = Vec::new();
        while reported.len() < counters.len() {
            if let Ok(report) = reports.recv_timeout(POLL) {
                reported.push(report);
                continue;
            }
            self.check_workers()?;
            polls += 1;
            if polls % POLLS_PER_LINK_CHECK == 0 {
                self.path.check_up()?;
            }
            let received = self.received();
            let sent = handed_over();
            show(sent, received);
            if self.interrupt.is_set() {
                self.workers.is_cut_short.store(true, Relaxed);
                patience = PATIENCE;
            }
            stuck_for =
                if (sent, received) == last_progress { stuck_for + POLL } else { Duration::ZERO };
            last_progress = (sent, received);
            if stuck_for > patience {
                let name = self.path.tx.device.name();
                return Err(format!("{name} has stopped sending; check its link").into());
            }
        }
        let slowest = reported.into_iter().max_by_key(|report| report.time);
        Ok((handed_over(), slowest.unwrap_or_default()))
    }

    /// Shares `load` out among the senders, and gives the counter of each.
    fn give_orders(&self, load: Load, done: &mpsc::Sender<SendReport>) -> Vec<Arc<PacketCounter>> {
        let senders = self.orders.len() as u64;
        let mut count = load.count.unwrap_or(u64::MAX);
        if let (Some(pps), Some(duration)) = (load.pps, load.duration) {
            count = count.min((pps * duration.as_secs_f64()).ceil() as u64);
        }
        // A sender with no packet would only lower the rate.
        let senders = senders.min(count).max(1);
        let mut counters = Vec::new();
        for (sender, orders) in (0..senders).zip(&self.orders) {
            let share = count / senders + u64::from(sender < count % senders);
            let counter = Arc::new(PacketCounter::new(Some(share)));
            let pps = load.pps.map(|pps| Rate::nearest(pps * (share as f64 / count as f64)));
            counters.push(Arc::clone(&counter));
            let order = SendOrder {
                trial: self.trial,
                pacer: pps.map(|pps| Pacer::even(pps, load.catch_up.peak_factor())),
                duration: load.duration,
                counter,
                done: done.clone(),
            };
            // If the sender has ended, `check_workers` finds that out.
            let _ = orders.send(order);
        }
        counters
    }

    /// Waits for the packets that are still on their way, and gives the counters after the last.
    ///
    /// Time is counted in polls, so that a stall of this machine does not use the timeout up.
    fn await_stragglers(
        &self,
        handed_over: u64,
        before: &OwnCounts,
        timeout: Duration,
    ) -> Result<OwnCounts> {
        let mut waited = Duration::ZERO;
        // Since the last new packet, and since the last of any kind.
        let mut without_news = Duration::ZERO;
        let mut silence = Duration::ZERO;
        let mut last = self.own_counts()?;
        let mut last_received = self.received();
        loop {
            thread::sleep(POLL);
            self.check_workers()?;
            let counts = self.own_counts()?;
            let received = self.received();
            waited += POLL;
            without_news =
                if received > last_received { Duration::ZERO } else { without_news + POLL };
            silence = if counts.arrived > last.arrived { Duration::ZERO } else { silence + POLL };

            // They came before the last poll, and a receiver has yet to read them.
            let has_unread = last.arrived > counts.read + counts.socket_drops;
            let own_drops =
                counts.refused_since(before) + counts.socket_drops - before.socket_drops;
            let has_all = received + own_drops >= handed_over;
            let is_quiet = if has_all || self.interrupt.is_set() {
                silence >= (timeout / 2).min(LONGEST_WAIT_FOR_REPEATS)
            } else {
                silence >= timeout && waited >= 2 * self.highest_latency()
            };
            // A loop in the network would repeat the packets for ever.
            let is_overdue =
                without_news >= timeout.saturating_add(PATIENCE + 2 * self.slowest_packet);
            let is_given_up = self.interrupt.is_set() && waited >= PATIENCE;
            if (is_quiet && !has_unread) || is_overdue || is_given_up {
                return Ok(counts);
            }
            last = counts;
            last_received = received;
        }
    }

    fn received(&self) -> u64 {
        self.workers.tallies().map(|tally| tally.as_ref().map_or(0, |tally| tally.received)).sum()
    }

    /// Of all trials so far.
    fn highest_latency(&self) -> Duration {
        let mut highest = self.slowest_packet;
        for tally in self.workers.tallies() {
            highest = highest.max(tally.as_ref().map_or(Duration::ZERO, Tally::highest_latency));
        }
        highest
    }

    fn own_counts(&self) -> Result<OwnCounts> {
        let statistics = self.program.statistics()?;
        let receiving = self.receiving.read();
        let drops = receiving.drops;
        // A veth has no NIC, and counts the sockets' drops a second time.
        let rx = self.path.rx();
        let nic_drops = if is_veth(rx) { 0 } else { InterfaceDrops::read(rx)?.rx };
        Ok(OwnCounts {
            arrived: statistics.socket,
            read: receiving.rx_packets,
            socket_drops: drops.rx_dropped + drops.rx_ring_full + statistics.unclaimed,
            nic_drops,
            refused_by_kicks: self.sending.read().drops.tx_dropped,
            refused_by_interface: InterfaceDrops::read(&self.path.tx)?.tx,
        })
    }
}

impl OwnCounts {
    /// A kick reports a refusal. But the kernel also sends while a receiver waits on the same socket, and then
    /// only the interface counts it.
    fn refused_since(&self, before: &Self) -> u64 {
        let by_interface = self.refused_by_interface.saturating_sub(before.refused_by_interface);
        (self.refused_by_kicks - before.refused_by_kicks).max(by_interface)
    }

    /// What reached the receiving interface, and was never read.
    fn dropped_since(&self, before: &Self) -> u64 {
        let unread = (self.arrived - before.arrived).saturating_sub(self.read - before.read);
        unread + self.nic_drops.saturating_sub(before.nic_drops)
    }
}

/// The threads must end before their scope can, also after a panic.
impl Drop for Tester<'_> {
    fn drop(&mut self) {
        self.workers.is_cut_short.store(true, Relaxed);
        self.orders.clear();
        for executor in &self.executors {
            executor.stop();
        }
    }
}
