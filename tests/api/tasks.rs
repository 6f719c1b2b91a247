//! The executor's futures, with no socket.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use xskit::ErrorKind;
use xskit::executor::{Executor, Wait, sleep, spawn_local, yield_now};

const WAITS: [Wait; 5] = [Wait::Spin, Wait::BusyPoll, Wait::Sleep, Wait::Adaptive, Wait::Coalesce];

#[test]
fn sleeps_are_never_short_and_tasks_spawn_tasks() {
    for wait in WAITS {
        let nap = async |millis| {
            let start = Instant::now();
            let wanted = Duration::from_millis(millis);
            spawn_local(sleep(wanted)).await;
            start.elapsed() >= wanted
        };
        let all_long_enough = async {
            let naps = [9, 0, 3].map(|millis| spawn_local(nap(millis)));
            futures_util::future::join_all(naps).await
        };
        assert_eq!(Executor::new().wait(wait).block_on(all_long_enough).unwrap(), [true; 3]);
    }
}

#[test]
fn yielding_tasks_take_turns() {
    let log = Rc::new(RefCell::new(String::new()));
    let write = |letter| {
        let log = Rc::clone(&log);
        spawn_local(async move {
            for _ in 0..3 {
                log.borrow_mut().push(letter);
                yield_now().await;
            }
        })
    };
    Executor::new()
        .block_on(async { futures_util::future::join(write('a'), write('b')).await })
        .unwrap();
    assert_eq!(*log.borrow(), "ababab");
}

#[test]
fn another_thread_wakes_a_sleeping_worker() {
    let (ask, asked) = std::sync::mpsc::channel::<tokio::sync::oneshot::Sender<u32>>();
    let answerer = std::thread::spawn(move || {
        for answer in asked {
            answer.send(1).unwrap();
        }
    });
    let executor = Executor::new().wait(Wait::Sleep);
    let sum = executor.block_on(async move {
        let mut sum = 0;
        for _ in 0..5000 {
            let (answer, answered) = tokio::sync::oneshot::channel();
            ask.send(answer).unwrap();
            sum += answered.await.unwrap();
        }
        sum
    });
    assert_eq!(sum.unwrap(), 5000);
    answerer.join().unwrap();
}

#[test]
fn a_stop_drops_futures_that_never_finish() {
    for wait in WAITS {
        let executor = Executor::new().wait(wait).drain(Duration::from_millis(5));
        let handle = executor.handle();
        let witness = Rc::new(());
        let held = Rc::clone(&witness);
        let endless = async {
            spawn_local(async move {
                handle.stop();
                sleep(Duration::MAX).await;
                drop(held);
            })
            .await;
        };
        assert_eq!(executor.block_on(endless).unwrap_err().kind(), ErrorKind::Stopped);
        assert_eq!(Rc::strong_count(&witness), 1);
    }
}

#[test]
fn a_sleep_that_is_dropped_leaves_the_next_one_alone() {
    let run = async {
        let mut first = Box::pin(sleep(Duration::from_millis(1)));
        first.as_mut().now_or_never();
        // The first sleep's time passes meanwhile, so the second takes its place in the worker's table.
        sleep(Duration::from_millis(2)).await;
        let second = spawn_local(sleep(Duration::from_millis(5)));
        yield_now().await;
        drop(first);
        select(second, Box::pin(sleep(Duration::from_secs(20)))).await
    };
    assert!(matches!(Executor::new().block_on(run).unwrap(), Either::Left(_)));
}
