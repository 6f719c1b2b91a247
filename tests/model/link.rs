//! One socket's four rings, the kernel behind them, and what the model expects to be in each.

use std::collections::VecDeque;

use xskit::queue::SocketInfo;
use xskit::socket::{RecvOnly, SendOnly};
use xskit::testing::MemoryKernel;
use xskit::{CompQueue, ErrorKind, FillQueue, RxQueue, Socket, SocketOptions, TxQueue};

use crate::ledger::Ledger;
use crate::packet::{Expected, Tags};
use crate::program::{Api, KernelOp, Rings};
use crate::world::{Event, Events};

/// Something that keeps a link open.
pub enum Part {
    Fill(FillQueue),
    Comp(CompQueue),
    Rx(RxQueue),
    Tx(TxQueue),
    Duplex(Socket),
    Receiver(Socket<RecvOnly>),
    Sender(Socket<SendOnly>),
}

impl Part {
    fn info(&self) -> &SocketInfo {
        match self {
            Self::Fill(queue) => queue.info(),
            Self::Comp(queue) => queue.info(),
            Self::Rx(queue) => queue.info(),
            Self::Tx(queue) => queue.info(),
            Self::Duplex(socket) => socket.info(),
            Self::Receiver(socket) => socket.info(),
            Self::Sender(socket) => socket.info(),
        }
    }
}

/// The frames that a link had when it closed.
#[derive(Default)]
pub struct Lost {
    pub count: usize,
    /// Those on the sending side.
    pub sent: Vec<usize>,
    /// Those that the library cannot name: with one packet in flight, all on the sending side.
    pub unnamed: Vec<usize>,
}

pub struct Link {
    pub rings: Rings,
    pub parts: Vec<Part>,
    /// It outlives the parts, as a driver may go on using the frames of a closed socket.
    kernel: MemoryKernel,
    /// The API does not show which frames these are until they are received.
    pub fill: usize,
    pub rx: VecDeque<Vec<u8>>,
    pub tx: VecDeque<Expected>,
    pub in_flight: VecDeque<usize>,
    pub comp: VecDeque<usize>,
    /// How many packets were ever sent.
    pub sent: usize,
    /// Slots that stay occupied, though a close has freed their frames.
    rx_freed: usize,
    comp_freed: usize,
    pub lost: Lost,
}

impl Link {
    /// Fails just if `pool` frames are too few.
    pub fn open(ledger: &Ledger, rings: Rings, pool: usize) -> Option<Self> {
        let options = SocketOptions::new()
            .fill_ring(rings.fill as u32)
            .rx_ring(rings.rx as u32)
            .tx_ring(rings.tx as u32)
            .comp_ring(rings.comp as u32)
            .fill_frames(rings.fill_frames as u32);
        let opened = MemoryKernel::starting_at(rings.first_index, &ledger.umem, &options);
        if pool < rings.fill_frames {
            assert_eq!(opened.unwrap_err().kind(), ErrorKind::OutOfFrames);
            return None;
        }
        let (kernel, (fill, comp, rx, tx)) = opened.unwrap();
        let parts = match rings.api {
            Api::Queues => vec![Part::Fill(fill), Part::Comp(comp), Part::Rx(rx), Part::Tx(tx)],
            Api::Socket => vec![Part::Duplex(Socket::new((fill, comp, rx, tx)).unwrap())],
            Api::Halves => {
                let (receiver, sender) = Socket::new((fill, comp, rx, tx)).unwrap().split();
                vec![Part::Receiver(receiver), Part::Sender(sender)]
            }
            Api::OneWaySockets => vec![
                Part::Receiver(Socket::receiver((fill, rx)).unwrap()),
                Part::Sender(Socket::sender((comp, tx)).unwrap()),
            ],
        };

        Some(Self {
            rings,
            parts,
            kernel,
            fill: rings.fill_frames,
            rx: VecDeque::new(),
            tx: VecDeque::new(),
            in_flight: VecDeque::new(),
            comp: VecDeque::new(),
            sent: 0,
            rx_freed: 0,
            comp_freed: 0,
            lost: Lost::default(),
        })
    }

    pub fn is_open(&self) -> bool {
        !self.parts.is_empty()
    }

    pub fn frames_with_kernel(&self) -> usize {
        self.fill + self.rx.len() + self.tx.len() + self.in_flight.len() + self.comp.len()
    }

