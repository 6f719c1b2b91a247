//! Asking nftables, and reading its attributes.

use std::io;

use netlink_packet_core::{DefaultNla, Emitable};
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::host::fields::until_zero;
use crate::sys::netlink::{self, Dump, attribute, attributes};

/// The length of `struct nfgenmsg`, whose first byte is the family.
const HEADER: usize = 4;
const NFTA_DATA_VALUE: u16 = 1;
/// A chain, a rule and a set all have their table's name in this attribute.
const TABLE_ATTRIBUTE: u16 = 1;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;

/// A list of attributes. Numbers in it are big-endian.
#[derive(Clone, Copy, Default)]
pub(super) struct NftAttributes<'a>(pub(super) &'a [u8]);

impl<'a> NftAttributes<'a> {
    pub(super) fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        attribute(self.0, kind)
    }

    pub(super) fn number(self, kind: u16) -> Option<u32> {
        Some(u32::from_be_bytes(self.bytes(kind)?.try_into().ok()?))
    }

    pub(super) fn name(self, kind: u16) -> Option<&'a [u8]> {
        self.bytes(kind).map(until_zero)
    }

    pub(super) fn nested(self, kind: u16) -> Option<Self> {
        self.bytes(kind).map(Self)
    }

    /// The bytes of a constant.
    pub(super) fn value(self, kind: u16) -> Option<&'a [u8]> {
        self.nested(kind)?.bytes(NFTA_DATA_VALUE)
    }

    /// The members of the nested list `kind`.
    pub(super) fn members(self, kind: u16) -> impl Iterator<Item = Self> {
        attributes(self.bytes(kind).unwrap_or_default()).map(|(_, member)| Self(member))
    }
}

/// Names a chain or a set.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) struct NftPath {
    /// An `NFPROTO_` value.
    pub(super) family: u8,
    pub(super) table: Vec<u8>,
    pub(super) name: Vec<u8>,
}

impl NftPath {
    /// From a message whose attribute `kind` is the name.
    pub(super) fn of(family: u8, list: NftAttributes<'_>, kind: u16) -> Option<Self> {
        Some(Self {
            family,
            table: list.name(TABLE_ATTRIBUTE)?.to_vec(),
            name: list.name(kind)?.to_vec(),
        })
    }

    /// Another name in the same table.
    pub(super) fn sibling(&self, name: &[u8]) -> Self {
        Self { name: name.to_vec(), ..self.clone() }
    }
}

fn message_type(command: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | command) as u16
}

/// The number that each change of the rules raises.
pub(super) fn generation() -> io::Result<Option<u32>> {
    const NFTA_GEN_ID: u16 = 1;
    let answer = netlink::get(NETLINK_NETFILTER, message_type(libc::NFT_MSG_GETGEN), [0; HEADER])?;
    Ok(NftAttributes(answer.get(HEADER..).unwrap_or_default()).number(NFTA_GEN_ID))
}

/// Shows `each` the family and the attributes of all that `command` lists, in `set` if that is given.
/// `each` says whether to go on, and this says whether the list was read to its end.
pub(super) fn dump(
    command: i32,
    set: Option<&NftPath>,
    mut each: impl FnMut(u8, NftAttributes<'_>) -> bool,
) -> io::Result<bool> {
    let mut body = vec![0; HEADER];
    if let Some(path) = set {
        let name = |kind, name: &[u8]| DefaultNla::new(kind, [name, &[0]].concat());
        let names = [name(TABLE_ATTRIBUTE, &path.table), name(NFTA_SET_ELEM_LIST_SET, &path.name)];
        body[0] = path.family;
        body.resize(HEADER + names.as_slice().buffer_len(), 0);
        names.as_slice().emit(&mut body[HEADER..]);
    }
    let mut dump = Dump::start_on(NETLINK_NETFILTER, message_type(command), &body)?;
    let mut goes_on = true;
    loop {
        let is_complete = dump.read_part(&mut |message| {
            if let Some((&[family, ..], list)) = message.body.split_first_chunk::<HEADER>()
                && !each(family, NftAttributes(list))
            {
                goes_on = false;
            }
        })?;
        if is_complete || !goes_on {
            return Ok(goes_on);
        }
    }
}
