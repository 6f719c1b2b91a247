//! What a check notes as it goes: which other sockets would get the same result, and the work done.
//!
//! A check learns of a socket's port only by testing it. So every port that gives the same answer to each
//! test on the way takes the same way through the rules.

use std::cell::{Cell, RefCell};
use std::cmp::Ordering;
use std::ops::RangeInclusive;

use super::packet::PacketField;
use super::port_set::PortSet;
use super::rules::{Byte, Interval, RuleTest};

/// What each part of a check costs, in nanoseconds of an optimised build. The figures allow for a slow
/// core. Counting them, and not reading a clock, makes a quick check give up in the same place each time.
pub(super) mod cost {
    /// Describing the packets for one address, interface and block of ports.
    pub const SOCKET_CHECK: usize = 2000;
    /// Passing over one of the host's addresses.
    pub const ADDRESS: usize = 5;
    /// Asking whether a packet meets a hook.
    pub const HOOK: usize = 5;
    /// Setting up the walks through one hook.
    pub const WALK: usize = 300;
    pub const CHAIN: usize = 80;
    pub const RULE: usize = 5;
    pub const TEST: usize = 15;
    pub const INTERVAL: usize = 25;
    pub const FINDING: usize = 600;
    /// Leaving a range of 64 ports out of a set.
    pub const PORT_WORD: usize = 1;
}

#[derive(Debug)]
pub(super) struct CheckTrace {
    port: u16,
    /// The ports that have given the same answers as `port`.
    alike: RefCell<PortSet>,
    depends_on_address: Cell<bool>,
    work_left: Cell<Option<usize>>,
}

impl CheckTrace {
    /// For a socket on `port`. The check gives up once its [`cost`] reaches `most_work`.
    pub(super) fn new(port: u16, most_work: Option<usize>) -> Self {
        Self {
            port,
            alike: RefCell::new(PortSet::all()),
            depends_on_address: Cell::new(false),
            work_left: Cell::new(most_work),
        }
    }

    /// Counts `work`, and says whether the check may go on.
    pub(super) fn spend(&self, work: usize) -> bool {
        if let Some(left) = self.work_left.get() {
            self.work_left.set(Some(left.saturating_sub(work)));
        }
        !self.has_run_out()
    }

    pub(super) fn has_run_out(&self) -> bool {
        self.work_left.get() == Some(0)
    }

    /// Notes that the result may hold only for the socket's own address.
    pub(super) fn note_address(&self) {
        self.depends_on_address.set(true);
    }

    pub(super) fn depends_on_address(&self) -> bool {
        self.depends_on_address.get()
    }

    /// The ports for which the result holds, if the socket has only one.
    pub(super) fn into_ports(self) -> PortSet {
        let mut ports = self.alike.into_inner();
        ports.shrink();
        ports
    }

    /// Notes that the check has asked whether the port is in `range`.
    pub(super) fn note_range(&self, range: &RangeInclusive<u16>) {
        let mut alike = self.alike.borrow_mut();
        if range.contains(&self.port) {
            alike.keep_range(range);
        } else {
            self.spend(range.len() / 64 * cost::PORT_WORD);
            alike.remove_range(range);
        }
    }

    /// Notes `test` of a packet that has the port at `port_offset` of its transport header.
    pub(super) fn note_test(&self, test: &RuleTest, port_offset: usize) {
        let mut bits_read = 0;
        let mut bytes_read = 0;
        for byte in &test.bytes {
            if let Byte::Masked { field: PacketField::TransportHeader, offset, mask } = *byte
                && (port_offset..port_offset + 2).contains(&offset)
            {
                bits_read |= u16::from(mask) << if offset == port_offset { 8 } else { 0 };
                bytes_read += 1;
            }
        }
        if bits_read == 0 {
            return;
        }
        let whole_port = [port_offset, port_offset + 1]
            .map(|offset| Byte::of(PacketField::TransportHeader, offset));
        let position = test.bytes.windows(2).position(|pair| pair == whole_port);
        let len = test.bytes.len();
        let fits =
            |interval: &Interval| interval.start().len() == len && interval.end().len() == len;
        match position {
            Some(position) if bytes_read == 2 && test.intervals.iter().all(fits) => {
                if len == 2 {
                    self.note_port_list(&test.intervals);
                } else {
                    self.note_concatenation(&test.intervals, position);
                }
            }
            _ => self.alike.borrow_mut().keep_bits_of(self.port, bits_read),
        }
    }

    /// For a test of the port and nothing else.
    fn note_port_list(&self, intervals: &[Interval]) {
        let ranges = intervals.iter().map(|interval| ports_at(interval, 0));
        // One range that has the port decides the test, whatever the others are.
        if let Some(range) = ranges.clone().find(|range| range.contains(&self.port)) {
            self.note_range(&range);
            return;
        }
        for range in ranges {
            self.note_range(&range);
        }
    }

    /// For a test of several fields side by side, which has the port at `position`.
    fn note_concatenation(&self, intervals: &[Interval], position: usize) {
        for interval in intervals {
            let ports = ports_at(interval, position);
            if interval.start() == interval.end() {
                self.note_range(&ports);
            } else {
                // The other fields decide which of the two bounds the port is compared with.
                self.note_comparison(*ports.start());
                self.note_comparison(*ports.end());
            }
        }
    }

    fn note_comparison(&self, bound: u16) {
        self.note_range(&match self.port.cmp(&bound) {
            Ordering::Less => 0..=bound - 1,
            Ordering::Equal => bound..=bound,
            Ordering::Greater => bound + 1..=u16::MAX,
        });
    }
}

/// The two bytes at `position` of each bound, as ports.
fn ports_at(interval: &Interval, position: usize) -> RangeInclusive<u16> {
    let port = |bound: &[u8]| u16::from_be_bytes([bound[position], bound[position + 1]]);
    port(interval.start())..=port(interval.end())
}
