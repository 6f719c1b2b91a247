//! Reading an interface's NAPI settings from the kernel, with none of xskit's code.

use std::{fs, thread};

use netlink_sys::protocols::NETLINK_GENERIC;
use netlink_sys::{Socket, SocketAddr};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use xskit::testing::Link;

/// Where [`with_sysfs`] shows the interfaces.
pub const INTERFACES: &str = "/sys/class/net";

/// Runs `work` in the link's network namespace, and in a private mount namespace whose `/sys` shows that.
pub fn with_sysfs<T: Send>(link: &Link, work: impl FnOnce() -> T + Send) -> T {
    let inside = || {
        let _inside = link.namespace().enter().unwrap();
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
            .unwrap();
        mount(Some("sysfs"), "/sys", Some("sysfs"), MsFlags::empty(), None::<&str>).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(inside).join().unwrap())
}

/// The whole interface's `napi_defer_hard_irqs` and `gro_flush_timeout`.
pub fn interface_deferral(link: &Link) -> [u32; 2] {
    let read = |file| fs::read_to_string(format!("{INTERFACES}/{}/{file}", link.name())).unwrap();
    let files = ["napi_defer_hard_irqs", "gro_flush_timeout"];
    with_sysfs(link, || files.map(|file| read(file).trim().parse().unwrap()))
}

/// The highest of those settings, in the whole interface or in any of its NAPI instances.
pub fn deferral(link: &Link) -> [u32; 2] {
    let of_napis = napis(link).into_iter().filter_map(|napi| napi.deferral);
    of_napis.chain([interface_deferral(link)]).max().unwrap()
}

/// What the kernel does not tell is `None`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Napi {
    pub id: u32,
    pub deferral: Option<[u32; 2]>,
    pub threaded: Option<u32>,
    pub pid: Option<u32>,
}

/// The link's NAPI instances, by rising id.
pub fn napis(link: &Link) -> Vec<Napi> {
    const CONTROL: u16 = 16;
    let index = link.device().unwrap().index();
    let socket = link.namespace().run(|| Socket::new(NETLINK_GENERIC)).unwrap().unwrap();
    socket.connect(&SocketAddr::new(0, 0)).unwrap();
    // The numbers are those of linux/genetlink.h and linux/netdev.h.
    let families = dump(&socket, CONTROL, 3, &[]);
    let netdev = families.iter().find(|family| attribute(family, 2) == Some(b"netdev\0"));
    let Some(netdev) = netdev else { return Vec::new() };
    let family = u16::from_ne_bytes(attribute(netdev, 1).unwrap().try_into().unwrap());
    let of_link = [&8_u16.to_ne_bytes()[..], &1_u16.to_ne_bytes(), &index.to_ne_bytes()].concat();
    let mut napis = Vec::new();
    for list in dump(&socket, family, 11, &of_link) {
        let number = |kind| Some(u32::from_ne_bytes(attribute(&list, kind)?.try_into().unwrap()));
        let deferral = number(5).zip(number(6)).map(<[u32; 2]>::from);
        napis.push(Napi { id: number(2).unwrap(), deferral, threaded: number(8), pid: number(4) });
    }
    napis.sort_by_key(|napi| napi.id);
    napis
}

/// The attributes of each answer. An error ends the list.
fn dump(socket: &Socket, family: u16, command: u8, attributes: &[u8]) -> Vec<Vec<u8>> {
    const HEADERS: usize = 20;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let len = ((HEADERS + attributes.len()) as u32).to_ne_bytes();
    let header = [&len[..], &family.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]].concat();
    socket.send(&[&header[..], &[command, 1, 0, 0], attributes].concat(), 0).unwrap();
    let mut lists = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full().unwrap();
        let mut rest = &datagram[..];
        while let Some(&len) = rest.first_chunk() {
            let (message, after) = rest.split_at(u32::from_ne_bytes(len) as usize);
            if message[4..6] != family.to_ne_bytes() {
                return lists;
            }
            lists.push(message[HEADERS..].to_vec());
            rest = after;
        }
    }
}

fn attribute(list: &[u8], kind: u16) -> Option<&[u8]> {
    let len = usize::from(u16::from_ne_bytes(*list.first_chunk()?));
    if list[2..4] == kind.to_ne_bytes() {
        return Some(&list[4..len]);
    }
    attribute(&list[len.next_multiple_of(4)..], kind)
}
