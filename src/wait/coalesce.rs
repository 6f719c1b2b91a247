//! Choosing how to wait, from the rate at which packets came since the last choice.

use std::time::{Duration, Instant};

/// The longest that a packet waits for its receiver, unless the user chooses.
pub(crate) const DEFAULT_DELAY: Duration = Duration::from_micros(200);
/// How late Linux lets a thread's timer fire, by default. So no nap is shorter, and a rate is taken
/// over no less.
const TIMER_SLACK: Duration = Duration::from_micros(50);
/// A longer delay counts as this one, so that a napping receiver still notices a stop.
const LONGEST_DELAY: Duration = Duration::from_millis(100);
/// A nap may fill this share of the room for packets. The rest is for a late wake-up, or a burst.
const ROOM_SHARE: u32 = 4;
/// A nap that gathers fewer packets saves no wake-up.
const WORTH_A_NAP: u32 = 2;
/// After such naps, the most choices in a row that go to the socket.
const LONGEST_HOLD: u16 = 256;
/// After this many naps in a row, the rate without them is measured again.
const LONGEST_STREAK: u16 = 256;

/// A time in which a receiver does not want to be woken by packets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Nap {
    /// Sleep on a timer for this long, which is not zero.
    For(Duration),
    /// Even the shortest sleep might fill the ring, so look again at once.
    Spin,
}

