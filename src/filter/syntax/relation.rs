//! Comparisons of lengths and bytes, such as `tcp[tcpflags] & tcp-syn != 0`.

use super::names::CONSTANTS;
use super::qualifier::Protocol;
use super::scope::Scope;
use super::value;
use super::words::{Word, Words};
use crate::error::Result;
use crate::filter::Match;
use crate::filter::formula::{Formula, MAX_DEPTH, Operator};

const COMPARISONS: &[(&str, Operator)] = &[
    ("=", Operator::Equal),
    ("==", Operator::Equal),
    ("!=", Operator::Unequal),
    ("<", Operator::Below),
    ("<=", Operator::AtMost),
    (">", Operator::Above),
    (">=", Operator::AtLeast),
];

/// Each with how tightly it binds to its left and to its right. libpcap's grammar gives `%` and `^` no
/// rank, so they take the least on their left and the most on their right.
const ARITHMETIC: &[(&str, (Operator, u8, u8))] = &[
    ("|", (Operator::Or, 1, 1)),
    ("&", (Operator::And, 2, 2)),
    ("<<", (Operator::ShiftLeft, 3, 3)),
    (">>", (Operator::ShiftRight, 3, 3)),
    ("+", (Operator::Add, 4, 4)),
    ("-", (Operator::Subtract, 4, 4)),
    ("*", (Operator::Multiply, 5, 5)),
    ("/", (Operator::Divide, 5, 5)),
    ("%", (Operator::Remainder, 7, 0)),
    ("^", (Operator::Xor, 7, 0)),
];
/// How tightly a leading `-` binds.
const NEGATION: u8 = 6;
const LENGTH: [&str; 2] = ["len", "length"];

/// Whether a comparison comes next. If `expects_value`, as after `net 10/8 or`, a number that is
/// followed by `/` or `-` starts none.
pub(super) fn is_next(words: &Words<'_>, expects_value: bool) -> bool {
    let mut ahead = words.clone();
    let first = ahead.next_in_formula();
    if first.is("(") {
        ahead = words.past_brackets();
    }
    let second = ahead.next_in_formula();
    let compares = second.look_up(COMPARISONS).is_some();
    let calculates = second.look_up(ARITHMETIC).is_some();
    if first.is_number() && expects_value && second.is_any(&["/", "-"]) {
        // It is a network or a range of ports.
        return false;
    }
    if first.is("(") || first.is_number() {
        return compares || calculates;
    }
    second.is("[") || first.is("-") || first.is_any(&LENGTH) || first.look_up(CONSTANTS).is_some()
}

/// Reads a comparison.
pub(super) fn read(words: &mut Words<'_>, scope: Scope, nesting: usize) -> Result<Match> {
    let mut reader = FormulaReader { words, scope, headers: Vec::new() };
    let first = reader.peek();
    let left = reader.formula(0, nesting)?;
    let symbol = reader.words.next_in_formula();
    let Some(comparison) = symbol.look_up(COMPARISONS) else {
        let remedy = "compare the number, as with `!= 0`";
        return Err(symbol.error("is where a comparison must be", remedy));
    };
    let right = reader.formula(0, nesting)?;
    let formula = left.apply(comparison, right);
    if formula.depth() > MAX_DEPTH {
        let what = format!("starts a comparison that keeps over {MAX_DEPTH} numbers at once");
        return Err(first.error(what, "put its innermost brackets first"));
    }
    let mut matching = Match::all();
    for header in reader.headers {
        matching = matching.and(header);
    }
    Ok(matching.and(Match::holds(formula)))
}

struct FormulaReader<'a, 'b> {
    words: &'a mut Words<'b>,
    scope: Scope,
    /// For each protocol that is read, the packets that have it. The comparison is false for others.
    headers: Vec<Match>,
}

impl<'b> FormulaReader<'_, 'b> {
    /// Reads up to an operator that binds no tighter than `looser`.
    fn formula(&mut self, looser: u8, nesting: usize) -> Result<Formula> {
        let mut formula = self.operand(nesting)?;
        while let Some((operator, left, right)) = self.peek().look_up(ARITHMETIC)
            && left > looser
        {
            let symbol = self.words.next_in_formula();
            let operand = self.formula(right, nesting + 1)?;
            match (operator, operand.constant()) {
                (Operator::Divide | Operator::Remainder, Some(0)) => {
                    return Err(symbol.error("divides by 0", "give another number"));
                }
                (Operator::ShiftLeft | Operator::ShiftRight, Some(32..)) => {
                    let remedy = "numbers have 32; shift by less";
                    return Err(symbol.error("shifts by over 31 bits", remedy));
                }
                _ => formula = formula.apply(operator, operand),
            }
        }
        Ok(formula)
    }

    fn operand(&mut self, nesting: usize) -> Result<Formula> {
        let word = self.words.next_in_formula();
        word.check_nesting(nesting)?;
        if word.is("(") {
            let inner = self.formula(0, nesting + 1)?;
            self.expect(")")?;
            return Ok(inner);
        }
        if word.is("-") {
            return Ok(self.formula(NEGATION, nesting + 1)?.apply(Operator::Multiply, u32::MAX));
        }
        if word.is_any(&LENGTH) {
            return Ok(Formula::length());
        }
        if self.peek().is("[") {
            return self.bytes(word, nesting);
        }
        match word.look_up(CONSTANTS) {
            Some(number) => Ok(number.into()),
            None if word.is_number() => Ok(value::number(word, "number", u32::MAX)?.into()),
            None => {
                let remedy =
                    "give a number, `len`, a name such as `tcp-syn`, or bytes such as `udp[8:2]`";
                Err(word.error("is not a number", remedy))
            }
        }
    }

    /// Reads the rest of `udp[8]` or `udp[8:2]`.
    fn bytes(&mut self, name: Word<'b>, nesting: usize) -> Result<Formula> {
        let unknown =
            || name.error("has no bytes that xskit can read", "count from `ether[0]` or `ip[0]`");
        let protocol = Protocol::named(name).ok_or_else(unknown)?;
        self.expect("[")?;
        let index = self.formula(0, nesting + 1)?;
        let mut bytes = 1;
        if self.peek().is(":") {
            self.expect(":")?;
            let size = self.words.next_in_formula();
            bytes = match value::number(size, "size", 4_u8) {
                Ok(bytes @ (1 | 2 | 4)) => bytes,
                _ => return Err(size.error("is not a size", "read 1, 2 or 4 bytes at a time")),
            };
        }
        self.expect("]")?;
        let (header, number) =
            protocol.bytes(name, self.scope, index, bytes)?.ok_or_else(unknown)?;
        if !self.headers.contains(&header) {
            self.headers.push(header);
        }
        Ok(number)
    }

    fn peek(&self) -> Word<'b> {
        self.words.clone().next_in_formula()
    }

    fn expect(&mut self, symbol: &str) -> Result<()> {
        let word = self.words.next_in_formula();
        if word.is(symbol) {
            return Ok(());
        }
        Err(word.error("cannot follow here", format!("put `{symbol}` or an operator before it")))
    }
}
