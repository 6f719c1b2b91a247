//! The copy of one source's rules, and what a failed read does to it.
//!
//! Reading most sources takes `CAP_NET_ADMIN`. Once that is gone, the last copy stands until a change is
//! heard of. From then on the source is unknown, and counts against the fast path.

use std::io;
use std::sync::Arc;

use super::rules::Ruleset;

#[derive(Debug)]
pub(super) struct PolicySource {
    name: &'static str,
    /// It is replaced only by one that differs.
    ruleset: Arc<Ruleset>,
    was_ever_read: bool,
}

pub(super) fn is_denied(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}

pub(super) fn copy_of(error: &io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(errno) => io::Error::from_raw_os_error(errno),
        None => io::Error::new(error.kind(), error.to_string()),
    }
}

impl PolicySource {
    pub(super) fn new(name: &'static str) -> Self {
        Self { name, ruleset: Arc::default(), was_ever_read: false }
    }

    pub(super) fn ruleset(&self) -> Arc<Ruleset> {
        Arc::clone(&self.ruleset)
    }

    pub(super) fn was_ever_read(&self) -> bool {
        self.was_ever_read
    }

    /// Takes what a read has given.
    pub(super) fn set(&mut self, read: io::Result<Ruleset>) {
        let ruleset = match read {
            Ok(ruleset) => {
                self.was_ever_read = true;
                ruleset
            }
            Err(error) if is_denied(&error) => {
                let advice = "bind again with that capability, or keep it";
                Ruleset::unknown(self.name, "that takes CAP_NET_ADMIN", advice)
            }
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                let cause = "there are no file descriptors left";
                Ruleset::unknown(self.name, cause, "close some, or raise `ulimit -n`")
            }
            Err(error) => Ruleset::unknown(self.name, error, "remove the cause"),
        };
        if *self.ruleset != ruleset {
            self.ruleset = Arc::new(ruleset);
        }
    }

    /// For a source that is read just in case. Being refused is then no news of a change. Nor is a
    /// missing file, as after a `chroot`, or a removed cgroup, whose sockets keep its programs.
    pub(super) fn poll(&mut self, read: io::Result<Ruleset>) {
        let is_out_of_reach =
            |error: &io::Error| is_denied(error) || error.kind() == io::ErrorKind::NotFound;
        if self.was_ever_read && read.as_ref().is_err_and(is_out_of_reach) {
            return;
        }
        self.set(read);
    }
}
