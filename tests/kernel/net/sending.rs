//! Sending on the fast path: from several threads, just before an exit, and through the `Sink`.

#![expect(unsafe_code, reason = "no dependency wraps seccomp")]

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::process::Stdio;
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;
use std::{mem, thread};

use futures_util::SinkExt;
use nix::poll::{PollFd, PollFlags, poll};
use xskit::net::{BlockingUdpSocket, UdpFramed};
use xskit::testing::VethPair;
use xskit::{Filter, Mode, Port};

use super::helpers::{blocking_socket, echo_once_blocking, wildcard};
use super::{bind, via_kernel, with_both_families};
use crate::examples::Example;
use crate::rig::{
    HEADERS, PATIENCE, PORT, Rig, datagram, in_own_process, numbered, second_process, skip,
    unhide_tags, wait_until,
};

#[test]
fn each_sending_thread_keeps_to_a_queue_and_they_do_not_all_share_one() {
    const THREADS: usize = 4;
    const EACH: usize = 20;
    // The threads of other tests could take turns with these in the choice of queues.
    in_own_process(|| {
        Rig::with_veth(VethPair::builder().queues(THREADS as u32), Mode::Native, |rig| {
            // A veth receives on the queue with the number of the one that its peer sent on.
            let far_builder = Port::builder(rig.far.name(), Filter::udp_port(PORT));
            let mut far_port = rig.far.namespace().run(|| far_builder.open()).unwrap().unwrap();
            let socket = &blocking_socket(rig, PORT);
            let destination = (rig.far.ipv4(), PORT);
            let barrier = &Barrier::new(THREADS);
            thread::scope(|scope| {
                for sender in 0..THREADS as u8 {
                    scope.spawn(move || {
                        for _ in 0..EACH {
                            socket.send_to(&[sender], destination).unwrap();
                        }
                        // No thread may free its queue for a later one.
                        barrier.wait();
                    });
                }
            });
            assert_eq!(via_kernel(socket), (0, 0));

            let mut arrivals = Vec::new();
            wait_until("every datagram has come", || {
                for (queue, receiver) in far_port.sockets_mut().iter_mut().enumerate() {
                    while let Some(packet) = receiver.recv_one_timeout(Duration::ZERO).unwrap() {
                        arrivals.push((packet[HEADERS], queue));
                    }
                }
                arrivals.len() == THREADS * EACH
            });
            let senders_and_queues: BTreeSet<_> = arrivals.into_iter().collect();
            assert_eq!(senders_and_queues.len(), THREADS, "{senders_and_queues:?}");
            let queues: BTreeSet<_> = senders_and_queues.iter().map(|&(_, queue)| queue).collect();
            assert!(queues.len() > 1, "{senders_and_queues:?}");
        });
    });
}

/// Holds each `sendto` system call of one thread until it is released.
struct SendtoTrap(OwnedFd);

impl SendtoTrap {
    fn on_this_thread() -> io::Result<Self> {
        let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut filter = [
            // The number of the system call is the first field.
            instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_sendto as u32),
            instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_USER_NOTIF),
            instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        let operation = libc::SECCOMP_SET_MODE_FILTER;
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        // SAFETY: `program` points to `filter`, and the kernel copies both during the call.
        let fd = unsafe { libc::syscall(libc::SYS_seccomp, operation, flags, &raw const program) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the call has just made this descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) }))
    }

    fn holds_a_call(&self) -> bool {
        let mut fds = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
        poll(&mut fds, 0_u8).unwrap();
        fds[0].revents().unwrap().contains(PollFlags::POLLIN)
    }

    fn release_the_call(&self) {
        let fd = self.0.as_raw_fd();
        // SAFETY: it has only integers, and the kernel wants them zeroed.
        let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
        // SAFETY: this request writes one `seccomp_notif`.
        let status = unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) };
        assert_eq!(status, 0);
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
        // SAFETY: this request reads one `seccomp_notif_resp`.
        let status = unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) };
        assert_eq!(status, 0);
    }
}

