//! A successor that runs out of descriptors, at each step of a take-over in turn.

use std::process::Command;

use super::*;
use crate::examples::assert_echoes;

#[test]
fn a_successor_with_few_descriptors_serves_or_leaves_the_old_server_serving() {
    with_queues(2, |rig| {
        let Some(path) = Example::path("udp_server") else { return };
        let start_server = || udp_server(rig, PORT, &["--take-over"], Mode::Native).unwrap();
        let mut old = start_server();
        let mut failures = 0;
        for limit in 8..200 {
            let script = format!("ulimit -n {limit}; exec \"$0\" near0 {PORT} --take-over");
            let mut new = Example::of(Command::new("sh").args(["-c", &script]).arg(&path));
            wait_until(&format!("one server ends, with a limit of {limit}"), || {
                old.status().is_some() || new.status().is_some()
            });
            // The capture shows this if the echoes fail.
            println!("with a limit of {limit}: old {:?}, new {:?}", old.status(), new.status());
            assert_echoes(rig, 8);
            if new.status().is_some() {
                assert_eq!(old.status(), None, "with a limit of {limit}");
                failures += 1;
                continue;
            }

            old.finish(0);
            if new.next_message().contains("native mode") {
                assert!(failures > 0, "the lowest limit was enough");
                return;
            }
            // With its table full, this one might not be able to hand over in turn.
            drop(new);
            old = start_server();
        }
        panic!("no limit was enough for the fast path");
    });
}
