//! Closing many sockets.

use std::thread;

/// Drops each on a thread of its own, where one can be had. A close waits for an RCU grace period, and
/// closes that overlap share one.
pub(crate) fn close_together<T: Send>(mut sockets: Vec<T>) {
    let last = sockets.pop();
    thread::scope(|scope| {
        for socket in sockets {
            let _ = thread::Builder::new().spawn_scoped(scope, || drop(socket));
        }
        drop(last);
    });
}
