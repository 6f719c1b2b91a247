//! The parts of ICMP messages that a NAT translates.

use super::Editor;
use crate::checksum::Checksum;
use crate::error::{ErrorKind, Fixed, Result};
use crate::packet::icmp::{self, ICMP_LEN};
use crate::packet::ip::{ICMP, ICMPV6, IpLayout};

/// Where an echo's identifier is in the ICMP header.
const ECHO_ID: usize = 4;

const NO_ECHO: Fixed = Fixed {
    kind: ErrorKind::Malformed,
    operation: "change an echo's identifier",
    reason: "the packet is no ICMP echo request or reply",
    remedy: "ask `echo_id` first",
};

impl Editor<'_> {
    /// Its type, if it has a whole ICMP or ICMPv6 header. The two number their types differently.
    #[inline]
    pub fn icmp_type(&self) -> Option<u8> {
        let icmp = if self.is_ipv4() { ICMP } else { ICMPV6 };
        if self.protocol() != icmp {
            return None;
        }
        let header = self.transport().first_chunk::<ICMP_LEN>()?;
        Some(header[0])
    }

    /// The identifier of an echo request or reply. To a NAT it is the port of a ping.
    #[inline]
    pub fn echo_id(&self) -> Option<u16> {
        let echoes = if self.is_ipv4() { [8, 0] } else { [128, 129] };
        if !echoes.contains(&self.icmp_type()?) {
            return None;
        }
        Some(u16::from_be_bytes(self.pair(self.layout.payload.start + ECHO_ID)))
    }

    /// Changes the identifier of an echo request or reply.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Malformed`] if it has no [`echo_id`](Self::echo_id).
    #[inline]
    pub fn set_echo_id(&mut self, id: u16) -> Result<()> {
        if self.echo_id().is_none() {
            return Err(NO_ECHO.error());
        }
        let change = self.replace(self.layout.payload.start + ECHO_ID, id.to_be_bytes());
        self.adjust_payload(change);
        Ok(())
    }

    /// If the packet is an ICMP error, calls `edit` with the packet that it quotes, and adjusts the error's
    /// checksum to the changes. The quoted packet was going the other way, and may be cut short.
    ///
    /// # Examples
    ///
    /// A NAT passes an error on to the host whose packet it had translated:
    ///
    /// ```
    /// use std::net::SocketAddr;
    /// use xskit::packet::ip::Editor;
    ///
    /// fn pass_on(error: &mut Editor<'_>, host: SocketAddr) -> xskit::Result<()> {
    ///     let restore = |quoted: &mut Editor<'_>| {
    ///         quoted.set_source(host.ip())?;
    ///         quoted.set_source_port(host.port())
    ///     };
    ///     error.edit_quoted(restore).transpose()?;
    ///     error.set_destination(host.ip())
    /// }
    /// ```
    pub fn edit_quoted<T>(&mut self, edit: impl FnOnce(&mut Editor<'_>) -> T) -> Option<T> {
        let is_ipv4 = self.is_ipv4();
        if !icmp::is_error(self.icmp_type()?, is_ipv4) {
            return None;
        }
        let start = self.layout.payload.start + ICMP_LEN;
        let bytes = &mut self.bytes[start..self.layout.payload.end];
        let layout = IpLayout::of_start(bytes)?;
        if layout.is_ipv4() != is_ipv4 || layout.has_routing_header {
            return None;
        }
        let negated_old_sum = Checksum::default().add(bytes).finish();
        let mut quoted = Editor::of(bytes, self.network_offset + start, layout);
        quoted.has_whole_payload = false;
        let result = edit(&mut quoted);
        let change = Checksum::default().add(&negated_old_sum).add(bytes);
        self.adjust_payload(change);
        Some(result)
    }
}
