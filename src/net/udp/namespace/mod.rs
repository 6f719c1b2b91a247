//! What the UDP sockets of a process share in one network namespace: the stacks, and two threads.

mod lease;
mod maintenance;
mod watchdog;

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError, Weak};
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use slab::Slab;

use self::lease::{LINGER, Leased};
pub(super) use self::lease::{Lease, Lingering};
pub(super) use self::maintenance::Needs;
pub(super) use self::watchdog::Alarm;
use self::watchdog::Watchdog;
use super::config::UdpConfig;
use super::datagrams::MAX_BATCH;
use super::endpoint::Endpoint;
use super::generic_mode::LastDeclined;
use super::kernel::Kernel;
use super::socket::ThreadWatcher;
use super::stack::Stack;
use crate::device::Device;
use crate::error::Result;
use crate::host::policy::Policies;
use crate::host::sharers::{BoundSocket, BoundSockets};
use crate::lock::Lock;
use crate::program::XdpLinks;
use crate::retry;
use crate::sys::messages::ReceiveBuffer;
use crate::sys::process::{OwningProcess, network_namespace};
use crate::sys::thread::BackgroundThread;
use crate::sys::{closing, sock};
use crate::umem::Umem;

/// How long a bind waits for the interface's earlier stack, if that is closing.
const CLOSE_WAIT: Duration = Duration::from_secs(10);
/// If a stack has had no socket for longer, the caller may have changed the host since, and expects a fresh start.
const SHORT_IDLE: Duration = Duration::from_millis(1);

/// With the process, so that a forked child passes over its parent's.
type Key = (OwningProcess, Option<u64>);
static NAMESPACES: Lock<Vec<(Key, Arc<Lingering<Namespace>>)>> = Lock::new(Vec::new());
/// The process that last added to that list. In a forked child, a thread that is gone may hold its lock.
static OWNER: AtomicU32 = AtomicU32::new(0);

#[derive(Debug)]
pub(super) struct Namespace {
    /// A UMEM whose frames are never touched. New batches belong to it, and it tells of a fork.
    pub(super) placeholder: Umem,
    pub(super) endpoints: Lock<Slab<Weak<Endpoint>>>,
    /// With the index of the interface.
    stacks: Lock<Vec<(u32, Arc<Lingering<Stack>>)>>,
    /// Held while a stack opens.
    opening: Lock<LastDeclined>,
    /// Made for the first socket that is to have a fast path. The kernel may have no list of sockets to give.
    readers: OnceLock<(Policies, io::Result<BoundSockets>)>,
    /// Has the maintenance thread look soon.
    pub(super) news: Arc<EventFd>,
    pub(super) watchdog: Watchdog,
    /// Each of the two threads holds the namespace, until it is [released](Leased::release).
    watchdog_thread: Mutex<Option<BackgroundThread>>,
    maintenance: Mutex<Option<BackgroundThread>>,
    maintenance_capabilities: AtomicU64,
    /// Each has as many as calls have ever used at once, less those that do now.
    pub(super) receive_buffers: Lock<Vec<ReceiveBuffer>>,
    pub(super) thread_watchers: Lock<Vec<ThreadWatcher>>,
}

/// Of this thread's network namespace, which a socket that was made here tells with the least work.
fn key_for(kernel: &Kernel) -> Key {
    let cookie = if kernel.is_made_here {
        sock::namespace_cookie(kernel.first().as_fd())
    } else {
        sock::own_namespace_cookie()
    };
    // Before Linux 5.14 there are no cookies.
    let number = if cookie == Err(nix::Error::ENOPROTOOPT) {
        network_namespace()
    } else {
        cookie.or_else(|_| sock::namespace_cookie(kernel.first().as_fd())).ok()
    };
    (OwningProcess::current(), number)
}

fn find(namespaces: &[(Key, Arc<Lingering<Namespace>>)], key: Key) -> Option<Lease<Namespace>> {
    // Namespaces that cannot be told apart share nothing.
    key.1?;
    namespaces
        .iter()
        .filter(|(other, _)| *other == key)
        .find_map(|(_, namespace)| namespace.lease(|_, _| true))
}

