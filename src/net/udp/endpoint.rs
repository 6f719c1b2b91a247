//! What the sockets of one address share: the kernel sockets, their settings, and the fast paths.

use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;
use std::{io, mem};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::config::UdpConfig;
use super::counters::EndpointCounts;
use super::interface::{Interface, MAX_BATCH, OPERATION, Slot};
use super::kernel::Kernel;
use super::lane::{self, Lane};
use super::path::{self, Opened, Path};
use super::sender::TxStall;
use super::settings::Settings;
use super::state::{Clearance, Phase, State};
use crate::diagnostics::trace;
use crate::error::{Error, ErrorKind, Result};
use crate::host::policy::{Cleared, Policy, PolicyMonitor};
use crate::ipc::dump;
use crate::ipc::take_over::OldProcess;
use crate::lock::{Guard, Lock};
use crate::port::Mode;
use crate::program::XdpLinks;
use crate::queue::SocketInfo;
use crate::umem::Umem;
use crate::want::{Fallback, Want};

/// One bound address. With `bind_each_queue`, several sockets share it.
#[derive(Debug)]
pub(super) struct LocalEndpoint {
    /// One for each socket. First, so that the slots are freed only once their sockets have closed.
    pub(super) lanes: Vec<Lane>,
    /// Held for the whole of a change, so that two of them cannot undo each other.
    state: Lock<State>,
    /// Held while the queues are let go, so that receiving does not end before their rings are emptied.
    pub(super) leaving: Lock<()>,
    /// Reads the host's policy. `None` if the socket is never to have a fast path.
    pub(super) monitor: Option<Lock<PolicyMonitor>>,
    pub(super) kernel: Arc<Kernel>,
    pub(super) config: UdpConfig,
    /// A UMEM whose frames are never touched, with enough of them for the largest batch. New batches
    /// belong to it, and it tells of a fork.
    pub(super) home: Umem,
    /// Set while the next use of a lane must first read the settings again, or finish a take-over.
    is_behind: AtomicBool,
    /// Whether anyone else has ever had the descriptor.
    was_lent: AtomicBool,
    /// Has the watcher's thread call [`maintain`](Self::maintain).
    pub(super) news: Arc<EventFd>,
    pub(super) stall: Arc<TxStall>,
    pub(super) counts: Arc<EndpointCounts>,
}

impl LocalEndpoint {
    /// With `each_queue` it has a lane for each queue, and otherwise one. `old` is the process to take over
    /// from, with the links of its programs.
    pub(super) fn new(
        kernel: Kernel,
        config: UdpConfig,
        each_queue: bool,
        old: Option<(OldProcess, XdpLinks)>,
    ) -> io::Result<Self> {
        let (old, inherited) = old.unzip();
        let inherited = inherited.unwrap_or_default();
        let takes_over = old.is_some();
        let settings = Settings::new(kernel.first().local_addr()?, kernel.last_port());
        let settings = settings.read(kernel.first(), None)?;
        let monitor = start_monitor(&kernel, &config, &settings)?;
        let kept = old.as_ref().map_or(Ok(Vec::new()), OldProcess::release)?;
        let mut opened = Vec::new();
        let mut lanes = 1;
        for name in config.fast_interfaces() {
            let device = path::find(name);
            let result = match (&old, &device) {
                (Some(old), Ok(device)) if kept.contains(&device.index()) => {
                    let reason = format!("process {} has other sockets there", old.process());
                    let error =
                        Error::new(ErrorKind::Busy, OPERATION, reason, "take those over too");
                    Err(error.on(device.name()))
                }
                _ => match path::open(name, &config, &inherited) {
                    Err(error) if !config.tolerates(&error, takes_over) => {
                        return Err(error.into());
                    }
                    result => result,
                },
            };
            let all = || device.map_or(1, |device| device.rx_queues() as usize);
            let expected = || config.port.queues.as_ref().map_or_else(all, Vec::len);
            lanes = result.as_ref().map_or_else(|_| expected(), |it| it.sockets.len()).max(lanes);
            opened.push(result);
        }
        let lanes = if each_queue { lanes } else { 1 };
        let event = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let kernel = Arc::new(kernel);
        let stall = Arc::new(TxStall {
            is_set: false.into(),
            is_unattended: false.into(),
            event: event()?,
        });
        let home = Umem::builder().frames(MAX_BATCH).build()?;
        let paths = config
            .fast_interfaces()
            .iter()
            .map(|name| Path::new(name, inherited.clone()))
            .collect();
        let phase = old.map_or(Phase::Serving, Phase::TakingOver);
        let endpoint = Self {
            lanes: (0..lanes)
                .map(|_| Lane::new(&settings, config.delay, &home, &kernel, &stall))
                .collect::<io::Result<_>>()?,
            state: Lock::new(State {
                settings,
                paths,
                is_open: vec![true; lanes],
                phase,
                clearance: Clearance::default(),
            }),
            leaving: Lock::default(),
            monitor: monitor.map(Lock::new),
            kernel,
            config,
            home,
            is_behind: takes_over.into(),
            was_lent: takes_over.into(),
            news: Arc::new(event()?),
            stall,
            counts: Arc::default(),
        };
        for (at, opened) in opened.into_iter().enumerate() {
            let has_failed = opened.is_err();
            match endpoint.attach(at, opened) {
                Err(error) if !has_failed && !endpoint.config.only_prefers_fast_path() => {
                    return Err(error.into());
                }
                _ => {}
            }
        }
        endpoint.publish();
        Ok(endpoint)
    }

