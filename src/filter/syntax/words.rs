//! Cutting an expression into words, and pointing at one.

use std::fmt::Display;

use crate::error::Error;

const MAX_NESTING: usize = 64;
/// The symbols of two characters.
const PAIRS: [&str; 8] = ["&&", "||", "<<", ">>", "<=", ">=", "==", "!="];

/// Leaves out each `#` and the rest of its line. Every word keeps its line and its column.
pub(super) fn without_comments(expression: &str) -> String {
    let mut kept = String::with_capacity(expression.len());
    let mut rest = expression;
    while let Some((before, comment)) = rest.split_once('#') {
        kept.push_str(before);
        rest = &comment[comment.find(['\n', '\r']).unwrap_or(comment.len())..];
    }
    kept + rest
}

/// A keyword, a value or a symbol. Its text is empty at the end of the expression.
#[derive(Clone, Copy)]
pub(super) struct Word<'a> {
    pub(super) text: &'a str,
    /// The expression up to this word, from which an error works out the column.
    before: &'a str,
}

impl<'a> Word<'a> {
    pub(super) fn is_end(&self) -> bool {
        self.text.is_empty()
    }

    pub(super) fn is(&self, keyword: &str) -> bool {
        self.text.eq_ignore_ascii_case(keyword)
    }

    pub(super) fn is_any(&self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.is(keyword))
    }

    /// Whether it is a number, an address or a name, and no symbol.
    pub(super) fn may_be_value(&self) -> bool {
        self.text.starts_with(|first: char| first.is_alphanumeric() || ":\\".contains(first))
    }

    pub(super) fn is_number(&self) -> bool {
        self.text.starts_with(|first: char| first.is_ascii_digit())
    }

    /// The meaning that `names` give it.
    pub(super) fn look_up<T: Copy>(&self, names: &[(&str, T)]) -> Option<T> {
        names.iter().find(|(name, _)| self.is(name)).map(|&(_, meaning)| meaning)
    }

    /// Without the backslash that tcpdump wants before a name that is also a keyword.
    pub(super) fn unescaped(self) -> Self {
        self.part(self.text.trim_start_matches('\\'))
    }

    /// A part of this word, which errors then quote alone.
    pub(super) fn part(self, text: &'a str) -> Self {
        if text.is_empty() { self } else { Self { text, ..self } }
    }

    /// Refuses a word that lies so deep in brackets that reading on could overflow the stack.
    pub(super) fn check_nesting(&self, nesting: usize) -> Result<(), Error> {
        if nesting > MAX_NESTING {
            return Err(self.error(format!("is over {MAX_NESTING} levels deep"), "flatten it"));
        }
        Ok(())
    }

    /// An error that quotes this word and its place, and goes on with `what`.
    pub(super) fn error(&self, what: impl Display, remedy: impl Into<String>) -> Error {
        let place = match self.before.rsplit_once('\n') {
            Some((earlier, in_line)) => {
                let line = earlier.matches('\n').count() + 2;
                format!("line {line}, column {}", in_line.chars().count() + 1)
            }
            None => format!("column {}", self.before.chars().count() + 1),
        };
        let reason = match self.text {
            "" => format!("the end at {place} {what}"),
            text => format!("`{text}` at {place} {what}"),
        };
        Error::invalid("parse a filter", reason, remedy)
    }
}

/// A cursor over an expression. A clone of it looks ahead.
#[derive(Clone)]
pub(super) struct Words<'a> {
    expression: &'a str,
    rest: &'a str,
}

impl<'a> Words<'a> {
    pub(super) fn new(expression: &'a str) -> Self {
        Self { expression, rest: expression }
    }

    pub(super) fn next(&mut self) -> Word<'a> {
        self.cut(|letter, _| letter.is_alphanumeric() || ".:-_\\".contains(letter))
    }

    /// The next word of a formula, where `:` is a symbol, and so is `-` except in `tcp-syn` and its like.
    pub(super) fn next_in_formula(&mut self) -> Word<'a> {
        let starts_name = |before: &str| {
            ["tcp", "icmp", "icmp6"].iter().any(|protocol| protocol.eq_ignore_ascii_case(before))
        };
        self.cut(|letter, before| {
            letter.is_alphanumeric()
                || "._".contains(letter)
                || (letter == '-' && starts_name(before))
        })
    }

    /// Takes the next word. `in_word` says whether a letter belongs to it, given the letters before.
    fn cut(&mut self, in_word: impl Fn(char, &str) -> bool) -> Word<'a> {
        let rest = self.rest.trim_start();
        let len = match rest.char_indices().find(|&(at, letter)| !in_word(letter, &rest[..at])) {
            Some((0, _)) if PAIRS.iter().any(|pair| rest.starts_with(pair)) => 2,
            Some((0, symbol)) => symbol.len_utf8(),
            Some((end, _)) => end,
            None => rest.len(),
        };
        self.rest = &rest[len..];
        Word { text: &rest[..len], before: &self.expression[..self.expression.len() - rest.len()] }
    }

    /// The word after the next `skipped` ones, without moving on.
    pub(super) fn peek(&self, skipped: usize) -> Word<'a> {
        let mut ahead = self.clone();
        for _ in 0..skipped {
            ahead.next();
        }
        ahead.next()
    }

    /// What follows the bracket that closes the next word, an opening one.
    pub(super) fn past_brackets(&self) -> Self {
        let rest = self.rest.trim_start();
        let mut open = 0;
        for (at, letter) in rest.char_indices() {
            match letter {
                '(' => open += 1,
                ')' => open -= 1,
                _ => {}
            }
            if open == 0 {
                return Self { rest: &rest[at + 1..], ..*self };
            }
        }
        Self { rest: "", ..*self }
    }

    /// Moves past the next word if it is one of `keywords`.
    pub(super) fn take(&mut self, keywords: &[&str]) -> bool {
        let is_keyword = self.peek(0).is_any(keywords);
        if is_keyword {
            self.next();
        }
        is_keyword
    }

    /// Moves past the next word if `read` knows it.
    pub(super) fn take_as<T>(&mut self, read: impl FnOnce(Word<'a>) -> Option<T>) -> Option<T> {
        let meaning = read(self.peek(0))?;
        self.next();
        Some(meaning)
    }
}
