//! What the sockets of one address share: the kernel sockets, their settings, and the fast paths.

use std::io;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::history::History;
use super::interface::{Interface, InterfaceOptions, MAX_BATCH};
use super::kernel::Kernel;
use super::lane::Lane;
use super::lock::unpoisoned;
use super::path::{self, Opened, Path};
use super::sender::Stall;
use super::settings::Settings;
use crate::error::Result;
use crate::port::Mode;
use crate::umem::Umem;
use crate::want::{Fallback, FallbackKind, Want};

/// What a builder has chosen for the fast path.
#[derive(Clone, Debug)]
pub(super) struct Choices {
    pub(super) interfaces: Vec<String>,
    pub(super) fast_path: Want,
    pub(super) options: InterfaceOptions,
    pub(super) delay: Duration,
    pub(super) unfinished_checksums: Option<bool>,
}

/// One bound address. With `bind_each_queue`, several sockets share it.
#[derive(Debug)]
pub(super) struct Endpoint {
    /// One for each socket. First, so that the slots are freed only once their sockets have closed.
    pub(super) lanes: Vec<Lane>,
    /// Held for the whole of a change, so that two of them cannot undo each other.
    state: Mutex<State>,
    pub(super) kernel: Arc<Kernel>,
    pub(super) choices: Choices,
    /// A UMEM whose frames are never touched, with enough of them for the largest batch. New batches
    /// belong to it, and it tells of a fork.
    pub(super) home: Umem,
    /// Set when the user gets the descriptor, until the settings have been read again.
    is_lent: AtomicBool,
    /// Whether that has ever happened.
    was_lent: AtomicBool,
    /// Has the watcher's thread call [`maintain`](Self::maintain).
    pub(super) news: Arc<EventFd>,
    pub(super) stall: Arc<Stall>,
    history: History,
}

#[derive(Debug)]
struct State {
    /// Each lane has a copy.
    settings: Settings,
    paths: Vec<Path>,
    /// By lane, whether its socket still lives.
    is_open: Vec<bool>,
}

impl State {
    fn interfaces(&self) -> impl Iterator<Item = &Arc<Interface>> {
        self.paths.iter().filter_map(|path| Some(&path.slot.as_ref()?.interface))
    }
}

impl Endpoint {
    /// With `each_queue` it has a lane for each queue, and otherwise one.
    pub(super) fn new(kernel: Kernel, choices: Choices, each_queue: bool) -> io::Result<Self> {
        choices.options.validate()?;
        let names = if choices.fast_path == Want::Never { &[][..] } else { &choices.interfaces };
        let (mut opened, mut lanes) = (Vec::new(), 1);
        for name in names {
            let result = match path::open(name, &choices.options) {
                Err(error) if choices.fast_path == Want::Required => return Err(error.into()),
                result => result,
            };
            let expected = || path::find(name).map_or(1, |device| device.rx_queues() as usize);
            lanes = result.as_ref().map_or_else(|_| expected(), |it| it.sockets.len()).max(lanes);
            opened.push(result);
        }
        let lanes = if each_queue { lanes } else { 1 };
        let event = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let (kernel, stall) = (
            Arc::new(kernel),
            Arc::new(Stall { is_set: false.into(), is_unattended: false.into(), event: event()? }),
        );
        let settings = Settings::new(kernel.first().local_addr()?, kernel.last_port());
        let (settings, home) =
            (settings.read(kernel.first(), None)?, Umem::builder().frames(MAX_BATCH).build()?);
        let paths = names.iter().map(|name| Path::new(name)).collect();
        let endpoint = Self {
            lanes: (0..lanes)
                .map(|_| Lane::new(settings, choices.delay, &home, &kernel, &stall))
                .collect::<io::Result<_>>()?,
            state: Mutex::new(State { settings, paths, is_open: vec![true; lanes] }),
            kernel,
            choices,
            home,
            is_lent: false.into(),
            was_lent: false.into(),
            news: Arc::new(event()?),
            stall,
            history: History::default(),
        };
        for (at, opened) in opened.into_iter().enumerate() {
            match endpoint.attach(at, opened) {
                Err(error) if endpoint.choices.fast_path == Want::Required => {
                    return Err(error.into());
                }
                _ => {}
            }
        }
        Ok(endpoint)
    }

    /// A forked child has only the forking thread, so a lock that another held never opens there.
    pub(super) fn is_inherited(&self) -> bool {
        self.home.region.is_inherited()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        unpoisoned(self.state.lock())
    }

    /// Puts the path with this number to use, or notes why not.
    fn attach(&self, path: usize, opened: Result<Opened>) -> Result<()> {
        let mut state = self.state();
        let registered = opened.and_then(|opened| {
            self.lanes.iter().try_for_each(Lane::prepare)?;
            opened.slot.register(state.settings.listener, &opened.sockets)?;
            Ok(opened)
        });
        let Opened { sockets, slot, leaves_checksums, instead } =
            registered.inspect_err(|error| state.paths[path].fail(error))?;
        let (steering, mut shares) = (&slot.interface.steering, Vec::new());
        unpoisoned(steering.routes.lock()).subscribe(&self.news);
        shares.resize_with(self.lanes.len(), Vec::new);
        sockets
            .into_iter()
            .zip((0..self.lanes.len()).cycle())
            .for_each(|(it, at)| shares[at].push(it));
        let unfinished = self.choices.unfinished_checksums.unwrap_or(leaves_checksums);
        for (at, share) in shares.into_iter().enumerate().filter(|&(at, _)| state.is_open[at]) {
            self.lanes[at].attach(share, steering.index, unfinished);
        }
        let path = &mut state.paths[path];
        (path.slot, path.note, path.next_try) = (Some(slot), instead, None);
        // The TTL may only now be known.
        self.is_lent.store(self.was_lent.load(Ordering::Relaxed), Ordering::Relaxed);
        Ok(())
    }

