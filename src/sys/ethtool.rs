//! A driver's settings, through the ethtool ioctl.
//!
//! The commands and their structs are those of `linux/ethtool.h`, which libc does not have. Each
//! struct is handled as an array of 32-bit words, the first of which is the command.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use rustix::net::{AddressFamily, SocketType};

use super::sock;

/// Queues in use, and the most that the driver offers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Channels {
    pub(crate) rx: u32,
    pub(crate) tx: u32,
    /// How many of both share an interrupt, which `ethtool -L` counts apart.
    pub(crate) combined: u32,
    pub(crate) max: u32,
}

/// The slots of a NIC's own rings, on each queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rings {
    pub(crate) rx: u32,
    pub(crate) tx: u32,
}

/// An offload that is switched on.
pub(crate) struct ActiveFeature {
    /// The kernel's name for it.
    pub(crate) name: String,
    pub(crate) changeable: bool,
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
        let socket = sock::open(AddressFamily::INET, SocketType::DGRAM)?;
        Ok(Self { socket, name })
    }

    /// # Safety
    ///
    /// The command's reply must be at most `WORDS` words long.
    unsafe fn read<const WORDS: usize>(&self, command: u32) -> nix::Result<[u32; WORDS]> {
        let mut words = [0; WORDS];
        words[0] = command;
        // SAFETY: the caller says that the reply fits.
        unsafe { self.exchange(&mut words) }?;
        Ok(words)
    }

    /// Overwrites the request in `words` with its reply.
    ///
    /// # Safety
    ///
    /// The command's request and reply must both fit in `words`.
    unsafe fn exchange(&self, words: &mut [u32]) -> nix::Result<()> {
        // SAFETY: `ifreq` is integers and raw pointers, for which zero is valid.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_name = self.name;
        request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
        // SAFETY: the request points to `words`, which the caller says is long enough.
        let status = unsafe {
            libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request)
        };
        Errno::result(status).map(drop)
    }

    pub(crate) fn driver(&self) -> nix::Result<String> {
        const ETHTOOL_GDRVINFO: u32 = 0x03;
        // SAFETY: `struct ethtool_drvinfo` has 196 bytes.
        let words = unsafe { self.read::<49>(ETHTOOL_GDRVINFO) }?;
        // `driver` is the 32 bytes after the command.
        Ok(text(&words[1..9]))
    }

    pub(crate) fn rings(&self) -> nix::Result<Rings> {
        let [.., rx, _, _, tx] = self.ring_parameters()?;
        Ok(Rings { rx, tx })
    }

    /// The largest RX and TX rings that the driver offers.
    pub(crate) fn max_rings(&self) -> nix::Result<[u32; 2]> {
        let [_, rx, _, _, tx, ..] = self.ring_parameters()?;
        Ok([rx, tx])
    }

    pub(crate) fn set_rings(&self, rx: u32, tx: u32) -> nix::Result<()> {
        const ETHTOOL_SRINGPARAM: u32 = 0x11;
        let [.., mini, jumbo, _] = self.ring_parameters()?;
        // SAFETY: `struct ethtool_ringparam` has nine words.
        unsafe { self.exchange(&mut [ETHTOOL_SRINGPARAM, 0, 0, 0, 0, rx, mini, jumbo, tx]) }
    }

    fn ring_parameters(&self) -> nix::Result<[u32; 9]> {
        const ETHTOOL_GRINGPARAM: u32 = 0x10;
        // SAFETY: `struct ethtool_ringparam` has nine words.
        unsafe { self.read(ETHTOOL_GRINGPARAM) }
    }

    /// The `RXH_*` fields that choose the queue of a UDP packet over this version of IP.
    pub(crate) fn udp_hash(&self, ip_version: u8) -> nix::Result<u32> {
        const ETHTOOL_GRXFH: u32 = 0x29;
        self.exchange_udp_hash(ETHTOOL_GRXFH, ip_version, 0)
    }

    pub(crate) fn set_udp_hash(&self, ip_version: u8, fields: u32) -> nix::Result<()> {
        const ETHTOOL_SRXFH: u32 = 0x2a;
        self.exchange_udp_hash(ETHTOOL_SRXFH, ip_version, fields).map(drop)
    }

    fn exchange_udp_hash(&self, command: u32, ip_version: u8, fields: u32) -> nix::Result<u32> {
        const UDP_V4_FLOW: u32 = 2;
        const UDP_V6_FLOW: u32 = 6;
        // The fields are the low half of 64 bits.
        const FIELDS: usize = if cfg!(target_endian = "little") { 2 } else { 3 };
        // The size of `struct ethtool_rxnfc`.
        let mut words = [0; 48];
        words[0] = command;
        words[1] = if ip_version == 4 { UDP_V4_FLOW } else { UDP_V6_FLOW };
        words[FIELDS] = fields;
        // SAFETY: for these two commands, the kernel reads and writes no more than that struct.
        unsafe { self.exchange(&mut words) }?;
        Ok(words[FIELDS])
    }

    /// The queue of each slot of the RSS indirection table.
    pub(crate) fn rss_table(&self) -> nix::Result<Vec<u32>> {
        const ETHTOOL_GRXFHINDIR: u32 = 0x38;
        // SAFETY: told of no room for slots, the kernel writes only their number.
        let [_, slots] = unsafe { self.read(ETHTOOL_GRXFHINDIR) }?;
        let mut words = vec![0; 2 + slots as usize];
        words[..2].copy_from_slice(&[ETHTOOL_GRXFHINDIR, slots]);
        // SAFETY: the kernel writes two words, and no more slots than it is told of.
        unsafe { self.exchange(&mut words) }?;
        Ok(words.split_off(2))
    }

    /// An empty table asks for the default one.
    pub(crate) fn set_rss_table(&self, table: &[u32]) -> nix::Result<()> {
        const ETHTOOL_SRXFHINDIR: u32 = 0x39;
        let mut words = [&[ETHTOOL_SRXFHINDIR, table.len() as u32], table].concat();
        // SAFETY: the kernel reads two words and the slots that they announce, and writes nothing.
        unsafe { self.exchange(&mut words) }
    }

    pub(crate) fn disable_tx_checksums(&self) -> nix::Result<()> {
        const ETHTOOL_STXCSUM: u32 = 0x17;
        // SAFETY: `struct ethtool_value` has two words.
        unsafe { self.exchange(&mut [ETHTOOL_STXCSUM, 0]) }
    }

    pub(crate) fn channels(&self) -> nix::Result<Channels> {
        let [_, max_rx, _, _, max_combined, rx, tx, _, combined] = self.channel_parameters()?;
        Ok(Channels {
            rx: rx + combined,
            tx: tx + combined,
            combined,
            max: max_rx.max(max_combined),
        })
    }

    /// The most channels that only send.
    pub(crate) fn max_tx_channels(&self) -> nix::Result<u32> {
        let [_, _, max_tx, ..] = self.channel_parameters()?;
        Ok(max_tx)
    }

    /// `rx` and `tx` count the channels that serve one direction alone.
    pub(crate) fn set_channels(&self, rx: u32, tx: u32, combined: u32) -> nix::Result<()> {
        const ETHTOOL_SCHANNELS: u32 = 0x3d;
        let [.., other, _] = self.channel_parameters()?;
        // SAFETY: `struct ethtool_channels` has nine words.
        unsafe { self.exchange(&mut [ETHTOOL_SCHANNELS, 0, 0, 0, 0, rx, tx, other, combined]) }
    }

    fn channel_parameters(&self) -> nix::Result<[u32; 9]> {
        const ETHTOOL_GCHANNELS: u32 = 0x3c;
        // SAFETY: `struct ethtool_channels` has nine words.
        unsafe { self.read(ETHTOOL_GCHANNELS) }
    }

    pub(crate) fn active_features(&self) -> nix::Result<Vec<ActiveFeature>> {
        const ETHTOOL_GFEATURES: u32 = 0x3a;
        let names = self.feature_names()?;
        let blocks = names.len().div_ceil(32);
        let mut words = vec![0; 2 + 4 * blocks];
        words[..2].copy_from_slice(&[ETHTOOL_GFEATURES, blocks as u32]);
        // SAFETY: the kernel writes two words, and at most as many blocks of four as were asked for.
        unsafe { self.exchange(&mut words) }?;
        let (blocks, _) = words[2..].as_chunks::<4>();
        let mut features = Vec::new();
        for (bit, name) in names.into_iter().enumerate() {
            let [available, _requested, active, _never_changed] = blocks[bit / 32];
            let mask = 1 << (bit % 32);
            if active & mask != 0 {
                features.push(ActiveFeature { name, changeable: available & mask != 0 });
            }
        }
        Ok(features)
    }

    /// Switches the features with these kernel names on or off. The driver may decide otherwise, so
    /// read them back.
    pub(crate) fn set_features(&self, features: &[&str], on: bool) -> nix::Result<()> {
        const ETHTOOL_SFEATURES: u32 = 0x3b;
        let names = self.feature_names()?;
        let blocks = names.len().div_ceil(32);
        let mut words = vec![0; 2 + 2 * blocks];
        words[..2].copy_from_slice(&[ETHTOOL_SFEATURES, blocks as u32]);
        for (bit, name) in names.iter().enumerate() {
            if features.contains(&name.as_str()) {
                // Each block has the bits to change, and then their values.
                let block = 2 + 2 * (bit / 32);
                let mask = 1 << (bit % 32);
                words[block] |= mask;
                if on {
                    words[block + 1] |= mask;
                }
            }
        }
        // SAFETY: the kernel reads two words and the blocks of two that they announce, and writes nothing.
        unsafe { self.exchange(&mut words) }
    }

    /// The name of each feature bit. Their order differs between kernels.
    fn feature_names(&self) -> nix::Result<Vec<String>> {
        const ETHTOOL_GSTRINGS: u32 = 0x1b;
        const ETHTOOL_GSSET_INFO: u32 = 0x37;
        const ETH_SS_FEATURES: u32 = 4;
        const NAME_WORDS: usize = 8;
        // The mask of string sets has 64 bits, and so takes two words.
        let mask = (1_u64 << ETH_SS_FEATURES).to_ne_bytes();
        let (halves, _) = mask.as_chunks();
        let mask_word = |index: usize| u32::from_ne_bytes(halves[index]);
        let mut info = [ETHTOOL_GSSET_INFO, 0, mask_word(0), mask_word(1), 0];
        // SAFETY: `struct ethtool_sset_info` has four words, and one more for each bit of the mask.
        unsafe { self.exchange(&mut info) }?;
        let count = info[4];
        let mut words = vec![0; 3 + NAME_WORDS * count as usize];
        words[..3].copy_from_slice(&[ETHTOOL_GSTRINGS, ETH_SS_FEATURES, count]);
        // SAFETY: the kernel writes three words and `count` names. For this set, that count is
        // fixed when the kernel is built.
        unsafe { self.exchange(&mut words) }?;
        Ok(words[3..].chunks(NAME_WORDS).map(text).collect())
    }
}

/// A string padded with zeros.
fn text(words: &[u32]) -> String {
    let bytes = words.iter().flat_map(|word| word.to_ne_bytes()).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}
