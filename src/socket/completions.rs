//! The completion queue of a socket, which the halves of a split one both reap.

use std::sync::{Arc, Mutex, TryLockError};

use crate::error::Result;
use crate::queue::CompQueue;
use crate::umem::Framing;

#[derive(Debug)]
pub(super) enum Completions<F: Framing> {
    /// The socket never sends.
    None,
    Own(CompQueue<F>),
    /// An idle sending half must not sit on frames that the receiving half is starved of.
    Shared(Arc<Mutex<CompQueue<F>>>),
}

impl<F: Framing> Completions<F> {
    /// Runs `reap` and passes on its count, which is 0 if the other half is reaping just now.
    #[inline]
    pub(super) fn try_with(
        &mut self,
        reap: impl FnOnce(&mut CompQueue<F>) -> Result<usize>,
    ) -> Result<usize> {
        let mut guard;
        let queue = match self {
            Self::None => return Ok(0),
            Self::Own(queue) => queue,
            Self::Shared(shared) => {
                guard = match shared.try_lock() {
                    Ok(guard) => guard,
                    Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
                    Err(TryLockError::WouldBlock) => return Ok(0),
                };
                &mut *guard
            }
        };
        reap(queue)
    }

    pub(super) fn share(self) -> (Self, Self) {
        let shared = match self {
            Self::None => return (Self::None, Self::None),
            Self::Own(queue) => Arc::new(Mutex::new(queue)),
            Self::Shared(shared) => shared,
        };
        (Self::Shared(Arc::clone(&shared)), Self::Shared(shared))
    }
}
