//! What a random program is made of.

use proptest::bool::weighted;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

pub const BATCHES: usize = 4;
pub const LINKS: usize = 3;

/// Which UMEM a batch or link is of. Most share the first, so that most calls are accepted.
pub fn umem_of(slot: usize, slots: usize) -> usize {
    if slot == slots - 1 { 1 } else { 0 }
}

#[derive(Clone, Debug)]
pub struct Program {
    pub shapes: [Shape; 2],
    pub capacities: [usize; BATCHES],
    pub links: [Rings; LINKS],
    /// Each operation, and whether it runs on a thread of its own.
    pub steps: Vec<(Op, bool)>,
}

/// The settings of a UMEM.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub frames: usize,
    pub frame_size: usize,
    pub stride: usize,
    pub headroom: usize,
}

/// The settings of a link: the slots of each ring, and where their indices start.
#[derive(Clone, Copy, Debug)]
pub struct Rings {
    pub fill: usize,
    pub rx: usize,
    pub tx: usize,
    pub comp: usize,
    pub fill_frames: usize,
    pub first_index: u32,
    pub api: Api,
}

/// What a link's rings are worked through.
#[derive(Clone, Copy, Debug)]
pub enum Api {
    Queues,
    Socket,
    Halves,
    OneWaySockets,
}

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Batch(usize, BatchOp),
    /// A link and a batch.
    Queue(usize, usize, QueueOp),
    Kernel(usize, KernelOp),
    /// An index among the held frames.
    Held(usize, HeldOp),
    /// Drops one of a link's queues or sockets.
    Close(usize, usize),
    /// Replaces a link that is closed.
    Reopen(usize, Rings),
}

/// Callbacks choose by the bits of `mask`, and panic at call number `panic_at`.
#[derive(Clone, Copy, Debug)]
pub enum BatchOp {
    Push { len: usize },
    Alloc { count: usize, len: usize, zeroed: bool },
    Edit { index: usize, edit: Edit },
    Truncate { len: usize },
    Pop,
    Drain { hold: usize, forget_rest: bool },
    Retain { mask: u64, panic_at: Option<usize> },
    MoveIf { to: usize, mask: u64, panic_at: Option<usize> },
    AppendTo { to: usize },
    Replace { capacity: usize, forget: bool },
}

#[derive(Clone, Copy, Debug)]
pub enum QueueOp {
    Recv,
    Send,
    Recycle,
    Refill { max: usize },
    Reap,
    ReapIntoFill,
    Alloc { count: usize, len: usize, zeroed: bool },
}

#[derive(Clone, Copy, Debug)]
pub enum KernelOp {
    Deliver { count: usize, len: usize },
    Transmit { max: usize },
    Complete { index: usize },
    CompleteAll,
}

#[derive(Clone, Copy, Debug)]
pub enum HeldOp {
    Drop,
    Forget,
    Edit(Edit),
    IntoBatch(usize),
    IntoBytes,
    DropBytes,
}

#[derive(Clone, Copy, Debug)]
pub enum Edit {
    GrowFront(usize),
    ShrinkFront(usize),
    Resize(usize),
    Extend(usize),
    /// Takes all the room at both ends, so that it would touch any neighbour that overlaps.
    WholeFrame,
    /// Leaves just the frame's last byte, the odd address that is nearest to the next frame.
    LastByte,
}

fn length() -> impl Strategy<Value = usize> {
    prop_oneof![8 => 1..100_usize, 2 => 100..4200_usize, 1 => select(&[0, 1, 1792, 1793, 3840][..])]
}

fn edit() -> impl Strategy<Value = Edit> {
    (0..6, length()).prop_map(|(kind, len)| match kind {
        0 => Edit::GrowFront(len),
        1 => Edit::ShrinkFront(len / 2),
        2 => Edit::Resize(len),
        3 => Edit::Extend(len),
        4 => Edit::WholeFrame,
        _ => Edit::LastByte,
    })
}

fn shape() -> impl Strategy<Value = Shape> {
    // From 128 frames on, the pool's chains are longer than one.
    let frames = prop_oneof![4..48_usize, 128..400_usize];
    let sizes = [(2048, 2048), (4096, 4096), (2048, 2112), (2048, 4096), (4096, 4160)];
    (frames, select(sizes.to_vec()), select(&[0, 0, 1, 9, 1344][..])).prop_map(
        |(frames, (frame_size, stride), headroom)| Shape { frames, frame_size, stride, headroom },
    )
}

