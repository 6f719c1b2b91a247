//! The example server, with a process for each generation.

use std::os::unix::fs::PermissionsExt;
use std::time::Instant;
use std::{env, fs, thread};

use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::crowd::Crowd;
use super::*;
use crate::examples::Example;
use crate::rig::scaled;

/// The example's directory, and so its certificate.
struct Site<'a> {
    rig: &'a Rig,
    directory: TempDir,
}

impl<'a> Site<'a> {
    fn new(rig: &'a Rig) -> Option<Self> {
        Example::path("quic_server")?;
        unhide_tags(&rig.near);
        Some(Self { rig, directory: tempfile::tempdir().unwrap() })
    }

    fn spawn(&self) -> Example {
        let directory = self.directory.path().to_str().unwrap();
        let arguments = [self.rig.near.name(), &PORT.to_string(), directory, "--take-over"];
        Example::spawn("quic_server", arguments).unwrap()
    }

    /// Returns once it serves, in whichever mode. After a kill the queues may not be free yet.
    #[track_caller]
    fn start_in_any_mode(&self) -> (Example, String) {
        let mut server = self.spawn();
        let greeting = server.next_message();
        assert!(greeting.starts_with("echoing"), "{greeting}");
        (server, greeting)
    }

    #[track_caller]
    fn start(&self) -> Example {
        let (mut server, greeting) = self.start_in_any_mode();
        let expected = format!("echoing on near0 in {} mode\n", self.rig.mode);
        assert_eq!(greeting, expected, "{}", server.next_message());
        server
    }

    #[track_caller]
    fn crowd(&self, count: usize) -> Crowd {
        let certificate = fs::read(self.directory.path().join("cert.der")).unwrap();
        Crowd::connect(self.rig, &trusting(certificate.into()), count)
    }
}

mod a_thousand_connections_that_change_port_outlive_ten_take_overs {
    use super::*;

    fn run(rig: &Rig) {
        let Some(site) = Site::new(rig) else { return };
        // An emulated guest serves all of them only with the release build of `scripts/test-long`.
        let is_long_run = env::var_os("XSKIT_LONG_RUN").is_some_and(|value| !value.is_empty());
        let connections = if is_long_run { 1000 } else { scaled(1000) as usize };
        let mut generations = vec![(site.start(), site.crowd(connections))];
        for _ in 0..10 {
            generations.push((site.start(), site.crowd(2)));
            for (_, crowd) in &generations {
                crowd.change_ports();
            }
        }
        let (newest, newest_crowd) = generations.pop().unwrap();
        // Each exits with the crowd that came in its time, so that one was its own.
        for (mut server, crowd) in generations {
            assert_eq!(server.status(), None);
            crowd.close();
            server.finish(0);
        }
        newest.signal(Signal::SIGTERM);
        newest_crowd.await_close("the server is stopping");
        newest.finish(0);
        rig.await_no_program();
    }

    #[test]
    fn native() {
        with_four_queues(run);
    }

    #[test]
    fn zero_copy() {
        Rig::with(Mode::ZeroCopy, run);
    }
}

#[test]
fn whichever_generation_is_killed_its_clients_are_reset_and_the_others_go_on() {
    with_four_queues(|rig| {
        let Some(site) = Site::new(rig) else { return };
        let mut generations = Vec::new();
        for _ in 0..4 {
            generations.push((site.start(), site.crowd(scaled(250) as usize)));
        }
        // One in the middle, the newest, and the oldest.
        for index in [1, 2, 0] {
            let (server, crowd) = generations.remove(index);
            drop(server);
            crowd.await_reset();
            for (_, crowd) in &generations {
                crowd.change_ports();
            }
        }
        // The one that is left receives for the address again, and can be taken over once more.
        let (survivor, crowd) = generations.pop().unwrap();
        let (last, _) = site.start_in_any_mode();
        let last_crowd = site.crowd(10);
        crowd.change_ports();
        crowd.close();
        survivor.finish(0);

        // With no process left, the next one has only the key on the disk.
        drop(last);
        let _afresh = site.start_in_any_mode();
        last_crowd.await_reset();
    });
}

#[test]
fn whichever_process_is_killed_in_the_middle_of_a_take_over_the_oldest_keeps_its_connections() {
    with_four_queues(|rig| {
        let Some(site) = Site::new(rig) else { return };
        let oldest = site.start();
        let crowd = site.crowd(scaled(1000) as usize);
        let start = Instant::now();
        let mut current = site.start();
        let whole = start.elapsed();
        for tenths in [0, 1, 2, 4, 7] {
            let new = site.spawn();
            thread::sleep(whole * tenths / 10);
            drop(new);
            crowd.change_ports();

            // The killed one may have taken over.
            drop(current);
            let (old, _) = site.start_in_any_mode();
            current = site.spawn();
            thread::sleep(whole * tenths / 10);
            drop(old);
            assert!(current.next_message().starts_with("echoing"));
            crowd.change_ports();
        }
        let late = site.crowd(10);
        crowd.close();
        oldest.finish(0);
        late.close();
    });
}

#[test]
fn a_stopped_generation_holds_up_neither_the_others_nor_the_next_take_over() {
    with_four_queues(|rig| {
        let Some(site) = Site::new(rig) else { return };
        let oldest = (site.start(), site.crowd(5));
        let stopped = (site.start(), site.crowd(5));
        let newer = (site.start(), site.crowd(5));
        stopped.0.signal(Signal::SIGSTOP);
        let newest = (site.start(), site.crowd(5));
        for (_, crowd) in [&oldest, &newer, &newest] {
            crowd.await_echoes();
        }
        stopped.0.signal(Signal::SIGCONT);
        stopped.1.await_echoes();
    });
}

#[test]
fn the_key_is_private_and_a_directory_with_half_an_identity_is_refused() {
    with_four_queues(|rig| {
        let Some(site) = Site::new(rig) else { return };
        drop(site.start());
        let key = site.directory.path().join("key.der");
        assert_eq!(fs::metadata(&key).unwrap().permissions().mode() & 0o777, 0o600);
        let before = fs::read(&key).unwrap();
        fs::remove_file(site.directory.path().join("cert.der")).unwrap();
        let (_, messages) = site.spawn().finish(1);
        assert!(messages.contains("cannot read cert.der"), "{messages}");
        assert_eq!(fs::read(&key).unwrap(), before);
    });
}
