//! Things that happen to the process under traffic: it forks, is killed, or reaches a limit.

#![expect(unsafe_code, reason = "forking, and probing the child's address space")]

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::panic::{self, AssertUnwindSafe};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use caps::{CapSet, Capability};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{self, ForkResult, Pid, Uid};
use xskit::executor::Executor;
use xskit::testing::{Generator, VethPair};
use xskit::{Batch, Binding, ErrorKind, Filter, Frame, Mode, Port, Socket};

use crate::faults::assert_flood_arrives;
use crate::rig::{PATIENCE, PORT, Rig, in_own_process, wait_until};
use crate::startup::assert_fails;

in_every_mode!(a_killed_tool_restarts_at_once);

/// The tool with its sockets ready. It is killed if a test fails first.
struct Tool(Child);

impl Tool {
    fn forward(rig: &Rig, more: &[&str]) -> Self {
        let mode: &[&str] = match rig.mode {
            Mode::Generic => &["--mode", "generic"],
            Mode::Native => &["--mode", "native", "--copy"],
            _ => &["--zero-copy"],
        };
        let mut command = Command::new(env!("CARGO_BIN_EXE_xskit"));
        command.args(["l2fwd", "--json", "-i", rig.near.name()]).args(mode).args(more);
        command.args(["--filter", &format!("udp dst port {PORT}")]);
        command.args(["--duration", &PATIENCE.as_secs().to_string()]);
        let mut tool = Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
        let mut first = String::new();
        BufReader::new(tool.0.stderr.as_mut().unwrap()).read_line(&mut first).unwrap();
        assert!(first.contains(&format!("{} mode", rig.mode)), "{first}");
        tool
    }

    fn kill(mut self) {
        self.0.kill().unwrap();
        assert_eq!(self.0.wait().unwrap().signal(), Some(libc::SIGKILL));
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A flood stops by itself, and a slow machine may have used up most of its time.
fn renew(rig: &Rig, flood: Generator) -> Generator {
    flood.stop().unwrap();
    rig.flood()
}

/// Unlike a generator's, this flood costs its own thread the time, so it cannot starve a guest's core.
fn under_a_flood_from_the_kernel(rig: &Rig, test: impl FnOnce()) {
    let client = rig.client();
    client.set_nonblocking(true).unwrap();
    thread::scope(|scope| {
        let (_testing, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_micros(50)) == Err(RecvTimeoutError::Timeout) {
                for _ in 0..64 {
                    let _ = client.send(&[0; 18]);
                }
            }
        });
        test();
    });
}

fn a_killed_tool_restarts_at_once(rig: &Rig) {
    under_a_flood_from_the_kernel(rig, || {
        for lifetime in [0, 10, 50, 0] {
            let tool = Tool::forward(rig, &[]);
            thread::sleep(Duration::from_millis(lifetime));
            tool.kill();
        }
        let mut last = Tool::forward(rig, &["--count", "5000"]);
        let summary: serde_json::Value =
            serde_json::from_reader(last.0.stdout.take().unwrap()).unwrap();
        assert!(last.0.wait().unwrap().success());
        assert_eq!(summary["packets"], 5000);
        Tool::forward(rig, &[]).kill();
    });
    wait_until("the program is gone", || rig.near.device().unwrap().program_id().is_none());
    rig.assert_ping_works();
}

/// Has SIGALRM end this process if it hangs. A child does not inherit the alarm.
fn limit_lifetime() {
    unistd::alarm::set(6 * PATIENCE.as_secs() as u32);
}

/// A child process, which says how its work went through a stream, as a daemon has no exit status.
struct Forked {
    pid: Pid,
    verdict: UnixStream,
}

impl Forked {
    const PASSED: &str = "passed";

    /// Calls `work` in a child with its copy of `inherited`, and gives the parent's copy back.
    fn with<T>(inherited: T, work: impl FnOnce(T)) -> (Self, T) {
        let (verdict, mut report) = UnixStream::pair().unwrap();
        verdict.set_read_timeout(Some(3 * PATIENCE)).unwrap();
        // SAFETY: the only other threads are the waiting harness and a flood, which hold no lock
        // that the child takes, and the C library keeps its allocator usable.
        if let ForkResult::Parent { child } = unsafe { unistd::fork() }.unwrap() {
            return (Self { pid: child, verdict }, inherited);
        }
        limit_lifetime();
        let failures = report.try_clone().unwrap();
        panic::set_hook(Box::new(move |panic| drop(writeln!(&failures, "{panic}"))));
        if panic::catch_unwind(AssertUnwindSafe(|| work(inherited))).is_ok() {
            let _ = report.write_all(Self::PASSED.as_bytes());
        }
        // SAFETY: it ends the child, which must not return into the parent's test harness.
        unsafe { libc::_exit(0) }
    }

    fn assert_passes(mut self) {
        let mut verdict = String::new();
        self.verdict.read_to_string(&mut verdict).expect("the child's verdict");
        assert_eq!(waitpid(self.pid, None), Ok(WaitStatus::Exited(self.pid, 0)));
        assert!(verdict == Self::PASSED, "the child says: {verdict}");
    }
}

