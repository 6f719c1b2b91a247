//! Asking for an optional feature, and learning that it was not to be had.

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
///
/// ```no_run
/// use xskit::{FallbackKind, Filter, Port};
///
/// let port = Port::builder("eth0", Filter::udp_port(7777)).open()?;
/// for fallback in port.fallbacks() {
///     if fallback.kind() == FallbackKind::ZeroCopy {
///         eprintln!("packets will be copied: {}", fallback.reason());
///     }
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Fallback {
    kind: FallbackKind,
    reason: String,
}

/// What a [`Fallback`] does without, for programs that react to it.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum FallbackKind {
    /// The XDP program runs in generic mode, or is not attached.
    NativeXdp,
    /// The kernel copies packets to and from the UMEM.
    ZeroCopy,
    /// The interface had no carrier when the port opened.
    Link,
    /// The fill ring has fewer frames than usual, because the UMEM's others are in use or lost.
    Frames,
    /// The UMEM is not in reserved huge pages.
    ExplicitHugePages,
    /// The UMEM is not in transparent huge pages.
    TransparentHugePages,
    /// Packets come without [`Hint::Hash`](crate::umem::Hint::Hash).
    RxHash,
    /// Packets come without [`Hint::Timestamp`](crate::umem::Hint::Timestamp).
    RxTimestamp,
    /// Packets come without [`Hint::Vlan`](crate::umem::Hint::Vlan).
    RxVlanTag,
    /// xskit computes the requested checksums itself.
    ChecksumOffload,
    /// A copy-mode system call sends 32 packets at most.
    TxBudget,
    /// A joined socket sends through the TX ring of the first on its queue; or a socket's queue only
    /// receives, and it sends through the interface's ordinary path.
    OwnTxRing,
    /// The kernel refused the options for busy polling.
    BusyPolling,
    /// Busy polling needs `CAP_NET_ADMIN`, which the process lacks.
    BusyPollingPermission,
    /// The kernel took the options for busy polling, but the socket has no NAPI id to poll.
    NapiId,
    /// The interface's interrupts could not be deferred.
    InterruptDeferral,
    /// No kernel thread busy-polls the driver, so its interrupts run it.
    ThreadedBusyPolling,
    /// The general XDP program serves the filter, and not one compiled for it. This one comes and goes
    /// with [`Program::set_filter`](crate::Program::set_filter).
    CompiledFilter,
    /// Attaching a program in generic mode switched off the interface's LRO or hardware GRO, which
    /// stays off afterwards.
    MergingOffloads,
    /// The kernel does no GRO on the interface while the program is attached in generic mode, so the
    /// host's own TCP takes more CPU time.
    Gro,
    /// The interface that was named is a member of a bond or a bridge, so that is used instead.
    NamedInterface,
    /// A UDP socket sends or receives through the kernel's own stack, and not through AF_XDP.
    FastPath,
    /// The host's routing is more than a router's copy can follow, so it asks the kernel.
    RouteCopy,
    /// A router does not learn of new path MTUs and redirects.
    PathMtu,
    /// A UDP socket drops the datagrams of banned sources itself, since the XDP program cannot.
    BanList,
}

impl Fallback {
    pub(crate) fn new(kind: FallbackKind, reason: impl Into<String>) -> Self {
        Self { kind, reason: reason.into() }
    }

    /// What is missing. Match on this, since the wording of [`reason`](Self::reason) may change.
    pub fn kind(&self) -> FallbackKind {
        self.kind
    }

    /// The feature's name, such as "zero-copy".
    pub(crate) fn feature(&self) -> &str {
        use FallbackKind::*;
        match self.kind {
            NativeXdp => "native XDP",
            ZeroCopy => "zero-copy",
            Link => "link",
            Frames => "full fill ring",
            ExplicitHugePages => "explicit huge pages",
            TransparentHugePages => "transparent huge pages",
            RxHash => "RX hash",
            RxTimestamp => "RX timestamp",
            RxVlanTag => "RX VLAN tag",
            ChecksumOffload => "checksum offload",
            TxBudget => "TX budget",
            OwnTxRing => "TX ring of its own",
            BusyPolling | BusyPollingPermission | NapiId => "busy polling",
            InterruptDeferral => "interrupt deferral",
            ThreadedBusyPolling => "threaded busy polling",
            CompiledFilter => "compiled filter",
            MergingOffloads => "merging in the NIC",
            Gro => "GRO",
            NamedInterface => "use of the named interface",
            FastPath => "fast path",
            RouteCopy => "routing at a fixed cost",
            PathMtu => "path MTUs",
            BanList => "bans in the XDP program",
        }
    }

    /// Why it is not in use.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl std::fmt::Display for Fallback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "no {}: {}", self.feature(), self.reason)
    }
}
