//! Taking packets from several backlogs, the oldest first.

use std::time::{Duration, Instant};

use super::Reception;
use crate::support::backlog::BacklogConsumer;

/// How long a packet waits for an older one that another queue may still have. It is twice the most that
/// `--delay` allows.
const HOLD: Duration = Duration::from_millis(200);

pub struct Merge {
    backlogs: Vec<BacklogConsumer<Reception>>,
    /// The time of the last packet, if no later one may go before it.
    floor: Option<Duration>,
    /// Read before the backlogs are looked at, and only when a packet must wait.
    now: Instant,
    /// The packets that came too late for their place, and got the time of the one before.
    pub moved: u64,
}

impl Merge {
    /// Gives times that never go back.
    pub fn in_order(backlogs: Vec<BacklogConsumer<Reception>>) -> Self {
        Self { backlogs, floor: Some(Duration::ZERO), now: Instant::now(), moved: 0 }
    }

    /// Leaves the times as they are.
    pub fn of_one(backlog: BacklogConsumer<Reception>) -> Self {
        Self { floor: None, ..Self::in_order(vec![backlog]) }
    }

    /// `None` if no packet may go yet.
    pub fn pop(&mut self) -> Option<(Reception, &[u8])> {
        let index = match self.oldest() {
            Some(index) => index,
            None => {
                self.now = Instant::now();
                self.oldest()?
            }
        };
        let (mut reception, bytes) = self.backlogs[index].pop()?;
        if let Some(floor) = &mut self.floor {
            if reception.time < *floor {
                self.moved += 1;
                reception.time = *floor;
            }
            *floor = reception.time;
        }
        Some((reception, bytes))
    }

    /// Whose packet is next, if that is settled.
    fn oldest(&self) -> Option<usize> {
        let mut oldest: Option<(usize, &Reception)> = None;
        // An empty backlog may yet get a packet that is older than all the others.
        let mut may_get_older = false;
        for (index, backlog) in self.backlogs.iter().enumerate() {
            if let Some(next) = backlog.peek() {
                if oldest.is_none_or(|(_, so_far)| next.time < so_far.time) {
                    oldest = Some((index, next));
                }
            } else if !backlog.has_ended() {
                may_get_older = true;
            }
        }
        let (index, reception) = oldest?;
        // Holding on must not cost packets, so a backlog that is filling ends the wait.
        let must_wait = may_get_older
            && self.now < reception.taken + HOLD
            && !self.backlogs.iter().any(BacklogConsumer::is_filling);
        if must_wait { None } else { Some(index) }
    }

    pub fn has_ended(&self) -> bool {
        self.backlogs.iter().all(BacklogConsumer::has_ended)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::backlog::{self, BacklogProducer};

    const NEVER: Duration = Duration::from_secs(3600);

    fn push(producer: &mut BacklogProducer<Reception>, taken: Instant, times: &[u8]) {
        for &time in times {
            let reception = Reception {
                time: Duration::from_secs(time.into()),
                taken,
                len: 1,
                direction: None,
            };
            producer.push(reception, [&[time][..]], 1);
        }
    }

    /// Each packet's own time, and the one that it was given.
    fn drain(merge: &mut Merge) -> Vec<(u8, u64)> {
        let mut times = Vec::new();
        while let Some((reception, bytes)) = merge.pop() {
            times.push((bytes[0], reception.time.as_secs()));
        }
        times
    }

    #[test]
    fn a_packet_waits_for_the_other_queues_until_room_runs_short() {
        let (mut one, of_one) = backlog::new(2048);
        let (mut other, of_other) = backlog::new(2048);
        let mut merge = Merge::in_order(vec![of_one, of_other]);
        let fresh = Instant::now() + NEVER;
        push(&mut one, fresh, &[2, 4]);
        assert_eq!(drain(&mut merge), []);
        push(&mut other, fresh, &[1, 3]);
        assert_eq!(drain(&mut merge), [(1, 1), (2, 2), (3, 3)]);
        push(&mut one, fresh, &[6, 7, 8, 9, 10]);
        assert_eq!(drain(&mut merge), [(4, 4), (6, 6)]);
        push(&mut other, fresh, &[5]);
        assert_eq!(drain(&mut merge), [(5, 6)]);
        assert_eq!(merge.moved, 1);
        drop(other);
        assert_eq!(drain(&mut merge).len(), 4);
        push(&mut one, fresh, &[11]);
        assert_eq!(drain(&mut merge), [(11, 11)]);
    }

    #[test]
    fn an_idle_queue_holds_a_packet_up_only_so_long() {
        let (mut one, of_one) = backlog::new(2048);
        let (_idle, of_idle) = backlog::new(2048);
        push(&mut one, Instant::now() - HOLD, &[1]);
        assert_eq!(drain(&mut Merge::in_order(vec![of_one, of_idle])), [(1, 1)]);
    }
}