    /// The frames on the sending side, which the model knows by number.
    pub fn known_frames(&self) -> impl Iterator<Item = usize> {
        let waiting = self.tx.iter().map(|packet| packet.frame);
        waiting.chain(self.in_flight.iter().chain(&self.comp).copied())
    }

    /// Closing the receiving part frees the unread packets. Closing the last frees those that came
    /// since, and the completions; the rest are lost while the kernel lives.
    pub fn close(&mut self, part: usize, events: &mut Events) {
        if !self.is_open() {
            return;
        }
        let part = self.parts.remove(part % self.parts.len());
        let was_receiving = matches!(part, Part::Rx(_) | Part::Duplex(_) | Part::Receiver(_));
        drop(part);
        if !self.is_open() && !self.rx.is_empty() {
            events.insert(if was_receiving {
                Event::ClosedWithUnread
            } else {
                Event::ArrivedWhileClosing
            });
        }
        if was_receiving || !self.is_open() {
            self.rx_freed += self.rx.drain(..).len();
        }
        if !self.is_open() {
            self.comp_freed = self.comp.drain(..).len();
            let sent: Vec<_> = self.known_frames().collect();
            let unnamed = if self.in_flight.is_empty() { Vec::new() } else { sent.clone() };
            self.lost = Lost { count: self.frames_with_kernel(), sent, unnamed };
        }
    }

    /// When a `Socket` refills and reaps is its own choice, so the model reads that off the rings.
    /// The pool's count must then agree.
    pub fn follow_socket(&mut self) {
        let occupancy = self.parts[0].info().occupancy();
        assert!(occupancy.fill >= self.fill && occupancy.comp <= self.comp.len());
        self.fill = occupancy.fill;
        self.comp.drain(..self.comp.len() - occupancy.comp);
        assert!(self.fill + self.rx.len() <= self.rings.fill_frames, "the socket overfills");
    }

    pub fn check(&self) {
        let Some(part) = self.parts.first() else { return };
        let found = part.info().occupancy();
        assert_eq!(
            (found.fill, found.rx, found.tx, found.comp),
            (self.fill, self.rx.len() + self.rx_freed, self.tx.len(), self.comp.len())
        );
        assert_eq!(self.kernel.in_flight(), self.in_flight.len());
    }

    pub fn run_kernel(
        &mut self,
        op: KernelOp,
        ledger: &Ledger,
        tags: &mut Tags,
        events: &mut Events,
    ) {
        let comp_room = self.rings.comp - self.comp.len() - self.comp_freed;
        match op {
            KernelOp::Deliver { count, len } => {
                for _ in 0..count {
                    let bytes = tags.fresh(len);
                    let fits = ledger.fits(len)
                        && self.fill > 0
                        && self.rx.len() + self.rx_freed < self.rings.rx;
                    assert_eq!(self.kernel.deliver(&bytes), fits);
                    if fits {
                        self.fill -= 1;
                        self.rx.push_back(bytes);
                        if !self.is_open() {
                            events.insert(Event::ArrivedAfterClosing);
                        }
                    }
                }
            }
            KernelOp::Transmit { max } => {
                let expected = max.min(self.tx.len());
                let count = self.kernel.transmit(max, |view| {
                    let packet = self.tx.pop_front().expect("a packet that nobody sent");
                    ledger.verify(view, &packet);
                    self.in_flight.push_back(packet.frame);
                    if packet.offset % 2 == 1 {
                        events.insert(Event::SentFromOddAddress);
                    }
                });
                assert_eq!(count, expected);
            }
            KernelOp::Complete { index } => {
                let index = index % self.in_flight.len().max(1);
                let possible = comp_room > 0 && !self.in_flight.is_empty();
                assert_eq!(self.kernel.complete(index), possible);
                if possible {
                    let frame = self.in_flight.remove(index).unwrap();
                    self.comp.push_back(frame);
                    if index > 0 {
                        events.insert(Event::CompletedOutOfOrder);
                    }
                }
            }
            KernelOp::CompleteAll => {
                let count = comp_room.min(self.in_flight.len() + self.tx.len());
                assert_eq!(self.kernel.complete_all(), count);
                for _ in 0..count {
                    let next = self.in_flight.pop_front();
                    let frame = next.unwrap_or_else(|| self.tx.pop_front().unwrap().frame);
                    self.comp.push_back(frame);
                }
            }
        }
    }
}
