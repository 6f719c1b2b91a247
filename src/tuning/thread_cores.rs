//! Choosing cores for the kernel threads of threaded busy polling.

use std::collections::BTreeMap;

use crate::sys::netlink::QueueId;

/// Keeps the kernel's spinning threads off the workers' cores, and off each other's.
#[derive(Clone, Debug)]
pub(crate) struct ThreadCores {
    workers: Vec<usize>,
    /// For each core with a thread, that thread's interface and queue.
    threads: BTreeMap<usize, (u32, QueueId)>,
}

impl ThreadCores {
    pub(crate) fn beside(workers: Vec<usize>) -> Self {
        Self { workers, threads: BTreeMap::new() }
    }

    /// The cores among `allowed` for the thread of `queue`. Its worker was placed for a driver that runs on
    /// the core of its `interrupt`.
    pub(super) fn choose(
        &mut self,
        queue: (u32, QueueId),
        interrupt: Option<usize>,
        allowed: &[usize],
    ) -> Vec<usize> {
        let is_free = |core: &usize| {
            !self.workers.contains(core) && self.threads.get(core).is_none_or(|user| *user == queue)
        };
        let free: Vec<usize> = allowed.iter().copied().filter(is_free).collect();
        let Some(core) = interrupt.filter(|core| free.contains(core)) else { return free };
        self.threads.insert(core, queue);
        vec![core]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::netlink::QueueType;

    #[test]
    fn the_threads_of_two_nics_do_not_share_their_interrupts_core() {
        let mut cores = ThreadCores::beside(vec![1, 3]);
        let queue = QueueId { kind: QueueType::Rx, number: 0 };
        let mut of_interface = |index| cores.choose((index, queue), Some(0), &[0, 1, 2, 3, 4]);
        assert_eq!([7, 8, 7].map(&mut of_interface), [&[0][..], &[2, 4], &[0]]);
    }
}
