//! One bound address: its kernel sockets, their settings, and its fast paths.
//!
//! Every change is made to the [`State`], and `apply` then carries it to the stacks and the sockets. `upkeep` has
//! what the two background threads do to an endpoint. `take_over` gets it from another process, `hand_over` passes
//! it on, and `draining` serves on after that.

mod apply;
mod draining;
mod hand_over;
mod take_over;
mod upkeep;

use std::net::{IpAddr, UdpSocket};
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::{fmt, io, mem};

pub(super) use self::take_over::{Inheritance, WantedOffer, find_offer, take_or_bind};
use super::admission::{Admission, Clearance};
use super::config::{SocketCount, UdpConfig};
use super::counters::{EndpointCounts, SocketCounts};
use super::demux::Demux;
use super::inbox::Inbox;
use super::kernel::{Kernel, KernelReader};
use super::latch::Latch;
use super::namespace::{Lease, Namespace};
use super::path::{self, Path};
use super::receiver::Receiver;
use super::sender::{SendPause, SendSettings};
use super::settings::{Setters, Settings};
use super::waiters::Waiters;
use crate::diagnostics::trace;
use crate::filter::AddressSet;
use crate::host::policy::Cleared;
use crate::ipc::channel::Server;
use crate::ipc::take_over::OldProcess;
use crate::lock::{Guard, Lock};
use crate::port::Mode;
use crate::sys::closing;
use crate::sys::thread::BackgroundThread;
use crate::want::{Fallback, FallbackKind};

/// With `bind_each_queue`, several sockets share it.
#[derive(Debug)]
pub(super) struct Endpoint {
    sockets: Vec<Arc<SocketState>>,
    /// Held for the whole of a change, so that two of them cannot undo each other. Nothing slow is done under it.
    state: Lock<State>,
    pub(super) config: UdpConfig,
    /// Its key among the namespace's endpoints.
    pub(super) key: usize,
    /// Present if anything but its queue may decide where a datagram goes.
    pub(super) demux: Option<Arc<Demux>>,
    /// Set once another process has taken over.
    pub(super) replaced: Latch,
    /// Set once no more datagrams are to come.
    pub(super) ended: Latch,
    /// The sockets that wait for the kernel socket, while that receives everything. There is a list only for several.
    pub(super) siblings: Option<Lock<Waiters>>,
    /// Whether the watchdog knows that some call relies on a leader.
    pub(super) has_followers: AtomicBool,
    /// Set while the next call must first read the settings again, or finish a take-over.
    is_behind: AtomicBool,
    /// Whether anyone else has ever had the descriptor.
    was_lent: AtomicBool,
    pub(super) counts: Arc<EndpointCounts>,
    pub(super) namespace: Lease<Namespace>,
}

/// What the stacks and the background threads reach of one socket. Its locks are taken in this order.
#[derive(Debug)]
pub(super) struct SocketState {
    pub(super) receiver: Lock<Receiver>,
    pub(super) inbox: Lock<Inbox>,
    /// A call takes a copy, so that it holds no lock of the socket while it sends.
    pub(super) sending: Lock<Arc<SendSettings>>,
    pub(super) pause: SendPause,
    pub(super) counts: Arc<SocketCounts>,
    pub(super) bans: Option<AddressSet>,
}

impl SocketState {
    /// Whether a datagram from `source` must be dropped. If so, it is counted.
    #[inline]
    pub(super) fn refuses(&self, source: impl FnOnce() -> IpAddr) -> bool {
        let is_banned = self.bans.as_ref().is_some_and(|bans| bans.contains(source()));
        if is_banned {
            self.counts.banned.fetch_add(1, Relaxed);
        }
        is_banned
    }
}

/// One socket, apart from how it waits. Dropping it never blocks.
pub(in crate::net) struct Handle {
    pub(super) socket: Arc<SocketState>,
    pub(super) kernel: Arc<Kernel>,
    pub(super) endpoint: Arc<Endpoint>,
    /// Which of the endpoint's sockets it is.
    pub(super) index: usize,
}

