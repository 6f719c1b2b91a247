//! Hearing of the changes that the kernel announces.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_XFRM};

use super::source::is_denied;
use super::xfrm;
use crate::sys;
use crate::sys::netlink::Notifications;

const LINK_GROUPS: [u32; 4] =
    [libc::RTNLGRP_LINK, libc::RTNLGRP_IPV4_IFADDR, libc::RTNLGRP_IPV6_IFADDR, libc::RTNLGRP_TC];

#[derive(Debug)]
pub(super) struct Announcements {
    links: Subscription,
    nftables: Subscription,
    xfrm: Subscription,
}

#[derive(Debug)]
enum Subscription {
    Open(Notifications),
    /// The source must be read each time. If that is refused too, the user hears of it.
    Refused,
    /// The kernel lacks the source.
    Unsupported,
}

/// Which of the announced sources must be read.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outdated {
    /// The links, their addresses and their traffic control.
    pub(super) links: bool,
    pub(super) nftables: bool,
    pub(super) xfrm: bool,
}

impl Announcements {
    /// In this thread's network namespace.
    pub(super) fn subscribe() -> io::Result<Self> {
        let nftables_group = libc::NFNLGRP_NFTABLES.cast_unsigned();
        Ok(Self {
            links: Subscription::open(NETLINK_ROUTE, &LINK_GROUPS)?,
            nftables: Subscription::open(NETLINK_NETFILTER, &[nftables_group])?,
            xfrm: Subscription::open(NETLINK_XFRM, &xfrm::GROUPS)?,
        })
    }

    /// The sources that the kernel has, none of which has been read at first.
    pub(super) fn supported(&self) -> Outdated {
        self.those_that(|subscription| !matches!(subscription, Subscription::Unsupported))
    }

    /// The sources whose changes would go unheard.
    pub(super) fn refused(&self) -> Outdated {
        self.those_that(|subscription| matches!(subscription, Subscription::Refused))
    }

    fn those_that(&self, holds: impl Fn(&Subscription) -> bool) -> Outdated {
        Outdated {
            links: holds(&self.links),
            nftables: holds(&self.nftables),
            xfrm: holds(&self.xfrm),
        }
    }

    pub(super) fn descriptors(&self) -> [Option<BorrowedFd<'_>>; 3] {
        [&self.links, &self.nftables, &self.xfrm].map(|subscription| match subscription {
            Subscription::Open(notifications) => Some(notifications.as_fd()),
            Subscription::Refused | Subscription::Unsupported => None,
        })
    }

    /// Whether any may be waiting. It takes one system call, and no lock.
    pub(super) fn are_waiting(&self) -> bool {
        let mut entries = self.descriptors().map(|descriptor| libc::pollfd {
            // The kernel passes over a negative descriptor.
            fd: descriptor.map_or(-1, |descriptor| descriptor.as_raw_fd()),
            events: libc::POLLIN,
            revents: 0,
        });
        let polled = sys::poll::many(&mut entries, Duration::ZERO);
        polled.is_err() || entries.iter().any(|entry| entry.revents != 0)
    }

    /// Takes those that wait.
    pub(super) fn take(&self) -> Outdated {
        Outdated {
            links: self.links.take(|_| true),
            nftables: self.nftables.take(|_| true),
            xfrm: self.xfrm.take(|kind| kind != xfrm::XFRM_MSG_EXPIRE),
        }
    }
}

impl Subscription {
    fn open(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        match Notifications::on(protocol, groups) {
            Ok(notifications) => Ok(Self::Open(notifications)),
            Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => {
                Ok(Self::Unsupported)
            }
            Err(error) if is_denied(&error) => Ok(Self::Refused),
            Err(error) => Err(error),
        }
    }

    /// Takes the notifications that wait, and says whether `is_change` holds for the kind of any.
    fn take(&self, is_change: impl Fn(u16) -> bool) -> bool {
        let Self::Open(notifications) = self else { return false };
        let mut has_changed = false;
        let missed_none = notifications.drain(|message| has_changed |= is_change(message.kind));
        has_changed || !missed_none
    }
}

impl Outdated {
    pub(super) fn add(&mut self, other: Self) {
        self.links |= other.links;
        self.nftables |= other.nftables;
        self.xfrm |= other.xfrm;
    }
}
