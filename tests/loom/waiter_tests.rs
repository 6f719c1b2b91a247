//! Calls on UDP sockets that share a ring, and hand the watch over it to each other.
//!
//! The lists of waiters are the library's. The steps around them are those of `src/net/udp/receiver/wait.rs`,
//! with no watchdog to step in. So a lost wake-up is a deadlock, which loom reports.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Wake, Waker};

use loom::sync::{Condvar, Mutex};
use loom::thread;

use crate::waiters::{Ticket, Waiters};

/// What the lists do with a waker.
pub enum Call {
    Wake(Waker),
    Drop(Waker),
}

impl Call {
    pub fn run_unlocked(self) {
        match self {
            Self::Wake(waker) => waker.wake(),
            Self::Drop(waker) => drop(waker),
        }
    }
}

/// loom's `unpark` would also end a wait for a lock.
#[derive(Default)]
struct Task {
    is_woken: Mutex<bool>,
    change: Condvar,
}

impl Task {
    fn sleep(&self) {
        let mut is_woken = self.is_woken.lock().unwrap();
        while !*is_woken {
            is_woken = self.change.wait(is_woken).unwrap();
        }
        *is_woken = false;
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        *self.is_woken.lock().unwrap() = true;
        self.change.notify_one();
    }
}

#[derive(Default)]
struct Ring {
    /// For each packet, the index of its socket.
    packets: VecDeque<usize>,
    /// Like a runtime, it remembers only the latest.
    watcher: Option<Waker>,
}

struct Socket {
    /// Its place among those that wait for the ring.
    receiver: Mutex<Ticket>,
    /// The number of its datagrams, and its calls.
    inbox: Mutex<(usize, Waiters)>,
}

struct Stack {
    ring: Mutex<Ring>,
    group: Mutex<Waiters>,
    sockets: [Socket; 2],
}

/// One call that receives.
struct Wait<'a> {
    stack: &'a Stack,
    socket: &'a Socket,
    ticket: Ticket,
    task: Arc<Task>,
    waker: Waker,
}

impl Stack {
    fn new() -> Rc<Self> {
        let socket = || Socket {
            receiver: Mutex::default(),
            inbox: Mutex::new((0, Waiters::with_capacity(2))),
        };
        let group = Mutex::new(Waiters::with_capacity(2));
        Rc::new(Self { ring: Mutex::default(), group, sockets: [socket(), socket()] })
    }

    fn arrive(&self, socket: usize) {
        let mut ring = self.ring.lock().unwrap();
        ring.packets.push_back(socket);
        if let Some(watcher) = ring.watcher.take() {
            watcher.wake();
        }
    }

    /// Gives one packet to its socket, if there is any.
    fn read_ring(&self) -> bool {
        let Some(socket) = self.ring.lock().unwrap().packets.pop_front() else { return false };
        let (datagrams, waiters) = &mut *self.sockets[socket].inbox.lock().unwrap();
        *datagrams += 1;
        if *datagrams == 1 {
            waiters.wake_leader();
        }
        true
    }

    fn wait(&self, socket: usize) -> Wait<'_> {
        let task = Arc::<Task>::default();
        let waker = Arc::clone(&task).into();
        Wait { stack: self, socket: &self.sockets[socket], ticket: Ticket::default(), task, waker }
    }

    fn receive(&self, socket: usize) {
        let mut wait = self.wait(socket);
        while !wait.poll() {
            wait.task.sleep();
        }
        wait.leave();
    }
}

impl Wait<'_> {
    /// Says whether it has taken a datagram.
    fn poll(&mut self) -> bool {
        loop {
            if self.take() {
                return true;
            }
            let mut receiver = self.socket.receiver.lock().unwrap();
            if !self.stack.read_ring() && self.enter(&mut receiver) {
                return false;
            }
        }
    }

    fn take(&self) -> bool {
        let (datagrams, waiters) = &mut *self.socket.inbox.lock().unwrap();
        waiters.note_awake(&self.ticket, &self.waker);
        let has_one = *datagrams > 0;
        *datagrams -= usize::from(has_one);
        has_one
    }

    /// Says whether it may sleep.
    fn enter(&mut self, receiver: &mut Ticket) -> bool {
        let mut inbox = self.socket.inbox.lock().unwrap();
        if inbox.0 > 0 {
            return false;
        }
        let leads_socket = inbox.1.enter(&mut self.ticket, &self.waker);
        drop(inbox);
        if !leads_socket {
            return true;
        }
        let mut group = self.stack.group.lock().unwrap();
        if !group.enter(receiver, &self.waker) {
            return true;
        }
        let mut ring = self.stack.ring.lock().unwrap();
        ring.watcher = Some(self.waker.clone());
        ring.packets.is_empty()
    }

    fn leave(mut self) {
        if !self.ticket.is_held() {
            return;
        }
        let mut receiver = self.socket.receiver.lock().unwrap();
        let mut inbox = self.socket.inbox.lock().unwrap();
        inbox.1.leave(&mut self.ticket);
        if !inbox.1.has_sleepers() {
            drop(inbox);
            self.stack.group.lock().unwrap().leave(&mut receiver);
        }
    }
}

/// One thread does `first`, another receives on the socket `second`, and packets come for `arrivals`.
fn check(first: fn(&Stack), second: usize, arrivals: &'static [usize]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let stack = Stack::new();
        let [one, other] = [(); 2].map(|()| Rc::clone(&stack));
        let threads =
            [thread::spawn(move || first(&one)), thread::spawn(move || other.receive(second))];
        for &socket in arrivals {
            stack.arrive(socket);
        }
        for thread in threads {
            thread.join().unwrap();
        }
        assert!(stack.group.lock().unwrap().is_empty());
    });
}

#[test]
fn each_of_two_sockets_gets_its_datagram() {
    check(|stack| stack.receive(0), 1, &[0, 1]);
}

#[test]
fn each_of_two_calls_on_one_socket_gets_a_datagram() {
    check(|stack| stack.receive(0), 0, &[0, 0]);
}

#[test]
fn a_call_that_is_cancelled_hands_the_ring_to_another_socket() {
    let cancelled = |stack: &Stack| {
        let mut wait = stack.wait(0);
        assert!(!wait.poll());
        wait.leave();
    };
    check(cancelled, 1, &[1]);
}

#[test]
fn a_call_that_is_cancelled_hands_its_wake_up_to_another_call() {
    let cancelled = |stack: &Stack| {
        let mut wait = stack.wait(0);
        let has_taken = wait.poll();
        wait.leave();
        if has_taken {
            stack.arrive(0);
        }
    };
    check(cancelled, 0, &[0]);
}
