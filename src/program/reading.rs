//! The two helpers that formulas call, which Linux has had since 5.18.

use std::borrow::Cow;

use libbpf_rs::{ProgramType, libbpf_sys as sys};

use crate::error::{Error, ErrorKind, Result};
use crate::filter::Filter;

/// It takes the capabilities of a load, so ask then. If the probe itself cannot run, the load decides.
pub(super) fn is_possible() -> bool {
    !matches!(ProgramType::Xdp.is_helper_supported(sys::BPF_FUNC_xdp_load_bytes), Ok(false))
}

pub(super) fn check(operation: &'static str, filter: &Filter, is_possible: bool) -> Result<()> {
    if is_possible || !filter.has_formula() {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Unsupported,
        operation,
        "it reads lengths, bytes or a tunnel's headers, and this kernel has no `bpf_xdp_load_bytes`",
        "use Linux 5.18 or later, or match by addresses and ports",
    ))
}

/// A general program's `object` as this kernel can load it. The verifier refuses a call to an unknown
/// helper even where no filter leads, so each becomes `r0 = -1`.
pub(super) fn loadable(object: &[u8], is_possible: bool) -> Cow<'_, [u8]> {
    let instruction = |code: u32, number: u32| {
        let [a, b, c, d] = number.to_ne_bytes();
        [code as u8, 0, 0, 0, a, b, c, d]
    };
    let mut object = Cow::from(object);
    if !is_possible {
        let calls = [sys::BPF_FUNC_xdp_load_bytes, sys::BPF_FUNC_xdp_get_buff_len]
            .map(|helper| instruction(sys::BPF_JMP | sys::BPF_CALL, helper));
        for call in object.to_mut().as_chunks_mut().0.iter_mut().filter(|it| calls.contains(it)) {
            *call = instruction(sys::BPF_ALU64 | sys::BPF_MOV, u32::MAX);
        }
    }
    object
}
