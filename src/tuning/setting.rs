//! The settings of a NIC that xskit can change, their names in the journal, and their commands.

use std::fmt;

use crate::shell;
use crate::sys::netlink::{NapiOption, QueueId, QueueType};

/// The numbers of one setting. It is empty while the setting does not exist, as the interrupt of a queue
/// that is not in use does not.
pub(super) type Value = Vec<u64>;

/// They are restored in this order, since writing one can disturb those after it.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Setting {
    /// A file in sysfs, whose value goes to every NAPI instance of the interface.
    EveryNapi(NapiOption),
    /// Of the NAPI instance with this id.
    Napi(u32, NapiOption),
    /// The numbers of RX, TX and combined channels.
    Channels,
    /// The sizes of the RX and TX rings.
    Rings,
    /// The `RXH_*` bits for UDP over this version of IP.
    UdpHash(u8),
    /// The queue of each slot.
    RssTable,
    /// The cores that may handle it. One that serves both directions goes by its RX queue.
    Interrupt(QueueId),
}

const NAPI_OPTIONS: [NapiOption; 3] =
    [NapiOption::DeferHardIrqs, NapiOption::GroFlushTimeout, NapiOption::Threaded];

/// The `RXH_*` bits, by their letters for `ethtool -N`.
const HASH_FIELDS: [(u64, char); 7] =
    [(2, 'm'), (4, 'v'), (8, 't'), (16, 's'), (32, 'd'), (64, 'f'), (128, 'n')];
pub(super) const HASH_ADDRESSES: u64 = 16 | 32;
pub(super) const HASH_PORTS: u64 = 64 | 128;

/// Its name in sysfs.
pub(super) fn option_name(option: NapiOption) -> &'static str {
    match option {
        NapiOption::DeferHardIrqs => "napi_defer_hard_irqs",
        NapiOption::GroFlushTimeout => "gro_flush_timeout",
        NapiOption::Threaded => "threaded",
    }
}

/// The table that the kernel makes for `queues`, and remakes when their number changes.
pub(super) fn default_rss_table(slots: usize, queues: u32) -> Value {
    (0..u64::from(queues)).cycle().take(slots).collect()
}

impl Setting {
    /// Whether each of its numbers can be set apart from the others.
    pub(super) fn has_fields(self) -> bool {
        matches!(self, Self::Channels | Self::Rings)
    }

    /// Whether the kernel shows it only while the interface is up.
    pub(super) fn needs_link(self) -> bool {
        matches!(self, Self::Napi(..) | Self::Interrupt(_))
    }

    /// The reverse of `Display`.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let option = |name| NAPI_OPTIONS.into_iter().find(|&option| option_name(option) == name);
        let queue = |kind, number: &str| Some(QueueId { kind, number: number.parse().ok()? });
        Some(match text.split('/').collect::<Vec<_>>()[..] {
            ["napi", id, name] => Self::Napi(id.parse().ok()?, option(name)?),
            ["channels"] => Self::Channels,
            ["rings"] => Self::Rings,
            ["hash", "udp4"] => Self::UdpHash(4),
            ["hash", "udp6"] => Self::UdpHash(6),
            ["rss"] => Self::RssTable,
            ["interrupt", "rx", number] => Self::Interrupt(queue(QueueType::Rx, number)?),
            ["interrupt", "tx", number] => Self::Interrupt(queue(QueueType::Tx, number)?),
            [name] => Self::EveryNapi(option(name)?),
            _ => return None,
        })
    }

    /// The command that gives it `value`, or a comment where there is none. `irq` is the number of its
    /// interrupt, if it is that of one.
    pub(super) fn command(self, interface: &str, value: &[u64], irq: Option<u32>) -> String {
        let name = shell::word(interface);
        let list = value.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
        match (self, value) {
            (Self::EveryNapi(option), _) => {
                let path = format!("/sys/class/net/{interface}/{}", option_name(option));
                format!("echo {list} > {}", shell::word(&path))
            }
            (Self::Channels, [rx, tx, 0]) => format!("ethtool -L {name} rx {rx} tx {tx}"),
            (Self::Channels, [0, 0, combined]) => format!("ethtool -L {name} combined {combined}"),
            (Self::Channels, [rx, tx, combined]) => {
                format!("ethtool -L {name} rx {rx} tx {tx} combined {combined}")
            }
            (Self::Rings, [rx, tx]) => format!("ethtool -G {name} rx {rx} tx {tx}"),
            (Self::UdpHash(version), [bits]) => {
                let fields = HASH_FIELDS.iter().filter(|(bit, _)| bits & bit != 0);
                let letters: String = fields.map(|(_, letter)| letter).collect();
                format!("ethtool -N {name} rx-flow-hash udp{version} {letters}")
            }
            (Self::RssTable, _) => {
                let queues = value.iter().max().map_or(1, |last| last + 1);
                format!("ethtool -X {name} {}", rss_weights(value, queues))
            }
            _ => match irq {
                Some(irq) => format!("echo {list} > /proc/irq/{irq}/smp_affinity_list"),
                None => format!("# {self} = {list}"),
            },
        }
    }
}

/// The arguments of `ethtool -X` that give each queue its share of `table`.
fn rss_weights(table: &[u64], queues: u64) -> String {
    if table == default_rss_table(table.len(), queues as u32) {
        return format!("equal {queues}");
    }
    let share = |queue| table.iter().filter(|&&slot| slot == queue).count().to_string();
    format!("weight {}", (0..queues).map(share).collect::<Vec<_>>().join(" "))
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::EveryNapi(option) => f.write_str(option_name(option)),
            Self::Napi(id, option) => write!(f, "napi/{id}/{}", option_name(option)),
            Self::Channels => f.write_str("channels"),
            Self::Rings => f.write_str("rings"),
            Self::UdpHash(version) => write!(f, "hash/udp{version}"),
            Self::RssTable => f.write_str("rss"),
            Self::Interrupt(QueueId { kind: QueueType::Rx, number }) => {
                write!(f, "interrupt/rx/{number}")
            }
            Self::Interrupt(QueueId { kind: QueueType::Tx, number }) => {
                write!(f, "interrupt/tx/{number}")
            }
        }
    }
}
