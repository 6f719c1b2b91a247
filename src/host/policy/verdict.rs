//! Which of a socket's addresses the host's policy lets on the fast path.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::check::SocketCheck;
use super::interfaces::LinkLayout;
use super::obstacle::{BYPASS, Finding, Obstacles};
use super::rules::Ruleset;
use super::trace::{CheckTrace, cost};
use crate::host::ip_version::IpVersion;

/// The most rules that are walked, counting each once for each address, interface and block of ports.
/// More would take too long to follow a change within a second.
const MOST_WORK: usize = 120_000;

/// The host's policy at one moment.
#[derive(Debug, Default)]
pub(super) struct Policy {
    pub(super) links: Arc<LinkLayout>,
    /// Every source that a socket may choose to bypass.
    pub(super) firewall: Vec<Arc<Ruleset>>,
    pub(super) ipsec: Arc<Ruleset>,
}

/// What rules can tell of a socket.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CheckedSocket {
    /// Not IPv4-mapped. It is unspecified for a socket that has every address.
    pub(crate) address: IpAddr,
    /// Whether a socket on `::` has the IPv4 addresses too.
    pub(crate) is_dual_stack: bool,
    pub(crate) ports: RangeInclusive<u16>,
    pub(crate) mark: u32,
    pub(crate) bypasses_firewall: bool,
}

/// The socket's own addresses whose datagrams may take the fast path.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cleared {
    All,
    /// In order. Addresses of other links can be missing, such as one that Docker masquerades.
    Only(Arc<[IpAddr]>),
    Nothing,
}

#[derive(Clone, Debug)]
pub(crate) struct PolicyVerdict {
    pub(crate) cleared: Cleared,
    /// Why nothing is cleared.
    pub(crate) obstacles: Obstacles,
    /// Whether the socket is cleared only because it bypasses the firewall.
    pub(crate) is_bypassing: bool,
}

/// A verdict without the socket's ports, so that it can stand for sockets on other ports too.
#[derive(Clone, Debug)]
pub(super) struct Judgement {
    cleared: Cleared,
    findings: Arc<[Finding]>,
    is_bypassing: bool,
}

impl Judgement {
    pub(super) fn into_verdict(self, socket: &CheckedSocket) -> PolicyVerdict {
        let obstacles = Obstacles::new(self.findings, socket.ports.clone());
        PolicyVerdict { cleared: self.cleared, obstacles, is_bypassing: self.is_bypassing }
    }

    /// Roughly how many bytes it points to.
    pub(super) fn size(&self) -> usize {
        let findings: usize = self.findings.iter().map(Finding::size).sum();
        match &self.cleared {
            Cleared::Only(addresses) => findings + size_of_val::<[IpAddr]>(addresses),
            Cleared::All | Cleared::Nothing => findings,
        }
    }
}

impl Cleared {
    #[inline]
    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        match self {
            Self::All => true,
            Self::Only(addresses) => addresses.binary_search(&address).is_ok(),
            Self::Nothing => false,
        }
    }
}

impl CheckedSocket {
    pub(super) fn has_both_versions(&self) -> bool {
        self.is_dual_stack && self.address.is_ipv6() && self.address.is_unspecified()
    }

    fn versions(&self) -> Vec<IpVersion> {
        if self.has_both_versions() {
            IpVersion::BOTH.to_vec()
        } else {
            vec![IpVersion::of(self.address)]
        }
    }
}

