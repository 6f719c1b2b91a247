//! Random programs against each driver's profile, with single and with multi-buffer packets.
//!
//! When a driver takes a frame cannot be foretold, so this holds the programs to what is always true:
//! no two packets share a frame, none changes or goes missing, and in the end nothing is stuck.

use std::collections::{BTreeSet, VecDeque};

use fastrand::Rng;
use xskit::socket::Duplex;
use xskit::testing::{MemoryKernel, Profile};
use xskit::umem::{Framing, UmemBuilder};
use xskit::{Batch, ErrorKind, Frame, Socket, SocketOptions, Umem};

const PROGRAMS: u64 = 12;
const STEPS: usize = 500;
/// Shorter ones may be padded.
const SHORTEST: usize = 60;

type Bytes = Vec<u8>;

struct ModelledSocket<F: Framing> {
    socket: Socket<Duplex, F>,
    /// Delivered to it, and not yet received.
    unread: VecDeque<Bytes>,
    /// Given to it, and not yet on the wire.
    unsent: VecDeque<Bytes>,
}

impl<F: Framing> ModelledSocket<F> {
    fn new(socket: Socket<Duplex, F>) -> Self {
        Self { socket, unread: VecDeque::new(), unsent: VecDeque::new() }
    }
}

/// How many packets reached the wire.
#[derive(Default)]
struct Sent {
    all: usize,
    spanning_frames: usize,
}

fn flip_lowest_bits(bytes: &mut [u8]) {
    for byte in bytes {
        *byte ^= 1;
    }
}

/// One random program in progress. Beside each batch and frame are the bytes that it should have.
struct Run<F: Framing> {
    random: Rng,
    kernel: MemoryKernel,
    umem: Umem<F>,
    options: SocketOptions,
    sockets: Vec<ModelledSocket<F>>,
    batches: [(Batch<F>, VecDeque<Bytes>); 3],
    frames: Vec<(Frame<F>, Bytes)>,
    longest: usize,
    /// Other traffic can fill igc's ring, and nothing then keeps it from losing a packet.
    may_redirect: bool,
    sent: Sent,
}

impl<F: Framing> Run<F> {
    fn packet(&mut self) -> Bytes {
        let longest = if self.random.bool() { 2 * SHORTEST } else { self.longest };
        let len = self.random.usize(SHORTEST..=longest);
        let seed = self.random.u64(..);
        // The pattern has nine bytes, so that pieces which change places show.
        seed.to_le_bytes().into_iter().chain([seed as u8]).cycle().take(len).collect()
    }

    fn transmit(&mut self, max: usize) {
        self.kernel.transmit(max, |packet| {
            let is_next = |modelled: &&mut ModelledSocket<F>| {
                modelled.unsent.front().is_some_and(|next| next == packet)
            };
            let sender = self.sockets.iter_mut().find(is_next).expect("a packet that was sent");
            sender.unsent.pop_front();
            self.sent.all += 1;
            if packet.len() > self.umem.max_packet_len() {
                self.sent.spanning_frames += 1;
            }
        });
    }

