//! Random programs against each driver's profile, with single and with multi-buffer packets.
//!
//! When a driver takes a frame cannot be foretold, so this holds the programs to what is always true:
//! no two packets share a frame, none changes or goes missing, and in the end nothing is stuck.

use std::collections::{BTreeSet, VecDeque};

use fastrand::Rng;
use xskit::testing::{MemoryKernel, Profile};
use xskit::{Batch, Duplex, ErrorKind, Frame, Framing, Socket, SocketOptions, Umem, UmemBuilder};

const PROGRAMS: u64 = 12;
const STEPS: usize = 500;
/// Shorter ones may be padded.
const SHORTEST: usize = 60;

type Bytes = Vec<u8>;

struct Member<F: Framing> {
    socket: Socket<Duplex, F>,
    unread: VecDeque<Bytes>,
    unsent: VecDeque<Bytes>,
}

struct Program<F: Framing> {
    random: Rng,
    kernel: MemoryKernel,
    umem: Umem<F>,
    options: SocketOptions,
    members: Vec<Member<F>>,
    batches: [(Batch<F>, VecDeque<Bytes>); 3],
    frames: Vec<(Frame<F>, Bytes)>,
    longest: usize,
    /// Other traffic can fill igc's ring, and nothing then keeps it from losing a packet.
    may_redirect: bool,
    /// How many packets reached the wire, and how many of those spanned frames.
    sent: [usize; 2],
}

impl<F: Framing> Program<F> {
    fn packet(&mut self) -> Bytes {
        let longest = if self.random.bool() { 2 * SHORTEST } else { self.longest };
        let (len, seed) = (self.random.usize(SHORTEST..=longest), self.random.u64(..));
        seed.to_le_bytes().into_iter().chain([seed as u8]).cycle().take(len).collect()
    }

    fn transmit(&mut self, max: usize) {
        self.kernel.transmit(max, |packet| {
            let is_next =
                |member: &&mut Member<F>| member.unsent.front().is_some_and(|it| it == packet);
            let sender = self.members.iter_mut().find(is_next).expect("a packet that was sent");
            sender.unsent.pop_front();
            self.sent[0] += 1;
            self.sent[1] += usize::from(packet.len() > self.umem.max_packet_len());
        });
    }

