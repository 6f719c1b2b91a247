//! The one thread that follows a network namespace's links.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use xskit::Filter;

use super::*;
use crate::rig::in_own_process;

fn monitor_threads() -> usize {
    let mut count = 0;
    for task in fs::read_dir("/proc/self/task").unwrap() {
        let name = fs::read_to_string(task.unwrap().path().join("comm"));
        if name.is_ok_and(|name| name == "xskit-links\n") {
            count += 1;
        }
    }
    count
}

#[test]
fn ports_share_a_monitor_that_outlasts_a_panic_and_ends_with_the_last_of_them() {
    static MUST_PANIC: AtomicBool = AtomicBool::new(false);
    in_own_process(|| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let file = Arc::new(log.reopen().unwrap());
        let writer = move || {
            assert!(!MUST_PANIC.swap(false, Ordering::Relaxed), "the test asked for this panic");
            Arc::clone(&file)
        };
        tracing_subscriber::fmt().with_ansi(false).with_writer(writer).init();
        let events = |name: &str| {
            let text = fs::read_to_string(log.path()).unwrap();
            text.matches(&format!("event=\"{name}\"")).count()
        };

        with_queues(2, |rig| {
            let open = |queue| rig.port(Filter::none()).queues([queue]).open_senders().unwrap();
            let first = open(0);
            let second = open(1);
            assert_eq!(monitor_threads(), 1);
            rig.far.set_up(false).unwrap();
            wait_until("both ports have told of it", || events("link_down") == 2);
            rig.far.set_up(true).unwrap();
            wait_until("both ports have told of it", || events("link_up") == 2);

            drop(first);
            MUST_PANIC.store(true, Ordering::Relaxed);
            rig.far.set_up(false).unwrap();
            wait_until("the subscriber has panicked", || !MUST_PANIC.load(Ordering::Relaxed));
            rig.far.set_up(true).unwrap();
            wait_until("the other port is still followed", || events("link_up") == 3);

            drop(second);
            wait_until("the monitor has ended", || monitor_threads() == 0);
            let _third = open(0);
            assert_eq!(monitor_threads(), 1);
        });
    });
}
