//! Which program serves a filter, and the fallback that says so.

use crate::want::{Fallback, FallbackKind};

/// A filter has a program of its own, or else the general one serves it, for one of these reasons.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) enum Form {
    #[default]
    Compiled,
    NoCapability,
    Refused,
    DriverResets,
    OtherNamespace,
    Chained,
}

/// Why the general program serves, in the order of [`Form`].
const REASONS: [Option<&str>; 6] = [
    None,
    Some(
        "the filter was changed without CAP_BPF and CAP_NET_ADMIN, so the slower general program \
         serves it",
    ),
    Some(
        "the filter's own program is too large, or the kernel refused it, so the slower general \
         program serves it",
    ),
    Some(
        "this driver may reset its queues for each new program, so the slower general program \
         serves every filter",
    ),
    Some(
        "the filter was changed where the interface's name does not lead to it, as in another \
         network namespace, so the slower general program serves it",
    ),
    Some("in libxdp's chain, the slower general program serves every filter"),
];

/// A list of fallbacks for each [`Form`], since the form changes while a list may be borrowed.
#[derive(Debug)]
pub(crate) struct Fallbacks([Vec<Fallback>; REASONS.len()]);

impl Fallbacks {
    /// `lasting` are those that do not depend on the form.
    pub(crate) fn new(lasting: &[Fallback]) -> Self {
        let lasting = lasting.iter().filter(|it| it.kind() != FallbackKind::CompiledFilter);
        Self(REASONS.map(|reason| {
            let general = reason.map(|reason| Fallback::new(FallbackKind::CompiledFilter, reason));
            lasting.clone().cloned().chain(general).collect()
        }))
    }

    pub(crate) fn of(&self, form: Form) -> &[Fallback] {
        &self.0[form as usize]
    }
}
