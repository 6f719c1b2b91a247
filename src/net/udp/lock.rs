//! Taking a lock whether or not it is poisoned.

use std::sync::{LockResult, PoisonError};

/// The only user code that runs under the UDP socket's locks is a waker's or a `BufMut`'s. Their data
/// is whole at those moments, so a panic leaves nothing half changed.
pub(super) fn unpoisoned<T>(result: LockResult<T>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}
