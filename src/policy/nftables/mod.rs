//! Reading nftables, which also holds the rules of iptables' newer back end.

mod chains;
mod expressions;
mod message;
mod sets;

pub(super) use chains::{SOURCE, TableName, owned_tables, read};
