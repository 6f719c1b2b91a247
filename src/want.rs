//! Asking for an optional feature.

/// How much the caller wants a feature that a kernel or driver may lack.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Want {
    /// Use it where it works. Otherwise carry on without it, and report why.
    #[default]
    Preferred,
    /// Fail without it.
    Required,
    /// Do not use it.
    Never,
}

/// A [preferred](Want::Preferred) or default feature that was not to be had, and why.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Fallback {
    feature: &'static str,
    reason: String,
}

impl Fallback {
    pub(crate) fn new(feature: &'static str, reason: impl Into<String>) -> Self {
        Self { feature, reason: reason.into() }
    }

    /// The feature's name, such as "zero-copy".
    pub fn feature(&self) -> &str {
        self.feature
    }

    /// Why it is not in use.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl std::fmt::Display for Fallback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "no {}: {}", self.feature, self.reason)
    }
}
