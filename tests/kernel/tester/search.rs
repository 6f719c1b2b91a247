//! `--search` on the real kernel. The tool's own tests check its precision on modelled devices, since here a
//! busy machine can lower any rate.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::Value;
use tempfile::tempdir;
use xskit::Mode;

use super::{Bed, start, through_device};
use crate::rig::{Rig, kernel_socket};

fn rates(result: &Value) -> [f64; 2] {
    ["ndr_pps", "pdr_pps"].map(|name| result[name].as_f64().unwrap())
}

#[test]
fn a_shapers_queue_does_not_raise_its_rate() {
    Bed::bridged(1, |bed| {
        // 500 packets of 1000 bytes a second, and a queue that holds half a second of them.
        bed.on_device("tc qdisc add dev out0 root tbf rate 4mbit burst 4000 limit 250000");
        let directory = tempdir().unwrap();
        let chart = directory.path().join("rates.svg");
        let flags = format!("--size 1004 --pps 2k --duration 1 --chart {}", chart.display());
        let result = through_device(&flags);
        let [ndr, pdr] = rates(&result);
        assert!(0.0 < ndr && ndr <= pdr && pdr <= 515.0, "{result}");
        assert!(result["lost"] == 0 && result["trials"].as_array().unwrap().len() > 2, "{result}");
        let latencies = result["latencies"].as_array().unwrap();
        assert!(latencies.iter().map(|entry| &entry["percent"]).eq([10, 50, 90].iter()));
        assert!(latencies.iter().all(|entry| entry["latency_us"]["p99"].is_f64()), "{result}");

        let svg = fs::read_to_string(chart).unwrap();
        for words in ["<svg", "tx0 to rx0", "no loss up to", "latency, µs", "</svg>"] {
            assert!(svg.contains(words), "{words}");
        }
    });
}

#[test]
fn a_steady_loss_leaves_only_the_rate_that_allows_it() {
    Bed::bridged(1, |bed| {
        bed.drop_every(400);
        let result = through_device("--search --pps 4k --duration 1");
        let [ndr, pdr] = rates(&result);
        assert!(ndr == 0.0 && pdr > 0.0 && pdr <= 4000.0, "{result}");
    });
}

/// Every packet is still on its way when a short trial ends.
#[test]
fn a_long_path_is_not_a_lossy_one() {
    const DELAY: Duration = Duration::from_millis(400);
    Rig::with(Mode::Native, |rig| {
        let socket = kernel_socket(&rig.far, (rig.far.ipv4(), 7).into());
        let (hold, held) = mpsc::channel::<(Instant, Vec<u8>, SocketAddr)>();
        let flags =
            format!("--tx near0 --dst {}:7 --json --search --pps 100 --duration 1", rig.far.ipv4());
        let socket = &socket;
        let result = thread::scope(|scope| {
            scope.spawn(move || {
                let mut buffer = [0; 100];
                while let (len @ 1.., peer) = socket.recv_from(&mut buffer).unwrap() {
                    hold.send((Instant::now() + DELAY, buffer[..len].to_vec(), peer)).unwrap();
                }
            });
            scope.spawn(move || {
                for (due, payload, peer) in held {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    socket.send_to(&payload, peer).unwrap();
                }
            });
            let result = start(&flags).summary();
            socket.send_to(&[], socket.local_addr().unwrap()).unwrap();
            result
        });
        assert!(rates(&result)[0] > 0.0, "{result}");
        assert!(result["latency_us"]["p50"].as_f64().unwrap() >= DELAY.as_micros() as f64);
    });
}

#[test]
fn a_size_that_the_link_refuses_leaves_no_rate() {
    Bed::bridged(1, |bed| {
        bed.device_link("in0").set_mtu(1000).unwrap();
        let result = through_device("--search --size imix --pps 4k --duration 0.6");
        assert_eq!(rates(&result), [0.0, 0.0]);
        assert!(result["tester_limits"][0].as_str().unwrap().contains("MTU"), "{result}");
    });
}

#[test]
fn a_search_with_no_device_says_so() {
    Bed::with(1, |_| {
        let directory = tempdir().unwrap();
        let chart = directory.path().join("rates.svg");
        start(&format!("--tx tx0 --rx rx0 --chart {}", chart.display()))
            .ends(1, &["no packet reached rx0"]);
        assert!(!chart.exists());
    });
}
