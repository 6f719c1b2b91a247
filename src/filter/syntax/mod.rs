//! tcpdump's filter expressions: the grammar.
//!
//! The terms are those of pcap-filter(7). An expression joins *primitives*, such as
//! `udp dst port 53`, and a primitive is *qualifiers* (protocol, direction and kind) and a value.
//!
//! Start with [`ExpressionParser::expression`] in this file.
//!
//! - `words` cuts the text into words. `qualifier`, `value` and `names` read single words.
//! - `primitive` says what a primitive means, and `relation` reads comparisons such as `len > 100`.
//! - `scope` tracks which headers a word looks at after `vlan`, `mpls` or `pppoes`.
//! - `condition` joins the results, and gathers long lists of hosts or ports into sets.

mod condition;
mod names;
mod primitive;
mod qualifier;
mod relation;
mod scope;
mod value;
mod words;

use std::str::FromStr;

use condition::Condition;
use names::SystemNames;
use primitive::Qualifiers;
use qualifier::{DirectionQualifier, Protocol, ValueKind};
use scope::Scope;
use words::{Word, Words, without_comments};

use super::Match;
use super::matching::MAX_VLAN;
use super::step::MAX_STEPS;
use crate::error::{Error, Result};

/// Room for some hundred thousand hosts, each on its own line.
const MAX_BYTES: usize = 16 << 20;
const MAX_LABEL: u32 = (1 << 20) - 1;
const USE_LISTS: &str = "join hosts, networks or ports by `or` alone, as in `udp and (host A or host B)`: \
                         such a list takes a few tests however long it is";
const KNOWN: &str = "use host, net, port, portrange, proto, vlan, a protocol such as udp, or a comparison \
                     such as `len > 100`, joined by and, or, not and brackets";

/// The words of tcpdump that are left out, and what to write in their place.
const LEFT_OUT: [(&[&str], &str); 6] = [
    (
        &["inbound", "outbound", "ifindex", "on", "ifname"],
        "leave it out, or tell directions by `src` and `dst`",
    ),
    (&["gateway"], "write `ether host MAC and not host ADDRESS`"),
    (&["geneve", "vxlan"], "name its UDP port, and look inside with `udp[N]`"),
    (
        &["aarp", "atalk", "clnp", "decnet", "esis", "ipx", "lat", "mopdl", "moprc", "sca"],
        "give its number to `ether proto`",
    ),
    (
        &["csnp", "es-is", "iih", "l1", "l2", "lsp", "psnp", "snp"],
        "write `iso`, and compare `ether[N]`",
    ),
    (
        &["dir", "fddi", "radio", "slip", "subtype", "tr", "type", "wlan"],
        "XDP sees only Ethernet; use `ether`",
    ),
];

/// Reads [tcpdump's syntax](Match#tcpdumps-syntax). An error names the word at fault, and its place.
/// An expression may have up to 16 MiB.
///
/// ```
/// use xskit::Match;
///
/// let dns: Match = "udp dst port 53 and not src net 10.0.0.0/8".parse()?;
///
/// let error = "udp port 65536".parse::<Match>().unwrap_err();
/// assert_eq!(error.reason(), "`65536` at column 10 is not a port");
/// # Ok::<(), xskit::Error>(())
/// ```
impl FromStr for Match {
    type Err = Error;

    fn from_str(expression: &str) -> Result<Self> {
        if expression.len() > MAX_BYTES {
            let reason = format!("it has {} bytes, and the limit is {MAX_BYTES}", expression.len());
            let remedy = "merge neighbouring hosts into networks";
            return Err(Error::invalid("parse a filter", reason, remedy));
        }
        let expression = without_comments(expression);
        let mut parser = ExpressionParser {
            words: Words::new(&expression),
            qualifiers: None,
            scope: Scope::default(),
            names: SystemNames::default(),
        };
        let matching = parser.expression(0)?.into_match();
        let word = parser.words.next();
        if word.is(")") {
            return Err(word.error("closes no bracket", "remove it"));
        }
        if !word.is_end() {
            return Err(word.error("cannot follow here", "put `and` or `or` between conditions"));
        }
        if matching.invalid.is_some() {
            return Err(too_many_tests(word));
        }
        Ok(matching)
    }
}

struct ExpressionParser<'a> {
    words: Words<'a>,
    /// The qualifiers of the last primitive, which a bare value inherits, as in `port 53 or 80`.
    qualifiers: Option<Qualifiers<'a>>,
    scope: Scope,
    names: SystemNames,
}

fn too_many_tests(word: Word<'_>) -> Error {
    word.error(format!("takes it past {MAX_STEPS} tests"), USE_LISTS)
}

impl<'a> ExpressionParser<'a> {
    /// Reads terms that are joined by `and` and `or`. `nesting` counts the brackets and `not`s around them.
    fn expression(&mut self, nesting: usize) -> Result<Condition> {
        let mut word = self.words.peek(0);
        let mut condition = self.term(nesting)?;
        loop {
            if condition.is_too_long() {
                return Err(too_many_tests(word));
            }
            word = self.words.peek(0);
            if self.words.take(&["and", "&&"]) {
                condition = condition.and(self.term(nesting)?);
            } else if self.words.take(&["or", "||"]) {
                condition = condition.or(self.term(nesting)?);
            } else {
                return Ok(condition);
            }
        }
    }