#[test]
fn a_thread_that_is_held_up_in_its_system_call_does_not_hold_up_another() {
    for queues in [2, 1] {
        Rig::with_veth(VethPair::builder().queues(queues), Mode::Native, |rig| {
            let socket = Arc::new(blocking_socket(rig, PORT));
            let client = rig.client();
            let destination = client.local_addr().unwrap();
            let (trap_sender, trap_receiver) = mpsc::channel();
            let held_socket = Arc::clone(&socket);
            let held = thread::spawn(move || {
                // Whatever a thread's first send sets up is done before the trap.
                held_socket.send_to(b"first", destination).unwrap();
                trap_sender.send(SendtoTrap::on_this_thread()).unwrap();
                held_socket.send_to(b"held", destination).unwrap();
            });
            let trap = match trap_receiver.recv().unwrap() {
                Ok(trap) => trap,
                Err(error) => return skip(format!("it needs seccomp's notifications: {error}")),
            };
            wait_until("the thread is held", || trap.holds_a_call());

            let free_socket = Arc::clone(&socket);
            let free = thread::spawn(move || free_socket.send_to(b"free", destination).unwrap());
            wait_until(&format!("the other has sent, with {queues} queues"), || free.is_finished());
            assert_eq!(datagram(&client), b"first");
            // On one queue, the free thread's system call sends the held datagram too.
            let mut payloads = BTreeSet::new();
            while !payloads.contains(&b"free"[..]) {
                payloads.insert(datagram(&client));
            }

            wait_until("the held thread has sent", || {
                if trap.holds_a_call() {
                    trap.release_the_call();
                }
                held.is_finished()
            });
            held.join().unwrap();
            if !payloads.contains(&b"held"[..]) {
                assert_eq!(datagram(&client), b"held");
            }
            assert_eq!(via_kernel(&socket), (0, 0));
        });
    }
}

/// Echoes as many datagrams as its input says, and exits with the socket still open.
fn echo_and_exit() {
    // With so long a delay, even a slow machine's burst is dense enough to coalesce.
    let builder = BlockingUdpSocket::builder("near0").coalesce(Duration::from_millis(100));
    let socket = builder.bind(wildcard(PORT)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    eprintln!("bound");
    let count: u32 = io::read_to_string(io::stdin()).unwrap().parse().unwrap();
    for _ in 0..count {
        echo_once_blocking(&socket);
    }
    std::process::exit(0);
}

#[test]
fn every_datagram_leaves_though_the_process_exits_as_the_last_send_returns() {
    let Some(server_command) = second_process(echo_and_exit) else { return };
    // The exit comes after a lone datagram, at the end of a burst, and in the midst of one.
    for (queries, answers) in [(1, 1), (200, 200), (200, 150), (200, 20)] {
        Rig::with(Mode::Native, |rig| {
            unhide_tags(&rig.near);
            let client = rig.client();
            let (input, mut to_server) = io::pipe().unwrap();
            let mut server = Example::of(server_command().stdin(Stdio::from(input)));
            assert_eq!(server.next_message(), "bound\n");
            for number in 0..queries {
                client.send(&numbered(number)).unwrap();
            }
            rig.assert_ping_works();
            write!(to_server, "{answers}").unwrap();
            drop(to_server);
            server.finish(0);
            for number in 0..answers {
                assert_eq!(datagram(&client), numbered(number));
            }
            rig.await_no_program();
        });
    }
}

#[test]
fn the_sink_sends_what_it_was_fed_with_few_kicks() {
    const COUNT: u32 = 200;
    with_both_families(async |rig| {
        let socket = bind(rig);
        let client = rig.client();
        let destination = client.local_addr().unwrap();
        let mut sink = UdpFramed::new(&socket);
        for closes in [false, true] {
            let kicks_before = socket.statistics().unwrap().kicks;
            for number in 0..COUNT {
                sink.feed((numbered(number).into(), destination)).await.unwrap();
            }
            if closes {
                sink.close().await.unwrap();
            } else {
                sink.flush().await.unwrap();
            }
            for number in 0..COUNT {
                assert_eq!(datagram(&client), numbered(number));
            }
            let kicks = socket.statistics().unwrap().kicks - kicks_before;
            assert!((1..=u64::from(COUNT) / 8).contains(&kicks), "{kicks} kicks");
        }
        assert_eq!(via_kernel(&socket), (0, 0));
    });
}
