//! Naming a number in a packet, and arithmetic on such numbers and on the packet's length.

/// `STACK_DEPTH` of bpf/parse.h.
pub(super) const MAX_DEPTH: usize = 4;

/// Where the offset of [`Bits`] counts from.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Layer {
    /// The start of the packet.
    Ethernet,
    /// What follows any VLAN tags, such as the IP header.
    Network,
    /// What IPv4 or IPv6 carries, behind any options or extension headers. UDP's payload is at 8. A
    /// fragment has no such layer.
    Transport,
}

/// An unsigned number in a packet, in network order, for [`Match::equals`](super::Match::equals) and
/// [`within`](super::Match::within).
///
/// ```
/// use xskit::filter::{Bits, Layer};
/// use xskit::Match;
///
/// let response_bit = Bits::u16(Layer::Transport, 10).masked(0x8000);
/// let dns_query = Match::udp().and(Match::destination_ports([53])).and(Match::equals(response_bit, 0));
/// ```
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[must_use]
pub struct Bits {
    pub(super) layer: Layer,
    pub(super) offset: u16,
    pub(super) bytes: u8,
    pub(super) mask: u32,
}

impl Bits {
    /// The byte at `offset`.
    pub const fn u8(layer: Layer, offset: u16) -> Self {
        Self { layer, offset, bytes: 1, mask: u32::MAX }
    }

    /// The two bytes from `offset` on.
    pub const fn u16(layer: Layer, offset: u16) -> Self {
        Self { bytes: 2, ..Self::u8(layer, offset) }
    }

    /// The four bytes from `offset` on.
    pub const fn u32(layer: Layer, offset: u16) -> Self {
        Self { bytes: 4, ..Self::u8(layer, offset) }
    }

    /// The same number with only the bits of `mask`, which stay in their places.
    pub const fn masked(self, mask: u32) -> Self {
        Self { mask: self.mask & mask, ..self }
    }
}

/// In the order of the first `enum` in bpf/formula.h. Those from `Equal` on end a formula.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    Equal,
    Unequal,
    Below,
    AtMost,
    Above,
    AtLeast,
}

/// A number in network order, of 1, 2 or 4 bytes.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct Read {
    pub(super) layer: Layer,
    pub(super) at: u16,
    pub(super) bytes: u8,
}

/// One step of a [`Formula`]. An operation that reads past the packet's end, or divides by 0, makes its formula false.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Operation {
    // These three push a number.
    Number(u32),
    Length,
    Read(Read),
    /// Replaces the top with what lies that many bytes further on.
    ReadFurther(Read),
    /// Applies an operator to the top and a constant.
    With(Operator, u32),
    /// Applies an operator to the two at the top.
    Combine(Operator),
}

/// A calculation, as operations on a short stack of 32-bit numbers.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) struct Formula(Vec<Operation>);

impl Operator {
    /// As libpcap calculates. The result of a comparison is 0 or 1.
    fn calculate(self, left: u32, right: u32) -> Option<u32> {
        Some(match self {
            Self::Add => left.wrapping_add(right),
            Self::Subtract => left.wrapping_sub(right),
            Self::Multiply => left.wrapping_mul(right),
            Self::Divide => left.checked_div(right)?,
            Self::Remainder => left.checked_rem(right)?,
            Self::And => left & right,
            Self::Or => left | right,
            Self::Xor => left ^ right,
            Self::ShiftLeft => left.unbounded_shl(right),
            Self::ShiftRight => left.unbounded_shr(right),
            Self::Equal => (left == right).into(),
            Self::Unequal => (left != right).into(),
            Self::Below => (left < right).into(),
            Self::AtMost => (left <= right).into(),
            Self::Above => (left > right).into(),
            Self::AtLeast => (left >= right).into(),
        })
    }
}

impl From<u32> for Formula {
    fn from(number: u32) -> Self {
        Self(vec![Operation::Number(number)])
    }
}

impl Formula {
    pub(super) fn length() -> Self {
        Self(vec![Operation::Length])
    }

    pub(super) fn read(layer: Layer, at: u16, bytes: u8) -> Self {
        Self(vec![Operation::Read(Read { layer, at, bytes })])
    }

    /// Reads at `at` plus this formula's value.
    pub(super) fn read_further(mut self, layer: Layer, at: u16, bytes: u8) -> Self {
        if let Some(further) = self.constant()
            && let Ok(further) = u16::try_from(further)
            && let Some(at) = at.checked_add(further)
        {
            return Self::read(layer, at, bytes);
        }
        self.0.push(Operation::ReadFurther(Read { layer, at, bytes }));
        self
    }

    /// Applies `operator` to this formula and `right`. A constant on the right must not divide by 0, or
    /// shift by over 31: the verifier refuses both.
    pub(super) fn apply(mut self, operator: Operator, right: impl Into<Self>) -> Self {
        let right = right.into();
        if let Some(left) = self.constant()
            && let Some(right) = right.constant()
            && let Some(result) = operator.calculate(left, right)
        {
            return result.into();
        }
        if let Some(number) = right.constant() {
            self.0.push(Operation::With(operator, number));
        } else {
            self.0.extend(right.0);
            self.0.push(Operation::Combine(operator));
        }
        self
    }

    pub(super) fn constant(&self) -> Option<u32> {
        match self.0[..] {
            [Operation::Number(number)] => Some(number),
            _ => None,
        }
    }

    pub(super) fn operations(&self) -> &[Operation] {
        &self.0
    }

    pub(super) fn reads(&self, layer: Layer) -> bool {
        self.0.iter().any(|operation| match operation {
            Operation::Read(read) | Operation::ReadFurther(read) => read.layer == layer,
            _ => false,
        })
    }

    /// The most numbers that it has on the stack.
    pub(super) fn depth(&self) -> usize {
        let mut depth = 0_usize;
        let mut deepest = 0;
        for operation in &self.0 {
            depth = depth.saturating_add_signed(operation.growth());
            deepest = deepest.max(depth);
        }
        deepest
    }
}

impl Operation {
    /// How the count of numbers on the stack changes.
    pub(super) fn growth(self) -> isize {
        match self {
            Self::Number(_) | Self::Length | Self::Read(_) => 1,
            Self::ReadFurther(_) | Self::With(..) => 0,
            Self::Combine(_) => -1,
        }
    }

    /// The words of a `struct operation` of bpf/formula.h.
    pub(super) fn words(self) -> [u32; 4] {
        let of_read =
            |kind, read: Read| [kind, read.layer as u32, read.at.into(), read.bytes.into()];
        match self {
            Self::Number(number) => [0, 0, number, 0],
            Self::Length => [1, 0, 0, 0],
            Self::Read(read) => of_read(2, read),
            Self::ReadFurther(read) => of_read(3, read),
            Self::With(operator, number) => [4, operator as u32, number, 0],
            Self::Combine(operator) => [5, operator as u32, 0, 0],
        }
    }
}