/// What was sent must leave, and a program in libxdp's chain would outlast the process.
extern "C" fn finish_at_exit() {
    if OWNER.load(Relaxed) != std::process::id() {
        return;
    }
    let mut stacks = Vec::new();
    for (_, namespace) in NAMESPACES.lock().iter().filter(|((process, _), _)| process.is_current())
    {
        if let Some(namespace) = namespace.get() {
            namespace.open_stacks(&mut stacks);
        }
    }
    for stack in stacks {
        stack.flush();
    }
    closing::finish_all();
}

impl Namespace {
    /// That of this thread, if the process has sockets there.
    pub(super) fn find(kernel: &Kernel) -> Option<Lease<Self>> {
        let key = key_for(kernel);
        find(&NAMESPACES.lock(), key)
    }

    pub(super) fn find_or_start(kernel: &Kernel) -> io::Result<Lease<Self>> {
        static HOOKS: Once = Once::new();
        let key = key_for(kernel);
        let mut namespaces = NAMESPACES.lock();
        if let Some(lease) = find(&namespaces, key) {
            return Ok(lease);
        }
        namespaces
            .retain(|((process, _), namespace)| !process.is_current() || !namespace.is_closed());
        let (namespace, lease) = Lingering::new(Self::start()?, LINGER);
        namespaces.push((key, namespace));
        OWNER.store(std::process::id(), Relaxed);
        HOOKS.call_once(|| {
            closing::at_exit(finish_at_exit);
            closing::finish_before_forks();
        });
        Ok(lease)
    }

