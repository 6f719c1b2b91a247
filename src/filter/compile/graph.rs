//! The rules as a graph of single checks, in which no path asks again what its step just learnt.

use std::collections::HashMap;
use std::sync::Arc;

use super::check::{self, Check, Fact, Family, needs};
use super::target::Target;
use crate::filter::step::Next;
use crate::filter::table::Verdict;
use crate::filter::{Filter, Set};

/// A node's place in the graph. Equal nodes have the same.
pub(super) type Id = usize;

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) enum Node {
    Branch {
        check: Check,
        yes: Id,
        no: Id,
    },
    /// Counts the packet for the verdict with this number.
    Count {
        number: usize,
        then: Id,
    },
    /// Chooses a socket of the packet's queue.
    Slot {
        slot: u32,
        then: Id,
    },
    /// Chooses one by the packet's flow.
    Hash {
        family: Family,
        then: Id,
    },
    /// Gives the packet to the socket that was chosen.
    Deliver,
    Pass,
    Drop,
    Reflect,
    Redirect {
        ifindex: u32,
    },
}

#[derive(Default)]
pub(super) struct Graph {
    /// Each with the [`needs`] of itself and of all that can follow it.
    nodes: Vec<(Node, u8)>,
    ids: HashMap<Node, Id>,
    /// Where each [`Family`] starts.
    roots: [Id; 4],
    /// What delivering needs of the parser.
    for_hints: u8,
}

impl Graph {
    pub(super) fn new(
        filter: &Filter,
        verdicts: &[Verdict],
        set_id: &dyn Fn(&Arc<Set>) -> u32,
        target: &Target,
    ) -> Self {
        let for_hints =
            if target.hints.headers { needs::NETWORK | needs::FOUND | needs::OFFSET } else { 0 };
        let mut graph = Self { for_hints, ..Self::default() };
        for family in Family::ALL {
            let decide = |graph: &mut Self, number: usize| {
                let then = graph.carry_out(verdicts[number], family, target);
                graph.add(Node::Count { number, then })
            };
            // From the end backwards, so that whatever a step jumps to is already there.
            let mut next_rule = decide(&mut graph, filter.rules.len());
            for (number, (matching, _)) in filter.rules.iter().enumerate().rev() {
                let (matched, mut later) = (decide(&mut graph, number), Vec::new());
                for step in matching.steps.iter().rev() {
                    let [yes, no] = [step.if_true, step.if_false].map(|next| match next {
                        Next::Ahead(places) => later[later.len() - places],
                        Next::Answer(true) => matched,
                        Next::Answer(false) => next_rule,
                    });
                    let demands = check::demands(&step.test, family, set_id);
                    later.push(demands.map_or(no, |demands| graph.all_of(demands, yes, no)));
                }
                next_rule = later[later.len() - 1];
            }
            graph.roots[family as usize] = next_rule;
        }
        graph
    }

    fn carry_out(&mut self, verdict: Verdict, family: Family, target: &Target) -> Id {
        let node = match verdict {
            Verdict::Pass => Node::Pass,
            Verdict::Drop => Node::Drop,
            Verdict::Reflect => Node::Reflect,
            Verdict::Redirect { ifindex } => Node::Redirect { ifindex },
            Verdict::Socket { slot } => {
                let then = self.add(Node::Deliver);
                match slot {
                    None if target.sockets_per_queue > 1 && family.is_ip() => {
                        Node::Hash { family, then }
                    }
                    _ => Node::Slot { slot: slot.unwrap_or(0), then },
                }
            }
        };
        self.add(node)
    }

    /// Leads to `yes` if each of `demands` is met, and else to `no`.
    fn all_of(&mut self, mut demands: Vec<Fact>, yes: Id, no: Id) -> Id {
        let mut met = self.follow(yes, &demands);
        while let Some((check, wanted)) = demands.pop() {
            demands.push((check.clone(), !wanted));
            let unmet = self.follow(no, &demands);
            demands.pop();
            if met != unmet {
                let (yes, no) = if wanted { (met, unmet) } else { (unmet, met) };
                met = self.add(Node::Branch { check, yes, no });
            }
        }
        met
    }

    /// The first node from `id` on that `facts` do not decide.
    fn follow(&self, mut id: Id, facts: &[Fact]) -> Id {
        while let Node::Branch { check, yes, no } = self.node(id)
            && let Some(holds) = check.given(facts)
        {
            id = if holds { *yes } else { *no };
        }
        id
    }

    fn add(&mut self, node: Node) -> Id {
        let own = match &node {
            Node::Branch { check, .. } => check.needs(),
            Node::Hash { .. } => needs::NETWORK | needs::TRANSPORT,
            Node::Deliver => self.for_hints,
            _ => 0,
        };
        let needs = node.successors().fold(own, |needs, id| needs | self.needs(id));
        *self.ids.entry(node).or_insert_with_key(|node| {
            self.nodes.push((node.clone(), needs));
            self.nodes.len() - 1
        })
    }

    /// Where to start with a packet of `family`, of which `facts` are known.
    pub(super) fn entry(&self, family: Family, facts: &[Fact]) -> Id {
        self.follow(self.roots[family as usize], facts)
    }

    pub(super) fn node(&self, id: Id) -> &Node {
        &self.nodes[id].0
    }

    pub(super) fn needs(&self, id: Id) -> u8 {
        self.nodes[id].1
    }

    pub(super) fn reads_transport_offset(&self) -> bool {
        self.roots.iter().any(|&root| self.needs(root) & needs::OFFSET != 0)
    }

    /// For each node, how many of those that can run lead to it.
    pub(super) fn predecessors(&self) -> Vec<u32> {
        let mut counts = vec![0; self.nodes.len()];
        self.roots.iter().for_each(|&root| counts[root] += 1);
        // A node is added after all that follow it.
        for (id, (node, _)) in self.nodes.iter().enumerate().rev() {
            if counts[id] > 0 {
                node.successors().for_each(|next| counts[next] += 1);
            }
        }
        counts
    }
}

impl Node {
    fn successors(&self) -> impl Iterator<Item = Id> {
        let both = match *self {
            Self::Branch { yes, no, .. } => [Some(yes), Some(no)],
            Self::Count { then, .. } | Self::Slot { then, .. } | Self::Hash { then, .. } => {
                [Some(then), None]
            }
            _ => [None, None],
        };
        both.into_iter().flatten()
    }
}
