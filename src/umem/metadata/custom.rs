//! Describing a C struct of RX metadata in Rust.

/// A Rust struct that mirrors a C struct. [`rx_metadata!`](crate::rx_metadata) implements this.
///
/// It is safe to implement: a wrong answer gives wrong numbers, and nothing worse.
pub trait Metadata: Sized + 'static {
    /// The C struct's tag, or the name of its typedef.
    const NAME: &'static str;
    /// Its size in bytes, with any padding.
    const SIZE: usize;
    /// All of its fields.
    const FIELDS: &'static [Field];

    /// Reads it from [`SIZE`](Self::SIZE) bytes. `None` if there are too few.
    fn from_ne_bytes(bytes: &[u8]) -> Option<Self>;
}

/// The name, place and type of one field of a [`Metadata`] struct.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Field {
    pub(super) name: &'static str,
    pub(super) offset: usize,
    pub(super) shape: sealed::IntegerShape,
}

impl Field {
    /// A field of type `T` that starts `offset` bytes into its struct.
    pub const fn new<T: Value>(name: &'static str, offset: usize) -> Self {
        Self { name, offset, shape: T::SHAPE }
    }
}

/// What a field can be: an integer of up to 64 bits, or an array of such. Any bytes are valid.
pub trait Value: sealed::Sealed + Copy {
    /// Reads it from the start of `bytes`. `None` if there are too few.
    fn read_ne(bytes: &[u8]) -> Option<Self>;
}

pub(super) mod sealed {
    /// `count` integers of `width` bytes.
    #[derive(Clone, Copy, Debug, Eq, PartialEq)]
    pub struct IntegerShape {
        pub width: usize,
        pub count: usize,
        pub signed: bool,
    }

    pub trait Sealed {
        #[doc(hidden)]
        const SHAPE: IntegerShape;
        /// Fills an array before its items are read.
        const ZERO: Self;
    }
}

macro_rules! integers {
    ($($int:ty),+) => {$(
        impl sealed::Sealed for $int {
            const SHAPE: sealed::IntegerShape =
                sealed::IntegerShape { width: size_of::<Self>(), count: 1, signed: Self::MIN != 0 };
            const ZERO: Self = 0;
        }

        impl Value for $int {
            #[inline]
            fn read_ne(bytes: &[u8]) -> Option<Self> {
                bytes.first_chunk().copied().map(Self::from_ne_bytes)
            }
        }
    )+};
}

integers!(u8, u16, u32, u64, i8, i16, i32, i64);

impl<T: Value, const N: usize> sealed::Sealed for [T; N] {
    const SHAPE: sealed::IntegerShape =
        sealed::IntegerShape { count: T::SHAPE.count * N, ..T::SHAPE };
    const ZERO: Self = [T::ZERO; N];
}

impl<T: Value, const N: usize> Value for [T; N] {
    #[inline]
    fn read_ne(bytes: &[u8]) -> Option<Self> {
        let mut items = [T::ZERO; N];
        for (index, item) in items.iter_mut().enumerate() {
            *item = T::read_ne(bytes.get(index * size_of::<T>()..)?)?;
        }
        Some(items)
    }
}

/// Declares a struct with C's layout and implements [`Metadata`](crate::metadata::Metadata) for it.
///
/// The string is the struct's name in the XDP program. The fields are named as in that struct, and
/// are integers or arrays of them, in the host's byte order.
///
/// ```
/// xskit::rx_metadata! {
///     #[derive(Debug)]
///     pub struct Verdict = "verdict" {
///         pub tenant: u32,
///         pub next_hop: [u8; 6],
///     }
/// }
///
/// let umem = xskit::Umem::builder().frames(64).rx_metadata::<Verdict>().build()?;
/// # Ok::<(), xskit::Error>(())
/// ```
#[macro_export]
macro_rules! rx_metadata {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident = $c_name:literal {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),+ $(,)?
        }
    ) => {
        $(#[$attribute])*
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type),+
        }

        impl $crate::metadata::Metadata for $name {
            const NAME: &'static str = $c_name;
            const SIZE: usize = ::core::mem::size_of::<Self>();
            const FIELDS: &'static [$crate::metadata::Field] = &[$(
                $crate::metadata::Field::new::<$type>(
                    ::core::stringify!($field),
                    ::core::mem::offset_of!(Self, $field),
                )
            ),+];

            #[inline]
            fn from_ne_bytes(bytes: &[u8]) -> ::core::option::Option<Self> {
                ::core::option::Option::Some(Self {$(
                    $field: <$type as $crate::metadata::Value>::read_ne(
                        bytes.get(::core::mem::offset_of!(Self, $field)..)?,
                    )?
                ),+})
            }
        }
    };
}
