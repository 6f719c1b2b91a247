//! What the scheduler says of a test's other threads, to tell a stalled server from a busy machine.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

/// The threads in the caller's network namespace, which are those that its test started.
#[derive(Default)]
pub struct OtherThreads {
    ticks: HashMap<PathBuf, u64>,
}

impl OtherThreads {
    /// Whether each is asleep or has run since the last call, so that none only waits for a core.
    pub fn had_their_chance(&mut self) -> bool {
        let namespace = |task: &Path| fs::read_link(task.join("ns/net")).ok();
        let own = Path::new("/proc").join(fs::read_link("/proc/thread-self").unwrap());
        let mut all_had = true;
        for entry in fs::read_dir(own.parent().unwrap()).unwrap() {
            let task = entry.unwrap().path();
            if task == own || namespace(&task) != namespace(&own) {
                continue;
            }
            // The thread may just have ended.
            let Ok(stat) = fs::read_to_string(task.join("stat")) else { continue };
            // After the name come the state, ten other fields, and the user and system time.
            let fields: Vec<_> = stat.rsplit(')').next().unwrap().split_whitespace().collect();
            let ticks = fields[11].parse::<u64>().unwrap() + fields[12].parse::<u64>().unwrap();
            let has_run = self.ticks.insert(task, ticks).is_some_and(|before| ticks > before);
            let is_asleep = fields[0] == "S";
            // No early return: every thread's time is noted for the next call.
            if !is_asleep && !has_run {
                all_had = false;
            }
        }
        all_had
    }
}