#[derive(Debug)]
struct State {
    /// `None` once the last socket has closed. Threads use it only under the lock, so the port is free from then on.
    kernel: Option<Arc<Kernel>>,
    settings: Settings,
    paths: Vec<Path>,
    /// For each socket, whether it still lives.
    is_open: Vec<bool>,
    phase: Phase,
    /// How many threads are letting go of its stacks. Receiving ends only after that.
    leaving: usize,
    clearance: Option<Clearance>,
    hears_errors: bool,
    /// The fallbacks that a subscriber has been told of.
    told: Vec<Fallback>,
    take_over_server: Option<Server>,
    draining_thread: Option<BackgroundThread>,
}

#[derive(Debug)]
enum Phase {
    /// The old process serves through the kernel sockets, until this one first receives or sends.
    TakingOver(OldProcess),
    Serving,
    /// The queues have been let go for a new process, which may yet fail.
    HandingOver,
    /// It has been replaced, and serves what the newest process forwards.
    Draining,
    Drained,
    Replaced,
    Closed,
}

impl State {
    fn wants_queues(&self) -> bool {
        matches!(self.phase, Phase::TakingOver(_) | Phase::Serving)
    }

    fn joined(&self) -> impl Iterator<Item = &path::Joined> {
        self.paths.iter().filter_map(|path| path.joined.as_ref())
    }

    /// Those that are not of a whole stack.
    fn own_fallbacks(&self) -> Vec<Fallback> {
        let mut reasons = Vec::new();
        if let Some(obstacle) = self.settings.listener.obstacle.filter(|_| !self.paths.is_empty()) {
            reasons.push(format!("the socket has {obstacle}"));
        }
        for joined in self.joined() {
            let of_policy =
                self.clearance.as_ref().and_then(|clearance| clearance.verdict.obstacles.first());
            reasons.extend(of_policy.map(ToString::to_string));
            reasons.extend(joined.failure.clone());
            reasons
                .extend(joined.member.as_ref().and_then(|member| joined.stack.obstacle_of(member)));
        }
        let mut all: Vec<_> = self.paths.iter().filter_map(|path| path.note.clone()).collect();
        all.extend(reasons.into_iter().map(|reason| Fallback::new(FallbackKind::FastPath, reason)));
        for joined in self.joined() {
            if let Some(Err(reason)) = &joined.ban_list {
                all.push(Fallback::new(FallbackKind::BanList, reason));
            }
        }
        all
    }

    fn fallbacks(&self) -> Vec<Fallback> {
        let mut all = Vec::new();
        for fallback in self
            .own_fallbacks()
            .into_iter()
            .chain(self.joined().flat_map(|joined| joined.stack.fallbacks()))
        {
            if !all.contains(&fallback) {
                all.push(fallback);
            }
        }
        all
    }
}

impl Endpoint {
    /// It takes every descriptor that the sockets will need, so that none fails later for lack of one.
    pub(super) fn open(
        kernel: Kernel,
        config: UdpConfig,
        settings: Settings,
        socket_count: SocketCount,
        admission: Admission,
        inheritance: Inheritance,
    ) -> io::Result<Vec<Handle>> {
        let Admission { namespace, opened, clearance } = admission;
        let mut count = if let SocketCount::Exactly(count) = socket_count { count } else { 1 };
        if socket_count == SocketCount::EachQueue {
            for (name, opened) in config.fast_interfaces().iter().zip(&opened) {
                let all = || path::find(name).map_or(1, |device| device.rx_queues() as usize);
                let expected = || config.port.queues.as_ref().map_or_else(all, Vec::len);
                count = opened
                    .as_ref()
                    .map_or_else(|_| expected(), |opened| opened.stack.queue_count())
                    .max(count);
            }
        }
        let kernel = Arc::new(kernel);
        let mut sockets = Vec::new();
        for index in 0..count {
            let reader = KernelReader::new(&kernel, index == 0, config.delay)?;
            let counts = Arc::<SocketCounts>::default();
            sockets.push(Arc::new(SocketState {
                receiver: Lock::new(Receiver::new(reader)),
                inbox: Lock::new(Inbox::new(Arc::clone(&counts))),
                sending: Lock::new(SendSettings::new(&settings, Vec::new(), None, &counts)),
                pause: SendPause::default(),
                counts,
                bans: config.bans.clone(),
            }));
        }
        let mut demux = None;
        if config.needs_demux(socket_count) {
            demux = Some(Arc::new(Demux::new(&config, &sockets, inheritance.generations)?));
        }
        let takes_over = inheritance.old.is_some();
        let state = State {
            kernel: Some(Arc::clone(&kernel)),
            settings,
            paths: config
                .fast_interfaces()
                .iter()
                .map(|name| Path::new(name, inheritance.links.clone()))
                .collect(),
            is_open: vec![true; count],
            phase: inheritance.old.map_or(Phase::Serving, Phase::TakingOver),
            leaving: 0,
            clearance: None,
            hears_errors: false,
            told: Vec::new(),
            take_over_server: None,
            draining_thread: None,
        };
        let key = namespace.endpoints.lock().insert(Weak::new());
        let endpoint = Arc::new_cyclic(|endpoint: &Weak<Self>| Self {
            sockets,
            state: Lock::new(state),
            config,
            key,
            demux,
            replaced: Latch::new(),
            ended: Latch::new(),
            siblings: (count > 1).then(|| Lock::new(Waiters::with_capacity(count))),
            has_followers: false.into(),
            is_behind: takes_over.into(),
            // Its owner may have set any option.
            was_lent: (!kernel.is_made_here).into(),
            counts: Arc::new(EndpointCounts {
                endpoint: AssertUnwindSafe(endpoint.clone()),
                last: Lock::default(),
            }),
            namespace,
        });
        endpoint.namespace.endpoints.lock()[key] = Arc::downgrade(&endpoint);
        // From here on, a failure closes the endpoint as these are dropped.
        let mut handles = Vec::new();
        for (index, socket) in endpoint.sockets.iter().enumerate() {
            handles.push(Handle {
                socket: Arc::clone(socket),
                kernel: Arc::clone(&kernel),
                endpoint: Arc::clone(&endpoint),
                index,
            });
        }
        endpoint.join(
            opened.into_iter().enumerate(),
            clearance,
            !endpoint.config.only_prefers_fast_path(),
        )?;
        if endpoint.config.is_replaceable {
            let server = hand_over::offer(&endpoint, &kernel)?;
            endpoint.state().take_over_server = Some(server);
        }
        Ok(handles)
    }