    /// Reads a primitive, a comparison, a negated term or an expression in brackets.
    fn term(&mut self, nesting: usize) -> Result<Condition> {
        let word = self.words.peek(0);
        word.check_nesting(nesting)?;
        if self.words.take(&["not", "!"]) {
            return Ok(!self.term(nesting + 1)?);
        }
        if relation::is_next(&self.words, self.qualifiers.is_some()) {
            self.qualifiers = None;
            return relation::read(&mut self.words, self.scope, nesting).map(Condition::from);
        }
        if self.words.take(&["("]) {
            let outer = self.qualifiers;
            let inner = self.expression(nesting + 1)?;
            self.qualifiers = outer;
            return match self.words.next() {
                close if close.is(")") => Ok(inner),
                end if end.is_end() => Err(word.error("is never closed", "add a `)`")),
                other => Err(other.error("cannot follow here", "put `and`, `or` or `)` before it")),
            };
        }
        let protocol = self.words.take_as(Protocol::named);
        let direction = self.direction();
        let kind = self.words.take_as(ValueKind::named);
        if direction.is_none() && kind.is_none() {
            return self.without_value(word, protocol);
        }
        let qualifiers = Qualifiers::new(word, protocol, direction, kind)?;
        self.qualifiers = Some(qualifiers);
        if self.words.peek(0).is_any(&["(", "not", "!"]) {
            return self.term(nesting + 1);
        }
        qualifiers.apply(&mut self.words, self.scope, &self.names)
    }

    /// Reads `src`, `dst`, `src or dst` or `src and dst`.
    fn direction(&mut self) -> Option<DirectionQualifier> {
        let first = self.words.take_as(DirectionQualifier::named)?;
        let other = if first == DirectionQualifier::Source { "dst" } else { "src" };
        if !self.words.peek(1).is(other) {
            return Some(first);
        }
        let join = self.words.peek(0);
        let pair = if join.is_any(&["or", "||"]) {
            DirectionQualifier::Either
        } else if join.is_any(&["and", "&&"]) {
            DirectionQualifier::Both
        } else {
            return Some(first);
        };
        self.words.next();
        self.words.next();
        Some(pair)
    }

    /// A term that starts at `first` and names no direction or kind.
    fn without_value(&mut self, first: Word<'a>, protocol: Option<Protocol>) -> Result<Condition> {
        let inherited = self.qualifiers.take();
        if let Some(matching) = self.keyword(first, protocol)? {
            return Ok(matching.into());
        }
        let word = self.words.peek(0);
        if let Some((_, remedy)) = LEFT_OUT.iter().find(|(words, _)| word.is_any(words)) {
            return Err(word.error("is a word of tcpdump that xskit does not take", *remedy));
        }
        if word.is_end() {
            return Err(word.error("comes too soon", "add a condition, or `all`"));
        }
        if let Some(qualifiers) = inherited
            && word.may_be_value()
            && !word.is_any(&["and", "or"])
        {
            self.qualifiers = inherited;
            return qualifiers.apply(&mut self.words, self.scope, &self.names);
        }
        Err(word.error("does not start a condition", KNOWN))
    }

    /// A term that is `protocol` alone, or starts with a keyword of its own, such as `vlan`.
    fn keyword(&mut self, first: Word<'a>, protocol: Option<Protocol>) -> Result<Option<Match>> {
        let word = self.words.peek(0);
        let matching = if self.words.take(&["broadcast", "multicast"]) {
            primitive::broadcast_or_multicast(word, protocol, self.scope)?
        } else if let Some(protocol) = protocol {
            protocol.matching(first, self.scope)?
        } else if self.words.take(&["all"]) {
            Match::all()
        } else if self.words.take(&["less"]) {
            Match::length(..=value::number(self.words.next(), "length", u32::MAX)?)
        } else if self.words.take(&["greater"]) {
            Match::length(value::number(self.words.next(), "length", u32::MAX)?..)
        } else if self.words.take(&["vlan"]) {
            let id = self.optional_number("VLAN id", MAX_VLAN.into())?;
            self.scope.enter_vlan(word, id.map(|id| id as u16))?
        } else if self.words.take(&["mpls"]) {
            let label = self.optional_number("label", MAX_LABEL)?;
            self.scope.enter_mpls(word, label)?
        } else if self.words.take(&["pppoes"]) {
            let session = self.optional_number("session id", u16::MAX.into())?;
            self.scope.enter_pppoe(word, session)?
        } else {
            return Ok(None);
        };
        Ok(Some(matching))
    }

    fn optional_number(&mut self, what: &str, most: u32) -> Result<Option<u32>> {
        if !self.words.peek(0).is_number() {
            return Ok(None);
        }
        let number = value::number(self.words.next(), what, most)?;
        Ok(Some(number))
    }
}
