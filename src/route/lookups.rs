//! Looking a flow up in the copy, and asking the kernel where that cannot tell.

use std::io;

use foldhash::{HashMap, HashMapExt};

use super::ask::Asker;
use super::flow::{Answer, Flow, Hop, NoRoute, Route};
use super::neighbours::Neighbour;
use super::tables::Tables;

/// How many of the kernel's answers are kept: the most that a `HashMap` of 4096 buckets holds.
const ANSWERS: usize = 3584;

/// What a router has of its own.
#[derive(Debug)]
pub(crate) struct Lookups {
    asker: Asker,
    /// It never grows: it is emptied when it is full, and whenever the epoch changes.
    answers: HashMap<Flow, Answer>,
    epoch: u32,
    /// How often it has asked the kernel in this second of the tables' count.
    asked: (usize, u32),
}

/// A flow's next hop, and what the link and the neighbour table make of it.
pub(super) type Found<'a> = (Hop, Result<(Route, &'a Neighbour), NoRoute>);

impl Lookups {
    pub(super) fn new() -> io::Result<Self> {
        let answers = HashMap::with_capacity(ANSWERS);
        Ok(Self { asker: Asker::new()?, answers, epoch: 0, asked: (0, 0) })
    }

    /// For a caller that has a kernel socket to send through otherwise. That resolves neighbours, and
    /// is quicker than asking about more flows than there is room to keep.
    #[inline]
    pub(crate) fn route_if_cheap(&mut self, tables: &Tables, flow: &Flow) -> Option<Route> {
        // Even the links and the neighbours may be out of date then.
        if tables.fib(flow.destination).has_missed_changes() {
            return None;
        }
        let (_, completed) = self.find(tables, flow, ANSWERS).ok()?;
        let (route, neighbour) = completed.ok()?;
        (!neighbour.claim_check()).then_some(route)
    }

    /// It asks the kernel at most `most` times a second.
    #[inline]
    pub(super) fn find<'a>(
        &mut self,
        tables: &'a Tables,
        flow: &Flow,
        most: usize,
    ) -> Result<Found<'a>, NoRoute> {
        let hop = tables.lookup(flow).unwrap_or_else(|| self.ask(tables, flow, most))?;
        let completed = tables.complete(&hop);
        // The kernel passes over an IPv6 route whose gateway has failed, if there is another.
        if matches!(completed, Err(NoRoute::Unresolved)) && hop.is_ipv6_gateway_of(flow) {
            let chosen = self.remember(tables, flow, most, Asker::ask_about_routed)?;
            if chosen.suits(flow) {
                return Ok((chosen, tables.complete(&chosen)));
            }
        }
        Ok((hop, completed))
    }

    #[inline]
    pub(super) fn ask(&mut self, tables: &Tables, flow: &Flow, most: usize) -> Answer {
        self.remember(tables, flow, most, Asker::ask)
    }

    /// The answer that is kept for `flow`, or else a new one from `ask`.
    #[inline(never)]
    fn remember(
        &mut self,
        tables: &Tables,
        flow: &Flow,
        most: usize,
        ask: fn(&Asker, &Flow) -> Answer,
    ) -> Answer {
        if self.epoch != tables.epoch {
            self.answers.clear();
            self.epoch = tables.epoch;
        }
        if let Some(&answer) = self.answers.get(flow) {
            return answer;
        }
        let asked = if self.asked.1 == tables.second { self.asked.0 } else { 0 };
        if asked >= most {
            return Err(NoRoute::NeedsKernel);
        } else if self.answers.len() == ANSWERS {
            self.answers.clear();
        }
        self.asked = (asked + 1, tables.second);
        *self.answers.entry(*flow).or_insert(ask(&self.asker, flow))
    }
}
