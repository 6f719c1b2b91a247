//! The elements of nftables' sets and maps.

use std::collections::{HashMap, HashSet};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use super::expressions::NFTA_EXPR_NAME;
use super::message::{self, NftAttributes, NftPath};
use crate::host::policy::rules::Interval;

/// A set with more elements than this counts as unknown, and so do the sets after this many.
const MOST_ELEMENTS: usize = 4096;
const MOST_SETS: usize = 1024;

const NFTA_SET_NAME: u16 = 2;
const NFTA_SET_FLAGS: u16 = 3;
const NFTA_SET_KEY_LEN: u16 = 5;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_FLAGS: u16 = 3;
const NFTA_SET_ELEM_EXPR: u16 = 7;
const NFTA_SET_ELEM_KEY_END: u16 = 10;
const NFTA_SET_ELEM_EXPRESSIONS: u16 = 11;
const NFT_SET_CONCAT: i32 = 0x80;

pub(super) struct NftSet {
    pub(super) key_len: usize,
    pub(super) intervals: Arc<[Interval]>,
    /// The attributes of what a map gives for each of `intervals`.
    pub(super) data: Vec<Vec<u8>>,
}

struct SetDeclaration {
    flags: i32,
    key_len: usize,
}

struct SetElement {
    key: Vec<u8>,
    /// Whether `key` is the first value after an interval.
    is_end: bool,
    data: Vec<u8>,
}

/// Reads each set when a rule first asks for it.
pub(super) struct NftSets {
    declarations: HashMap<NftPath, SetDeclaration>,
    read: HashMap<NftPath, Option<Rc<NftSet>>>,
}

impl NftSets {
    /// Rules add to the sets in `changed_by_packets`, and the kernel does not announce that.
    pub(super) fn new(changed_by_packets: &HashSet<NftPath>) -> io::Result<Self> {
        let mut declarations = HashMap::new();
        message::dump(libc::NFT_MSG_GETSET, None, |family, list| {
            let flags = list.number(NFTA_SET_FLAGS).unwrap_or(0).cast_signed();
            let key_len = list.number(NFTA_SET_KEY_LEN).unwrap_or(0) as usize;
            if let Some(path) = NftPath::of(family, list, NFTA_SET_NAME)
                && !changed_by_packets.contains(&path)
            {
                declarations.insert(path, SetDeclaration { flags, key_len });
            }
            true
        })?;
        Ok(Self { declarations, read: HashMap::new() })
    }

    /// `None` if there is no telling what it has.
    pub(super) fn get(&mut self, path: &NftPath) -> Option<Rc<NftSet>> {
        if !self.read.contains_key(path) && self.read.len() < MOST_SETS {
            let set = read(path, self.declarations.get(path)?);
            self.read.insert(path.clone(), set.map(Rc::new));
        }
        self.read.get(path)?.clone()
    }
}

fn read(path: &NftPath, declaration: &SetDeclaration) -> Option<NftSet> {
    let mut elements = Vec::new();
    let is_complete = message::dump(libc::NFT_MSG_GETSETELEM, Some(path), |_, list| {
        for attributes in list.members(NFTA_SET_ELEM_LIST_ELEMENTS) {
            let Some(element) = SetElement::parse(attributes) else { return false };
            elements.push(element);
        }
        elements.len() <= MOST_ELEMENTS
    });
    let has = |flag| declaration.flags & flag != 0;
    // Elements that time out go unannounced, and intervals of several fields are not modelled.
    let is_modelled = !has(libc::NFT_SET_TIMEOUT) && !has(NFT_SET_CONCAT);
    if !is_complete.ok()? || (!is_modelled && !elements.is_empty()) {
        return None;
    }

    // Where one interval ends at the start of the next, the end comes first.
    elements.sort_by(|one, other| (&one.key, !one.is_end).cmp(&(&other.key, !other.is_end)));
    let mut intervals = Vec::new();
    let mut data = Vec::new();
    for (index, element) in elements.iter().enumerate() {
        if element.is_end {
            continue;
        }
        let last = match elements.get(index + 1) {
            _ if !has(libc::NFT_SET_INTERVAL) => element.key.clone(),
            Some(next) => value_before(&next.key),
            None => vec![u8::MAX; element.key.len()],
        };
        intervals.push(element.key.clone()..=last);
        data.push(element.data.clone());
    }
    Some(NftSet { key_len: declaration.key_len, intervals: intervals.into(), data })
}

impl SetElement {
    /// `None` for one that is not modelled: a catch-all, or one with a limit or a quota of its own.
    fn parse(list: NftAttributes<'_>) -> Option<Self> {
        let expressions = list.nested(NFTA_SET_ELEM_EXPR).into_iter();
        let mut expressions = expressions.chain(list.members(NFTA_SET_ELEM_EXPRESSIONS));
        let only_counts =
            expressions.all(|expression| expression.name(NFTA_EXPR_NAME) == Some(b"counter"));
        if !only_counts || list.bytes(NFTA_SET_ELEM_KEY_END).is_some() {
            return None;
        }
        let flags = list.number(NFTA_SET_ELEM_FLAGS).unwrap_or(0).cast_signed();
        Some(Self {
            key: list.value(NFTA_SET_ELEM_KEY)?.to_vec(),
            is_end: flags & libc::NFT_SET_ELEM_INTERVAL_END != 0,
            data: list.bytes(NFTA_SET_ELEM_DATA).unwrap_or_default().to_vec(),
        })
    }
}

/// The big-endian number that is one less.
fn value_before(value: &[u8]) -> Vec<u8> {
    let mut before = value.to_vec();
    for byte in before.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != u8::MAX {
            break;
        }
    }
    before
}
