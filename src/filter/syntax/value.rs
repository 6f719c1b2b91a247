//! The numbers and addresses in an expression.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use super::names::{Lists, SERVICES};
use super::words::{Word, Words};
use crate::error::Result;
use crate::filter::prefix::{left_aligned, mask};

/// Decimal, or as in C, hexadecimal after `0x` and octal after `0`.
pub(super) fn number<T>(word: Word<'_>, what: &str, most: T) -> Result<T>
where
    T: TryFrom<u32> + PartialOrd + Display,
{
    let parsed = match word.text.to_ascii_lowercase().as_str() {
        hex if hex.starts_with("0x") => u32::from_str_radix(&hex[2..], 16),
        octal if octal.starts_with('0') => u32::from_str_radix(octal, 8),
        decimal => decimal.parse(),
    };
    let in_range = parsed.ok().and_then(|it| T::try_from(it).ok()).filter(|number| *number <= most);
    in_range.ok_or_else(|| {
        word.error(format!("is not a {what}"), format!("give a number from 0 to {most}"))
    })
}

/// With the only IP protocol that has it, if it is a name and that is so.
pub(super) fn port(word: Word<'_>, lists: &Lists) -> Result<(u16, Option<u8>)> {
    // Names come first, since an error takes time to find its place in a long expression.
    let is_digits = word.text.bytes().all(|byte| byte.is_ascii_digit());
    if !is_digits && let Some(named) = lists.port(word) {
        return Ok(named);
    }
    if word.may_be_value() && !word.is_number() {
        return Err(word.error(format!("is not a port in {SERVICES}"), "give its number"));
    }
    Ok((number(word, "port", u16::MAX)?, None))
}

/// Both ends are decimal or names, and may come in either order.
pub(super) fn port_range(
    word: Word<'_>,
    lists: &Lists,
) -> Result<(RangeInclusive<u16>, Option<u8>)> {
    let (one, other) = word.text.split_once('-').unwrap_or((word.text, word.text));
    let end = |text: &str| {
        text.parse().map(|port| (port, None)).ok().or_else(|| lists.port(word.part(text)))
    };
    match (end(one), end(other)) {
        (Some((one, of_one)), Some((other, of_other))) => {
            Ok((one.min(other)..=one.max(other), of_one.filter(|_| of_one == of_other)))
        }
        _ => Err(word.error("is not a range of ports", "write it as 1024-65535")),
    }
}

/// Six bytes with `:`, `-` or `.` between, or twelve digits as in `0200.5e00.5301`.
pub(super) fn mac(word: Word<'_>) -> Result<[u8; 6]> {
    let parts: Vec<_> = word.text.split([':', '-', '.']).collect();
    let digits = match parts.len() {
        // A part of three digits or more keeps three, and so fails the count below.
        6 => parts.iter().map(|part| format!("{part:0>2.3}")).collect(),
        _ if parts.iter().all(|part| part.len() % 4 == 0) => parts.concat(),
        _ => String::new(),
    };
    let is_whole = digits.len() == 12 && !parts.contains(&"");
    let mac = u64::from_str_radix(&digits, 16).ok().filter(|_| is_whole);
    let mac = mac.and_then(|mac| mac.to_be_bytes().last_chunk().copied());
    mac.ok_or_else(|| word.error("is not an Ethernet address", "write it as 02:00:5e:00:53:01"))
}

/// An address, and a left-aligned mask for all of it.
pub(super) fn host(words: &mut Words<'_>) -> Result<(IpAddr, u128)> {
    let word = words.next();
    let Ok(address) = word.text.parse::<IpAddr>() else {
        return Err(
            word.error("is not an IP address", "give one; the names of hosts are not looked up")
        );
    };
    match words.peek(0) {
        slash if slash.is("/") => Err(slash.error("makes a network", "put `net` before it")),
        _ => Ok((address, mask(if address.is_ipv4() { 32 } else { 128 }))),
    }
}

/// An address and a left-aligned mask, from `A/BITS`, `A mask M`, or the first bytes alone.
pub(super) fn network(words: &mut Words<'_>) -> Result<(IpAddr, u128)> {
    let word = words.next();
    let unreadable =
        |word: Word<'_>| word.error("is not a network", "write it as 10.0.0.0/8 or 2001:db8::/32");
    let (address, written_bits) = match word.text.parse() {
        Ok(v6) => (IpAddr::V6(v6), 128),
        Err(_) => leading_bytes(word.text).ok_or_else(|| unreadable(word))?,
    };
    let mask = if words.take(&["/"]) {
        mask(number(words.next(), "prefix length", if address.is_ipv4() { 32 } else { 128 })?)
    } else if address.is_ipv4() && words.take(&["mask"]) {
        let word = words.next();
        left_aligned(leading_bytes(word.text).ok_or_else(|| unreadable(word))?.0)
    } else {
        mask(written_bits)
    };
    if left_aligned(address) & !mask != 0 {
        return Err(word.error("has bits set outside its network", "clear them, or use `host`"));
    }
    Ok((address, mask))
}

/// One to four dotted bytes, as an address and how many bits they are.
fn leading_bytes(text: &str) -> Option<(IpAddr, u8)> {
    // tcpdump gives a lone number with a leading zero other meanings.
    if text.starts_with('0') && !text.contains('.') {
        return None;
    }
    let bytes: Vec<u8> = text.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let mut address = [0; 4];
    address.get_mut(..bytes.len())?.copy_from_slice(&bytes);
    Some((Ipv4Addr::from(address).into(), 8 * bytes.len() as u8))
}
