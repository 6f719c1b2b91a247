//! A fill or completion queue, which belongs to a device queue and may serve several sockets.

use std::mem;
use std::sync::{Arc, Mutex, TryLockError};

use crate::error::Result;

#[derive(Debug)]
pub(super) enum Shareable<Q> {
    /// The socket has no use for this queue.
    None,
    Own(Q),
    /// Between the halves of a socket, or the sockets of a device queue.
    Shared(Arc<Mutex<Q>>),
}

impl<Q> Shareable<Q> {
    /// Runs `work` and passes on its count, which is 0 if another socket has the queue just now.
    #[inline]
    pub(super) fn try_with(&mut self, work: impl FnOnce(&mut Q) -> Result<usize>) -> Result<usize> {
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
        work(queue)
    }

    /// Another handle on the same queue.
    pub(super) fn share(&mut self) -> Self {
        let shared = match mem::replace(self, Self::None) {
            Self::None => return Self::None,
            Self::Own(queue) => Arc::new(Mutex::new(queue)),
            Self::Shared(shared) => shared,
        };
        *self = Self::Shared(Arc::clone(&shared));
        Self::Shared(shared)
    }
}
