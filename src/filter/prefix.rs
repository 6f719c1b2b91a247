//! A network of IP addresses.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use crate::error::{Error, Result};

const OPERATION: &str = "make a prefix";

/// An IPv4 or IPv6 network, such as `192.0.2.0/24`. A lone address converts into one.
///
/// ```
/// use std::net::Ipv4Addr;
///
/// use xskit::filter::Prefix;
///
/// let network: Prefix = "2001:db8::/32".parse()?;
/// assert_eq!(network.bits(), 32);
/// assert_eq!(Prefix::from(Ipv4Addr::new(192, 0, 2, 1)).to_string(), "192.0.2.1/32");
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Prefix {
    /// Every bit after the first `bits` is zero, so that equal networks compare equal.
    address: IpAddr,
    bits: u8,
}

impl Prefix {
    /// The addresses whose first `bits` are those of `address`.
    ///
    /// ```
    /// use xskit::filter::Prefix;
    ///
    /// let network = Prefix::new([192, 0, 2, 77].into(), 24)?;
    /// assert_eq!(network.to_string(), "192.0.2.0/24");
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) if the address has fewer bits.
    pub fn new(address: IpAddr, bits: u8) -> Result<Self> {
        let most = Self::from(address).bits;
        if bits > most {
            let reason = format!("{address} has no prefix of {bits} bits");
            return Err(Error::invalid(OPERATION, reason, format!("use 0 to {most}")));
        }
        let address = match address {
            IpAddr::V4(v4) => Ipv4Addr::from(v4.to_bits() & (mask(bits) >> 96) as u32).into(),
            IpAddr::V6(v6) => Ipv6Addr::from(v6.to_bits() & mask(bits)).into(),
        };
        Ok(Self { address, bits })
    }

    /// The first address.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// The length of the prefix.
    pub fn bits(&self) -> u8 {
        self.bits
    }

    #[inline]
    #[cfg(feature = "route")]
    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        self.address.is_ipv4() == address.is_ipv4()
            && left_aligned(address) & mask(self.bits) == left_aligned(self.address)
    }
}

/// A number whose top `bits` are set. `bits` is at most 128.
pub(super) fn mask(bits: u8) -> u128 {
    !u128::MAX.unbounded_shr(bits.into())
}

/// The address in the top bits, as the XDP program holds it.
pub(super) fn left_aligned(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => u128::from(v4.to_bits()) << 96,
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

impl From<IpAddr> for Prefix {
    fn from(address: IpAddr) -> Self {
        Self { address, bits: if address.is_ipv4() { 32 } else { 128 } }
    }
}

impl From<Ipv4Addr> for Prefix {
    fn from(address: Ipv4Addr) -> Self {
        IpAddr::from(address).into()
    }
}

impl From<Ipv6Addr> for Prefix {
    fn from(address: Ipv6Addr) -> Self {
        IpAddr::from(address).into()
    }
}

/// Reads `ADDRESS/BITS` or a lone address.
impl FromStr for Prefix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unreadable = || {
            let reason = format!("`{text}` is not an IP address or network");
            Error::invalid(OPERATION, reason, "write it as 192.0.2.0/24 or 2001:db8::/32")
        };
        let Some((address, bits)) = text.split_once('/') else {
            return text.parse::<IpAddr>().map(Self::from).map_err(|_| unreadable());
        };
        match (address.parse(), bits.parse()) {
            (Ok(address), Ok(bits)) => Self::new(address, bits),
            _ => Err(unreadable()),
        }
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.bits)
    }
}