    fn step(&mut self) {
        let at = self.random.usize(..self.sockets.len());
        let slot = self.random.usize(..self.batches.len());
        let count = 1 << self.random.usize(..8);
        let packet = self.packet();
        let modelled = &mut self.sockets[at];
        let (batch, packets) = &mut self.batches[slot];
        match self.random.usize(..20) {
            0..3 => {
                for _ in 0..count {
                    let packet = self.packet();
                    if self.kernel.deliver_to(&self.sockets[at].socket, &packet) {
                        self.sockets[at].unread.push_back(packet);
                    }
                }
            }
            3 => _ = self.kernel.pass(count),
            4..6 => self.transmit(count),
            6..8 => _ = self.kernel.complete(self.random.usize(..3)),
            8 if self.may_redirect && self.random.bool() => _ = self.kernel.redirect(count / 8),
            8 => self.kernel.set_carrier(self.random.usize(..4) > 0),
            9..12 if batch.is_empty() => {
                let count = modelled.socket.try_recv(batch).unwrap();
                packets.extend(modelled.unread.drain(..count));
            }
            9..14 => {
                let count = modelled.socket.try_send(batch).unwrap();
                modelled.unsent.extend(packets.drain(..count));
            }
            14 => {
                modelled.socket.recycle(batch).unwrap();
                packets.clear();
            }
            15 => {
                let added = modelled.socket.try_alloc(batch, count, packet.len()).unwrap();
                for pieces in batch.packets_mut().skip(packets.len()) {
                    let mut bytes = self.random.u64(..).to_le_bytes().into_iter().cycle();
                    let mut whole = Vec::new();
                    for mut piece in pieces {
                        assert!(piece.iter().all(|&byte| byte == 0));
                        piece.fill_with(|| bytes.next().unwrap());
                        whole.extend_from_slice(&piece);
                    }
                    assert_eq!(whole.len(), packet.len());
                    packets.push_back(whole);
                }
                assert!(added <= count && packets.len() == batch.len());
            }
            16 => match batch.push(&packet).map_err(|error| error.kind()) {
                Ok(()) => packets.push_back(packet),
                Err(kind) => assert!(matches!(kind, ErrorKind::BatchFull | ErrorKind::OutOfFrames)),
            },
            17 if self.random.bool() => {
                if let Some(frame) = batch.pop() {
                    self.frames.push((frame, packets.pop_back().unwrap()));
                }
            }
            17 => self.frames.extend(batch.drain().zip(packets.drain(..)).take(2)),
            18 => match self.frames.pop() {
                Some((mut frame, mut bytes)) if self.random.bool() => {
                    for mut piece in frame.pieces_mut() {
                        flip_lowest_bits(&mut piece);
                    }
                    flip_lowest_bits(&mut bytes);
                    match batch.push_frame(frame) {
                        Ok(()) => packets.push_back(bytes),
                        Err(refused) => self.frames.push((refused.into_inner(), bytes)),
                    }
                }
                dropped => drop(dropped),
            },
            _ if at > 0 && modelled.unsent.is_empty() => drop(self.sockets.remove(at)),
            _ if self.sockets.len() < 3 && self.random.usize(..4) == 0 => {
                let socket = self.sockets[at].socket.join(&self.options).unwrap();
                self.sockets.push(ModelledSocket::new(socket));
            }
            _ => _ = self.sockets[at].socket.try_flush().unwrap(),
        }
    }

    fn check(&self) {
        let mut frames = BTreeSet::new();
        let mut visit = |pieces: Vec<&[u8]>, expected: &Bytes| {
            assert!(pieces.concat() == *expected, "a packet has changed");
            for piece in pieces {
                assert!(frames.insert(piece.as_ptr()), "a frame has two owners");
            }
        };
        for (batch, packets) in &self.batches {
            assert_eq!(batch.len(), packets.len());
            for (pieces, bytes) in batch.packets().zip(packets) {
                visit(pieces.collect(), bytes);
            }
        }
        for (frame, bytes) in &self.frames {
            visit(frame.pieces().collect(), bytes);
        }
        let census = self.umem.census();
        assert!(census.user >= frames.len() && census.lost == 0, "{census:?}");
    }

    /// Has each socket receive and flush once, and the kernel send. True if nothing was left to do.
    fn settle(&mut self) -> bool {
        let mut is_settled = true;
        let (batch, _) = &mut self.batches[0];
        for modelled in &mut self.sockets {
            let received = modelled.socket.try_recv(batch).unwrap();
            let read = batch.packets().map(|pieces| pieces.collect::<Vec<_>>().concat());
            assert!(read.eq(modelled.unread.drain(..batch.len())));
            batch.clear();
            let is_flushed = modelled.socket.try_flush().unwrap();
            if received > 0 || !is_flushed || !modelled.unsent.is_empty() {
                is_settled = false;
            }
        }
        self.transmit(usize::MAX);
        while self.kernel.complete(0) {}
        is_settled
    }

