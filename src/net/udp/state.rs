//! What changes over the life of a bound address.

use std::sync::Arc;

use super::interface::Interface;
use super::path::Path;
use super::settings::Settings;
use crate::takeover::Predecessor;
use crate::want::{Fallback, FallbackKind};

#[derive(Debug)]
pub(super) struct State {
    /// Each lane has a copy.
    pub(super) settings: Settings,
    pub(super) paths: Vec<Path>,
    /// By lane, whether its socket still lives.
    pub(super) is_open: Vec<bool>,
    pub(super) phase: Phase,
}

#[derive(Debug)]
pub(super) enum Phase {
    /// The old process serves through the kernel sockets, until this one first receives or sends.
    TakingOver(Predecessor),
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
        let (notes, mut all) = (self.paths.iter().filter_map(|path| path.note.clone()), Vec::new());
        for fallback in notes.chain(obstacle).chain(self.interfaces().flat_map(|it| it.fallbacks()))
        {
            if !all.contains(&fallback) {
                all.push(fallback);
            }
        }
        all
    }
}
