//! The search, on modelled devices.

use fastrand::Rng;

use super::*;

const FINAL: Duration = Duration::from_secs(3);
const TESTER_PPS: f64 = 1e6;

/// A token bucket with a queue, behind a tester. Amounts are in packets.
#[derive(Clone, Copy)]
struct Model {
    capacity: f64,
    burst: f64,
    queue: f64,
    /// The share that it loses at any rate above `lossless_pps`.
    steady_loss: f64,
    lossless_pps: f64,
    /// How often in a second it stalls, and then loses a few packets.
    stalls: f64,
    /// The most that the tester's receiver can read.
    receiver_pps: f64,
    /// The share of the time in which the tester's sender has its core.
    sender_share: f64,
}

const WIRE: Model = Model {
    capacity: f64::MAX,
    burst: 0.0,
    queue: 0.0,
    steady_loss: 0.0,
    lossless_pps: 0.0,
    stalls: 0.0,
    receiver_pps: f64::MAX,
    sender_share: 1.0,
};

impl Model {
    fn trial(self, load: Load, rng: &mut Rng) -> Trial {
        let send_time = load.duration.unwrap();
        let seconds = send_time.as_secs_f64();
        let asked = load.pps.unwrap_or(TESTER_PPS);
        let peak = (asked * load.catch_up.peak_factor()).min(TESTER_PPS);
        let sent = (asked.min(peak * self.sender_share) * seconds).ceil();
        let waiting = (sent - self.capacity * seconds - self.burst).max(0.0);
        let queued = waiting.min(self.queue);
        let mut lost = waiting - queued;
        if sent > self.lossless_pps * seconds {
            lost += (sent * self.steady_loss).floor();
        }
        if rng.f64() < self.stalls * seconds {
            lost += (sent * 0.001).ceil();
        }
        let dropped = (sent - lost - self.receiver_pps * seconds).max(0.0);
        let delay = Duration::from_secs_f64(queued / self.capacity);
        let timeout = Duration::from_millis(if lost > 0.0 { 100 } else { 15 });
        Trial {
            load,
            sent: sent as u64,
            received: sent as u64 - lost as u64 - dropped as u64,
            lost: lost as u64,
            tester_dropped: dropped as u64,
            queue_growth: delay.mul_f64(0.9),
            send_time,
            receive_time: send_time + delay,
            whole_time: send_time + delay * 2 + timeout,
            ..Trial::default()
        }
    }

    /// It also checks that the search leaves time for the rest of a minute's work.
    fn search(self, limit: Option<f64>, seed: u64) -> Rates {
        let mut rng = Rng::with_seed(seed);
        let mut spent = Duration::ZERO;
        let mut measure = |load| {
            let trial = self.trial(load, &mut rng);
            spent += trial.whole_time;
            Ok(Some(trial))
        };
        let rates = search(limit, FINAL, &mut measure).unwrap().unwrap();
        assert!(spent < Duration::from_secs(48), "{spent:?}");
        assert!(rates.ndr.pps() <= rates.pdr.pps());
        rates
    }
}

#[test]
fn a_shapers_rate_is_found_whatever_its_queue() {
    for capacity in [2000.0, 20_833.0, 208_333.0, 950_000.0] {
        for queue_seconds in [0.0, 0.005, 0.05, 0.4, 1.0] {
            for burst_seconds in [0.0, 0.03] {
                let queue = capacity * queue_seconds;
                let model = Model { capacity, queue, burst: capacity * burst_seconds, ..WIRE };
                let rates = model.search(None, 0);
                for found in [&rates.ndr, &rates.pdr] {
                    let error = found.pps() / capacity - 1.0;
                    assert!(error.abs() < 0.02, "{capacity}, {queue_seconds}: {found:?}");
                    assert!(found.is_settled && found.tester_limits.is_empty(), "{found:?}");
                }
            }
        }
    }
}

#[test]
fn a_steady_loss_rules_out_each_goal_that_it_passes() {
    for limit in [None, Some(1000.0)] {
        let rates = Model { steady_loss: 0.01, ..WIRE }.search(limit, 0);
        assert_eq!([rates.ndr.pps(), rates.pdr.pps()], [0.0, 0.0]);
        assert!(rates.ndr.is_settled && rates.pdr.is_settled);

        let rates = Model { steady_loss: 0.001, ..WIRE }.search(limit, 0);
        assert_eq!([rates.ndr.pps(), rates.pdr.pps()], [0.0, limit.unwrap_or(TESTER_PPS)]);
    }
}

#[test]
fn a_rate_far_below_what_the_device_forwards_is_found() {
    for lossless_pps in [2e4, 1e5, 5e5] {
        let ndr = Model { steady_loss: 0.02, lossless_pps, ..WIRE }.search(None, 0).ndr;
        assert!((0.97..=1.0).contains(&(ndr.pps() / lossless_pps)), "{lossless_pps}: {ndr:?}");
    }
}

#[test]
fn the_tester_is_named_when_it_is_the_limit() {
    let slow_sender = WIRE.search(None, 0).ndr;
    assert_eq!(slow_sender.pps(), TESTER_PPS);
    assert!(slow_sender.tester_limits[0].contains("all that it could send"));

    let short_of_limit = WIRE.search(Some(5e6), 0).ndr;
    assert_eq!(short_of_limit.pps(), TESTER_PPS);
    assert!(short_of_limit.tester_limits[0].contains("only 20%"));

    let slow_receiver = Model { receiver_pps: 3e5, ..WIRE }.search(None, 0).ndr;
    assert!((2.97e5..=3e5).contains(&slow_receiver.pps()));
    assert!(slow_receiver.tester_limits[0].contains("it dropped"));

    let at_limit = WIRE.search(Some(1e5), 0).ndr;
    assert_eq!(at_limit.pps(), 1e5);
    assert!(at_limit.tester_limits.is_empty());
}

#[test]
fn a_sender_that_shares_its_core_finds_the_rate_and_admits_its_doubt() {
    let rates = Model { capacity: 2e5, queue: 1e4, sender_share: 0.5, ..WIRE }.search(None, 0);
    assert!((rates.ndr.pps() / 2e5 - 1.0).abs() < 0.02, "{rates:?}");
    assert!(rates.ndr.tester_limits[0].contains("it sent only"), "{rates:?}");
}

#[test]
fn stalls_neither_raise_the_rate_nor_prolong_the_search() {
    for (stalls, fewest_hits) in [(0.03, 95), (0.3, 0), (10.0, 0)] {
        let mut hits = 0;
        for seed in 0..100 {
            let rates = Model { capacity: 2e5, stalls, ..WIRE }.search(None, seed);
            assert!(rates.ndr.pps() <= 2.001e5);
            assert!((rates.pdr.pps() / 2e5 - 1.0).abs() < 0.02, "{rates:?}");
            hits += u32::from(rates.ndr.pps() > 1.94e5);
        }
        assert!(hits >= fewest_hits, "{hits} with {stalls} stalls a second");
    }
}

#[test]
fn an_interrupted_search_gives_what_it_has() {
    let model = Model { capacity: 2e5, ..WIRE };
    let mut trials = 0;
    let mut measure = |load| {
        trials += 1;
        Ok(Some(model.trial(load, &mut Rng::with_seed(0))).filter(|_| trials <= 2))
    };
    let rates = search(None, FINAL, &mut measure).unwrap().unwrap();
    assert_eq!(trials, 3);
    assert_eq!(rates.ndr.pps(), 2e5);
    assert!(!rates.ndr.is_settled);
}
