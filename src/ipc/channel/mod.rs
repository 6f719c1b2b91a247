//! How xskit's processes find and talk to each other.
//!
//! Each offer is a `SOCK_SEQPACKET` socket with the abstract name `xskit/TOPIC/PROCESS-NONCE-vVERSION`. Such a name
//! belongs to the network namespace, needs no directory, and vanishes with its process. Anyone may bind or
//! connect to one, so each end checks the other's user, and takes nothing that it reads on trust.
//!
//! Between processes of one user, the server starts with the topic's first message. Between different users
//! it starts with a proof of its capabilities, and the client answers with its own.
//!
//! A message is marked with the version of the protocol that brought its kind. A client sends only the kinds that
//! the server's name allows, and a server sends a later kind only in answer to one. So any two releases can talk.
//!
//! `peer` is one connection and its messages, and the place to start. `name` announces and lists offers,
//! `server` accepts clients, `search` picks a server, `proof` shows capabilities, and `fault` says why a
//! conversation has ended.

mod fault;
mod name;
mod peer;
mod proof;
mod search;
mod server;

pub(crate) use fault::Fault;
pub(crate) use name::{Announcement, Name};
pub(crate) use peer::{MOST_BYTES, MessageKind, PATIENCE, Peer, Standing};
pub(crate) use proof::Capability;
#[cfg(feature = "udp")]
pub(crate) use search::trusted_process;
pub(crate) use search::{Answer, Others, ask};
pub(crate) use server::Server;