fn rings() -> impl Strategy<Value = Rings> {
    let size = || (0..6).prop_map(|power| 1_usize << power);
    let first_index = prop_oneof![1 => Just(0), 4 => u32::MAX - 12..=u32::MAX];
    let apis =
        &[Api::Queues, Api::Queues, Api::Queues, Api::Socket, Api::Halves, Api::OneWaySockets];
    ([size(), size(), size(), size()], 1..24_usize, first_index, select(&apis[..])).prop_map(
        |([fill, rx, tx, comp], frames, first_index, api)| Rings {
            fill,
            rx,
            tx,
            comp,
            fill_frames: frames.min(fill),
            first_index,
            api,
        },
    )
}

fn batch_op() -> impl Strategy<Value = BatchOp> {
    let choice = || (any::<u64>(), proptest::option::weighted(0.4, 0..6_usize));
    prop_oneof![
        5 => length().prop_map(|len| BatchOp::Push { len }),
        3 => (0..24_usize, length(), any::<bool>())
            .prop_map(|(count, len, zeroed)| BatchOp::Alloc { count, len, zeroed }),
        6 => (0..4_usize, edit()).prop_map(|(index, edit)| BatchOp::Edit { index, edit }),
        2 => (0..8_usize).prop_map(|len| BatchOp::Truncate { len: len / 3 }),
        2 => Just(BatchOp::Pop),
        1 => (0..4_usize, weighted(0.2))
            .prop_map(|(hold, forget_rest)| BatchOp::Drain { hold, forget_rest }),
        1 => choice().prop_map(|(mask, panic_at)| BatchOp::Retain { mask, panic_at }),
        2 => (0..BATCHES, choice())
            .prop_map(|(to, (mask, panic_at))| BatchOp::MoveIf { to, mask, panic_at }),
        1 => (0..BATCHES).prop_map(|to| BatchOp::AppendTo { to }),
        1 => (1..40_usize, weighted(0.2))
            .prop_map(|(capacity, forget)| BatchOp::Replace { capacity, forget }),
    ]
}

fn queue_op() -> impl Strategy<Value = QueueOp> {
    prop_oneof![
        6 => Just(QueueOp::Recv),
        6 => Just(QueueOp::Send),
        3 => Just(QueueOp::Recycle),
        1 => (0..20_usize).prop_map(|max| QueueOp::Refill { max }),
        1 => Just(QueueOp::Reap),
        2 => Just(QueueOp::ReapIntoFill),
        2 => (0..12_usize, length(), any::<bool>())
            .prop_map(|(count, len, zeroed)| QueueOp::Alloc { count, len, zeroed }),
    ]
}

fn kernel_op() -> impl Strategy<Value = KernelOp> {
    prop_oneof![
        3 => (1..10_usize, length()).prop_map(|(count, len)| KernelOp::Deliver { count, len }),
        3 => (1..10_usize).prop_map(|max| KernelOp::Transmit { max }),
        3 => (0..8_usize).prop_map(|index| KernelOp::Complete { index }),
        1 => Just(KernelOp::CompleteAll),
    ]
}

fn held_op() -> impl Strategy<Value = HeldOp> {
    prop_oneof![
        2 => Just(HeldOp::Drop),
        1 => Just(HeldOp::Forget),
        3 => edit().prop_map(HeldOp::Edit),
        4 => (0..BATCHES).prop_map(HeldOp::IntoBatch),
        1 => Just(HeldOp::IntoBytes),
        1 => Just(HeldOp::DropBytes),
    ]
}

pub fn programs() -> impl Strategy<Value = Program> {
    let op = prop_oneof![
        30 => (0..BATCHES, batch_op()).prop_map(|(batch, op)| Op::Batch(batch, op)),
        35 => (0..LINKS, 0..BATCHES, queue_op())
            .prop_map(|(link, batch, op)| Op::Queue(link, batch, op)),
        25 => (0..LINKS, kernel_op()).prop_map(|(link, op)| Op::Kernel(link, op)),
        6 => (0..8_usize, held_op()).prop_map(|(index, op)| Op::Held(index, op)),
        2 => (0..LINKS, 0..4_usize).prop_map(|(link, part)| Op::Close(link, part)),
        3 => (0..LINKS, rings()).prop_map(|(link, rings)| Op::Reopen(link, rings)),
    ];
    let capacities = std::array::from_fn(|_| 1..40_usize);
    let links = std::array::from_fn(|_| rings());
    ([shape(), shape()], capacities, links, vec((op, weighted(0.02)), 0..400))
        .prop_map(|(shapes, capacities, links, steps)| Program { shapes, capacities, links, steps })
}
