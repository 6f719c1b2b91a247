//! Reading a driver's settings through the ethtool ioctl.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

/// Queues in use, and the most that the driver offers.
pub(crate) struct Channels {
    pub(crate) rx: u32,
    pub(crate) tx: u32,
    pub(crate) max: u32,
}

/// A handle on one interface of the current network namespace.
pub(crate) struct Ethtool {
    socket: OwnedFd,
    name: [libc::c_char; libc::IFNAMSIZ],
}

impl Ethtool {
    pub(crate) fn open(interface: &str) -> nix::Result<Self> {
        let mut name = [0; libc::IFNAMSIZ];
        for (to, from) in name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
            *to = from as libc::c_char;
        }
        let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
        Ok(Self { socket, name })
    }

    /// # Safety
    ///
    /// The command's reply must be at most `WORDS` words long.
    unsafe fn read<const WORDS: usize>(&self, command: u32) -> nix::Result<[u32; WORDS]> {
        let mut words = [0; WORDS];
        words[0] = command;
        // SAFETY: `ifreq` is integers and raw pointers, for which zero is valid.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_name = self.name;
        request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
        // SAFETY: the request points to `words`, which the caller says is long enough.
        let status = unsafe {
            libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request)
        };
        Errno::result(status).map(|_| words)
    }

    pub(crate) fn driver(&self) -> nix::Result<String> {
        const ETHTOOL_GDRVINFO: u32 = 0x03;
        // SAFETY: `struct ethtool_drvinfo` has 196 bytes.
        let words = unsafe { self.read::<49>(ETHTOOL_GDRVINFO) }?;
        let name: Vec<u8> = words[1..9].iter().flat_map(|word| word.to_ne_bytes()).collect();
        let name = CStr::from_bytes_until_nul(&name).map_err(|_| Errno::EINVAL)?;
        Ok(name.to_string_lossy().into_owned())
    }

    pub(crate) fn rx_ring_size(&self) -> nix::Result<u32> {
        const ETHTOOL_GRINGPARAM: u32 = 0x10;
        // SAFETY: `struct ethtool_ringparam` has nine words.
        unsafe { self.read::<9>(ETHTOOL_GRINGPARAM) }.map(|words| words[5])
    }

    pub(crate) fn channels(&self) -> nix::Result<Channels> {
        const ETHTOOL_GCHANNELS: u32 = 0x3c;
        // SAFETY: `struct ethtool_channels` has nine words.
        let words = unsafe { self.read::<9>(ETHTOOL_GCHANNELS) }?;
        let [_, max_rx, _, _, max_combined, rx, tx, _, combined] = words;
        Ok(Channels { rx: rx + combined, tx: tx + combined, max: max_rx.max(max_combined) })
    }
}
