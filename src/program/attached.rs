//! A program of any kind, kept attached by whoever holds it.

use std::sync::Arc;

use super::attach::XdpLinks;
use super::bundled::Program;
use super::custom::CustomProgram;
use super::held_queues::HeldQueues;
#[cfg(feature = "udp")]
use super::udp::UdpProgram;
use crate::error::Result;
use crate::want::Fallback;

#[derive(Clone, Debug)]
pub(crate) enum Attached {
    Bundled(Arc<Program>),
    Custom(Arc<CustomProgram>),
    #[cfg(feature = "udp")]
    Udp(Arc<UdpProgram>),
}

impl Attached {
    pub(crate) fn bundled(&self) -> Option<&Arc<Program>> {
        match self {
            Self::Bundled(program) => Some(program),
            _ => None,
        }
    }

    pub(crate) fn is_native(&self) -> bool {
        match self {
            Self::Bundled(program) => program.is_native(),
            Self::Custom(program) => program.is_native(),
            #[cfg(feature = "udp")]
            Self::Udp(program) => program.is_native(),
        }
    }

    pub(crate) fn activate(&self) -> Result<()> {
        match self {
            Self::Bundled(program) => program.activate(),
            Self::Custom(program) => program.activate(),
            #[cfg(feature = "udp")]
            Self::Udp(program) => program.activate(),
        }
    }

    pub(crate) fn held_queues(&self) -> &HeldQueues {
        match self {
            Self::Bundled(program) => &program.held_queues,
            Self::Custom(program) => &program.held_queues,
            #[cfg(feature = "udp")]
            Self::Udp(program) => &program.held_queues,
        }
    }

    pub(crate) fn links(&self) -> XdpLinks {
        match self {
            Self::Bundled(program) => program.links(),
            Self::Custom(program) => program.links(),
            #[cfg(feature = "udp")]
            Self::Udp(program) => program.links(),
        }
    }

    pub(crate) fn fallbacks(&self) -> Vec<Fallback> {
        match self {
            Self::Bundled(program) => program.fallbacks(),
            Self::Custom(program) => program.fallbacks(),
            #[cfg(feature = "udp")]
            Self::Udp(program) => program.fallbacks(),
        }
    }
}
