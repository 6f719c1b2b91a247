//! The two things that a report is made of: answers about features, and findings.

use xskit::{Error, ErrorKind};

/// Whether a feature is there, and the reason if it is not or that could not be found out.
#[derive(Clone, Debug, PartialEq)]
pub enum Availability {
    Yes,
    No(String),
    Unknown(String),
}

/// Each feature under its name in the report.
pub type FeatureList = Vec<(&'static str, Availability)>;

impl Availability {
    pub fn no(reason: impl Into<String>) -> Self {
        Self::No(reason.into())
    }

    pub fn unknown(reason: impl Into<String>) -> Self {
        Self::Unknown(reason.into())
    }

    /// Only a refusal of the feature itself proves that it is missing.
    pub fn of(error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Unsupported => Self::no(error.reason()),
            _ => Self::unknown(format!("cannot {}: {}", error.operation(), error.reason())),
        }
    }

    pub fn of_trial(trial: &xskit::Result<()>) -> Self {
        match trial {
            Ok(()) => Self::Yes,
            Err(error) => Self::of(error),
        }
    }

    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Yes => None,
            Self::No(reason) | Self::Unknown(reason) => Some(reason),
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Severity {
    /// With the default settings, no packet will arrive.
    Error,
    /// It will be slower than it could be, or may fail.
    Warning,
    /// It matters to some programs.
    Note,
}

/// A problem that was found, and how to mend it.
#[derive(Debug)]
pub struct Finding {
    pub id: &'static str,
    pub severity: Severity,
    pub problem: String,
    pub remedy: String,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Note => "note",
        }
    }

    pub fn finding(
        self,
        id: &'static str,
        problem: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Finding {
        Finding { id, severity: self, problem: problem.into(), remedy: remedy.into() }
    }

    pub fn failure(self, id: &'static str, error: &Error) -> Finding {
        let problem = format!("cannot {}: {}", error.operation(), error.reason());
        self.finding(id, problem, error.remedy())
    }
}

/// Whether none of `findings` is an error.
pub fn is_clear(findings: &[Finding]) -> bool {
    findings.iter().all(|finding| finding.severity != Severity::Error)
}
