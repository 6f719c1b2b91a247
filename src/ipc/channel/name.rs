//! Announcing a topic, and finding those who have.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::{fs, io};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, socket_with};

use super::peer::VERSION;

/// A socket with a topic's name. Others can find it for as long as it lives.
#[derive(Debug)]
pub(crate) struct Announcement(pub(super) OwnedFd);

/// Someone's announcement.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Name {
    text: String,
    /// As that process claims, and in its own PID namespace.
    pub(crate) process: u32,
    /// The latest version of the protocol that it speaks.
    pub(super) version: u8,
}

pub(super) fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC | flags, None)?)
}

impl Announcement {
    pub(crate) fn new(topic: &str) -> io::Result<Self> {
        // Nobody can take a name in advance if it cannot be guessed.
        let nonce = RandomState::new().hash_one(()) as u32;
        let name = format!("xskit/{topic}/{}-{nonce:08x}-v{VERSION}", std::process::id());
        let socket = socket(SocketFlags::empty())?;
        bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(Self(socket))
    }
}

impl Name {
    /// Those of `topic` in this thread's network namespace.
    pub(crate) fn all(topic: &str) -> io::Result<BTreeSet<Self>> {
        let table = fs::read("/proc/thread-self/net/unix").map_err(|error| {
            io::Error::new(error.kind(), format!("/proc does not list the Unix sockets: {error}"))
        })?;
        let prefix = format!("xskit/{topic}/");
        let mut names = BTreeSet::new();
        for line in String::from_utf8_lossy(&table).lines() {
            if let Some(name) = Self::parse(line, &prefix) {
                names.insert(name);
            }
        }
        Ok(names)
    }

    /// From a line of `/proc/net/unix`, where an abstract name comes last and begins with `@`.
    fn parse(line: &str, prefix: &str) -> Option<Self> {
        let (_, text) = line.split_once(" @")?;
        let (process, rest) = text.strip_prefix(prefix)?.split_once('-')?;
        // The names of version 1 end with the nonce.
        let version = match rest.split_once("-v") {
            Some((_nonce, version)) => version.parse().ok()?,
            None => 1,
        };
        Some(Self { text: text.to_owned(), process: process.parse().ok()?, version })
    }

    pub(super) fn address(&self) -> io::Result<SocketAddrUnix> {
        Ok(SocketAddrUnix::new_abstract_name(self.text.as_bytes())?)
    }
}
