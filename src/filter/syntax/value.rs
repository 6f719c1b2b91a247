//! The numbers and addresses in an expression.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use super::names::{SERVICES, SystemNames};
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
    if let Ok(parsed) = parsed
        && let Ok(number) = T::try_from(parsed)
        && number <= most
    {
        return Ok(number);
    }
    Err(word.error(format!("is not a {what}"), format!("give a number from 0 to {most}")))
}

/// A port by its number or its name. A name that only one IP protocol has comes with that protocol.
pub(super) fn port(word: Word<'_>, names: &SystemNames) -> Result<(u16, Option<u8>)> {
    // Names come first, since an error takes time to find its place in a long expression.
    let is_digits = word.text.bytes().all(|byte| byte.is_ascii_digit());
    if !is_digits && let Some(named) = names.port(word) {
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
    names: &SystemNames,
) -> Result<(RangeInclusive<u16>, Option<u8>)> {
    let (one, other) = word.text.split_once('-').unwrap_or((word.text, word.text));
    let read_end = |text: &str| match text.parse() {
        Ok(port) => Some((port, None)),
        Err(_) => names.port(word.part(text)),
    };
    let not_a_range = || word.error("is not a range of ports", "write it as 1024-65535");
    let (one, protocol_of_one) = read_end(one).ok_or_else(not_a_range)?;
    let (other, protocol_of_other) = read_end(other).ok_or_else(not_a_range)?;
    let protocol = if protocol_of_one == protocol_of_other { protocol_of_one } else { None };
    Ok((one.min(other)..=one.max(other), protocol))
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
    if digits.len() == 12
        && !parts.contains(&"")
        && let Ok(number) = u64::from_str_radix(&digits, 16)
    {
        let [_, _, mac @ ..] = number.to_be_bytes();
        return Ok(mac);
    }
    Err(word.error("is not an Ethernet address", "write it as 02:00:5e:00:53:01"))
}

/// An address, and a left-aligned mask for all of it.
pub(super) fn host(words: &mut Words<'_>) -> Result<(IpAddr, u128)> {
    let word = words.next();
    let Ok(address) = word.text.parse::<IpAddr>() else {
        let remedy = "give one; the names of hosts are not looked up";
        return Err(word.error("is not an IP address", remedy));
    };
    let next = words.peek(0);
    if next.is("/") {
        return Err(next.error("makes a network", "put `net` before it"));
    }
    Ok((address, mask(bits_of(address))))
}

fn bits_of(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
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
        mask(number(words.next(), "prefix length", bits_of(address))?)
    } else if address.is_ipv4() && words.take(&["mask"]) {
        let word = words.next();
        let (netmask, _) = leading_bytes(word.text).ok_or_else(|| unreadable(word))?;
        left_aligned(netmask)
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
