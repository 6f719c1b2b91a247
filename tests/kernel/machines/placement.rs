//! What the guests with four cores check of placement. Cores 0 and 1 are one node and L3 group, and cores 2
//! and 3 the other.

use std::sync::Mutex;
use std::{fs, thread};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use serde_json::{Value, json};
use xskit::executor::{Executor, Wait};
use xskit::socket::Direction;
use xskit::testing::Link;
use xskit::{Filter, Port, PortBuilder, Umem};

use crate::executor::allowed_cores;
use crate::tool::xskit;
use crate::tune::shell;

const ANY_CORE: [usize; 4] = [0, 1, 2, 3];

/// A NIC in a guest.
pub struct Nic {
    pub link: Link,
    /// The ends of the names that a queue's interrupts may have, with the one for receiving first.
    pub names: fn(&Link, usize) -> Vec<String>,
}

impl Nic {
    pub fn interrupts(&self, queue: usize) -> Vec<u32> {
        let table = fs::read_to_string("/proc/interrupts").unwrap();
        let number = |name: String| {
            let row = table.lines().find(|row| row.ends_with(&name))?;
            row.split(':').next()?.trim().parse::<u32>().ok()
        };
        (self.names)(&self.link, queue).into_iter().filter_map(number).collect()
    }

    /// What the interrupts of each queue are allowed.
    pub fn affinities(&self) -> Vec<String> {
        let queues = self.link.device().unwrap().rx_queues() as usize;
        let read = |irq| fs::read_to_string(format!("/proc/irq/{irq}/smp_affinity_list")).unwrap();
        let interrupts = (0..queues).flat_map(|queue| self.interrupts(queue));
        interrupts.map(|irq| read(irq).trim().to_owned()).collect()
    }

    /// Gives it a queue for each of `cores`, whose interrupts go there.
    pub fn steer(&self, cores: &[usize]) {
        shell(&self.link, &format!("ethtool -L {} combined {}", self.link.name(), cores.len()));
        self.move_interrupts(cores);
    }

    fn move_interrupts(&self, cores: &[usize]) {
        for (queue, core) in cores.iter().enumerate() {
            let interrupts = self.interrupts(queue);
            assert!(!interrupts.is_empty(), "queue {queue} has no interrupt");
            for irq in interrupts {
                fs::write(format!("/proc/irq/{irq}/smp_affinity_list"), core.to_string()).unwrap();
            }
        }
    }

    fn port(&self) -> PortBuilder {
        Port::builder(self.link.name(), Filter::none()).umem(Umem::builder().frames(1024))
    }
}

/// For each socket, the cores that its worker's thread may really run on.
fn cores_of_workers<D: Direction>(executor: Executor, port: Port<D>) -> Vec<Vec<usize>> {
    let handle = executor.handle();
    let seen = Mutex::new(vec![Vec::new(); port.sockets().len()]);
    let note = async |socket: xskit::executor::AsyncSocket<D>| {
        seen.lock().unwrap()[socket.info().queue() as usize] = allowed_cores();
        Ok(())
    };
    executor.run_async(port, note).unwrap();
    let seen = seen.into_inner().unwrap();
    for (place, cores) in handle.placement().iter().zip(&seen) {
        assert_eq!(place.core.map_or_else(allowed_cores, |core| vec![core]), *cores, "{place}");
    }
    seen
}

fn nodes(port: &Port) -> Vec<u32> {
    port.sockets().iter().map(|socket| socket.umem().numa_node().unwrap()).collect()
}

pub fn workers_and_memory_follow_the_interrupts(nic: &Nic) {
    let _inside = nic.link.namespace().enter().unwrap();
    nic.steer(&[2, 1]);
    let before = nic.affinities();
    let port = nic.port().open().unwrap();
    assert_eq!(nodes(&port), [1, 0]);
    assert_eq!(cores_of_workers(Executor::new(), port), [[3], [0]]);
    assert_eq!(cores_of_workers(Executor::new(), nic.port().open_senders().unwrap()), [[2], [1]]);
    let polling = Executor::new().wait(Wait::BusyPoll);
    assert_eq!(cores_of_workers(polling, nic.port().open().unwrap()), [[2], [1]]);
    assert_eq!(nic.affinities(), before);

    let probe = xskit(&format!("probe -i {} --json", nic.link.name())).output().unwrap();
    let probe: Value = serde_json::from_slice(&probe.stdout).unwrap();
    let first = json!({
        "queue": 0, "interrupt": nic.interrupts(0)[0], "interrupt_core": 2, "worker_core": 3, "node": 1
    });
    assert_eq!(probe["interfaces"][0]["placement"][0], first);
}

pub fn a_worker_that_may_not_busy_poll_keeps_off_its_interrupt(nic: &Nic) {
    let _inside = nic.link.namespace().enter().unwrap();
    nic.steer(&[2, 1]);
    let port = nic.port().open().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            caps::drop(None, caps::CapSet::Effective, caps::Capability::CAP_NET_ADMIN).unwrap();
            assert_eq!(cores_of_workers(Executor::new().wait(Wait::BusyPoll), port), [[3], [0]]);
        });
    });
}

pub fn with_an_interrupt_on_every_core_the_scheduler_chooses(nic: &Nic) {
    let _inside = nic.link.namespace().enter().unwrap();
    nic.steer(&ANY_CORE);
    assert_eq!(cores_of_workers(Executor::new(), nic.port().open().unwrap()), [ANY_CORE; 4]);
    let probe = xskit(&format!("probe -i {}", nic.link.name())).output().unwrap();
    assert!(
        String::from_utf8(probe.stdout).unwrap().contains("4 of its 4 queues have no free core")
    );
}

pub fn the_cpuset_and_the_users_choice_come_first(nic: &Nic) {
    let _inside = nic.link.namespace().enter().unwrap();
    nic.steer(&[2, 1]);
    let port = nic.port().cores([1, 2]).open().unwrap();
    assert_eq!(nodes(&port), [0, 1]);
    assert_eq!(cores_of_workers(Executor::new(), port), [[1], [2]]);
    assert_eq!(
        cores_of_workers(Executor::new().cores([2]), nic.port().open().unwrap()),
        [[2], [2]]
    );

    thread::scope(|scope| {
        scope.spawn(|| {
            let mut cpuset = CpuSet::new();
            for core in 0..3 {
                cpuset.set(core).unwrap();
            }
            sched_setaffinity(Pid::from_raw(0), &cpuset).unwrap();
            let port = nic.port().open().unwrap();
            let places = port.placement().unwrap();
            assert_eq!(cores_of_workers(Executor::new(), port), [&[0, 1, 2][..], &[0]]);
            places[1].pin_this_thread().unwrap();
            assert_eq!(allowed_cores(), [0]);
        });
    });
}

/// Makes a test of each check, for the NIC that `$on_nic` gives.
macro_rules! placement_tests {
    ($on_nic:ident) => {
        placement_tests!(
            $on_nic:
            workers_and_memory_follow_the_interrupts,
            a_worker_that_may_not_busy_poll_keeps_off_its_interrupt,
            with_an_interrupt_on_every_core_the_scheduler_chooses,
            the_cpuset_and_the_users_choice_come_first
        );
    };
    ($on_nic:ident: $($check:ident),+) => {$(
        #[test]
        fn $check() {
            $on_nic(super::placement::$check);
        }
    )+};
}
pub(super) use placement_tests;
