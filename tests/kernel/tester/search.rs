//! `--search` on the real kernel. The tool's own tests check its precision on modelled devices, since here a
//! busy machine can lower any rate.

use std::fs;

use serde_json::Value;
use tempfile::tempdir;

use super::{Bed, start, through_device};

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

#[test]
fn a_search_with_no_device_says_so() {
    Bed::with(1, |_| {
        start("--tx tx0 --rx rx0 --search").ends(1, &["no packet reached rx0"]);
    });
}
