//! Taking packets from several backlogs, the oldest first.

use std::time::{Duration, Instant};

use super::arrival::Arrival;
use crate::support::backlog::Consumer;

/// How long a packet waits for an older one that another queue may still have. It is twice the most that
/// `--delay` allows.
const HOLD: Duration = Duration::from_millis(200);

pub struct Merge {
    backlogs: Vec<Consumer<Arrival>>,
    /// The time of the last packet, if no later one may go before it.
    floor: Option<Duration>,
    /// Read before the backlogs are looked at, and only when a packet must wait.
    now: Instant,
    /// The packets that came too late for their place, and got the time of the one before.
    pub moved: u64,
}

impl Merge {
    /// Gives times that never go back.
    pub fn in_order(backlogs: Vec<Consumer<Arrival>>) -> Self {
        Self { backlogs, floor: Some(Duration::ZERO), now: Instant::now(), moved: 0 }
    }

    /// Leaves the times as they are.
    pub fn of_one(backlog: Consumer<Arrival>) -> Self {
        Self { floor: None, ..Self::in_order(vec![backlog]) }
    }

    /// `None` if no packet may go yet.
    pub fn pop(&mut self) -> Option<(Arrival, &[u8])> {
        let index = self.oldest().or_else(|| {
            self.now = Instant::now();
            self.oldest()
        })?;
        let (mut arrival, bytes) = self.backlogs[index].pop()?;
        if let Some(floor) = &mut self.floor {
            self.moved += u64::from(arrival.time < *floor);
            arrival.time = arrival.time.max(*floor);
            *floor = arrival.time;
        }
        Some((arrival, bytes))
    }

    /// Whose packet is next, if that is settled.
    fn oldest(&self) -> Option<usize> {
        let (mut oldest, mut is_open) = (None::<(usize, &Arrival)>, false);
        for (index, backlog) in self.backlogs.iter().enumerate() {
            match backlog.peek() {
                Some(next) if oldest.is_none_or(|(_, it)| next.time < it.time) => {
                    oldest = Some((index, next))
                }
                Some(_) => {}
                None => is_open |= !backlog.has_ended(),
            }
        }
        let (index, arrival) = oldest?;
        // Holding on must not cost packets.
        let is_settled = !is_open
            || arrival.taken + HOLD <= self.now
            || self.backlogs.iter().any(Consumer::is_filling);
        is_settled.then_some(index)
    }

    pub fn has_ended(&self) -> bool {
        self.backlogs.iter().all(Consumer::has_ended)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::backlog::{self, Producer};

    const NEVER: Duration = Duration::from_secs(3600);

    fn push(producer: &mut Producer<Arrival>, taken: Instant, times: &[u8]) {
        for &time in times {
            let arrival =
                Arrival { time: Duration::from_secs(time.into()), taken, len: 1, direction: None };
            producer.push(arrival, [&[time][..]], 1);
        }
    }

    /// Each packet's own time, and the one that it was given.
    fn drain(merge: &mut Merge) -> Vec<(u8, u64)> {
        std::iter::from_fn(|| merge.pop().map(|(it, bytes)| (bytes[0], it.time.as_secs())))
            .collect()
    }

    #[test]
    fn a_packet_waits_for_the_other_queues_until_room_runs_short() {
        let [(mut one, of_one), (mut other, of_other)] = [(); 2].map(|()| backlog::new(2048));
        let (mut merge, fresh) = (Merge::in_order(vec![of_one, of_other]), Instant::now() + NEVER);
        push(&mut one, fresh, &[2, 4]);
        assert_eq!(drain(&mut merge), []);
        push(&mut other, fresh, &[1, 3]);
        assert_eq!(drain(&mut merge), [(1, 1), (2, 2), (3, 3)]);
        push(&mut one, fresh, &[6, 7, 8, 9, 10]);
        assert_eq!(drain(&mut merge), [(4, 4), (6, 6)]);
        push(&mut other, fresh, &[5]);
        assert_eq!((drain(&mut merge), merge.moved), (vec![(5, 6)], 1));
        drop(other);
        assert_eq!(drain(&mut merge).len(), 4);
        push(&mut one, fresh, &[11]);
        assert_eq!(drain(&mut merge), [(11, 11)]);
    }

    #[test]
    fn an_idle_queue_holds_a_packet_up_only_so_long() {
        let [(mut one, of_one), (_idle, of_idle)] = [(); 2].map(|()| backlog::new(2048));
        push(&mut one, Instant::now() - HOLD, &[1]);
        assert_eq!(drain(&mut Merge::in_order(vec![of_one, of_idle])), [(1, 1)]);
    }
}
