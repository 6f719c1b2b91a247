//! What changes over the life of a bound address.

use std::sync::Arc;

use super::interface::Interface;
use super::path::Path;
use super::settings::Settings;
use crate::host::policy::{CheckedSocket, Obstacle, Policy};
use crate::ipc::take_over::OldProcess;
use crate::want::{Fallback, FallbackKind};

#[derive(Debug)]
pub(super) struct State {
    /// Each lane has a copy.
    pub(super) settings: Settings,
    pub(super) paths: Vec<Path>,
    /// By lane, whether its socket still lives.
    pub(super) is_open: Vec<bool>,
    pub(super) phase: Phase,
    pub(super) clearance: Clearance,
}

/// The host's policy, and what it means for the socket.
#[derive(Debug, Default)]
pub(super) struct Clearance {
    /// `None` until it has been read.
    policy: Option<Policy>,
    /// What the policy was last checked for.
    checked: Option<CheckedSocket>,
    /// The first thing that keeps the socket off the fast path.
    pub(super) obstacle: Option<Obstacle>,
}

impl Clearance {
    pub(super) fn set_policy(&mut self, policy: Policy) {
        self.policy = Some(policy);
        self.checked = None;
    }

    /// Notes in `settings` what the policy allows, if either has changed.
    pub(super) fn apply(&mut self, settings: &mut Settings, bypasses_firewall: bool) {
        let subject = settings.subject(bypasses_firewall);
        let Some(policy) = &self.policy else { return };
        if self.checked.as_ref() != Some(&subject) {
            let verdict = policy.check(&subject);
            settings.listener.cleared = verdict.cleared;
            settings.is_bypassing = verdict.is_bypassing;
            self.obstacle = verdict.obstacles.into_iter().next();
            self.checked = Some(subject);
        }
    }
}

#[derive(Debug)]
pub(super) enum Phase {
    /// The old process serves through the kernel sockets, until this one first receives or sends.
    TakingOver(OldProcess),
    Serving,
    /// The queues have been let go for a new process, which may yet fail.
    HandingOver,
    Drained,
    Replaced,
}

impl State {
    pub(super) fn interfaces(&self) -> impl Iterator<Item = &Arc<Interface>> {
        self.paths.iter().filter_map(|path| Some(&path.slot.as_ref()?.interface))
    }

    pub(super) fn wants_queues(&self) -> bool {
        matches!(self.phase, Phase::TakingOver(_) | Phase::Serving) && self.is_open.contains(&true)
    }

    pub(super) fn fallbacks(&self) -> Vec<Fallback> {
        let obstacle = self.settings.listener.obstacle.filter(|_| !self.paths.is_empty());
        let obstacle = obstacle
            .map(|it| Fallback::new(FallbackKind::FastPath, format!("the socket has {it}")));
        let of_policy =
            self.clearance.obstacle.as_ref().filter(|_| self.interfaces().next().is_some());
        let of_policy =
            of_policy.map(|obstacle| Fallback::new(FallbackKind::FastPath, obstacle.to_string()));
        let notes = self.paths.iter().filter_map(|path| path.note.clone());
        let mut all = Vec::new();
        for fallback in notes
            .chain(obstacle)
            .chain(of_policy)
            .chain(self.interfaces().flat_map(|interface| interface.fallbacks()))
        {
            if !all.contains(&fallback) {
                all.push(fallback);
            }
        }
        all
    }
}
