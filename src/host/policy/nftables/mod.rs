//! Reading nftables, which also holds the rules of iptables' newer back end.
//!
//! Start at `chains::read`. It has `expressions` translate each rule, which may need one of the `sets`.
//! `message` asks the kernel.

mod chains;
mod expressions;
mod message;
mod sets;

pub(super) use chains::{NftTableName, SOURCE, owned_tables, read};
