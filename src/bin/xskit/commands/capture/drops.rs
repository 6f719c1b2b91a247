//! Which of a socket's drops came before the last packet that `--count` allows.
//!
//! A full ring drops what comes after the packets in it. So a drop is a hole in the capture only once that has
//! gone on beyond those.

use std::collections::VecDeque;

use xskit::Statistics;

/// With more, a reading is left out, and a later one covers it.
const MAX_READINGS: usize = 256;

pub fn dropped(socket: &Statistics) -> u64 {
    socket.rx_dropped + socket.rx_ring_full
}

pub struct Drops {
    /// The socket's packets that were within the count.
    wanted: u64,
    /// Counts of drops, each after how many packets must be wanted for it to hold.
    readings: VecDeque<(u64, u64)>,
    confirmed: u64,
}

impl Drops {
    pub fn new() -> Self {
        Self { wanted: 0, readings: VecDeque::with_capacity(MAX_READINGS), confirmed: 0 }
    }

    /// Takes the packets of a batch that were `wanted`, those `waiting` behind them, and the counters as they were
    /// before the latter was read. It gives the further drops that are now certain.
    pub fn note(&mut self, wanted: usize, waiting: usize, so_far: &Statistics) -> u64 {
        self.wanted += wanted as u64;
        let (before, last) =
            (self.confirmed, self.readings.back().map_or(self.confirmed, |it| it.1));
        if dropped(so_far) > last && self.readings.len() < MAX_READINGS {
            // Where no ring has overrun, these were too large, and need no later packet to show that they came.
            let has_overrun = so_far.rx_ring_full + so_far.rx_fill_empty > 0;
            self.readings.push_back((
                self.wanted + waiting as u64 + u64::from(has_overrun),
                dropped(so_far),
            ));
        }
        while let Some(&(needed, drops)) = self.readings.front()
            && needed <= self.wanted
        {
            self.confirmed = drops;
            self.readings.pop_front();
        }
        self.confirmed - before
    }
}
