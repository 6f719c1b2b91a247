//! The loops that run for every packet, in AVX2 where the CPU has it and in portable code elsewhere.
//! On aarch64 the compiler turns the portable code into NEON, except for one loop that is written out.

#![allow(unsafe_code)]

use crate::sys::abi::Desc;

/// Calls the AVX2 function of this name if the CPU can run it, and otherwise the portable one.
macro_rules! dispatch {
    ($name:ident($($argument:ident),*)) => {{
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has the feature.
            return unsafe { avx2::$name($($argument),*) };
        }
        portable::$name($($argument),*)
    }};
}

/// Copies descriptors. Here and below, the shorter slice decides how many.
#[inline]
pub(crate) fn copy_descs(to: &mut [Desc], from: &[Desc]) {
    dispatch!(copy_descs(to, from))
}

/// Writes the masked address of each descriptor.
#[inline]
pub(crate) fn bases_of_descs(bases: &mut [u64], descs: &[Desc], mask: u64) {
    dispatch!(bases_of_descs(bases, descs, mask))
}

/// Writes each masked address.
#[inline]
pub(crate) fn bases_of_addrs(bases: &mut [u64], addrs: &[u64], mask: u64) {
    dispatch!(bases_of_addrs(bases, addrs, mask))
}

/// Writes `like` for each address, with the masked address added to its own.
#[inline]
pub(crate) fn descs_of_addrs(descs: &mut [Desc], addrs: &[u64], mask: u64, like: Desc) {
    #[cfg(all(target_arch = "aarch64", target_endian = "little", target_feature = "neon"))]
    return neon::descs_of_addrs(descs, addrs, mask, like);
    #[allow(unreachable_code)]
    {
        dispatch!(descs_of_addrs(descs, addrs, mask, like))
    }
}

/// Adds up 32-bit words for the Internet checksum. The 64-bit result keeps every carry.
#[inline(always)]
pub(crate) fn sum(words: &[[u8; 4]]) -> u64 {
    // For something as short as a header, calling the AVX2 version costs more than it saves.
    if words.len() < 16 {
        return portable::sum(words);
    }
    dispatch!(sum(words))
}

/// The level that a [`prefetch`] is for.
#[derive(Clone, Copy)]
pub(crate) enum Cache {
    L1,
    L2,
}

/// Starts to fetch the cache line at `address`. It does nothing except on x86-64 and aarch64.
#[inline(always)]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(unused_variables))]
pub(crate) fn prefetch(address: *const u8, cache: Cache) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, which is a hint and never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match cache {
            Cache::L1 => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            Cache::L2 => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction is a hint, and never faults.
    unsafe {
        use std::arch::asm;
        match cache {
            Cache::L1 => asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly)),
            Cache::L2 => asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly)),
        }
    }
}

mod portable {
    use super::Desc;

    pub(super) fn copy_descs(to: &mut [Desc], from: &[Desc]) {
        let len = to.len().min(from.len());
        to[..len].copy_from_slice(&from[..len]);
    }

    pub(super) fn bases_of_descs(bases: &mut [u64], descs: &[Desc], mask: u64) {
        for (base, desc) in bases.iter_mut().zip(descs) {
            *base = desc.addr & mask;
        }
    }

    pub(super) fn bases_of_addrs(bases: &mut [u64], addrs: &[u64], mask: u64) {
        for (base, addr) in bases.iter_mut().zip(addrs) {
            *base = addr & mask;
        }
    }

    pub(super) fn descs_of_addrs(descs: &mut [Desc], addrs: &[u64], mask: u64, like: Desc) {
        for (desc, addr) in descs.iter_mut().zip(addrs) {
            *desc = Desc { addr: (addr & mask).wrapping_add(like.addr), ..like };
        }
    }

