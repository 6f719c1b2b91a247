//! Waiting, during set-up, for something that the kernel does not announce.

use std::thread;
use std::time::{Duration, Instant};

const SHORTEST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(4);

/// Calls `step` until `is_final` accepts its result or `patience` is used up, and gives the last
/// result. It calls `step` at least once.
pub(crate) fn until<T>(
    patience: Duration,
    mut step: impl FnMut() -> T,
    is_final: impl Fn(&T) -> bool,
) -> T {
    let start = Instant::now();
    loop {
        let result = step();
        if is_final(&result) || start.elapsed() >= patience {
            return result;
        }
        // Packets may be lost meanwhile, so it oversleeps by a few percent only.
        let pause = start.elapsed() / 32;
        thread::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}