impl Policy {
    /// Whether both are made of the very same copies. A source keeps its copy while nothing changes.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        let mut rulesets = self.firewall.iter().zip(&other.firewall);
        Arc::ptr_eq(&self.links, &other.links)
            && Arc::ptr_eq(&self.ipsec, &other.ipsec)
            && self.firewall.len() == other.firewall.len()
            && rulesets.all(|(one, other)| Arc::ptr_eq(one, other))
    }

    /// The result means nothing if `trace` has run out of work.
    pub(super) fn check(&self, socket: &CheckedSocket, trace: &CheckTrace) -> Judgement {
        let mut judgement = self.check_addresses(socket, trace);
        if socket.bypasses_firewall {
            let without_bypass = CheckedSocket { bypasses_firewall: false, ..socket.clone() };
            judgement.is_bypassing =
                self.check_addresses(&without_bypass, trace).cleared == Cleared::Nothing;
        }
        judgement
    }

    fn check_addresses(&self, socket: &CheckedSocket, trace: &CheckTrace) -> Judgement {
        let judgement = |cleared, findings: Vec<Finding>| Judgement {
            cleared,
            findings: findings.into(),
            is_bypassing: false,
        };
        let versions = socket.versions();
        let most_addresses = self.most_addresses(socket);
        // On most hosts the answer does not depend on the address.
        let is_clear =
            |&version: &IpVersion| self.findings(socket, version, None, trace).is_empty();
        if versions.len() <= most_addresses && versions.iter().all(is_clear) {
            return judgement(Cleared::All, Vec::new());
        }
        trace.note_address();
        if !trace.spend(self.links.address_count() * cost::ADDRESS) {
            return judgement(Cleared::Nothing, Vec::new());
        }
        let (mut own, mut others) = if socket.address.is_unspecified() {
            self.links.addresses()
        } else {
            (vec![socket.address], Vec::new())
        };
        own.retain(|&address| versions.contains(&IpVersion::of(address)));
        others.retain(|&address| versions.contains(&IpVersion::of(address)));
        let Some(most_others) = most_addresses.checked_sub(own.len()) else {
            let reason = "the host has too many rules to check for each of its addresses and ports";
            let remedy = format!("bind one address or fewer ports, or {BYPASS}");
            return judgement(Cleared::Nothing, vec![Finding::new(reason.to_owned(), remedy)]);
        };
        others.truncate(most_others);
        let findings_of =
            |address| self.findings(socket, IpVersion::of(address), Some(address), trace);

        let mut findings = Vec::new();
        for &address in &own {
            for finding in findings_of(address) {
                finding.add_to(&mut findings);
            }
        }
        if !findings.is_empty() {
            return judgement(Cleared::Nothing, findings);
        }
        // An address of another link is only left out, where one of the socket's own stops everything.
        let mut cleared = own;
        for address in others {
            if findings_of(address).is_empty() {
                cleared.push(address);
            }
        }
        cleared.sort_unstable();
        judgement(Cleared::Only(cleared.into()), Vec::new())
    }

    /// How many addresses there is time to check.
    fn most_addresses(&self, socket: &CheckedSocket) -> usize {
        let mut rules = self.ipsec.len();
        if !socket.bypasses_firewall {
            rules += self.firewall.iter().map(|ruleset| ruleset.len()).sum::<usize>();
        }
        let walks = self.links.interfaces.len() * aligned_blocks(&socket.ports).len();
        // Setting a walk up costs about as much as some rules.
        MOST_WORK / ((rules + 10) * walks.max(1))
    }

    /// The obstacles of one of the socket's addresses, or of any address of this version.
    fn findings(
        &self,
        socket: &CheckedSocket,
        version: IpVersion,
        address: Option<IpAddr>,
        trace: &CheckTrace,
    ) -> Vec<Finding> {
        let mut findings = Vec::new();
        for interface in &self.links.interfaces {
            for ports in aligned_blocks(&socket.ports) {
                if !trace.spend(cost::SOCKET_CHECK + self.links.address_count() * cost::ADDRESS) {
                    return findings;
                }
                let check = SocketCheck {
                    links: &self.links,
                    interface,
                    version,
                    address,
                    ports,
                    mark: socket.mark,
                    trace,
                };
                if socket.bypasses_firewall {
                    check.ipsec(&self.ipsec, &self.firewall, &mut findings);
                } else {
                    check.ipsec(&self.ipsec, &[], &mut findings);
                    check.firewall(&self.firewall, &mut findings);
                }
            }
        }
        findings
    }
}

/// Splits a range into blocks whose ports differ only in their lowest bits, as a partly known packet needs.
fn aligned_blocks(ports: &RangeInclusive<u16>) -> Vec<RangeInclusive<u16>> {
    let mut blocks = Vec::new();
    let mut first = u32::from(*ports.start());
    let end = u32::from(*ports.end()) + 1;
    while first < end {
        // The largest block that is aligned at `first`, and fits.
        let size = 1 << first.trailing_zeros().min((end - first).ilog2());
        blocks.push(first as u16..=(first + size - 1) as u16);
        first += size;
    }
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_of_ports_is_covered_exactly_by_few_aligned_blocks() {
        assert_eq!(aligned_blocks(&(7777..=7777)), [7777..=7777]);
        assert_eq!(aligned_blocks(&(3..=12)), [3..=3, 4..=7, 8..=11, 12..=12]);
        assert_eq!(aligned_blocks(&(0..=u16::MAX)), [0..=u16::MAX]);
        assert_eq!(aligned_blocks(&(1..=65_534)).len(), 30);
    }
}
