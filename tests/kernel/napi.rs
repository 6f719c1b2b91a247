//! Threaded NAPI on a test link.

use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use xskit::testing::{NapiThreads, VethPair};
use xskit::{ErrorKind, Mode};

use crate::rig::{Rig, payload, skip, wait_until};

fn allowed_cores(pid: u32) -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(pid.cast_signed())).unwrap();
    (0..CpuSet::count()).filter(|&core| allowed.is_set(core).unwrap()).collect()
}

/// The last core on which this thread may run.
fn last_core() -> usize {
    *allowed_cores(0).last().unwrap()
}

/// The threads of the near link, which has a native program. It skips the test where they are hidden.
fn threads_or_skip(rig: &Rig) -> Option<NapiThreads> {
    match rig.near.threaded_napi(last_core()) {
        Ok(threads) => Some(threads),
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            let is_old_kernel = error.remedy().contains("Linux 6.8");
            assert!(is_old_kernel || error.reason().contains("PID namespace"), "{error}");
            skip(error.reason());
            None
        }
    }
}

#[test]
fn each_link_has_its_own_pinned_threads_and_their_time() {
    Rig::with(Mode::Native, |idle| {
        let _idle_socket = idle.socket();
        let Some(idle_threads) = threads_or_skip(idle) else { return };
        Rig::with(Mode::Native, |busy| {
            assert_eq!(busy.near.name(), idle.near.name());
            let mut socket = busy.socket();
            let busy_threads = busy.near.threaded_napi(last_core()).unwrap();
            let [pid] = busy_threads.pids()[..] else { panic!("one queue has one thread") };
            assert_ne!(idle_threads.pids(), [pid]);
            assert_eq!(allowed_cores(pid), [last_core()]);

            // Only the link that receives can pull ahead of the other, however long that takes.
            let _flood = busy.flood();
            wait_until("the busy link's threads have worked more than the idle link's", || {
                payload(&mut socket);
                let lead = Duration::from_millis(20);
                busy_threads.cpu_time().unwrap() > idle_threads.cpu_time().unwrap() + lead
            });
        });
    });
}

#[test]
fn threads_that_have_ended_have_no_time() {
    Rig::with(Mode::Native, |rig| {
        let _socket = rig.socket();
        let Some(threads) = threads_or_skip(rig) else { return };
        threads.cpu_time().unwrap();
        rig.near.delete().unwrap();
        wait_until("the threads have ended", || threads.cpu_time().is_err());
    });
}

#[test]
fn a_core_that_does_not_exist_is_refused() {
    Rig::with(Mode::Native, |rig| {
        let _socket = rig.socket();
        if threads_or_skip(rig).is_some() {
            let error = rig.near.threaded_napi(usize::MAX).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        }
    });
}

#[test]
fn a_link_without_napi_is_told_how_to_get_it() {
    Rig::with_veth(VethPair::builder(), Mode::Native, |rig| {
        let error = rig.near.threaded_napi(last_core()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert!(error.remedy().contains("native XDP program"), "{error}");
    });
}