    /// For a socket that is dropped.
    pub(super) fn close(&self, lane: usize) {
        if !self.is_inherited() {
            self.state().is_open[lane] = false;
            self.lanes[lane].receiver().discard_inbox();
            self.lanes[lane].detach(|_| true);
        }
    }

    /// The first kernel socket, for a user who may change it.
    pub(super) fn lend(&self) -> &UdpSocket {
        self.was_lent.store(true, Ordering::Relaxed);
        self.is_lent.store(true, Ordering::Relaxed);
        self.kernel.first()
    }

    /// Comes before each use of a lane.
    #[inline]
    pub(super) fn catch_up(&self) -> io::Result<()> {
        self.home.region.check_process()?;
        if self.is_lent.load(Ordering::Relaxed) { self.change(|_, _| Ok(())) } else { Ok(()) }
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
        let (old, mut new) = (state.settings, state.settings);
        let result = self.kernel.sockets.iter().try_for_each(|socket| change(socket, &mut new));
        self.is_lent.store(false, Ordering::Relaxed);
        let any = state.interfaces().next().filter(|_| self.was_lent.load(Ordering::Relaxed));
        let default_ttl =
            any.map(|it| unpoisoned(it.steering.routes.lock()).tables().host.default_ttl);
        new = new.read(self.kernel.first(), default_ttl)?;
        if new.listener != old.listener {
            for slot in state.paths.iter().filter_map(|path| path.slot.as_ref()) {
                slot.assign(new.listener);
                // A client may connect again for each query, so that is left to the watcher's thread,
                // which also keeps trying after a failure.
                if old.listener.peer.is_some() || slot.interface.steering.update(true).is_err() {
                    let _ = self.news.write(1);
                }
            }
        }
        if new != old {
            self.lanes.iter().for_each(|lane| lane.set_settings(new));
            state.settings = new;
        }
        result
    }

    /// Follows the host and the kernel socket, lets go of interfaces that are gone, and takes those
    /// that have become free. It must run in the sockets' network namespace.
    pub(super) fn maintain(&self) {
        // A failure, such as a lack of descriptors, is tried again at the next call.
        let _ = self.change(|_, _| Ok(()));
        for path in 0..self.choices.interfaces.len() {
            let state = self.state();
            let Some(Path { name, slot, next_try, .. }) = state.paths.get(path) else { return };
            let interface = slot.as_ref().map(|slot| Arc::clone(&slot.interface));
            let (name, is_due) = (name.clone(), next_try.is_some_and(|at| at <= Instant::now()));
            drop(state);
            match interface {
                Some(interface) if interface.is_gone() => {
                    self.detach(path, interface.steering.index)
                }
                Some(interface) => _ = interface.steering.update(false),
                None if is_due => self.try_again(path, &name),
                None => {}
            }
        }
    }

    fn try_again(&self, path: usize, name: &str) {
        self.stall.is_unattended.store(true, Ordering::Relaxed);
        self.lanes.iter().for_each(|lane| _ = lane.sender().flush());
        if path::find(name).is_ok_and(|device| Interface::may_be_free(&device)) {
            let _ = self.attach(path, path::open(name, &self.choices.options));
        }
        self.stall.is_unattended.store(false, Ordering::Relaxed);
    }

    fn detach(&self, path: usize, index: u32) {
        let is_required = self.choices.fast_path == Want::Required;
        let mut state = self.state();
        let slot = state.paths[path].lose(!is_required);
        let is_dead = is_required && state.interfaces().next().is_none();
        drop(state);
        for lane in &self.lanes {
            lane.receiver().sources.is_dead = is_dead;
            lane.detach(|interface| interface == index);
        }
        drop(slot);
    }

    /// Whether this thread may use the programs' maps.
    pub(super) fn can_change_filters(&self) -> bool {
        self.state().interfaces().all(|it| it.steering.program.statistics().is_ok())
    }

    pub(super) fn mode(&self) -> Mode {
        if self.is_inherited() {
            return Mode::Kernel;
        }
        self.state().interfaces().map(|interface| interface.mode).min().unwrap_or(Mode::Kernel)
    }

    pub(super) fn fallbacks(&self) -> &[Fallback] {
        if self.is_inherited() {
            return &[];
        }
        let _ = self.catch_up();
        let (state, mut all) = (self.state(), Vec::new());
        let obstacle = state.settings.listener.obstacle.filter(|_| !state.paths.is_empty());
        let obstacle = obstacle
            .map(|it| Fallback::new(FallbackKind::FastPath, format!("the socket has {it}")));
        let notes = state.paths.iter().filter_map(|path| path.note.clone()).chain(obstacle);
        for fallback in notes.chain(state.interfaces().flat_map(|it| it.fallbacks())) {
            if !all.contains(&fallback) {
                all.push(fallback);
            }
        }
        self.history.keep(&all)
    }
}