    /// A forked child has only the forking thread, so a lock that another held never opens there.
    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        self.namespace.placeholder.region.is_inherited()
    }

    fn state(&self) -> Guard<'_, State> {
        self.state.lock()
    }

    pub(super) fn was_lent(&self) -> bool {
        self.was_lent.load(Relaxed)
    }

    /// For a user who may change the first kernel socket.
    pub(super) fn lend(&self) {
        self.was_lent.store(true, Relaxed);
        self.is_behind.store(true, Relaxed);
    }

    /// Comes before each receive and each send.
    #[inline]
    pub(super) fn catch_up(&self) -> io::Result<()> {
        self.namespace.placeholder.region.check_process()?;
        if self.is_behind.load(Relaxed) { self.do_what_is_due() } else { Ok(()) }
    }

    #[cold]
    fn do_what_is_due(&self) -> io::Result<()> {
        let mut state = self.state();
        match mem::replace(&mut state.phase, Phase::Serving) {
            Phase::TakingOver(old) => {
                let process = old.process();
                let address = state.settings.listener.local;
                self.commit(old, &mut state);
                self.tell(
                    "took_over",
                    format_args!("it has taken over {address} from process {process}"),
                );
            }
            phase => state.phase = phase,
        }
        // No other reading of the settings clears this. One by a background thread may fall between the
        // user's `as_fd` and `setsockopt`.
        self.is_behind.store(false, Relaxed);
        drop(state);
        self.change(|_, _| Ok(()))
    }

    fn commit(&self, old: OldProcess, state: &mut State) {
        if let Some(demux) = &self.demux
            && demux.had_older_at_bind()
        {
            // Until the old process has stopped reading, it may get further peers. The lock holds other calls back.
            demux.inherit_peers(&old.commit_and_hear_peers());
            self.apply(state);
        } else {
            self.apply(state);
            old.commit();
        }
    }

    fn tell(&self, event: &'static str, message: fmt::Arguments<'_>) {
        trace::info(event, &self.config.interfaces[0], message);
    }

    /// Runs `change` on each kernel socket, and has the fast path follow. It is to note in the
    /// settings what the kernel cannot tell afterwards.
    pub(super) fn change(
        &self,
        mut change: impl FnMut(&UdpSocket, &mut Settings) -> io::Result<()>,
    ) -> io::Result<()> {
        self.namespace.placeholder.region.check_process()?;
        let mut state = self.state();
        let Some(kernel) = &state.kernel else { return Ok(()) };
        let mut new = state.settings.clone();
        let result = kernel.sockets.iter().try_for_each(|socket| change(socket, &mut new));
        let new = new.read(kernel.first(), self.setters(&state))?;
        let has_changed = new != state.settings;
        state.settings = new;
        self.watch_for_errors(&mut state);
        if has_changed {
            self.check_policy_quickly(&mut state);
            self.apply(&mut state);
        }
        result
    }

    fn setters(&self, state: &State) -> Setters {
        if !self.was_lent() {
            return Setters::OnlyXskit;
        }
        Setters::Anyone {
            default_ttl: state.joined().next().map(|joined| *joined.stack.default_ttl.lock()),
        }
    }

    /// Runs `work` unless the endpoint has closed, or this is a forked child.
    pub(super) fn with_kernel<T>(&self, work: impl FnOnce(&Kernel) -> T) -> Option<T> {
        if self.is_inherited() {
            return None;
        }
        self.state().kernel.as_deref().map(work)
    }

    pub(super) fn kernel_drops(&self) -> Option<u64> {
        self.with_kernel(Kernel::drops)?.ok()
    }

    pub(super) fn mode(&self) -> Mode {
        if self.is_inherited() {
            return Mode::Kernel;
        }
        let state = self.state();
        let is_cleared = state.settings.listener.cleared != Cleared::Nothing;
        let slowest = state.joined().map(|joined| joined.stack.mode).min();
        slowest.filter(|_| is_cleared).unwrap_or(Mode::Kernel)
    }

    /// `None` once the endpoint has closed, and in a forked child.
    pub(super) fn fallbacks(&self) -> Option<Vec<Fallback>> {
        if self.is_inherited() {
            return None;
        }
        if self.is_behind.load(Relaxed) {
            let _ = self.change(|_, _| Ok(()));
        }
        let state = self.state();
        state.kernel.as_ref()?;
        Some(state.fallbacks())
    }

    fn close(&self, index: usize) {
        let mut state = self.state();
        state.is_open[index] = false;
        if let Some(demux) = &self.demux {
            demux.close_socket(index);
        }
        self.sockets[index].receiver.lock().close(self);
        if state.is_open.contains(&true) {
            self.regroup(&mut state);
            return self.apply(&mut state);
        }
        if Arc::strong_count(&self.counts) > 1 {
            let drops = state.kernel.as_ref().and_then(|kernel| kernel.drops().ok());
            *self.counts.last.lock() = (drops.unwrap_or(0), state.fallbacks());
        }
        state.phase = Phase::Closed;
        self.apply(&mut state);
        if let Some(kernel) =
            state.kernel.take().filter(|_| self.was_lent() || self.has_followers.load(Relaxed))
        {
            self.namespace.watchdog.forget(&kernel);
        }
        let mut paths = mem::take(&mut state.paths);
        let server = state.take_over_server.take();
        let thread = state.draining_thread.take();
        drop(state);
        if let Some(demux) = &self.demux {
            demux.leave_older();
        }
        self.namespace.endpoints.lock().remove(self.key);
        for path in &mut paths {
            path.joined = None;
        }
        if server.is_some() || thread.is_some() || paths.iter().any(Path::is_slow_to_drop) {
            closing::in_background(None, move |_| drop((server, thread, paths)));
        }
    }

    /// Closes a forked child's descriptors, as far as no thread that is gone holds a lock.
    fn close_inherited(&self, index: usize) {
        let socket = &self.sockets[index];
        if let Some(mut receiver) = socket.receiver.try_lock() {
            *receiver = Receiver::default();
        }
        let Some(mut state) = self.state.try_lock() else { return };
        if let Some(mut sending) = socket.sending.try_lock() {
            *sending = SendSettings::new(&state.settings, Vec::new(), None, &socket.counts);
        }
        state.is_open[index] = false;
        if !state.is_open.contains(&true) {
            state.kernel = None;
            state.paths.clear();
            if let Some(demux) = &self.demux {
                demux.leave_older_inherited();
            }
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut handle = f.debug_struct("Handle");
        handle
            .field("interfaces", &self.endpoint.config.interfaces)
            .field("kernel", self.kernel.first());
        handle.finish_non_exhaustive()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.endpoint.is_inherited() {
            self.endpoint.close_inherited(self.index);
        } else {
            self.endpoint.close(self.index);
        }
    }
}
