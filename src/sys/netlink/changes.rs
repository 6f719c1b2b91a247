//! Making and changing interfaces, and their traffic control.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use netlink_packet_core::{DefaultNla, Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

use super::{LINK_HEADER, SimpleRequest, ask, attribute, connect};

/// The length of `struct tcmsg`.
const TC_HEADER: usize = 20;
const TCA_KIND: u16 = 1;
const TCA_OPTIONS: u16 = 2;
const TCA_BPF_ACT: u16 = 1;
const TCA_BPF_OPS_LEN: u16 = 4;
const TCA_BPF_OPS: u16 = 5;
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;
const TCA_MIRRED_PARMS: u16 = 2;
const TCA_EGRESS_REDIR: u32 = 1;
const TC_ACT_STOLEN: u32 = 4;
const ROOT: u32 = 0xffff_ffff;
/// The parent and the handle of a `clsact` qdisc, and then the parents of its filters.
const CLSACT_PARENT: u32 = 0xffff_fff1;
const CLSACT_HANDLE: u32 = 0xffff_0000;
const INGRESS: u32 = 0xffff_fff2;
const EGRESS: u32 = 0xffff_fff3;

const VETH_INFO_PEER: u16 = 1;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

fn number(kind: u16, value: u32) -> DefaultNla {
    DefaultNla::new(kind, value.to_ne_bytes().to_vec())
}

fn text(kind: u16, value: &str) -> DefaultNla {
    DefaultNla::new(kind, [value.as_bytes(), &[0]].concat())
}

fn nested(kind: u16, list: &[DefaultNla]) -> DefaultNla {
    DefaultNla::new(kind, to_bytes(list))
}

fn to_bytes(list: &[DefaultNla]) -> Vec<u8> {
    let mut bytes = vec![0; list.buffer_len()];
    list.emit(&mut bytes);
    bytes
}

/// A `struct ifinfomsg` that switches `flags` on.
fn link_header(index: u32, flags: i32) -> [u8; LINK_HEADER] {
    let flags = flags.cast_unsigned();
    let mut header = [0; LINK_HEADER];
    header.copy_from_slice([0, index, flags, flags].map(u32::to_ne_bytes).as_flattened());
    header
}

/// The two ends of a veth that is to be made.
pub(crate) struct NewVeth<'a> {
    pub(crate) name: &'a str,
    /// The kernel puts a free number in the place of `%d`.
    pub(crate) peer_name: &'a str,
    pub(crate) peer_namespace: BorrowedFd<'a>,
    pub(crate) mtu: u32,
    pub(crate) queues: u32,
}

/// Changes interfaces, by their indices, in the network namespace where it was opened.
#[derive(Debug)]
pub(crate) struct LinkChanges(Socket);

impl LinkChanges {
    pub(crate) fn open() -> io::Result<Self> {
        connect(NETLINK_ROUTE).map(Self)
    }

    fn change_link(
        &self,
        kind: u16,
        header: [u8; LINK_HEADER],
        arguments: Vec<DefaultNla>,
    ) -> io::Result<()> {
        let flags = if kind == libc::RTM_NEWLINK { NLM_F_CREATE | NLM_F_EXCL } else { 0 };
        ask(&self.0, SimpleRequest { kind, header, arguments }, NLM_F_ACK | flags).map(drop)
    }

    pub(crate) fn add_veth(&self, veth: &NewVeth<'_>) -> io::Result<()> {
        let end = |name| {
            vec![
                text(libc::IFLA_IFNAME, name),
                number(libc::IFLA_MTU, veth.mtu),
                number(libc::IFLA_NUM_RX_QUEUES, veth.queues),
                number(libc::IFLA_NUM_TX_QUEUES, veth.queues),
            ]
        };
        let mut peer = end(veth.peer_name);
        peer.push(number(libc::IFLA_NET_NS_FD, veth.peer_namespace.as_raw_fd().cast_unsigned()));
        let peer = [&link_header(0, 0)[..], &to_bytes(&peer)].concat();
        let data = nested(libc::IFLA_INFO_DATA, &[DefaultNla::new(VETH_INFO_PEER, peer)]);
        let mut own = end(veth.name);
        own.push(nested(libc::IFLA_LINKINFO, &[text(libc::IFLA_INFO_KIND, "veth"), data]));
        self.change_link(libc::RTM_NEWLINK, link_header(0, 0), own)
    }

    pub(crate) fn delete(&self, index: u32) -> io::Result<()> {
        self.change_link(libc::RTM_DELLINK, link_header(index, 0), Vec::new())
    }

    pub(crate) fn rename(&self, index: u32, name: &str) -> io::Result<()> {
        let name = text(libc::IFLA_IFNAME, name);
        self.change_link(libc::RTM_SETLINK, link_header(index, 0), vec![name])
    }

    pub(crate) fn set_mtu(&self, index: u32, mtu: u32) -> io::Result<()> {
        self.change_link(
            libc::RTM_SETLINK,
            link_header(index, 0),
            vec![number(libc::IFLA_MTU, mtu)],
        )
    }