    /// A forked child has only the forking thread, so a lock that another held never opens there.
    pub(super) fn is_inherited(&self) -> bool {
        self.home.region.is_inherited()
    }

    pub(super) fn state(&self) -> Guard<'_, State> {
        self.state.lock()
    }

    /// Puts the path with this number to use, or notes why not.
    fn attach(&self, path: usize, opened: Result<Opened>) -> Result<()> {
        let opened = opened.and_then(|opened| self.read_policy_of(&opened).map(|()| opened));
        let mut state = self.state();
        if !state.wants_queues() {
            // Closing takes a while.
            drop(state);
            return Ok(());
        }
        let registered =
            opened.and_then(|opened| self.register(&mut state, path, &opened).map(|()| opened));
        let Opened { sockets, slot, leaves_checksums, instead } =
            registered.inspect_err(|error| state.paths[path].fail(error))?;
        let steering = &slot.interface.steering;
        let mut shares = Vec::new();
        steering.routes.lock().subscribe(&self.news);
        shares.resize_with(self.lanes.len(), Vec::new);
        sockets
            .into_iter()
            .zip((0..self.lanes.len()).cycle())
            .for_each(|(it, at)| shares[at].push(it));
        let unfinished = self.config.unfinished_checksums.unwrap_or(leaves_checksums);
        for (at, share) in shares.into_iter().enumerate().filter(|&(at, _)| state.is_open[at]) {
            self.lanes[at].attach(share, steering.index, unfinished);
        }
        state.paths[path].begin(slot, instead);
        // The TTL may only now be known.
        self.is_behind.fetch_or(self.was_lent.load(Ordering::Relaxed), Ordering::Relaxed);
        Ok(())
    }

    /// Comes before the interface is put to use, so that no datagram passes unchecked.
    fn read_policy_of(&self, opened: &Opened) -> Result<()> {
        let Some(monitor) = &self.monitor else { return Ok(()) };
        let mut monitor = monitor.lock();
        let failed = |error| Error::io(OPERATION, &error);
        monitor.add_interface(opened.slot.interface.steering.index).map_err(failed)?;
        self.set_policy(monitor.policy());
        Ok(())
    }

    fn set_policy(&self, policy: Policy) {
        let mut state = self.state();
        state.clearance.set_policy(policy);
        let settings = state.settings.clone();
        self.set_settings(&mut state, settings);
    }

    /// Has the fast path follow the host's policy, if that has changed.
    pub(super) fn follow_policy(&self) {
        let is_in_use = self.state().interfaces().next().is_some();
        let Some(monitor) = self.monitor.as_ref().filter(|_| is_in_use) else { return };
        let mut monitor = monitor.lock();
        self.unattended(|| {
            if monitor.refresh() {
                self.set_policy(monitor.policy());
            }
        });
    }

    /// Has the watcher's thread do `work`, during which it cannot send the replies that are held back.
    fn unattended(&self, work: impl FnOnce()) {
        self.stall.is_unattended.store(true, Ordering::Relaxed);
        for lane in &self.lanes {
            let _ = lane.sender().flush();
        }
        work();
        self.stall.is_unattended.store(false, Ordering::Relaxed);
    }

    /// Does what can fail of [`attach`](Self::attach).
    fn register(&self, state: &mut State, path: usize, opened: &Opened) -> Result<()> {
        let path = &mut state.paths[path];
        let index = opened.slot.interface.steering.index;
        let sockets: Vec<_> =
            opened.sockets.iter().map(|socket| Arc::clone(&socket.info)).collect();
        path.sockets = sockets.iter().map(Arc::downgrade).collect();
        self.lanes.iter().try_for_each(Lane::prepare)?;
        if self.config.is_dumpable && path.dump.as_ref().is_none_or(|&(known, _)| known != index) {
            path.dump = Some((index, dump::Offer::new(&path.name, index)?));
        }
        for (_, dump) in path.dump.iter() {
            for socket in sockets.iter() {
                dump.add(socket);
            }
        }
        opened.slot.steer(state.settings.listener.clone())?;
        if matches!(state.phase, Phase::Serving) { opened.slot.register(&sockets) } else { Ok(()) }
    }

    /// For a socket that is dropped.
    pub(super) fn close(&self, lane: usize) {
        if !self.is_inherited() {
            self.state().is_open[lane] = false;
            lane::close(self.lanes[lane].detach(|_| true));
            self.lanes[lane].receiver().discard_inbox();
        }
    }

    /// The first kernel socket, for a user who may change it.
    pub(super) fn lend(&self) -> &UdpSocket {
        self.was_lent.store(true, Ordering::Relaxed);
        self.is_behind.store(true, Ordering::Relaxed);
        self.kernel.first()
    }

    /// Comes before each use of a lane.
    #[inline]
    pub(super) fn catch_up(&self) -> io::Result<()> {
        self.home.region.check_process()?;
        if self.is_behind.load(Ordering::Relaxed) { self.do_what_is_due() } else { Ok(()) }
    }

    #[cold]
    fn do_what_is_due(&self) -> io::Result<()> {
        let mut state = self.state();
        match mem::replace(&mut state.phase, Phase::Serving) {
            Phase::TakingOver(old) => {
                for path in 0..state.paths.len() {
                    let sockets = state.paths[path].sockets();
                    let failure =
                        state.paths[path].slot.as_ref().and_then(|it| it.register(&sockets).err());
                    failure.inspect(|error| state.paths[path].fail(error));
                }
                let process = old.process();
                let address = state.settings.listener.local;
                old.commit();
                self.tell(
                    "took_over",
                    format_args!("it has taken over {address} from process {process}"),
                );
            }
            phase => state.phase = phase,
        }
        drop(state);
        self.change(|_, _| Ok(()))
    }

    pub(super) fn tell(&self, event: &'static str, message: std::fmt::Arguments<'_>) {
        trace::info(event, &self.config.interfaces[0], message);
    }

    /// Runs `change` on each kernel socket, and has the fast path follow. It is to note in the
    /// settings what the kernel cannot tell afterwards.
    #[cold]
    pub(super) fn change(
        &self,
        mut change: impl FnMut(&UdpSocket, &mut Settings) -> io::Result<()>,
    ) -> io::Result<()> {
        self.home.region.check_process()?;
        let mut state = self.state();
        let mut new = state.settings.clone();
        let result = self.kernel.sockets.iter().try_for_each(|socket| change(socket, &mut new));
        self.is_behind.store(matches!(state.phase, Phase::TakingOver(_)), Ordering::Relaxed);
        let any = state.interfaces().next().filter(|_| self.was_lent.load(Ordering::Relaxed));
        let default_ttl =
            any.map(|interface| interface.steering.routes.lock().tables().host.default_ttl);
        let new = new.read(self.kernel.first(), default_ttl)?;
        self.set_settings(&mut state, new);
        result
    }

    /// Checks `new` against the host's policy, and gives it to the lanes and the filters.
    fn set_settings(&self, state: &mut State, mut new: Settings) {
        state.clearance.apply(&mut new, self.config.bypasses_firewall);
        if new == state.settings {
            return;
        }
        for lane in &self.lanes {
            lane.set_settings(&new);
        }
        let old = mem::replace(&mut state.settings, new).listener;
        let new = &state.settings.listener;
        if *new == old {
            return;
        }
        // A client may connect again for each query, so that is left to the watcher's thread, which
        // also keeps trying after a failure.
        let can_wait = old.peer.is_some() && new.cleared == old.cleared;
        for slot in state.paths.iter().filter_map(|path| path.slot.as_ref()) {
            slot.assign(new.clone());
            if can_wait || slot.interface.steering.update(true).is_err() {
                let _ = self.news.write(1);
            }
        }
    }

    /// Follows the host and the kernel socket, lets go of interfaces that are gone, and takes those
    /// that have become free. It must run in the sockets' network namespace.
    pub(super) fn maintain(&self) {
        self.follow_policy();
        // A failure, such as a lack of descriptors, is tried again at the next call.
        let _ = self.change(|_, _| Ok(()));
        for path in 0..self.config.fast_interfaces().len() {
            let mut state = self.state();
            // Leaving libxdp's chain takes this thread's capabilities.
            if matches!(state.phase, Phase::Replaced) {
                state.paths[path].forget_program();
            }
            let Path { slot, next_try, .. } = &state.paths[path];
            let interface = slot.as_ref().map(|slot| Arc::clone(&slot.interface));
            let is_due = state.wants_queues() && next_try.is_some_and(|at| at <= Instant::now());
            drop(state);
            match interface {
                Some(interface) if interface.is_gone() => self.lose(path),
                Some(interface) => interface.follow_host(),
                None if is_due => self.try_again(path),
                None => {}
            }
        }
        self.publish();
    }

    /// Brings the counters up to date, and tells a subscriber of the fallbacks that have changed.
    pub(super) fn publish(&self) {
        let state = self.state();
        let now = state.fallbacks();
        let mut before = self.counts.fallbacks.lock();
        if state.wants_queues() {
            // An interface has told of its own as it opened.
            let of_socket = |all: &[Fallback]| -> Vec<_> {
                all.iter().filter(|it| is_of_socket(it)).cloned().collect()
            };
            trace::fallbacks(&self.config.interfaces[0], &of_socket(&before), &of_socket(&now));
        }
        *before = now;
        if Arc::strong_count(&self.counts) > 1 {
            self.counts.kernel_drops.fetch_max(self.kernel.drops().unwrap_or(0), Ordering::Relaxed);
        }
    }

    fn try_again(&self, path: usize) {
        let name = &self.config.interfaces[path];
        let inherited = self.state().paths[path].links();
        let config = &self.config;
        self.unattended(|| {
            let may_be_free = |device| Interface::may_be_free(&device, config, &inherited);
            if path::find(name).is_ok_and(may_be_free) {
                let _ = self.attach(path, path::open(name, config, &inherited));
            }
        });
    }

    /// For a path whose interface is gone.
    fn lose(&self, path: usize) {
        let mut state = self.state();
        let tries_again = self.config.only_prefers_fast_path();
        let path = &mut state.paths[path];
        let reason = format!("{} was deleted, or moved to another network namespace", path.name);
        let (Some(slot), sockets) = (path.give_up(&reason), path.sockets()) else { return };
        path.forget_program();
        if tries_again {
            path.try_soon();
        }
        let is_dead = state.paths.iter().all(|path| path.slot.is_none() && path.next_try.is_none());
        drop(state);
        for lane in self.lanes.iter() {
            lane.receiver().sources.is_dead = is_dead;
        }
        self.leave(slot, sockets);
    }

    /// Closes the `sockets` of `slot`, and loses none of their datagrams. Later ones go to the kernel.
    pub(super) fn leave(&self, slot: Slot, sockets: Vec<Arc<SocketInfo>>) {
        slot.close(sockets);
        let index = slot.interface.steering.index;
        lane::close(self.lanes.iter().flat_map(|lane| lane.detach(|it| it == index)).collect());
    }

    /// Whether its watcher may have to open an interface, which takes capabilities.
    pub(super) fn may_open_later(&self) -> bool {
        self.config.only_prefers_fast_path()
            || self.config.is_replaceable
            || self.state().paths.iter().any(|path| path.next_try.is_some())
    }

    /// Whether this thread may use the programs' maps.
    pub(super) fn can_change_filters(&self) -> bool {
        self.state().interfaces().filter_map(|it| it.program()).all(|it| it.statistics().is_ok())
    }

    pub(super) fn mode(&self) -> Mode {
        if self.is_inherited() {
            return Mode::Kernel;
        }
        let state = self.state();
        let is_cleared = state.settings.listener.cleared != Cleared::Nothing;
        let slowest = state.interfaces().map(|interface| interface.mode).min();
        slowest.filter(|_| is_cleared).unwrap_or(Mode::Kernel)
    }

    pub(super) fn fallbacks(&self) -> Vec<Fallback> {
        if self.is_inherited() {
            return Vec::new();
        }
        if self.is_behind.load(Ordering::Relaxed) {
            let _ = self.change(|_, _| Ok(()));
        }
        self.state().fallbacks()
    }
}