    #[inline]
    pub(super) fn sum(words: &[[u8; 4]]) -> u64 {
        words.iter().map(|&word| u64::from(u32::from_ne_bytes(word))).sum()
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{
        __m256i, _mm256_add_epi64, _mm256_and_si256, _mm256_permute4x64_epi64, _mm256_set1_epi64x,
        _mm256_unpackhi_epi64, _mm256_unpacklo_epi64,
    };
    use std::mem::transmute;

    use super::{Desc, portable};

    /// Swaps the middle two of four lanes, since unpacking works within each half.
    const INTERLEAVE: i32 = 0b11_01_10_00;

    /// Maps 16 items to a turn of the loop, four at a time, and leaves what is over to `rest`.
    #[inline(always)]
    fn in_fours<To, From: Copy>(
        to: &mut [To],
        from: &[From],
        four: impl Fn([From; 4]) -> [To; 4],
        rest: impl FnOnce(&mut [To], &[From]),
    ) {
        let len = to.len().min(from.len());
        let (to, to_rest) = to[..len].as_chunks_mut::<16>();
        let (from, from_rest) = from[..len].as_chunks::<16>();
        for (to, from) in to.iter_mut().zip(from) {
            for (to, &from) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
                *to = four(from);
            }
        }
        if !to_rest.is_empty() {
            rest(to_rest, from_rest);
        }
    }

    #[target_feature(enable = "avx2")]
    pub(super) fn copy_descs(to: &mut [Desc], from: &[Desc]) {
        // Hidden from the compiler, which would make the loop a call to `memcpy` with its longer start-up.
        let keep = _mm256_set1_epi64x(std::hint::black_box(-1));
        // SAFETY: all of these types are plain numbers with no padding.
        let four = |descs| unsafe {
            let halves = transmute::<[Desc; 4], [__m256i; 2]>(descs);
            transmute::<[__m256i; 2], [Desc; 4]>([
                _mm256_and_si256(halves[0], keep),
                _mm256_and_si256(halves[1], keep),
            ])
        };
        in_fours(to, from, four, portable::copy_descs);
    }

    #[target_feature(enable = "avx2")]
    pub(super) fn bases_of_descs(bases: &mut [u64], descs: &[Desc], mask: u64) {
        let masks = _mm256_set1_epi64x(mask.cast_signed());
        // SAFETY: all of these types are plain numbers with no padding.
        let four = |descs| unsafe {
            let [one, other] = transmute::<[Desc; 4], [__m256i; 2]>(descs);
            let addrs = _mm256_permute4x64_epi64::<INTERLEAVE>(_mm256_unpacklo_epi64(one, other));
            transmute::<__m256i, [u64; 4]>(_mm256_and_si256(addrs, masks))
        };
        in_fours(bases, descs, four, |bases, descs| portable::bases_of_descs(bases, descs, mask));
    }

    #[target_feature(enable = "avx2")]
    pub(super) fn bases_of_addrs(bases: &mut [u64], addrs: &[u64], mask: u64) {
        let four = |addrs: [u64; 4]| addrs.map(|addr| addr & mask);
        in_fours(bases, addrs, four, |bases, addrs| portable::bases_of_addrs(bases, addrs, mask));
    }

    #[target_feature(enable = "avx2")]
    pub(super) fn descs_of_addrs(descs: &mut [Desc], addrs: &[u64], mask: u64, like: Desc) {
        let second_half = u64::from(like.len) | u64::from(like.options) << 32;
        let masks = _mm256_set1_epi64x(mask.cast_signed());
        let offsets = _mm256_set1_epi64x(like.addr.cast_signed());
        let second_halves = _mm256_set1_epi64x(second_half.cast_signed());
        // SAFETY: all of these types are plain numbers with no padding.
        let four = |addrs| unsafe {
            let addrs =
                _mm256_permute4x64_epi64::<INTERLEAVE>(transmute::<[u64; 4], __m256i>(addrs));
            let addrs = _mm256_add_epi64(_mm256_and_si256(addrs, masks), offsets);
            let pairs = [
                _mm256_unpacklo_epi64(addrs, second_halves),
                _mm256_unpackhi_epi64(addrs, second_halves),
            ];
            transmute::<[__m256i; 2], [Desc; 4]>(pairs)
        };
        in_fours(descs, addrs, four, |descs, addrs| {
            portable::descs_of_addrs(descs, addrs, mask, like)
        });
    }

