//! A program of either kind, kept attached by whoever holds it.

use std::sync::Arc;

use super::attach::XdpLinks;
use super::bundled::Program;
use super::custom::CustomProgram;
use crate::error::Result;
use crate::want::Fallback;

#[derive(Clone, Debug)]
pub(crate) enum Attached {
    Bundled(Arc<Program>),
    Custom(Arc<CustomProgram>),
}

impl Attached {
    pub(crate) fn bundled(&self) -> Option<&Arc<Program>> {
        match self {
            Self::Bundled(program) => Some(program),
            Self::Custom(_) => None,
        }
    }

    pub(crate) fn is_native(&self) -> bool {
        match self {
            Self::Bundled(program) => program.is_native(),
            Self::Custom(program) => program.is_native(),
        }
    }

    pub(crate) fn activate(&self) -> Result<()> {
        match self {
            Self::Bundled(program) => program.activate(),
            Self::Custom(program) => program.activate(),
        }
    }

    pub(crate) fn links(&self) -> XdpLinks {
        match self {
            Self::Bundled(program) => program.links(),
            Self::Custom(program) => program.links(),
        }
    }

    pub(crate) fn fallbacks(&self) -> Vec<Fallback> {
        match self {
            Self::Bundled(program) => program.fallbacks(),
            Self::Custom(program) => program.fallbacks(),
        }
    }
}
