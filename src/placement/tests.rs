//! The choice of cores, on described machines.

use std::collections::BTreeSet;

use super::Work;
use super::choice::{Choice, DriverCore, Reason, Request, choose};
use crate::device::Machine;

/// Four chiplets of eight cores, each chiplet with its own L3 cache. Core N's sibling is N + 32.
fn epyc() -> Machine {
    Machine::described(1, 4, 8, 2)
}

/// Two sockets of eight cores. Core N's sibling is N + 16.
fn xeons() -> Machine {
    Machine::described(2, 1, 8, 2)
}

fn request(work: Work, driver: DriverCore) -> Request {
    Request { work, driver, chosen: None }
}

/// For a socket on every queue, where the queues' interrupts are on these cores.
fn plan(machine: &Machine, work: Work, interrupts: &[usize]) -> Vec<Choice> {
    let requests: Vec<_> =
        interrupts.iter().map(|&core| request(work, DriverCore::Known(core))).collect();
    choose(machine, &interrupts.iter().copied().collect(), &requests)
}

fn cores(choices: &[Choice]) -> Vec<Option<usize>> {
    choices.iter().map(|choice| choice.core).collect()
}

fn pinned(choices: &[Choice]) -> Vec<usize> {
    choices.iter().map(|choice| choice.core.unwrap()).collect()
}

fn workers(choices: &[Choice]) -> Vec<usize> {
    choices.iter().map(|choice| choice.worker).collect()
}

#[test]
fn receivers_get_whole_cores_on_their_interrupts_chiplets() {
    assert_eq!(pinned(&plan(&epyc(), Work::Receive, &[0, 9, 16, 31])), [1, 8, 17, 24]);
    let crowded = pinned(&plan(&epyc(), Work::Receive, &[8, 9, 10, 11]));
    let physical: BTreeSet<_> = crowded.iter().map(|core| core % 32).collect();
    assert_eq!(physical, [12, 13, 14, 15].into());
}

#[test]
fn senders_and_busy_pollers_sit_on_their_interrupts() {
    for work in [Work::Send, Work::BusyPoll] {
        assert_eq!(pinned(&plan(&epyc(), work, &[0, 9, 16, 63])), [0, 9, 16, 63]);
        // Only one can have that core, and the other stays on the chiplet.
        assert_eq!(pinned(&plan(&epyc(), work, &[9, 9, 8])), [9, 11, 8]);
    }
}

#[test]
fn with_an_interrupt_on_each_physical_core_a_receiver_takes_the_sibling_of_its_own() {
    let interrupts: Vec<_> = (0..16).collect();
    assert_eq!(pinned(&plan(&xeons(), Work::Receive, &interrupts)), Vec::from_iter(16..32));
}

#[test]
fn a_receiver_stays_on_its_interrupts_socket_or_is_not_pinned() {
    let first_socket: Vec<_> = (0..8).chain(16..24).collect();
    let choices = plan(&xeons(), Work::Receive, &first_socket);
    assert_eq!(cores(&choices), [None; 16]);
    assert_eq!(workers(&choices), Vec::from_iter(0..16));
    assert_eq!(pinned(&plan(&xeons(), Work::Receive, &[8])), [9]);
}

#[test]
fn nodes_divide_a_cache_that_spans_them() {
    let mut machine = xeons();
    for core in &mut machine.cores {
        core.l3 = 0;
    }
    assert_eq!(pinned(&plan(&machine, Work::Receive, &[15])), [8]);
}

#[test]
fn a_small_vm_has_a_core_for_the_worker_only_with_one_queue() {
    for vm in [Machine::described(1, 1, 1, 2), Machine::described(1, 1, 2, 1)] {
        assert_eq!(pinned(&plan(&vm, Work::Receive, &[0])), [1]);
        assert_eq!(pinned(&plan(&vm, Work::Receive, &[1])), [0]);
        let choices = plan(&vm, Work::Receive, &[0, 1]);
        assert_eq!(cores(&choices), [None, None]);
        assert_eq!(workers(&choices), [0, 1]);
        assert_eq!(choices[0].reason, Reason::NoFreeCore);
    }
}