/// A socket in the middle of its work, with packets in the program's hands.
struct AtWork {
    socket: Socket,
    batch: Batch,
    frame: Frame,
}

impl AtWork {
    fn open(rig: &Rig) -> Self {
        let mut socket = rig.socket();
        let frame = socket.recv_one_timeout(PATIENCE).unwrap().unwrap();
        let mut batch = socket.batch(8);
        assert!(socket.recv_timeout(&mut batch, PATIENCE).unwrap() > 0);
        Self { socket, batch, frame }
    }

    fn assert_calls_are_refused(&mut self, rig: &Rig) {
        let Self { socket, batch, .. } = self;
        let umem = socket.umem();
        let mut empty = socket.batch(8);
        let results = [
            socket.recv(&mut empty).map(drop),
            socket.recv_one().map(drop),
            socket.recycle(batch),
            socket.send_all(batch),
            socket.send_one(&rig.outbound(b"from the child")),
            socket.alloc(&mut empty, 1, 60).map(drop),
            socket.flush(),
            empty.push(&[0; 60]),
            rig.binding().tx(&umem).map(drop),
        ];
        for result in results {
            assert_fails(result, ErrorKind::Forked, &["forked", "open it again"]);
        }
    }

    /// The frame is unreadable, and its address is not free for other memory to take.
    fn assert_frame_is_fenced_off(&self) {
        // The kernel reports a bad address where the program's own read would be a SIGSEGV.
        let (mut sink, _other_end) = UnixStream::pair().unwrap();
        assert_eq!(sink.write(&self.frame).unwrap_err().raw_os_error(), Some(libc::EFAULT));

        let size = unistd::sysconf(unistd::SysconfVar::PAGE_SIZE).unwrap().unwrap() as usize;
        let page = self.frame.as_ptr().map_addr(|address| address & !(size - 1)).cast_mut();
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: with these flags, no existing mapping is touched.
        let mapped = unsafe { libc::mmap(page.cast(), size, libc::PROT_READ, flags, -1, 0) };
        assert_eq!((mapped, Errno::last()), (libc::MAP_FAILED, Errno::EEXIST));
    }
}

#[test]
#[cfg(feature = "udp")]
fn a_child_that_is_forked_just_after_a_udp_socket_has_closed_gets_the_fast_path() {
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let builder =
                xskit::net::BlockingUdpSocket::builder(rig.near.name()).frames_per_queue(512);
            let builder = builder.fast_path(xskit::Want::Required);
            let bind = || builder.bind(([0; 4], PORT).into()).unwrap();
            drop(bind());
            let (child, ()) = Forked::with((), |()| assert_eq!(bind().mode(), Mode::Native));
            child.assert_passes();
        });
    });
}

#[test]
fn a_forked_child_is_refused_and_the_parent_carries_on() {
    let in_child = |rig: &Rig, mut inherited: AtWork| {
        inherited.assert_calls_are_refused(rig);
        inherited.assert_frame_is_fenced_off();
        Rig::with(Mode::Native, |own| {
            // Its UMEM is just the size that would fit a hole left by the parent's.
            let mut socket = own.socket();
            let _flood = own.flood();
            assert_flood_arrives(own, &mut socket);
            inherited.assert_frame_is_fenced_off();
            let run = Executor::new().run([inherited.socket], |_| |_, _| Ok(()));
            assert_fails(run, ErrorKind::Forked, &["forked"]);
            drop((inherited.batch, inherited.frame));
            assert_flood_arrives(own, &mut socket);
        });
    };
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let flood = rig.flood();
            let (child, mut own) = Forked::with(AtWork::open(rig), |copy| in_child(rig, copy));
            // Were the pages copied on write, this would part the parent from the kernel's.
            own.frame.fill(0xa5);
            assert_flood_arrives(rig, &mut own.socket);
            child.assert_passes();

            let _flood = renew(rig, flood);
            assert_flood_arrives(rig, &mut own.socket);
            assert!(own.frame.iter().all(|&byte| byte == 0xa5));
            assert!(own.batch.iter().all(|packet| packet == rig.inbound(&[0; 18])));
            drop(own);
            assert_flood_arrives(rig, &mut rig.socket());
        });
    });
}

#[test]
fn a_daemon_drops_what_it_inherited_and_takes_the_queue_again() {
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let _flood = rig.flood();
            // `daemon` ends the process that calls it, so that cannot be the test's.
            let (launcher, ()) = Forked::with((), |()| {
                let mut inherited = AtWork::open(rig);
                let launcher = Pid::this();
                unistd::daemon(true, true).unwrap();
                limit_lifetime();
                wait_until("the launcher has ended", || Pid::parent() != launcher);
                inherited.assert_calls_are_refused(rig);
                inherited.assert_frame_is_fenced_off();
                // The UMEM alone must not keep the queue bound.
                let _umem = inherited.socket.umem();
                drop(inherited);
                assert_flood_arrives(rig, &mut rig.socket());
            });
            launcher.assert_passes();
        });
    });
}

