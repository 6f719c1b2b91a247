//! The netdev family of generic netlink: a driver's features, its queues and their NAPI instances.

use std::io;

use netlink_packet_core::{DefaultNla, Emitable};
use netlink_sys::protocols::NETLINK_GENERIC;

use super::{GENERIC_HEADER, Message, Requester, attribute_u32, family};

const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_CMD_QUEUE_GET: u8 = 10;
const NETDEV_CMD_NAPI_GET: u8 = 11;
const NETDEV_CMD_NAPI_SET: u8 = 14;

/// The first attribute of both a device and a NAPI instance.
const NETDEV_A_IFINDEX: u16 = 1;
const NETDEV_A_NAPI_ID: u16 = 2;
const NETDEV_A_NAPI_IRQ: u16 = 3;
const NETDEV_A_NAPI_PID: u16 = 4;
const NETDEV_A_QUEUE_ID: u16 = 1;
const NETDEV_A_QUEUE_IFINDEX: u16 = 2;
const NETDEV_A_QUEUE_TYPE: u16 = 3;
const NETDEV_A_QUEUE_NAPI_ID: u16 = 4;

/// `enum netdev_queue_type`.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum QueueType {
    Rx = 0,
    Tx = 1,
}

/// One queue of a NIC.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct QueueId {
    pub(crate) kind: QueueType,
    pub(crate) number: u32,
}

/// What can be set for one NAPI instance, by its attribute.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum NapiOption {
    DeferHardIrqs = 5,
    GroFlushTimeout = 6,
    Threaded = 8,
}

/// One NAPI instance: the context in which the kernel polls some of a driver's queues.
#[derive(Clone, Debug)]
pub(crate) struct Napi {
    pub(crate) id: u32,
    attributes: Vec<u8>,
}

impl Napi {
    /// `None` if the driver does not tell.
    pub(crate) fn irq(&self) -> Option<u32> {
        attribute_u32(&self.attributes, NETDEV_A_NAPI_IRQ)
    }

    /// That of its kernel thread, if it has one.
    pub(crate) fn pid(&self) -> Option<u32> {
        attribute_u32(&self.attributes, NETDEV_A_NAPI_PID)
    }

    /// `None` on a kernel that does not have the option for each instance.
    pub(crate) fn option(&self, option: NapiOption) -> Option<u64> {
        // The kernel uses four bytes for a value that fits them.
        let short = attribute_u32(&self.attributes, option as u16).map(u64::from);
        short.or_else(|| super::attribute_u64(&self.attributes, option as u16))
    }
}

/// A connection to the family. It stays in the network namespace where it was opened.
#[derive(Debug)]
pub(crate) struct Netdev {
    requester: Requester,
    family: u16,
}

impl Netdev {
    /// `None` on a kernel without the family.
    pub(crate) fn open() -> io::Result<Option<Self>> {
        let Some(family) = family(c"netdev")? else { return Ok(None) };
        Ok(Some(Self { requester: Requester::new(NETLINK_GENERIC)?, family }))
    }

    /// The attributes of the interface with this index.
    pub(crate) fn device(&mut self, index: u32) -> io::Result<Vec<u8>> {
        let request = request(NETDEV_CMD_DEV_GET, &[number(NETDEV_A_IFINDEX, index)]);
        let mut list = Vec::new();
        self.requester.get(self.family, &request, |message| list = attributes_of(message))?;
        Ok(list)
    }

    /// An interface's instances, by rising id. There are none while it is down, or if the kernel cannot
    /// list them.
    pub(crate) fn napis(&mut self, index: u32) -> io::Result<Vec<Napi>> {
        let request = request(NETDEV_CMD_NAPI_GET, &[number(NETDEV_A_IFINDEX, index)]);
        let mut napis = Vec::new();
        self.requester.dump(self.family, &request, |message| {
            let attributes = attributes_of(message);
            if let Some(id) = attribute_u32(&attributes, NETDEV_A_NAPI_ID) {
                napis.push(Napi { id, attributes });
            }
        })?;
        napis.sort_by_key(|napi| napi.id);
        Ok(napis)
    }

    /// Each queue whose driver tells its NAPI instance, with the id of that instance.
    pub(crate) fn queue_napis(&mut self, index: u32) -> io::Result<Vec<(QueueId, u32)>> {
        let request = request(NETDEV_CMD_QUEUE_GET, &[number(NETDEV_A_QUEUE_IFINDEX, index)]);
        let mut queues = Vec::new();
        self.requester.dump(self.family, &request, |message| {
            let list = attributes_of(message);
            if let Some(number) = attribute_u32(&list, NETDEV_A_QUEUE_ID)
                && let Some(kind) = attribute_u32(&list, NETDEV_A_QUEUE_TYPE)
                && let Some(napi) = attribute_u32(&list, NETDEV_A_QUEUE_NAPI_ID)
            {
                let kind = if kind == QueueType::Rx as u32 { QueueType::Rx } else { QueueType::Tx };
                queues.push((QueueId { kind, number }, napi));
            }
        })?;
        Ok(queues)
    }

    pub(crate) fn set_napi(&mut self, id: u32, option: NapiOption, value: u64) -> io::Result<()> {
        let value = match u32::try_from(value) {
            Ok(short) => number(option as u16, short),
            Err(_) => DefaultNla::new(option as u16, value.to_ne_bytes().to_vec()),
        };
        let request = request(NETDEV_CMD_NAPI_SET, &[number(NETDEV_A_NAPI_ID, id), value]);
        self.requester.set(self.family, &request)
    }
}

fn number(kind: u16, value: u32) -> DefaultNla {
    DefaultNla::new(kind, value.to_ne_bytes().to_vec())
}

fn request(command: u8, attributes: &[DefaultNla]) -> Vec<u8> {
    const VERSION: u8 = 1;
    let mut body = vec![0; GENERIC_HEADER + attributes.buffer_len()];
    body[..2].copy_from_slice(&[command, VERSION]);
    attributes.emit(&mut body[GENERIC_HEADER..]);
    body
}

fn attributes_of(message: Message<'_>) -> Vec<u8> {
    message.body.get(GENERIC_HEADER..).unwrap_or_default().to_vec()
}
