//! The counters, for the `metrics` crate.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use ::metrics::{Label, counter, gauge};

use crate::diagnostics::counters::{CounterSource, Counters, Counts};

/// A metric, and its label besides the user's.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
struct Series {
    name: &'static str,
    label: Option<(&'static str, &'static str)>,
}

type Values = BTreeMap<Series, u64>;

/// What has been exported under one set of the user's labels. A recorder never lowers a counter, so after
/// a reopening the new counts must go on top of the old ones.
#[derive(Default)]
struct Exported {
    totals: Values,
    /// By the address of each source, which its `Weak` keeps from being reused, its part of `totals`.
    parts: BTreeMap<usize, (Weak<dyn CounterSource>, Values)>,
}

static EXPORTED: Mutex<BTreeMap<Vec<(String, String)>, Exported>> = Mutex::new(BTreeMap::new());

impl Counters {
    /// Reads the counters, and gives them to the recorder of the `metrics` crate with these `labels`. Call it
    /// every few seconds, or before each scrape. Needs the `metrics-0_25` feature.
    ///
    /// The counts of all handles that have had the same labels add up, so the metrics go on rising when a
    /// port is opened again.
    ///
    /// | Metric | Further label | From [`Counts`](crate::diagnostics::Counts) |
    /// |---|---|---|
    /// | `xskit_packets_total`, `xskit_bytes_total`, `xskit_via_kernel_total` | `direction`: `rx` or `tx` | the fields with those endings |
    /// | `xskit_wakeups_total`, `xskit_kicks_total` | | `wakeups`, `kicks` |
    /// | `xskit_forwarded_total`, `xskit_from_unkept_peers_total` | | `rx_forwarded`, `rx_from_unkept_peers` |
    /// | `xskit_drops_total` | `cause` | each field of [`Drops`](crate::diagnostics::Drops) |
    /// | `xskit_fallbacks`, a gauge | | the length of [`fallbacks`](Self::fallbacks) |
    ///
    /// ```no_run
    /// let port = xskit::Port::builder("eth0", xskit::Filter::udp_port(7777)).open()?;
    /// port.counters().export(&[("interface", "eth0")]);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn export(&self, labels: &[(&str, &str)]) {
        let totals = advance_totals(self, labels);
        let with = |more: &[(&str, &str)]| {
            let mut all = Vec::new();
            for &(key, value) in labels.iter().chain(more) {
                all.push(Label::new(key.to_owned(), value.to_owned()));
            }
            all
        };
        for (series, total) in totals {
            counter!(series.name, with(series.label.as_slice())).absolute(total);
        }
        gauge!("xskit_fallbacks", with(&[])).set(self.fallbacks().len() as f64);
    }
}

/// Adds what `counters` have counted since their last export under `labels`, and gives the totals.
fn advance_totals(counters: &Counters, labels: &[(&str, &str)]) -> Values {
    let mut readings = Vec::new();
    for source in counters.sources() {
        let mut counts = Counts::default();
        source.add_to(&mut counts);
        readings.push((source, values_of(&counts)));
    }
    let labels = labels.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect();

    let mut all = EXPORTED.lock().unwrap_or_else(PoisonError::into_inner);
    let Exported { totals, parts } = all.entry(labels).or_default();
    parts.retain(|_, (source, _)| source.strong_count() > 0);
    for (source, values) in &readings {
        let new_part = || (Arc::downgrade(source), Values::new());
        let (_, part) = parts.entry(Arc::as_ptr(source).addr()).or_insert_with(new_part);
        for (&series, &value) in values {
            let earlier = part.entry(series).or_default();
            *totals.entry(series).or_default() += value.saturating_sub(*earlier);
            *earlier = value.max(*earlier);
        }
    }
    totals.clone()
}

fn values_of(counts: &Counts) -> Values {
    let mut values = Values::new();
    let mut set = |name, label, value| values.insert(Series { name, label }, value);
    for (name, rx, tx) in [
        ("xskit_packets_total", counts.rx_packets, counts.tx_packets),
        ("xskit_bytes_total", counts.rx_bytes, counts.tx_bytes),
        ("xskit_via_kernel_total", counts.rx_via_kernel, counts.tx_via_kernel),
    ] {
        set(name, Some(("direction", "rx")), rx);
        set(name, Some(("direction", "tx")), tx);
    }
    set("xskit_wakeups_total", None, counts.wakeups);
    set("xskit_kicks_total", None, counts.kicks);
    set("xskit_forwarded_total", None, counts.rx_forwarded);
    set("xskit_from_unkept_peers_total", None, counts.rx_from_unkept_peers);
    for (cause, count) in counts.drops.by_cause() {
        set("xskit_drops_total", Some(("cause", cause)), count);
    }
    values
}

#[cfg(feature = "testing")]
#[cfg(test)]
mod tests {
    use metrics_exporter_prometheus::PrometheusBuilder;

    use crate::bind::SocketOptions;
    use crate::socket::Socket;
    use crate::testing::MemoryKernel;
    use crate::umem::Umem;

    #[test]
    fn the_metrics_go_on_rising_after_a_reopening() {
        let recorder = PrometheusBuilder::new().build_recorder();
        for (packets, total) in [(5, 5), (2, 7)] {
            let umem = Umem::builder().frames(64).build().unwrap();
            let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new()).unwrap();
            let mut socket = Socket::new(queues).unwrap();
            socket.info().counters();
            for _ in 0..packets {
                assert!(kernel.deliver(&[0; 60]));
                socket.recv_one().unwrap();
                // A new handle on the same socket must not count its packets again.
                let export = || socket.info().counters().export(&[("test", "reopening")]);
                ::metrics::with_local_recorder(&recorder, export);
            }
            let page = recorder.handle().render();
            let line =
                format!("xskit_packets_total{{test=\"reopening\",direction=\"rx\"}} {total}\n");
            assert!(page.contains(&line), "{page}");
        }
    }
}