#[test]
fn a_cpuset_limits_the_cores_and_the_number_of_workers() {
    let machine = epyc().with_cpuset(&[10, 20]);
    let choices = plan(&machine, Work::Receive, &[0, 8, 9, 24]);
    assert_eq!(cores(&choices), [None, Some(10), None, None]);
    assert_eq!(workers(&choices), [0, 1, 0, 0]);
    // A sender whose interrupt is outside the cpuset still keeps to its chiplet.
    assert_eq!(pinned(&plan(&machine, Work::Send, &[16, 10])), [20, 10]);
    let choices = plan(&machine, Work::Send, &[16, 8, 9, 17]);
    assert_eq!(pinned(&choices), [20, 10, 10, 20]);
    assert_eq!(workers(&choices), [0, 1, 1, 0]);
}

#[test]
fn the_users_cores_are_taken_as_they_are_and_avoided_by_the_others() {
    let on_interrupt = Request { chosen: Some(8), ..request(Work::Receive, DriverCore::Known(8)) };
    let beside = Request { chosen: Some(9), ..on_interrupt };
    let free = Request { chosen: None, ..on_interrupt };
    let choices = choose(&epyc(), &[8].into(), &[free, on_interrupt, beside, beside]);
    assert_eq!(pinned(&choices), [10, 8, 9, 9]);
    assert_eq!(workers(&choices), [0, 1, 2, 2]);
}

#[test]
fn processes_with_a_queue_each_choose_different_cores() {
    let interrupts = BTreeSet::from([8, 9, 10, 11]);
    let alone =
        |&core| choose(&epyc(), &interrupts, &[request(Work::Receive, DriverCore::Known(core))])[0];
    assert_eq!(pinned(&Vec::from_iter(interrupts.iter().map(alone))), [12, 13, 14, 15]);
}

#[test]
fn only_an_interface_that_has_no_interrupts_is_pinned_without_one() {
    let vm = Machine::described(1, 1, 2, 1);
    let three = |driver| choose(&vm, &BTreeSet::new(), &[request(Work::Receive, driver); 3]);
    assert_eq!(pinned(&three(DriverCore::None)), [1, 0, 1]);
    assert_eq!(workers(&three(DriverCore::None)), [0, 1, 0]);
    assert_eq!(cores(&three(DriverCore::Unknown)), [None; 3]);
    assert_eq!(workers(&three(DriverCore::Unknown)), [0, 1, 0]);
}

#[test]
fn no_receiver_is_ever_pinned_to_an_interrupt_or_outside_the_cpuset() {
    let mut rng = fastrand::Rng::with_seed(29);
    for _ in 0..500 {
        let machine =
            Machine::described(rng.usize(1..3), rng.usize(1..4), rng.usize(1..6), rng.usize(1..3));
        let count = machine.cores.len();
        let mut cpuset: Vec<_> = (0..count).filter(|_| rng.u8(..4) > 0).collect();
        cpuset.push(rng.usize(..count));
        let machine = machine.with_cpuset(&cpuset);
        let interrupts: Vec<_> =
            (0..rng.usize(1..=count + 2)).map(|_| rng.usize(..count)).collect();
        let choices = plan(&machine, Work::Receive, &interrupts);
        for (choice, &interrupt) in choices.iter().zip(&interrupts) {
            assert!(choice.worker < machine.allowed().count());
            let Some(core) = choice.core else { continue };
            assert!(cpuset.contains(&core) && !interrupts.contains(&core));
            if choice.reason != Reason::SharesWorker {
                assert_eq!(machine.cores[core].l3_group(), machine.cores[interrupt].l3_group());
            }
        }
    }
}