    /// The threads inherit the caller's network namespace, and stay in it.
    fn start() -> io::Result<Arc<Self>> {
        let namespace = Arc::new(Self {
            placeholder: Umem::builder().frames(MAX_BATCH as u32).build()?,
            endpoints: Lock::default(),
            stacks: Lock::default(),
            opening: Lock::default(),
            readers: OnceLock::new(),
            news: Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?),
            watchdog: Watchdog::new()?,
            watchdog_thread: Mutex::default(),
            maintenance: Mutex::default(),
            maintenance_capabilities: AtomicU64::new(0),
            receive_buffers: Lock::new(vec![ReceiveBuffer::new()]),
            thread_watchers: Lock::new(vec![ThreadWatcher::new()?]),
        });
        Arc::clone(&namespace).maintain_for(Needs::Nothing)?;
        let alarm = Arc::clone(&namespace.watchdog.alarm);
        let watched = Arc::clone(&namespace);
        let spawned = BackgroundThread::spawn(
            "xskit-watchdog",
            move || alarm.wake(),
            move |control| watchdog::run(&watched, control),
        );
        let thread = spawned.inspect_err(|_| namespace.release())?;
        *namespace.watchdog_thread.lock().unwrap_or_else(PoisonError::into_inner) = Some(thread);
        Ok(namespace)
    }

    pub(super) fn announce_news(&self) {
        let _ = self.news.write(1);
    }

    pub(super) fn endpoint(&self, key: usize) -> Option<Arc<Endpoint>> {
        self.endpoints.lock().get(key)?.upgrade()
    }

    pub(super) fn policies(&self) -> Option<&Policies> {
        Some(&self.readers.get()?.0)
    }

    /// The caller is in the namespace.
    pub(super) fn start_reading_policies(&self) -> io::Result<&Policies> {
        if let Some(policies) = self.policies() {
            return Ok(policies);
        }
        let policies = Policies::new()?;
        let sockets = match BoundSockets::new() {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                return Err(error);
            }
            sockets => sockets,
        };
        Ok(&self.readers.get_or_init(|| (policies, sockets)).0)
    }

    pub(super) fn bound_sockets(
        &self,
        ports: &[u16],
        unconnected_only: bool,
    ) -> io::Result<Vec<BoundSocket>> {
        match self.readers.get() {
            Some((_, Ok(sockets))) => sockets.on_ports(ports, unconnected_only),
            _ => Err(io::Error::other("the kernel gives this process no list of sockets")),
        }
    }

    fn open_stacks(&self, found: &mut Vec<Arc<Stack>>) {
        found.extend(self.stacks.lock().iter().filter_map(|(_, stack)| stack.get()));
    }

    fn has_stacks(&self) -> bool {
        self.stacks.lock().iter().any(|(_, stack)| !stack.is_closed())
    }

    fn stack_on(&self, index: u32) -> Option<Arc<Lingering<Stack>>> {
        let stacks = self.stacks.lock();
        let (_, stack) =
            stacks.iter().rev().find(|(other, stack)| *other == index && !stack.is_closed())?;
        Some(Arc::clone(stack))
    }

    pub(super) fn has_stack_on(&self, index: u32) -> bool {
        self.stack_on(index).is_some()
    }

    /// The stack of the interface `index`, if a socket with `config` can join it with no further ado.
    pub(super) fn join_stack(&self, index: u32, config: &UdpConfig) -> Option<Lease<Stack>> {
        self.stack_on(index)?.lease(|stack, idle_time| {
            let fits = match idle_time {
                None => config.check_beside(&stack.config, stack.mode).is_ok(),
                Some(time) => {
                    time < SHORT_IDLE && stack.can_reopen_for(config) && !stack.has_obstacle()
                }
            };
            fits && !stack.is_gone(1)
        })
    }

    /// Joins the stack of `device`, or opens one. It may take seconds.
    pub(super) fn open_stack(
        &self,
        device: &Device,
        config: &UdpConfig,
        inherited: &XdpLinks,
    ) -> Result<Lease<Stack>> {
        let mut opening = self.opening.lock();
        while let Some(known) = self.stack_on(device.index()) {
            let mut was_idle = false;
            let lease = known.lease(|stack, idle_time| {
                was_idle = idle_time.is_some();
                let is_as_before = stack.device.mtu() == device.mtu()
                    && stack.device.rx_queues() == device.rx_queues();
                (!was_idle || is_as_before && stack.can_reopen_for(config))
                    && !stack.is_gone(usize::MAX)
            });
            if let Some(stack) = lease {
                config.check_beside(&stack.config, stack.mode)?;
                if was_idle {
                    stack.restart_counts();
                    self.refresh_policies();
                }
                stack.follow_host(true);
                return Ok(stack);
            }
            // If it left the namespace and is back, the maintenance thread is to have its sockets let go of it.
            drop(opening);
            self.announce_news();
            known.close_if_idle();
            let is_closed = retry::until(
                CLOSE_WAIT,
                || known.is_closed() || known.is_usable_again(),
                |&is_over| is_over,
            );
            opening = self.opening.lock();
            if !is_closed {
                break;
            }
        }
        let open = || Stack::open(device, config, inherited, self);
        let stack = Arc::new(opening.open(device, config, open)?);
        self.refresh_policies();
        // Another loader's map is its to give to the next socket.
        let linger = if stack.program.is_some() { LINGER } else { Duration::ZERO };
        let (stack, lease) = Lingering::new(stack, linger);
        let mut stacks = self.stacks.lock();
        stacks.retain(|(_, stack)| !stack.is_closed());
        stacks.push((device.index(), stack));
        self.watchdog.alarm.wake();
        self.announce_news();
        Ok(lease)
    }

    /// The first socket on an interface meets even those rules that the kernel does not announce.
    fn refresh_policies(&self) {
        if self.policies().is_some_and(Policies::refresh) {
            self.announce_news();
        }
    }
}

impl Lingering<Stack> {
    /// Whether another socket has joined it since it was found idle.
    fn is_usable_again(&self) -> bool {
        self.get().is_some_and(|stack| !stack.is_gone(usize::MAX))
    }
}

impl Leased for Namespace {
    fn is_inherited(&self) -> bool {
        self.placeholder.region.is_inherited()
    }

    fn release(&self) {
        for thread in [&self.maintenance, &self.watchdog_thread] {
            let thread = thread.lock().unwrap_or_else(PoisonError::into_inner).take();
            drop(thread);
        }
    }
}

impl Leased for Stack {
    fn is_inherited(&self) -> bool {
        self.sockets().any(|socket| socket.region.is_inherited())
    }
}
