//! Packets on their way between a socket's thread and a file's, in fixed memory and with no lock.

use std::thread;
use std::time::Duration;

use rtrb::RingBuffer;

/// How long to sleep on an empty or a full backlog. Waking the other end would cost a system call.
pub const PAUSE: Duration = Duration::from_millis(1);
/// A backlog has a label for each this many bytes, so smaller packets run out of labels first.
const SMALL_PACKET: usize = 128;

/// A backlog for `bytes` of packets, each with a label of type `L`.
pub fn new<L>(bytes: usize) -> (BacklogProducer<L>, BacklogConsumer<L>) {
    let (bytes_in, bytes_out) = RingBuffer::new(bytes);
    let (labels_in, labels_out) = RingBuffer::new(bytes / SMALL_PACKET);
    let producer = BacklogProducer { bytes: bytes_in, labels: labels_in };
    let consumer = BacklogConsumer { bytes: bytes_out, labels: labels_out, packet: Vec::new() };
    (producer, consumer)
}

#[derive(Debug)]
pub struct BacklogProducer<L> {
    bytes: rtrb::Producer<u8>,
    /// Each with the number of its packet's bytes.
    labels: rtrb::Producer<(L, usize)>,
}

impl<L> BacklogProducer<L> {
    pub fn has_room(&self, packets: usize, bytes: usize) -> bool {
        self.labels.slots() >= packets && self.bytes.slots() >= bytes
    }

    /// Adds one packet, the first `limit` bytes of its `pieces`, after [`Self::has_room`] said yes.
    pub fn push<'a>(&mut self, label: L, pieces: impl IntoIterator<Item = &'a [u8]>, limit: usize) {
        let mut len = 0;
        for piece in pieces {
            let kept = &piece[..piece.len().min(limit - len)];
            self.bytes.push_entire_slice(kept).expect("the caller has found room");
            len += kept.len();
        }
        self.labels.push((label, len)).expect("the caller has found room");
    }

    /// Waits until a packet of `bytes` fits. Gives false once the consumer is gone.
    pub fn wait_for_room(&self, bytes: usize) -> bool {
        while !self.has_room(1, bytes) && !self.labels.is_abandoned() {
            thread::sleep(PAUSE);
        }
        !self.labels.is_abandoned()
    }
}

#[derive(Debug)]
pub struct BacklogConsumer<L> {
    bytes: rtrb::Consumer<u8>,
    labels: rtrb::Consumer<(L, usize)>,
    /// A copy of the last packet, in one piece: in the ring it may wrap around the end.
    packet: Vec<u8>,
}

impl<L> BacklogConsumer<L> {
    pub fn peek(&self) -> Option<&L> {
        self.labels.peek().ok().map(|(label, _)| label)
    }

    /// Shows `each` the next labels, up to `most`, and says whether no others will ever come.
    pub fn peek_many(&mut self, most: usize, mut each: impl FnMut(&L)) -> bool {
        // In this order, or a producer could add a label and go between the two.
        let is_abandoned = self.labels.is_abandoned();
        let waiting = self.labels.slots();
        let chunk = self.labels.read_chunk(waiting.min(most)).expect("so many are there");
        let (first, second) = chunk.as_slices();
        for (label, _) in first.iter().chain(second) {
            each(label);
        }
        is_abandoned && waiting <= most
    }

    /// Whether over a quarter of its room is in use.
    pub fn is_filling(&self) -> bool {
        self.labels.slots() > self.labels.buffer().capacity() / 4
            || self.bytes.slots() > self.bytes.buffer().capacity() / 4
    }

    pub fn pop(&mut self) -> Option<(L, &[u8])> {
        let (label, len) = self.labels.pop().ok()?;
        self.packet.resize(len, 0);
        self.bytes.pop_entire_slice(&mut self.packet).expect("bytes go in before their label");
        Some((label, &self.packet))
    }

    pub fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }

    /// Whether the producer is gone, and all that it added has been taken.
    pub fn has_ended(&self) -> bool {
        self.labels.is_abandoned() && self.labels.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_bounded_by_packets_and_by_bytes() {
        let (mut producer, mut consumer) = new(2 * SMALL_PACKET);
        producer.push('a', [&b"123"[..], b"456", b"7"], 5);
        assert!(producer.has_room(1, 251));
        assert!(!producer.has_room(2, 0));
        assert!(!producer.has_room(1, 252));
        drop(producer);
        assert!(!consumer.has_ended());
        assert_eq!(consumer.pop(), Some(('a', &b"12345"[..])));
        assert!(consumer.has_ended());
    }

    #[test]
    fn packets_that_wrap_around_come_out_whole() {
        let (mut producer, mut consumer) = new(256);
        for round in 0..50 {
            let packet: Vec<u8> = (round..round + 99).collect();
            producer.push(round, [&packet[..]], usize::MAX);
            assert_eq!(consumer.pop(), Some((round, &packet[..])));
        }
    }
}
