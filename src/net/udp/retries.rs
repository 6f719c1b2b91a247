//! When to try again to open an interface for the sockets that wait for it.

use std::mem;
use std::time::{Duration, Instant};

use super::config::UdpConfig;
use super::namespace::Namespace;
use super::path::{self, Opened};
use crate::error::{Error, ErrorKind, Result};
use crate::program::XdpLinks;

/// After a try that failed although the interface looked free. It doubles each time, since a try can reset the NIC.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// For a lack of memory, descriptors or queues, whose end nothing announces.
const LONGEST_PAUSE_FOR_RESOURCES: Duration = Duration::from_secs(8);

/// The tries that have failed lately. One stands for every socket with the same settings.
#[derive(Default)]
pub(super) struct Retries(Vec<Retry>);

struct Retry {
    config: UdpConfig,
    /// A socket with the links of an earlier process can replace its program, where others find the interface busy.
    links: usize,
    /// A change of these may have removed the cause.
    facts: (u32, u32, u32, Option<u32>),
    next: Instant,
    pause: Duration,
    /// Whether a socket has asked about it in this look.
    is_used: bool,
}

impl Retries {
    /// Opens the interface `name` if that is due and has a chance. `join` gets the result, and says whether
    /// the socket has joined.
    pub(super) fn open(
        &mut self,
        namespace: &Namespace,
        name: &str,
        config: &UdpConfig,
        inherited: &XdpLinks,
        join: impl FnOnce(Result<Opened>) -> bool,
    ) {
        let index = self.index_for(name, config, inherited.descriptors().len());
        let retry = &mut self.0[index];
        if mem::replace(&mut retry.is_used, true) {
            return;
        }
        let Ok(device) = path::find(name) else { return };
        let is_open = namespace.has_stack_on(device.index());
        // The program of a stack that a failed try has left is no change.
        let program = if is_open { retry.facts.3 } else { device.program_id() };
        let facts = (device.index(), device.mtu(), device.rx_queues(), program);
        if mem::replace(&mut retry.facts, facts) != facts {
            retry.next = Instant::now();
            retry.pause = FIRST_PAUSE;
        }
        if Instant::now() < retry.next || !(is_open || config.finds_room_on(&device, inherited)) {
            return;
        }
        let opened = path::open(namespace, name, config, inherited);
        // What follows an open fails only for lack of resources.
        let longest_pause = match opened.as_ref().map_err(Error::kind) {
            Ok(_) | Err(ErrorKind::ResourceLimit | ErrorKind::Busy) => LONGEST_PAUSE_FOR_RESOURCES,
            Err(_) => LONGEST_PAUSE,
        };
        if join(opened) {
            self.0.swap_remove(index);
        } else {
            retry.next = Instant::now() + retry.pause;
            retry.pause = longest_pause.min(2 * retry.pause);
        }
    }

    fn index_for(&mut self, name: &str, config: &UdpConfig, links: usize) -> usize {
        let is_like = |retry: &Retry| {
            retry.config.interfaces == [name]
                && retry.links == links
                && retry.config.opens_like(config)
        };
        if let Some(index) = self.0.iter().position(is_like) {
            return index;
        }
        self.0.push(Retry {
            config: UdpConfig { interfaces: vec![name.to_owned()], ..config.clone() },
            links,
            facts: Default::default(),
            next: Instant::now(),
            pause: FIRST_PAUSE,
            is_used: false,
        });
        self.0.len() - 1
    }

    /// Comes once every socket has had its turn.
    pub(super) fn forget_unused(&mut self) {
        self.0.retain_mut(|retry| mem::take(&mut retry.is_used));
    }
}