pub fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn with_descriptor_limit<T>(limit: u64, work: impl FnOnce() -> T) -> T {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, limit, hard).unwrap();
    let result = work();
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard).unwrap();
    result
}

/// Allows one more descriptor each time, from none, so that `attempt` fails at each place where it
/// needs one. It is given what `prepare` made with no limit.
fn starve_of_descriptors<P, T>(
    prepare: impl Fn() -> P,
    attempt: impl Fn(P) -> xskit::Result<T>,
) -> T {
    let before = open_descriptors();
    for spare in 0..64 {
        let prepared = prepare();
        let lowest_free = File::open("/proc/self/stat").unwrap().as_raw_fd() as u64;
        match with_descriptor_limit(lowest_free + spare, || attempt(prepared)) {
            Ok(value) if spare > 0 => return value,
            result => {
                println!("with {spare} descriptors to spare");
                let words = ["no file descriptors left", "ulimit -n"];
                assert_fails(result.map(drop), ErrorKind::ResourceLimit, &words);
            }
        }
        assert_eq!(open_descriptors(), before);
    }
    panic!("no number of descriptors is enough");
}

#[test]
fn opening_names_the_descriptor_limit_wherever_it_strikes() {
    in_own_process(|| {
        Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
            let flood = rig.flood();
            // With the defaults, a shortage could also be mistaken for a reason to fall back.
            let builder = Port::builder("near0", Filter::udp_port(PORT)).umem(rig.umem());
            let nothing_attached = || rig.await_no_program();
            let mut port = starve_of_descriptors(nothing_attached, |()| builder.open());
            assert_eq!((port.mode(), port.sockets().len()), (Mode::Native, 2));
            let _flood = renew(rig, flood);
            assert_flood_arrives(rig, &mut port.sockets_mut()[0]);
        });
    });
}

#[test]
fn the_executor_names_the_descriptor_limit_wherever_it_strikes() {
    in_own_process(|| {
        limit_lifetime();
        Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
            let open = || (rig.port(Filter::udp_port(PORT)).open().unwrap(), rig.flood());
            for futures in [false, true] {
                let counters = starve_of_descriptors(open, |(port, _flood)| {
                    let counters = port.counters();
                    let executor = Executor::new();
                    let handle = executor.handle();
                    if futures {
                        return executor
                            .run_async(port, async |mut socket| {
                                socket.recv(&mut socket.batch(8)).await.map(|_| handle.stop())
                            })
                            .map(|()| counters);
                    }
                    let stop = |_: &mut Batch, _: &mut Socket| {
                        handle.stop();
                        Ok(())
                    };
                    executor.run(port, |_| &stop).map(|()| counters)
                });
                assert!(counters.read().rx_packets > 0);
            }
        });
    });
}

/// Holds this thread, and those it starts, to `bytes` of locked memory. The kernel sums that by
/// real user id, so the process takes one that nothing else has.
pub fn limit_locked_memory(bytes: u64) {
    let nobody_else = Uid::from_raw((1 << 30) + std::process::id());
    let effective = Uid::effective();
    unistd::setresuid(nobody_else, effective, effective).unwrap();
    caps::drop(None, CapSet::Effective, Capability::CAP_IPC_LOCK).unwrap();
    setrlimit(Resource::RLIMIT_MEMLOCK, bytes, bytes).unwrap();
}

#[test]
fn exhausted_locked_memory_is_named_and_returns_when_a_socket_closes() {
    in_own_process(|| {
        Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
            let _flood = rig.flood();
            limit_locked_memory(3 << 20);
            let umem = rig.umem().frames(512).frame_size(4096);
            let mut first = rig.socket_with(umem.clone(), rig.options());
            let second = umem.build().unwrap();
            let binding = Binding::new("near0", 1).options(rig.options());
            let words = ["near0 queue 1", "2048 KiB", "3072 KiB", "ulimit -l"];
            assert_fails(binding.rx_tx(&second), ErrorKind::ResourceLimit, &words);
            assert_eq!(second.census().pool, second.frames());
            assert_flood_arrives(rig, &mut first);

            drop(first);
            wait_until("the second socket fits", || binding.rx_tx(&second).is_ok());
        });
    });
}

#[test]
fn a_child_cannot_change_a_set_that_its_parent_has_loaded() {
    use xskit::filter::AddressSet;
    use xskit::{Action, Match};

    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let loaded = AddressSet::new();
            loaded.insert(rig.far.ipv4()).unwrap();
            let program = rig.program(Filter::none().rule(Match::source_in(&loaded), Action::Drop));
            let unused = AddressSet::new();
            let (child, program) = Forked::with(program, |program| {
                assert_eq!(loaded.clear().unwrap_err().kind(), ErrorKind::Forked);
                assert!(loaded.contains(rig.far.ipv4()));
                assert!(unused.insert(rig.far.ipv4()).unwrap());
                drop(program);
            });
            child.assert_passes();
            rig.client().send(b"still dropped").unwrap();
            wait_until("it is dropped", || program.statistics().unwrap().drop == 1);
        });
    });
}
