//! The rules as a graph of single checks, in which no path asks again what its step just learnt.

use std::collections::HashMap;
use std::sync::Arc;

use super::CompileTarget;
use super::check::{self, BranchCheck, Fact, Family, needs};
use crate::filter::step::Next;
use crate::filter::table::ResolvedAction;
use crate::filter::{Filter, LookupSet};

/// A node's place in the graph. Equal nodes have the same id.
pub(super) type NodeId = usize;

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) enum Node {
    Branch {
        check: BranchCheck,
        yes: NodeId,
        no: NodeId,
    },
    /// Counts the packet for the verdict with this number.
    Count {
        number: usize,
        then: NodeId,
    },
    /// Chooses a socket of the packet's queue.
    Slot {
        slot: u32,
        then: NodeId,
    },
    /// Chooses one by the packet's flow.
    Hash {
        family: Family,
        then: NodeId,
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
    ids: HashMap<Node, NodeId>,
    /// Where each [`Family`] starts.
    roots: [NodeId; 4],
    /// What delivering needs of the parser.
    for_hints: u8,
}

impl Graph {
    pub(super) fn new(
        filter: &Filter,
        verdicts: &[ResolvedAction],
        set_id: &dyn Fn(&Arc<LookupSet>) -> u32,
        target: &CompileTarget,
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
                let matched = decide(&mut graph, number);
                // The first node of each later step of this rule, the nearest step last.
                let mut later = Vec::new();
                for step in matching.steps.iter().rev() {
                    let [yes, no] = [step.if_true, step.if_false].map(|next| match next {
                        Next::Ahead(places) => later[later.len() - places],
                        Next::Answer(true) => matched,
                        Next::Answer(false) => next_rule,
                    });
                    match check::demands(&step.test, family, set_id) {
                        Some(demands) => later.push(graph.all_of(demands, yes, no)),
                        None => later.push(no),
                    }
                }
                next_rule = later[later.len() - 1];
            }
            graph.roots[family as usize] = next_rule;
        }
        graph
    }

    /// The first node of the action `verdict`.
    fn carry_out(
        &mut self,
        verdict: ResolvedAction,
        family: Family,
        target: &CompileTarget,
    ) -> NodeId {
        let node = match verdict {
            ResolvedAction::Pass => Node::Pass,
            ResolvedAction::Drop => Node::Drop,
            ResolvedAction::Reflect => Node::Reflect,
            ResolvedAction::Redirect { ifindex } => Node::Redirect { ifindex },
            ResolvedAction::Socket { slot } => {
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
    fn all_of(&mut self, mut demands: Vec<Fact>, yes: NodeId, no: NodeId) -> NodeId {
        let mut met = self.follow(yes, &demands);
        while let Some((check, wanted)) = demands.pop() {
            // If this demand fails, the earlier ones are known to be met.
            demands.push((check.clone(), !wanted));
            let unmet = self.follow(no, &demands);
            demands.pop();
            if met == unmet {
                continue;
            }
            met = if wanted {
                self.add(Node::Branch { check, yes: met, no: unmet })
            } else {
                self.add(Node::Branch { check, yes: unmet, no: met })
            };
        }
        met
    }

    /// The first node from `id` on that `facts` do not decide.
    fn follow(&self, mut id: NodeId, facts: &[Fact]) -> NodeId {
        while let Node::Branch { check, yes, no } = self.node(id)
            && let Some(holds) = check.given(facts)
        {
            id = if holds { *yes } else { *no };
        }
        id
    }

    fn add(&mut self, node: Node) -> NodeId {
        if let Some(&id) = self.ids.get(&node) {
            return id;
        }
        let mut needed = match &node {
            Node::Branch { check, .. } => check.needs(),
            Node::Hash { .. } => needs::NETWORK | needs::TRANSPORT,
            Node::Deliver => self.for_hints,
            _ => 0,
        };
        for next in node.successors() {
            needed |= self.needs(next);
        }
        let id = self.nodes.len();
        self.nodes.push((node.clone(), needed));
        self.ids.insert(node, id);
        id
    }

    /// Where to start with a packet of `family`, of which `facts` are known.
    pub(super) fn entry(&self, family: Family, facts: &[Fact]) -> NodeId {
        self.follow(self.roots[family as usize], facts)
    }

    pub(super) fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id].0
    }

    pub(super) fn needs(&self, id: NodeId) -> u8 {
        self.nodes[id].1
    }

    pub(super) fn reads_transport_offset(&self) -> bool {
        self.roots.iter().any(|&root| self.needs(root) & needs::OFFSET != 0)
    }

    /// For each node, how many of those that can run lead to it.
    pub(super) fn predecessors(&self) -> Vec<u32> {
        let mut counts = vec![0; self.nodes.len()];
        for root in self.roots {
            counts[root] += 1;
        }
        // A node is added after all that follow it.
        for (id, (node, _)) in self.nodes.iter().enumerate().rev() {
            if counts[id] > 0 {
                for next in node.successors() {
                    counts[next] += 1;
                }
            }
        }
        counts
    }
}

impl Node {
    fn successors(&self) -> Vec<NodeId> {
        match *self {
            Self::Branch { yes, no, .. } => vec![yes, no],
            Self::Count { then, .. } | Self::Slot { then, .. } | Self::Hash { then, .. } => {
                vec![then]
            }
            _ => Vec::new(),
        }
    }
}
