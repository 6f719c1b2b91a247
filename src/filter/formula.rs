//! Arithmetic on a packet's bytes and length, as operations on a short stack of 32-bit numbers.

use super::bits::Layer;

/// `STACK_DEPTH` of bpf/parse.h.
pub(super) const MAX_DEPTH: usize = 4;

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

/// One that reads past the packet's end, or divides by 0, makes its formula false.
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

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) struct Formula(Vec<Operation>);

impl Operator {
    /// As libpcap calculates. The result of a comparison is 0 or 1.
    fn apply(self, left: u32, right: u32) -> Option<u32> {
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

    /// What lies this formula's value of bytes behind `at`.
    pub(super) fn read_further(mut self, layer: Layer, at: u16, bytes: u8) -> Self {
        match self.constant().and_then(|further| at.checked_add(further.try_into().ok()?)) {
            Some(at) => Self::read(layer, at, bytes),
            None => {
                self.0.push(Operation::ReadFurther(Read { layer, at, bytes }));
                self
            }
        }
    }

    /// A constant on the right must not divide by 0, or shift by over 31: the verifier refuses both.
    pub(super) fn then(mut self, operator: Operator, right: impl Into<Self>) -> Self {
        let right = right.into();
        let constants = self.constant().zip(right.constant());
        if let Some(result) = constants.and_then(|(left, right)| operator.apply(left, right)) {
            return result.into();
        }
        match right.constant() {
            Some(number) => self.0.push(Operation::With(operator, number)),
            None => self.0.extend(right.0.into_iter().chain([Operation::Combine(operator)])),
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
        self.0.iter().any(|operation| {
            matches!(operation, Operation::Read(it) | Operation::ReadFurther(it) if it.layer == layer)
        })
    }

    /// The most numbers that it has on the stack.
    pub(super) fn depth(&self) -> usize {
        let depths = self.0.iter().scan(0_usize, |depth, operation| {
            *depth = depth.saturating_add_signed(operation.growth());
            Some(*depth)
        });
        depths.max().unwrap_or(0)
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
        let read = |kind, it: Read| [kind, it.layer as u32, it.at.into(), it.bytes.into()];
        match self {
            Self::Number(number) => [0, 0, number, 0],
            Self::Length => [1, 0, 0, 0],
            Self::Read(it) => read(2, it),
            Self::ReadFurther(it) => read(3, it),
            Self::With(operator, number) => [4, operator as u32, number, 0],
            Self::Combine(operator) => [5, operator as u32, 0, 0],
        }
    }
}