    /// All that is on its way must arrive, and each frame must then come back once.
    fn finish(mut self) -> Sent {
        self.kernel.set_carrier(true);
        self.frames.clear();
        self.batches = [(); 3].map(|()| (self.umem.batch(64), VecDeque::new()));
        let mut rounds = 0;
        while !self.settle() {
            rounds += 1;
            assert!(rounds < 2000, "it is stuck");
        }
        assert!(
            self.sockets.iter().all(|modelled| modelled.unread.is_empty()),
            "a packet never came"
        );
        for modelled in &mut self.sockets {
            modelled.socket.try_recv(&mut self.batches[0].0).unwrap();
        }
        assert!(self.kernel.deliver(&[0; SHORTEST]), "it receives no more");
        assert!(self.kernel.faults().is_empty(), "{:?}", self.kernel.faults());

        drop((self.sockets, self.batches, self.kernel));
        assert_eq!(self.umem.census().pool, self.umem.frames());
        let mut all = self.umem.batch(usize::MAX);
        all.alloc_unzeroed(usize::MAX, 1).unwrap();
        let frames: BTreeSet<_> = all.packets().flatten().map(<[u8]>::as_ptr).collect();
        assert_eq!(frames.len(), self.umem.frames());
        self.sent
    }
}

/// Runs every program against one profile, and adds up what they sent.
fn run_all<F: Framing>(
    profile: Option<&Profile>,
    longest: usize,
    build: fn(&UmemBuilder) -> xskit::Result<Umem<F>>,
) -> Sent {
    let mut total = Sent::default();
    for seed in 0..PROGRAMS {
        println!("{:?} with seed {seed}", profile.map(Profile::to_string));
        let mut random = Rng::with_seed(seed);
        let frames = [64, 300, 1800, 4096][seed as usize % 4];
        let umem = build(&Umem::builder().frames(frames).prefault(false)).unwrap();
        let options = SocketOptions::new().need_wakeup(random.usize(..4) > 0);
        let options = options.tx_ring(32 << random.u32(..6)).comp_ring(64 << random.u32(..5));
        let (kernel, queues) = match profile {
            Some(profile) => MemoryKernel::with_profile(profile, &umem, &options),
            None => MemoryKernel::new(&umem, &options),
        }
        .unwrap();
        let socket = Socket::new(queues).unwrap();
        let mut run = Run {
            batches: [4, 16, 200].map(|capacity| (umem.batch(capacity), VecDeque::new())),
            sockets: vec![ModelledSocket::new(socket)],
            may_redirect: profile.is_some_and(|profile| profile.to_string() != "igc"),
            frames: Vec::new(),
            sent: Sent::default(),
            random,
            kernel,
            umem,
            options,
            longest,
        };
        for _ in 0..STEPS {
            run.step();
            run.check();
        }
        let sent = run.finish();
        total.all += sent.all;
        total.spanning_frames += sent.spanning_frames;
    }
    total
}

#[test]
fn no_driver_stalls_or_gives_a_frame_two_owners() {
    for profile in Profile::ALL.iter().map(Some).chain([None]) {
        let sent = run_all(profile, 1514, UmemBuilder::build).all;
        assert!(sent > 1000, "the programs sent only {sent} packets");
    }
}

/// Only these two have multi-buffer in zero-copy mode. The others get copy mode, like `None`.
#[test]
fn no_driver_stalls_or_gives_a_frame_two_owners_when_packets_span_frames() {
    let profiles = ["ice", "i40e"].map(|name| name.parse::<Profile>().unwrap());
    for profile in profiles.iter().map(Some).chain([None]) {
        let spanning = run_all(profile, 9000, UmemBuilder::build_multi_buffer).spanning_frames;
        assert!(spanning > 100, "the programs sent only {spanning} such packets");
    }
}
