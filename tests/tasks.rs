//! The executor's futures, with no socket.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use xskit::ErrorKind;
use xskit::executor::{Executor, Wait, sleep, spawn_local, yield_now};

const WAITS: [Wait; 5] = [Wait::Spin, Wait::BusyPoll, Wait::Sleep, Wait::Adaptive, Wait::Coalesce];

#[test]
fn sleeps_are_never_short_and_tasks_spawn_tasks() {
    for wait in WAITS {
        let nap = async |millis| {
            let (start, wanted) = (Instant::now(), Duration::from_millis(millis));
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
    let answerer =
        std::thread::spawn(move || asked.into_iter().for_each(|answer| answer.send(1).unwrap()));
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
        let (handle, witness) = (executor.handle(), Rc::new(()));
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