/// Fails, before any interface is opened, if the host's policy rules out a fast path that is required.
fn start_monitor(
    kernel: &Kernel,
    config: &UdpConfig,
    settings: &Settings,
) -> io::Result<Option<PolicyMonitor>> {
    if config.fast_interfaces().is_empty() {
        return Ok(None);
    }
    let failed = |error| Error::io(OPERATION, &error);
    let made_elsewhere = (!kernel.is_made_here).then(|| kernel.first());
    let mut monitor = PolicyMonitor::new(made_elsewhere).map_err(failed)?;
    if config.fast_path != Some(Want::Required) {
        return Ok(Some(monitor));
    }
    for name in &config.interfaces {
        monitor.add_interface(path::find(name)?.index()).map_err(failed)?;
        let verdict = monitor.policy().check(&settings.subject(config.bypasses_firewall));
        if let Some(obstacle) = verdict.obstacles.into_iter().next() {
            let error =
                Error::new(ErrorKind::Unsupported, OPERATION, obstacle.reason, obstacle.remedy);
            return Err(error.on(name).into());
        }
    }
    Ok(Some(monitor))
}

fn is_of_socket(fallback: &Fallback) -> bool {
    use crate::want::FallbackKind::*;
    matches!(fallback.kind(), FastPath | NamedInterface | RouteCopy | PathMtu)
}