    /// Sets the description that `ip link` shows.
    pub(crate) fn set_alias(&self, index: u32, alias: &str) -> io::Result<()> {
        let alias = DefaultNla::new(libc::IFLA_IFALIAS, alias.into());
        self.change_link(libc::RTM_SETLINK, link_header(index, 0), vec![alias])
    }

    /// Switches an interface on, with no ARP and no address, so that the kernel has nothing to say on it.
    pub(crate) fn set_up_silent(&self, index: u32) -> io::Result<()> {
        let mode = DefaultNla::new(IFLA_INET6_ADDR_GEN_MODE, vec![IN6_ADDR_GEN_MODE_NONE]);
        let no_address = nested(libc::IFLA_AF_SPEC, &[nested(libc::AF_INET6 as u16, &[mode])]);
        match self.change_link(libc::RTM_SETLINK, link_header(index, 0), vec![no_address]) {
            // The kernel or the interface has no IPv6.
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {}
            result => result?,
        }
        let header = link_header(index, libc::IFF_UP | libc::IFF_NOARP);
        self.change_link(libc::RTM_SETLINK, header, Vec::new())
    }

    /// How many packets the interface has dropped instead of sending them.
    pub(crate) fn tx_dropped(&self, index: u32) -> io::Result<u64> {
        /// Its place among the fields of `struct rtnl_link_stats64`.
        const TX_DROPPED: usize = 7;
        let header = link_header(index, 0);
        let request = SimpleRequest { kind: libc::RTM_GETLINK, header, arguments: Vec::new() };
        let answer = ask(&self.0, request, 0)?;
        let list = answer.get(LINK_HEADER..).unwrap_or_default();
        let (fields, _) = attribute(list, libc::IFLA_STATS64).unwrap_or_default().as_chunks();
        Ok(fields.get(TX_DROPPED).copied().map_or(0, u64::from_ne_bytes))
    }

    /// `place` has the interface, and then the handle, the parent and the info of `struct tcmsg`.
    fn add_to_tc(&self, kind: u16, place: [u32; 4], arguments: Vec<DefaultNla>) -> io::Result<()> {
        let mut header = [0; TC_HEADER];
        header[4..].copy_from_slice(place.map(u32::to_ne_bytes).as_flattened());
        let flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL;
        ask(&self.0, SimpleRequest { kind, header, arguments }, flags).map(drop)
    }

    /// Gives each of an interface's `queues` a `pfifo` qdisc for `limit` packets.
    pub(crate) fn add_fifos(&self, index: u32, queues: u32, limit: u32) -> io::Result<()> {
        const MQ_HANDLE: u32 = 1 << 16;
        let fifo = || vec![text(TCA_KIND, "pfifo"), number(TCA_OPTIONS, limit)];
        if queues == 1 {
            return self.add_to_tc(libc::RTM_NEWQDISC, [index, 0, ROOT, 0], fifo());
        }
        let mq = vec![text(TCA_KIND, "mq")];
        self.add_to_tc(libc::RTM_NEWQDISC, [index, MQ_HANDLE, ROOT, 0], mq)?;
        for class in 1..=queues {
            self.add_to_tc(libc::RTM_NEWQDISC, [index, 0, MQ_HANDLE | class, 0], fifo())?;
        }
        Ok(())
    }

    /// Has `mirred` turn each packet that the interface receives into one that it sends, and has `program`
    /// decide about all that it sends. Both stay until the interface is gone.
    pub(crate) fn loop_into(&self, index: u32, program: BorrowedFd<'_>) -> io::Result<()> {
        let clsact = vec![text(TCA_KIND, "clsact")];
        self.add_to_tc(libc::RTM_NEWQDISC, [index, CLSACT_HANDLE, CLSACT_PARENT, 0], clsact)?;

        // One instruction of classic BPF, `ret #-1`, which matches every packet.
        let match_all = [&6_u16.to_ne_bytes()[..], &[0, 0], &[0xff; 4]].concat();
        // `struct tc_mirred`.
        let mirred = [0, 0, TC_ACT_STOLEN, 0, 0, TCA_EGRESS_REDIR, index].map(u32::to_ne_bytes);
        let mirred = DefaultNla::new(TCA_MIRRED_PARMS, mirred.concat());
        let first_action = nested(1, &[text(TCA_KIND, "mirred"), nested(TCA_OPTIONS, &[mirred])]);
        let on_ingress = [
            DefaultNla::new(TCA_BPF_OPS_LEN, 1_u16.to_ne_bytes().to_vec()),
            DefaultNla::new(TCA_BPF_OPS, match_all),
            nested(TCA_BPF_ACT, &[first_action]),
        ];
        let on_egress = [
            number(TCA_BPF_FD, program.as_raw_fd().cast_unsigned()),
            number(TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT),
        ];
        // A priority of 1, for every protocol.
        let info = 1 << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        for (parent, options) in [(EGRESS, &on_egress[..]), (INGRESS, &on_ingress[..])] {
            let filter = vec![text(TCA_KIND, "bpf"), nested(TCA_OPTIONS, options)];
            self.add_to_tc(libc::RTM_NEWTFILTER, [index, 0, parent, info], filter)?;
        }
        Ok(())
    }
}