impl Nap {
    /// What to ask of a timer that has slack, to be woken in time.
    pub(crate) fn less_slack(self) -> Duration {
        match self {
            Self::For(time) => time.saturating_sub(TIMER_SLACK).max(Duration::from_nanos(1)),
            Self::Spin => Duration::ZERO,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Choice {
    /// Sleep on the socket, and wake for the next packet.
    Socket,
    Timer(Duration),
    Spin,
}

/// One receiver's choices. It costs nothing while there are packets to take.
#[derive(Debug)]
pub(crate) struct Coalescer {
    delay: Duration,
    /// How many packets can wait.
    pub(crate) room: u32,
    choice: Choice,
    chosen_at: Instant,
    /// The RX ring's consumer index at that time.
    position: u32,
    /// How many more choices go to the socket, whatever the rate.
    hold: u16,
    /// The `hold` after the next nap that is not worth it.
    next_hold: u16,
    /// Naps since the rate without them was measured.
    streak: u16,
    /// The time since the last nap.
    awake_time: Duration,
    /// The packets in that time.
    awake_packets: u64,
    /// The mean time between packets before the present naps.
    awake_gap: Duration,
}

impl Coalescer {
    /// `None` if `delay` is too short for any nap.
    pub(crate) fn new(delay: Duration, room: u32, position: u32, now: Instant) -> Option<Self> {
        if delay < TIMER_SLACK {
            return None;
        }
        Some(Self {
            delay: delay.min(LONGEST_DELAY),
            room,
            choice: Choice::Socket,
            chosen_at: now,
            position,
            hold: 0,
            next_hold: 1,
            streak: 0,
            awake_time: Duration::ZERO,
            awake_packets: 0,
            awake_gap: Duration::ZERO,
        })
    }

    pub(crate) fn delay(&self) -> Duration {
        self.delay
    }

    /// Called when the ring is empty. `None` means to sleep on the socket.
    pub(crate) fn nap(&mut self, position: u32, now: Instant) -> Option<Nap> {
        let packets = position.wrapping_sub(self.position);
        let elapsed = now - self.chosen_at;
        let lasts = match self.choice {
            // A timer with slack may fire that much before the nap's end.
            Choice::Timer(time) => (time - TIMER_SLACK).max(TIMER_SLACK),
            _ => TIMER_SLACK,
        };
        if elapsed >= lasts {
            self.choice = self.choose(packets, elapsed);
            self.chosen_at = now;
            self.position = position;
        }
        match self.choice {
            Choice::Socket => None,
            Choice::Timer(time) => Some(Nap::For(time - (now - self.chosen_at))),
            Choice::Spin => Some(Nap::Spin),
        }
    }

    fn choose(&mut self, packets: u32, elapsed: Duration) -> Choice {
        if let Choice::Timer(_) = self.choice {
            self.judge_nap(packets, elapsed);
        } else {
            self.awake_time += elapsed;
            self.awake_packets += u64::from(packets);
            self.awake_gap = self.awake_time.div_f64(self.awake_packets.max(1) as f64);
        }
        if self.hold > 0 {
            self.hold -= 1;
            return Choice::Socket;
        }
        let Some(gap) = elapsed.checked_div(packets) else { return Choice::Socket };
        if gap > self.delay / WORTH_A_NAP {
            return Choice::Socket;
        }
        let time_to_fill = gap * (self.room / ROOM_SHARE);
        let time = self.delay.min(time_to_fill);
        if time < TIMER_SLACK { Choice::Spin } else { Choice::Timer(time) }
    }

    /// Clients that wait for their answers look dense until a nap holds them up. So each nap that
    /// gathered too little, or halved the rate, doubles the time until the next.
    fn judge_nap(&mut self, packets: u32, elapsed: Duration) {
        self.awake_time = Duration::ZERO;
        self.awake_packets = 0;
        if packets < WORTH_A_NAP || elapsed / packets > 2 * self.awake_gap {
            self.streak = 0;
            self.hold = self.next_hold;
            self.next_hold = (2 * self.next_hold).min(LONGEST_HOLD);
        } else {
            self.streak = (self.streak + 1) % LONGEST_STREAK;
            self.hold = if self.streak == 0 { 1 } else { 0 };
            self.next_hold = 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICRO: Duration = Duration::from_micros(1);

    /// What a receiver with a delay of 500 µs does each time that it runs dry. `load` gives the time
    /// until it does so again, and the packets that came meanwhile.
    fn naps(room: u32, load: impl Fn(Option<Nap>) -> (Duration, u32)) -> Vec<Option<Nap>> {
        let mut now = Instant::now();
        // The index wraps around on the way.
        let mut position = u32::MAX - 50;
        let mut coalescer = Coalescer::new(500 * MICRO, room, position, now).unwrap();
        let mut nap = None;
        let mut naps = Vec::new();
        for _ in 0..10_000 {
            let (time, packets) = load(nap);
            now += time;
            position = position.wrapping_add(packets);
            nap = coalescer.nap(position, now);
            naps.push(nap);
        }
        naps
    }

    /// The usual choice under a packet each `gap`.
    fn steady(gap: Duration, room: u32) -> Option<Nap> {
        let load = |nap| match nap {
            Some(Nap::For(time)) => (time, (time.as_nanos() / gap.as_nanos()) as u32),
            _ => (gap, 1),
        };
        let naps = naps(room, load);
        let is_usual = |nap: &Option<Nap>| naps.iter().filter(|&other| other == nap).count() > 7500;
        naps.iter().copied().find(is_usual).unwrap()
    }

    #[test]
    fn the_rate_chooses_the_socket_a_timer_or_no_sleep() {
        assert_eq!(steady(1000 * MICRO, 2048), None);
        assert_eq!(steady(300 * MICRO, 2048), None);
        assert_eq!(steady(100 * MICRO, 2048), Some(Nap::For(500 * MICRO)));
        assert_eq!(steady(MICRO, 2048), Some(Nap::For(500 * MICRO)));
        assert_eq!(steady(MICRO, 512), Some(Nap::For(128 * MICRO)));
        assert_eq!(steady(MICRO / 20, 2048), Some(Nap::Spin));
    }

    #[test]
    fn clients_that_wait_for_their_answers_are_seldom_held_up() {
        for clients in [1, 3, 32] {
            // The first packets come after a long silence, which hides what a nap costs.
            let silence = std::cell::Cell::new(1_000_000 * MICRO);
            let load = |nap| match nap {
                Some(Nap::For(time)) => (time + 30 * MICRO, clients),
                _ => (silence.take() + 30 * MICRO, clients),
            };
            let held_up = naps(2048, load)[1000..].iter().flatten().count();
            assert!((1..40).contains(&held_up), "{clients}: {held_up} of 9000");
        }
    }

    #[test]
    fn silence_ends_a_nap_or_a_spin_but_an_early_look_does_not() {
        for packets in [100, 100_000] {
            let start = Instant::now();
            let mut coalescer = Coalescer::new(500 * MICRO, 2048, 0, start).unwrap();
            let mut after = |micros: u32| coalescer.nap(packets, start + micros * MICRO);
            let expected =
                |left: u32| if packets > 100 { Nap::Spin } else { Nap::For(left * MICRO) };
            assert_eq!(
                [100, 120, 600].map(&mut after),
                [Some(expected(500)), Some(expected(480)), None]
            );
        }
    }

    #[test]
    fn a_delay_is_kept_within_limits() {
        let start = Instant::now();
        assert!(Coalescer::new(49 * MICRO, 2048, 0, start).is_none());
        let mut coalescer = Coalescer::new(Duration::MAX, 1 << 31, 0, start).unwrap();
        assert_eq!(coalescer.nap(1, start + 1000 * MICRO), Some(Nap::For(LONGEST_DELAY)));
    }
}
