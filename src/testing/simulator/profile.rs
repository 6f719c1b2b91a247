//! How each driver behaves in zero-copy mode, as read in its source.
//!
//! This describes the drivers, and `device::drivers` what xskit does about them. They are kept apart
//! so that a row which is missing there fails a test.

use std::fmt;
use std::str::FromStr;

use nix::errno::Errno::{self, EINVAL, ENETDOWN, ENXIO};

use super::model::Model;
use crate::device::ProgramMode;
use crate::error::{Error, Result};
use crate::sys::ethtool::Rings;

/// How many slots of its RX ring must be empty for a driver to refill it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Refills {
    At(usize),
    /// More than the ring's size divided by this.
    OverOneIn(usize),
    /// It has no frames in its ring, and copies each packet to one.
    Never,
}

/// When a driver asks to be woken for fill frames.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sleeps {
    /// A refill fell short, or its ring is empty.
    Short,
    NotFull,
    GotNothing,
    /// Whenever its poll ends, and for sending too.
    UnlessBusy,
    Never,
}

/// Which sent packets a driver completes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Completes {
    Singly,
    /// Those that one poll took, together.
    InBatches,
    OnceAllAreSent,
    /// This many at a time, and the rest once it is idle.
    Every(usize),
}

/// What a driver gets wrong, or insists on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Behaviour {
    /// Frames of passed and dropped packets are freed only when their block is next refilled.
    FreesByBlock,
    /// It needs no kick while it has packets in flight.
    AwakeWhileSending,
    /// It counts a packet that XDP redirected to it as a socket's completion.
    CountsRedirects,
    /// It takes descriptors through the kernel's array, which has the size of the first TX ring.
    TakesBatches,
    /// It takes a descriptor before it looks for room in the NIC's TX ring.
    TakesBeforeLooking,
    /// Without a carrier its bind fails, after it has posted frames.
    PostsThenNeedsCarrier,
    /// It rounds a frame's room down to whole KiB.
    RoundsRoom,
    /// It fills the end of a frame, where the kernel writes the list of a packet's fragments.
    FillsTail,
    /// It reads a TX request even where the descriptor announces none.
    ReadsAnyRequest,
    /// It claims checksum offload, and applies one request to a whole batch.
    SharesChecksumRequests,
    /// An interrupt does not make it take more packets.
    SendsOnlyWhenKicked,
    /// Its bind fails unless a frame holds the largest MTU.
    NeedsRoomForMaxMtu,
    /// Its bind fails unless a frame is a page.
    NeedsPageFrames,
    /// It does not pad a short packet.
    PadsNothing,
    /// While it has a program, a bind or a close takes the link down for every queue.
    DropsLinkAtBind,
}

/// A NIC's driver in zero-copy mode, for [`MemoryKernel::with_profile`](super::MemoryKernel::with_profile).
///
/// It has the driver's ring sizes, refills and wakes as that does, and has
/// [its known faults](crate::manual::reference::kernels#driver-quirks), also those that newer kernels
/// have mended. It comes from reading the driver's source, and has no timing.
///
/// The names are `mlx5`, `ice`, `i40e`, `ixgbe`, `igc`, `igb`, `stmmac`, `virtio_net`, `gve_gqi`,
/// `gve_dqo`, and `ena` for Amazon's own driver. Each plays an interface that the host does not use. Those
/// of gve play a device that offers no [jumbo frames](Self::max_mtu), since only that has zero-copy mode.
///
/// ```
/// use xskit::testing::Profile;
///
/// let profile: Profile = "mlx5".parse()?;
/// assert!(Profile::ALL.iter().any(|known| known.to_string() == profile.to_string()));
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub(crate) name: &'static str,
    /// As ethtool gives it.
    pub(crate) driver: &'static str,
    pub(crate) rings: Rings,
    pub(crate) refills: Refills,
    /// It posts frames in whole multiples of this.
    pub(crate) block: usize,
    pub(crate) sleeps: Sleeps,
    /// The most descriptors that one poll takes.
    pub(crate) take_budget: usize,
    /// The most packets that one poll completes.
    pub(crate) complete_budget: usize,
    pub(crate) completes: Completes,
    /// Its answer to a kick in these states, if that is an error.
    pub(crate) without_program: Option<Errno>,
    pub(crate) without_carrier: Option<Errno>,
    pub(crate) max_pieces: usize,
    pub(crate) behaviours: &'static [Behaviour],
    pub(crate) mtu: u32,
    pub(crate) max_mtu: u32,
    pub(crate) has_carrier: bool,
    pub(crate) is_used_by_host: bool,
    /// What a bind fails with, once the driver has posted frames.
    pub(crate) bind_error: Option<Errno>,
}

const NO_LIMIT: usize = usize::MAX;

/// What most drivers do.
const fn usual(name: &'static str, driver: &'static str, rx: u32, tx: u32) -> Profile {
    Profile {
        name,
        driver,
        rings: Rings { rx, tx },
        refills: Refills::At(16),
        block: 1,
        sleeps: Sleeps::Short,
        take_budget: 64,
        complete_budget: NO_LIMIT,
        completes: Completes::Singly,
        without_program: Some(EINVAL),
        without_carrier: None,
        max_pieces: 1,
        behaviours: &[],
        mtu: 1500,
        max_mtu: 9000,
        has_carrier: true,
        is_used_by_host: false,
        bind_error: None,
    }
}

