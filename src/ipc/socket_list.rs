//! The sockets that an offer to other processes concerns.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::queue::{SocketFlag, SocketInfo};

/// A list of sockets that keeps none of them open. Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct SocketList(Arc<Mutex<Vec<Weak<SocketInfo>>>>);

impl SocketList {
    fn lock(&self) -> MutexGuard<'_, Vec<Weak<SocketInfo>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn add(&self, socket: &Arc<SocketInfo>) {
        let mut all = self.lock();
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(socket));
    }

    pub(crate) fn set_flag(&self, flag: SocketFlag, on: bool) {
        self.for_each(|socket| socket.flags.set(flag, on));
    }

    pub(crate) fn for_each(&self, act: impl Fn(&SocketInfo)) {
        let all = self.lock();
        for socket in all.iter().filter_map(Weak::upgrade) {
            act(&socket);
        }
    }
}
