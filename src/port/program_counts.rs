//! What a port counts besides its sockets.

use std::sync::{Mutex, PoisonError, Weak};

use crate::counters::{Counts, Source};
use crate::program::{FilterStatistics, Program};
use crate::want::{Fallback, FallbackKind};

#[derive(Debug)]
pub(super) struct ProgramCounts {
    program: Weak<Program>,
    /// The port's, apart from the one that comes and goes with the filter.
    fallbacks: Vec<Fallback>,
    /// From the last read that found the program.
    last: Mutex<FilterStatistics>,
}

impl ProgramCounts {
    pub(super) fn new(program: Weak<Program>, fallbacks: &[Fallback]) -> Self {
        let lasting = fallbacks.iter().filter(|it| it.kind() != FallbackKind::CompiledFilter);
        Self { program, fallbacks: lasting.cloned().collect(), last: Mutex::default() }
    }
}

impl Source for ProgramCounts {
    fn add_to(&self, counts: &mut Counts) {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        counts.add_fallbacks(&self.fallbacks);
        if let Some(program) = self.program.upgrade() {
            counts.add_fallbacks(program.fallbacks());
            program.statistics().into_iter().for_each(|now| *last = now);
        }
        counts.drops.filtered += last.drop;
        counts.rx_via_kernel += last.unclaimed;
    }
}