impl Profile {
    /// Every profile. Later versions may have more.
    pub const ALL: &[Self] = {
        use Behaviour::*;
        &[
            Self {
                refills: Refills::At(128),
                block: 64,
                completes: Completes::InBatches,
                without_program: Some(ENETDOWN),
                behaviours: &[
                    FreesByBlock,
                    AwakeWhileSending,
                    ReadsAnyRequest,
                    SharesChecksumRequests,
                ],
                ..usual("mlx5", "mlx5_core", 1024, 1024)
            },
            Self {
                refills: Refills::OverOneIn(4),
                completes: Completes::OnceAllAreSent,
                without_carrier: Some(ENETDOWN),
                max_pieces: 8,
                behaviours: &[
                    CountsRedirects,
                    TakesBatches,
                    FillsTail,
                    PadsNothing,
                    DropsLinkAtBind,
                ],
                ..usual("ice", "ice", 2048, 256)
            },
            Self {
                refills: Refills::At(32),
                take_budget: NO_LIMIT,
                completes: Completes::InBatches,
                max_pieces: 8,
                behaviours: &[TakesBatches, FillsTail, PadsNothing],
                ..usual("i40e", "i40e", 512, 512)
            },
            Self {
                take_budget: 256,
                behaviours: &[RoundsRoom, PadsNothing],
                ..usual("ixgbe", "ixgbe", 512, 512)
            },
            Self {
                take_budget: NO_LIMIT,
                complete_budget: 128,
                without_program: Some(ENXIO),
                behaviours: &[TakesBeforeLooking, RoundsRoom, ReadsAnyRequest, PadsNothing],
                ..usual("igc", "igc", 256, 256)
            },
            Self {
                take_budget: NO_LIMIT,
                complete_budget: 128,
                behaviours: &[TakesBatches, RoundsRoom, PadsNothing],
                ..usual("igb", "igb", 256, 256)
            },
            Self {
                sleeps: Sleeps::NotFull,
                take_budget: 256,
                completes: Completes::Every(25),
                without_carrier: Some(ENETDOWN),
                behaviours: &[PostsThenNeedsCarrier, ReadsAnyRequest],
                ..usual("stmmac", "st_gmac", 512, 512)
            },
            Self {
                refills: Refills::At(33),
                sleeps: Sleeps::GotNothing,
                without_program: None,
                behaviours: &[TakesBatches],
                ..usual("virtio_net", "virtio_net", 256, 256)
            },
            Self {
                refills: Refills::Never,
                sleeps: Sleeps::Never,
                behaviours: &[SendsOnlyWhenKicked, NeedsRoomForMaxMtu],
                max_mtu: 1500,
                ..usual("gve_gqi", "gve", 1024, 512)
            },
            Self {
                refills: Refills::At(32),
                block: 32,
                behaviours: &[NeedsRoomForMaxMtu, DropsLinkAtBind],
                max_mtu: 1500,
                ..usual("gve_dqo", "gve", 1024, 512)
            },
            Self {
                refills: Refills::OverOneIn(8),
                sleeps: Sleeps::UnlessBusy,
                without_program: Some(ENXIO),
                behaviours: &[NeedsPageFrames, DropsLinkAtBind],
                ..usual("ena", "ena", 1024, 1024)
            },
        ]
    };

    /// Sets the interface's MTU. The default is 1500. Longer packets are not delivered.
    #[must_use]
    pub fn mtu(self, mtu: u32) -> Self {
        Self { mtu, max_mtu: self.max_mtu.max(mtu), ..self }
    }

    /// Sets the largest MTU that the device offers. The default is 1500 for gve, and otherwise 9000.
    #[must_use]
    pub fn max_mtu(self, max_mtu: u32) -> Self {
        Self { mtu: self.mtu.min(max_mtu), max_mtu, ..self }
    }

    pub(crate) fn has(&self, behaviour: Behaviour) -> bool {
        self.behaviours.contains(&behaviour)
    }

    /// The interface, as far as it can be asked.
    pub(crate) fn model(&self) -> Model {
        let Self { driver, rings, mtu, max_mtu, has_carrier, .. } = *self;
        let mut model = Model { driver, rings, mtu, max_mtu, has_carrier, ..Model::default() };
        model.is_used_by_host = self.is_used_by_host;
        model.program = Some(ProgramMode::Native);
        model.features.multi_buffer = self.max_pieces > 1;
        model.features.zero_copy_max_pieces = self.max_pieces;
        model.features.tx_checksum = self.has(Behaviour::SharesChecksumRequests);
        model
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

impl FromStr for Profile {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_name = |known: &str| known.eq_ignore_ascii_case(name.trim());
        let is_meant = |profile: &&Self| is_name(profile.name) || is_name(profile.driver);
        let meant: Vec<_> = Self::ALL.iter().filter(is_meant).collect();
        let (reason, choices) = match meant[..] {
            [profile] => return Ok(*profile),
            [] => (format!("there is none called {name:?}"), Self::ALL.iter().collect()),
            _ => (format!("{name:?} has several"), meant),
        };
        let names: Vec<_> = choices.iter().map(|profile| profile.name).collect();
        Err(Error::invalid("choose a profile", reason, format!("use one of {}", names.join(", "))))
    }
}