    #[target_feature(enable = "avx2")]
    pub(super) fn sum(words: &[[u8; 4]]) -> u64 {
        portable::sum(words)
    }
}

#[cfg(all(target_arch = "aarch64", target_endian = "little", target_feature = "neon"))]
mod neon {
    use std::arch::aarch64::{
        uint64x2x2_t, vaddq_u64, vandq_u64, vdupq_n_u64, vld1q_u64, vst2q_u64,
    };

    use super::{Desc, portable};

    pub(super) fn descs_of_addrs(descs: &mut [Desc], addrs: &[u64], mask: u64, like: Desc) {
        let len = descs.len().min(addrs.len());
        let (descs, last_desc) = descs[..len].as_chunks_mut::<2>();
        let (addrs, last_addr) = addrs[..len].as_chunks::<2>();
        let second_half = u64::from(like.len) | u64::from(like.options) << 32;
        for (descs, addrs) in descs.iter_mut().zip(addrs) {
            // SAFETY: the target has NEON. It reads two words and writes four, which is what the arrays
            // hold, and a `Desc` is plain numbers with no padding.
            unsafe {
                let bases = vandq_u64(vld1q_u64(addrs.as_ptr()), vdupq_n_u64(mask));
                let addrs = vaddq_u64(bases, vdupq_n_u64(like.addr));
                vst2q_u64(descs.as_mut_ptr().cast(), uint64x2x2_t(addrs, vdupq_n_u64(second_half)));
            }
        }
        portable::descs_of_addrs(last_desc, last_addr, mask, like);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chosen_code_agrees_with_the_portable() {
        let mut rng = fastrand::Rng::with_seed(8);
        let fields = |descs: &[Desc]| {
            descs.iter().map(|desc| (desc.addr, desc.len, desc.options)).collect::<Vec<_>>()
        };
        // Every remainder, both slices as the shorter, and starts that are not aligned.
        for (len, other_len) in
            (0..70).flat_map(|len| [(len, len), (len, len + 19), (len + 19, len)])
        {
            let mut desc = || Desc { addr: rng.u64(..), len: rng.u32(..), options: rng.u32(..) };
            let descs: Vec<_> = (0..=len).map(|_| desc()).collect();
            let like = desc();
            let mask = desc().addr;
            let addrs: Vec<_> = descs.iter().map(|desc| desc.addr).collect();
            let descs = &descs[1..];
            let addrs = &addrs[1..];

            let mut chosen = vec![7; other_len];
            let mut expected = chosen.clone();
            bases_of_descs(&mut chosen, descs, mask);
            portable::bases_of_descs(&mut expected, descs, mask);
            assert_eq!(chosen, expected);
            bases_of_addrs(&mut chosen, addrs, !mask);
            portable::bases_of_addrs(&mut expected, addrs, !mask);
            assert_eq!(chosen, expected);

            let mut chosen = vec![Desc::default(); other_len];
            let mut expected = chosen.clone();
            copy_descs(&mut chosen, descs);
            portable::copy_descs(&mut expected, descs);
            assert_eq!(fields(&chosen), fields(&expected));
            descs_of_addrs(&mut chosen, addrs, mask, like);
            portable::descs_of_addrs(&mut expected, addrs, mask, like);
            assert_eq!(fields(&chosen), fields(&expected));

            let words: Vec<_> =
                descs.iter().flat_map(|desc| [desc.len, u32::MAX].map(u32::to_ne_bytes)).collect();
            assert_eq!(sum(&words), portable::sum(&words));
        }
    }
}
