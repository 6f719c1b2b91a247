//! The list of rules, and what a rule can do with a packet.

use std::str::FromStr;

use super::{Match, Prefix};
use crate::error::{Error, Result};

/// What the XDP program does with a packet.
///
/// ```
/// use xskit::{Action, Filter, Match};
///
/// let filter = Filter::none()
///     .rule(Match::fragment(), Action::Drop)
///     .rule(Match::vlan(7), Action::Reflect)
///     .rule(Match::udp().and(Match::destination_ports([53])), Action::Socket);
/// ```
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Action {
    /// Gives it to the socket of its queue, or to the kernel if there is none.
    Socket,
    /// Like `Socket`, but chooses among the [sockets of a queue](crate::program::ProgramBuilder::sockets_per_queue)
    /// by this number and not by flow.
    Slot(u32),
    /// Leaves it to the kernel's network stack.
    Pass,
    /// Discards it.
    Drop,
    /// Swaps its MAC addresses and sends it back out (`XDP_TX`).
    Reflect,
    /// Sends it, unchanged, out of the interface of this name.
    Redirect(String),
}

/// A list of rules for the XDP program. The first that matches a packet decides what happens to it.
///
/// ```
/// use xskit::{Action, Filter, Match};
///
/// // In tcpdump's syntax: these go to the sockets, and the rest to the kernel.
/// let dns: Filter = "udp dst port 53 and not src net 10.0.0.0/8".parse()?;
///
/// // Everything goes to the sockets, except SSH, ARP and the like, and fragments.
/// let nearly_all = Filter::all()
///     .rule(Match::management(), Action::Pass)
///     .rule(Match::fragment(), Action::Drop);
/// # Ok::<(), xskit::Error>(())
/// ```
///
/// A filter holds up to 1023 rules, 1024 tests and 1,000,000 prefixes. Most rules are one or two
/// tests, and a list of prefixes or ports counts as no more than four. In a comparison of bytes each read
/// and each operator is one. Loading a larger filter fails. An [`AddressSet`](super::AddressSet) has a limit
/// of its own.
#[derive(Clone, Debug, Eq, PartialEq)]
#[must_use]
pub struct Filter {
    pub(super) rules: Vec<(Match, Action)>,
    otherwise: Action,
}

impl Filter {
    /// Every packet goes to the sockets. **The kernel then sees nothing on this interface**: no
    /// ARP, no ping, no SSH, unless a rule passes [`Match::management`].
    ///
    /// ```
    /// use xskit::{Action, Filter, Match};
    ///
    /// let filter = Filter::all().rule(Match::management(), Action::Pass);
    /// ```
    pub fn all() -> Self {
        Self::none().otherwise(Action::Socket)
    }

    /// No packet goes to the sockets. Start from this to list what should.
    ///
    /// ```
    /// use xskit::{Action, Filter, Match};
    ///
    /// let filter = Filter::none().rule(Match::vlan(7), Action::Socket);
    /// ```
    pub fn none() -> Self {
        Self { rules: Vec::new(), otherwise: Action::Pass }
    }

    /// UDP to this port goes to the sockets; see [`udp_ports`](Self::udp_ports).
    ///
    /// ```
    /// use xskit::Filter;
    ///
    /// assert_eq!(Filter::udp_port(53), Filter::udp_ports([53]));
    /// ```
    pub fn udp_port(port: u16) -> Self {
        Self::udp_ports([port])
    }

    /// UDP to any of these ports goes to the sockets, at any address, over IPv4 and IPv6. Packets
    /// with a VLAN tag in them, and all fragments of a datagram, stay with the kernel.
    ///
    /// ```
    /// use xskit::Filter;
    ///
    /// let list = Filter::udp_ports([53, 443]);
    /// let range = Filter::udp_ports(7000..8000);
    /// ```
    pub fn udp_ports(ports: impl IntoIterator<Item = u16>) -> Self {
        let wanted = Match::untagged().and(Match::udp()).and(Match::destination_ports(ports));
        Self::none().rule(wanted, Action::Socket)
    }

    /// Like [`udp_port`](Self::udp_port), at these addresses alone. A server that answers needs this, or it
    /// also answers for the hosts that its machine routes or bridges to.
    ///
    /// ```no_run
    /// use xskit::{Device, Filter};
    ///
    /// let filter = Filter::udp_to(Device::query("eth0")?.addresses()?, 53);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn udp_to(addresses: impl IntoIterator<Item: Into<Prefix>>, port: u16) -> Self {
        let to_port = Match::untagged().and(Match::udp()).and(Match::destination_ports([port]));
        Self::none().rule(to_port.and(Match::destination(addresses)), Action::Socket)
    }

    /// Adds a rule after the earlier ones. Rules are numbered from 0 in this order.
    ///
    /// ```
    /// use xskit::{Action, Filter};
    ///
    /// // The first rule that matches decides, so the exception comes first.
    /// let filter = Filter::none()
    ///     .rule("src net 203.0.113.0/24".parse()?, Action::Drop)
    ///     .rule("udp dst port 53".parse()?, Action::Socket);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn rule(mut self, matching: Match, action: Action) -> Self {
        self.rules.push((matching, action));
        self
    }

    /// Sets what happens to a packet that matches no rule.
    ///
    /// ```
    /// use xskit::{Action, Filter, Match};
    ///
    /// // The sockets get one port, the host stays reachable, and the rest is dropped.
    /// let filter = Filter::udp_port(53)
    ///     .rule(Match::management(), Action::Pass)
    ///     .otherwise(Action::Drop);
    /// ```
    pub fn otherwise(mut self, action: Action) -> Self {
        self.otherwise = action;
        self
    }

    /// Puts a rule before all others.
    pub(crate) fn with_first_rule(mut self, matching: Match, action: Action) -> Self {
        self.rules.insert(0, (matching, action));
        self
    }

    /// The action of each rule, and last the one for packets that match none.
    pub(crate) fn actions(&self) -> impl Iterator<Item = &Action> {
        self.rules.iter().map(|(_, action)| action).chain([&self.otherwise])
    }
}

/// What matches the [expression](Match#tcpdumps-syntax) goes to the sockets, and the rest to the
/// kernel.
impl FromStr for Filter {
    type Err = Error;

    fn from_str(expression: &str) -> Result<Self> {
        Ok(Self::none().rule(expression.parse()?, Action::Socket))
    }
}
