//! Choosing a core for each queue's worker. This reads nothing, so tests run it on described machines.

use std::collections::BTreeSet;

use super::Work;
use crate::device::{Core, Machine};

/// Where a queue's driver runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DriverCore {
    /// On the core of the queue's interrupt.
    Known(usize),
    Unknown,
    /// The interface has no interrupts.
    None,
}

/// What is known of one socket.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub(super) work: Work,
    pub(super) driver: DriverCore,
    /// The user's choice.
    pub(super) chosen: Option<usize>,
}

/// Why a socket has its core, or has none.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Reason {
    Chosen,
    OnInterrupt,
    BesideInterrupt,
    NoInterrupt,
    /// Every allowed core has a worker already.
    SharesWorker,
    NoFreeCore,
    UnknownInterrupt,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Choice {
    /// Workers are numbered from 0, in the order of their first sockets.
    pub(super) worker: usize,
    pub(super) core: Option<usize>,
    pub(super) reason: Reason,
}

/// Gives a choice for each request. `interrupts` has the cores that handle any queue of the sockets'
/// NICs, also a queue that has no socket here.
pub(super) fn choose(
    machine: &Machine,
    interrupts: &BTreeSet<usize>,
    requests: &[Request],
) -> Vec<Choice> {
    let mut cores = FreeCores { machine, interrupts, workers: BTreeSet::new() };
    let mut pins: Vec<Option<(usize, Reason)>> = vec![None; requests.len()];
    // Each rule is tried for every socket before the next, since the earlier ones leave less choice.
    let rules =
        [FreeCores::chosen, FreeCores::on_interrupt, FreeCores::beside, FreeCores::anywhere];
    for rule in rules {
        for (request, pin) in requests.iter().zip(&mut pins) {
            if pin.is_none()
                && let Some((core, reason)) = rule(&cores, request)
            {
                cores.workers.insert(core);
                *pin = Some((core, reason));
            }
        }
    }

    // There are no more workers than cores, so that none waits for another's time slice to end.
    let spare = machine.allowed().filter(|core| !cores.workers.contains(&core.number)).count();
    if spare == 0 {
        for (index, request) in requests.iter().enumerate() {
            if pins[index].is_none() {
                pins[index] = cores.shared(request, &pins).map(|core| (core, Reason::SharesWorker));
            }
        }
    }
    number_workers(requests, &pins, spare.max(1))
}

/// Sockets with one core share a worker, and those with none are dealt out to `spare` workers.
fn number_workers(
    requests: &[Request],
    pins: &[Option<(usize, Reason)>],
    spare: usize,
) -> Vec<Choice> {
    #[derive(PartialEq)]
    enum Thread {
        PinnedTo(usize),
        Unpinned(usize),
    }
    let mut threads = Vec::new();
    let mut unpinned = 0;
    let mut choices = Vec::new();
    for (request, pin) in requests.iter().zip(pins) {
        let (thread, reason) = match *pin {
            Some((core, reason)) => (Thread::PinnedTo(core), reason),
            None => {
                let thread = Thread::Unpinned(unpinned % spare);
                unpinned += 1;
                match request.driver {
                    DriverCore::Unknown => (thread, Reason::UnknownInterrupt),
                    _ => (thread, Reason::NoFreeCore),
                }
            }
        };
        let worker = threads.iter().position(|known| *known == thread).unwrap_or(threads.len());
        if worker == threads.len() {
            threads.push(thread);
        }
        choices.push(Choice { worker, core: pin.map(|(core, _)| core), reason });
    }
    choices
}

/// The allowed cores that have neither an interrupt nor a worker.
struct FreeCores<'a> {
    machine: &'a Machine,
    interrupts: &'a BTreeSet<usize>,
    workers: BTreeSet<usize>,
}

impl FreeCores<'_> {
    fn chosen(&self, request: &Request) -> Option<(usize, Reason)> {
        Some((request.chosen?, Reason::Chosen))
    }

    fn on_interrupt(&self, request: &Request) -> Option<(usize, Reason)> {
        let core = self.driver_core(request)?;
        let is_wanted = request.work != Work::Receive;
        if is_wanted && core.is_allowed && !self.workers.contains(&core.number) {
            return Some((core.number, Reason::OnInterrupt));
        }
        None
    }

    fn beside(&self, request: &Request) -> Option<(usize, Reason)> {
        let driver = self.driver_core(request)?;
        let is_in_group = |core: &Core| core.l3_group() == driver.l3_group();
        let best = self.best_free(is_in_group, Some(driver));
        // Processes that have a queue each cannot see each other's workers. Counting from the
        // interrupt's place in its group keeps them apart.
        let earlier = self.interrupts.range(..driver.number);
        let place =
            earlier.filter(|&&core| self.machine.core(core).is_some_and(is_in_group)).count();
        Some((best[place.checked_rem(best.len())?], Reason::BesideInterrupt))
    }

    fn anywhere(&self, request: &Request) -> Option<(usize, Reason)> {
        if request.driver != DriverCore::None {
            return None;
        }
        Some((*self.best_free(|_| true, None).first()?, Reason::NoInterrupt))
    }

    /// The core of the worker that is to take one more socket.
    fn shared(&self, request: &Request, pins: &[Option<(usize, Reason)>]) -> Option<usize> {
        let driver = self.driver_core(request);
        let cost = |core: &&Core| {
            let sockets = pins.iter().flatten().filter(|(used, _)| *used == core.number).count();
            let is_on_driver = driver.is_some_and(|driver| driver.number == core.number);
            let is_far = driver.is_some_and(|driver| driver.l3_group() != core.l3_group());
            let is_misplaced = is_on_driver == (request.work == Work::Receive);
            (sockets, is_far, is_misplaced, core.number == 0)
        };
        Some(self.machine.allowed().min_by_key(cost)?.number)
    }

    fn driver_core(&self, request: &Request) -> Option<&Core> {
        let DriverCore::Known(number) = request.driver else { return None };
        self.machine.core(number)
    }

    /// The free cores for which `is_wanted` holds, if none of those is better.
    fn best_free(&self, is_wanted: impl Fn(&Core) -> bool, driver: Option<&Core>) -> Vec<usize> {
        let taken: BTreeSet<usize> = self.interrupts.union(&self.workers).copied().collect();
        let taken_cores = taken.iter().filter_map(|&number| self.machine.core(number));
        let busy_physical: BTreeSet<usize> = taken_cores.map(|core| core.physical).collect();
        let cost = |core: &Core| {
            let has_busy_sibling = busy_physical.contains(&core.physical);
            // The driver's sibling at least finds the packets in their common L1 cache.
            let is_drivers_sibling = driver.is_some_and(|driver| driver.physical == core.physical);
            // The kernel does much of its housekeeping on core 0.
            (has_busy_sibling, !is_drivers_sibling, core.physical == 0)
        };
        let is_free = |core: &&Core| is_wanted(core) && !taken.contains(&core.number);
        let free: Vec<&Core> = self.machine.allowed().filter(is_free).collect();
        let lowest = free.iter().map(|core| cost(core)).min();
        let best = free.into_iter().filter(|core| Some(cost(core)) == lowest);
        best.map(|core| core.number).collect()
    }
}
