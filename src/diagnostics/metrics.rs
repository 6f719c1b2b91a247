//! The counters, for the `metrics` crate.

use ::metrics::{Label, counter, gauge};

use crate::diagnostics::counters::Counters;

impl Counters {
    /// Reads the counters, and gives them to the recorder of the `metrics` crate with these `labels`. Call it
    /// every few seconds, or before each scrape. Needs the `metrics-0_25` feature.
    ///
    /// | Metric | Further label | From [`Counts`](crate::diagnostics::Counts) |
    /// |---|---|---|
    /// | `xskit_packets_total`, `xskit_bytes_total`, `xskit_via_kernel_total` | `direction`: `rx` or `tx` | the fields with those endings |
    /// | `xskit_wakeups_total`, `xskit_kicks_total` | | `wakeups`, `kicks` |
    /// | `xskit_drops_total` | `cause` | each field of [`Drops`](crate::diagnostics::Drops) |
    /// | `xskit_fallbacks`, a gauge | | the length of [`fallbacks`](Self::fallbacks) |
    ///
    /// ```no_run
    /// let port = xskit::Port::builder("eth0", xskit::Filter::udp_port(7777)).open()?;
    /// port.counters().export(&[("interface", "eth0")]);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn export(&self, labels: &[(&str, &str)]) {
        let counts = self.read();
        let with = |more: &[(&str, &str)]| {
            let mut all = Vec::new();
            for &(key, value) in labels.iter().chain(more) {
                all.push(Label::new(key.to_owned(), value.to_owned()));
            }
            all
        };
        for (name, rx, tx) in [
            ("xskit_packets_total", counts.rx_packets, counts.tx_packets),
            ("xskit_bytes_total", counts.rx_bytes, counts.tx_bytes),
            ("xskit_via_kernel_total", counts.rx_via_kernel, counts.tx_via_kernel),
        ] {
            counter!(name, with(&[("direction", "rx")])).absolute(rx);
            counter!(name, with(&[("direction", "tx")])).absolute(tx);
        }
        counter!("xskit_wakeups_total", with(&[])).absolute(counts.wakeups);
        counter!("xskit_kicks_total", with(&[])).absolute(counts.kicks);
        for (cause, count) in counts.drops.by_cause() {
            counter!("xskit_drops_total", with(&[("cause", cause)])).absolute(count);
        }
        gauge!("xskit_fallbacks", with(&[])).set(self.fallbacks().len() as f64);
    }
}