    fn step(&mut self) {
        let (at, slot) =
            (self.random.usize(..self.members.len()), self.random.usize(..self.batches.len()));
        let (count, packet) = (1 << self.random.usize(..8), self.packet());
        let (member, (batch, packets)) = (&mut self.members[at], &mut self.batches[slot]);
        match self.random.usize(..20) {
            0..3 => {
                for _ in 0..count {
                    let packet = self.packet();
                    if self.kernel.deliver_to(&self.members[at].socket, &packet) {
                        self.members[at].unread.push_back(packet);
                    }
                }
            }
            3 => _ = self.kernel.pass(count),
            4..6 => self.transmit(count),
            6..8 => _ = self.kernel.complete(self.random.usize(..3)),
            8 if self.may_redirect && self.random.bool() => _ = self.kernel.redirect(count / 8),
            8 => self.kernel.set_carrier(self.random.usize(..4) > 0),
            9..12 if batch.is_empty() => {
                let count = member.socket.try_recv(batch).unwrap();
                packets.extend(member.unread.drain(..count));
            }
            9..14 => match member.socket.try_send(batch) {
                Ok(count) => member.unsent.extend(packets.drain(..count)),
                Err(error) => panic!("{error}"),
            },
            14 => {
                member.socket.recycle(batch).unwrap();
                packets.clear();
            }
            15 => {
                let added = member.socket.try_alloc(batch, count, packet.len()).unwrap();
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
            17 if self.random.bool() => self.frames.extend(batch.pop().zip(packets.pop_back())),
            17 => self.frames.extend(batch.drain().zip(packets.drain(..)).take(2)),
            18 => match self.frames.pop() {
                Some((mut frame, mut bytes)) if self.random.bool() => {
                    frame
                        .pieces_mut()
                        .for_each(|mut piece| piece.iter_mut().for_each(|it| *it ^= 1));
                    bytes.iter_mut().for_each(|it| *it ^= 1);
                    match batch.push_frame(frame) {
                        Ok(()) => packets.push_back(bytes),
                        Err(refused) => self.frames.push((refused.into_inner(), bytes)),
                    }
                }
                dropped => drop(dropped),
            },
            _ if at > 0 && member.unsent.is_empty() => drop(self.members.remove(at)),
            _ if self.members.len() < 3 && self.random.usize(..4) == 0 => {
                let socket = self.members[at].socket.join(&self.options).unwrap();
                self.members.push(Member {
                    socket,
                    unread: VecDeque::new(),
                    unsent: VecDeque::new(),
                });
            }
            _ => _ = self.members[at].socket.try_flush().unwrap(),
        }
    }

    fn check(&self) {
        let mut frames = BTreeSet::new();
        let mut visit = |pieces: Vec<&[u8]>, expected: &Bytes| {
            assert!(pieces.concat() == *expected, "a packet has changed");
            assert!(
                pieces.iter().all(|piece| frames.insert(piece.as_ptr())),
                "a frame has two owners"
            );
        };
        for (batch, packets) in &self.batches {
            assert_eq!(batch.len(), packets.len());
            batch.packets().zip(packets).for_each(|(pieces, bytes)| visit(pieces.collect(), bytes));
        }
        self.frames.iter().for_each(|(frame, bytes)| visit(frame.pieces().collect(), bytes));
        let census = self.umem.census();
        assert!(census.user >= frames.len() && census.lost == 0, "{census:?}");
    }

    /// All that is on its way must arrive, and each frame must then come back once.
    fn finish(mut self) -> [usize; 2] {
        self.kernel.set_carrier(true);
        self.frames.clear();
        self.batches = [(); 3].map(|()| (self.umem.batch(64), VecDeque::new()));
        let is_done = (0..2000).any(|_| {
            let mut is_done = true;
            for member in &mut self.members {
                let batch = &mut self.batches[0].0;
                is_done &= member.socket.try_recv(batch).unwrap() == 0;
                let read = batch.packets().map(|pieces| pieces.collect::<Vec<_>>().concat());
                assert!(read.eq(member.unread.drain(..batch.len())));
                batch.clear();
                is_done &= member.socket.try_flush().unwrap() && member.unsent.is_empty();
            }
            self.transmit(usize::MAX);
            while self.kernel.complete(0) {}
            is_done
        });
        assert!(
            is_done && self.members.iter().all(|member| member.unread.is_empty()),
            "it is stuck"
        );
        for member in &mut self.members {
            member.socket.try_recv(&mut self.batches[0].0).unwrap();
        }
        assert!(self.kernel.deliver(&[0; SHORTEST]), "it receives no more");
        assert!(self.kernel.faults().is_empty(), "{:?}", self.kernel.faults());

        drop((self.members, self.batches, self.kernel));
        assert_eq!(self.umem.census().pool, self.umem.frames());
        let mut all = self.umem.batch(usize::MAX);
        all.alloc_unzeroed(usize::MAX, 1).unwrap();
        let frames: BTreeSet<_> = all.packets().flatten().map(<[u8]>::as_ptr).collect();
        assert_eq!(frames.len(), self.umem.frames());
        self.sent
    }
}

/// Says how many packets reached the wire, and how many of those spanned frames.
fn run<F: Framing>(
    profile: Option<&Profile>,
    longest: usize,
    build: fn(&UmemBuilder) -> xskit::Result<Umem<F>>,
) -> [usize; 2] {
    let each = (0..PROGRAMS).map(|seed| {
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
        let mut program = Program {
            batches: [4, 16, 200].map(|capacity| (umem.batch(capacity), VecDeque::new())),
            members: vec![Member { socket, unread: VecDeque::new(), unsent: VecDeque::new() }],
            may_redirect: profile.is_some_and(|profile| profile.to_string() != "igc"),
            frames: Vec::new(),
            sent: [0; 2],
            random,
            kernel,
            umem,
            options,
            longest,
        };
        for _ in 0..STEPS {
            program.step();
            program.check();
        }
        program.finish()
    });
    each.fold([0; 2], |[all, spanning], one| [all + one[0], spanning + one[1]])
}

#[test]
fn no_driver_stalls_or_gives_a_frame_two_owners() {
    for profile in Profile::ALL.iter().map(Some).chain([None]) {
        let [sent, _] = run(profile, 1514, UmemBuilder::build);
        assert!(sent > 1000, "the programs sent only {sent} packets");
    }
}

/// Only these two have multi-buffer in zero-copy mode. The others get copy mode, like `None`.
#[test]
fn nor_with_packets_that_span_frames() {
    let profiles = ["ice", "i40e"].map(|name| name.parse::<Profile>().unwrap());
    for profile in profiles.iter().map(Some).chain([None]) {
        let [_, spanning] = run(profile, 9000, UmemBuilder::build_multi_buffer);
        assert!(spanning > 100, "the programs sent only {spanning} such packets");
    }
}
