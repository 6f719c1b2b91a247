//! Lending a list that changes.

use std::sync::OnceLock;

use crate::want::Fallback;

/// Each different list of fallbacks that a socket has shown, since any of them may still be borrowed.
#[derive(Debug, Default)]
pub(super) struct History(OnceLock<Box<(Vec<Fallback>, History)>>);

impl History {
    pub(super) fn keep(&self, list: &[Fallback]) -> &[Fallback] {
        let mut rest = self;
        loop {
            let (known, next) =
                &**rest.0.get_or_init(|| Box::new((list.to_vec(), Self::default())));
            if known == list {
                return known;
            }
            rest = next;
        }
    }
}
