//! Keeps a program that is bound to its device from crashing the kernel.
//!
//! The verifier lengthens a program, and moves it if it outgrows its pages. Most kernels then keep the old address of a
//! program that is bound to its device, and can crash when that device is removed. The verifier deletes dead code
//! first, but keeps its pages, so a program that is padded with dead code need not move.

use libbpf_rs::libbpf_sys::{
    BPF_ALU64, BPF_EXIT, BPF_JA, BPF_JMP, BPF_JMP32, BPF_JNE, BPF_MOV, bpf_insn,
};

use super::process::page_size;

const EXIT: u8 = (BPF_JMP | BPF_EXIT) as u8;
/// In instructions, for the shortest programs.
const LEAST_ROOM: usize = 1024;

/// `code` with dead code at its end. No instruction moves, so line numbers, jump tables and the verifier's log stay true.
///
/// The kernel refuses code that no jump leads to. So the last `exit` makes a detour past a branch that is never taken.
pub(super) fn with_room_to_grow(code: &[bpf_insn]) -> Vec<bpf_insn> {
    let mut padded = code.to_vec();
    // The verifier refuses a program that has none.
    let Some(last_exit) = code.iter().rposition(|instruction| instruction.code == EXIT) else {
        return padded;
    };
    padded[last_exit] = jump_over(code.len() - last_exit - 1);

    // R1 is scratch where a function returns.
    let clear_r1 = with_r1_and_zero(BPF_ALU64 | BPF_MOV, 0);
    let skip_one_if_r1_is_set = with_r1_and_zero(BPF_JMP | BPF_JNE, 1);
    let exit = bpf_insn { code: EXIT, ..bpf_insn::default() };
    padded.extend([clear_r1, skip_one_if_r1_is_set, exit]);

    // `bpf_loop` is inlined before dead code is deleted. With whole pages of instructions, the kernel's header
    // starts a further page, which has room for that.
    let per_page = page_size() as usize / size_of::<bpf_insn>();
    let room = LEAST_ROOM.max(2 * code.len());
    let len = (padded.len() + room).next_multiple_of(per_page);
    padded.resize(len - 1, clear_r1);
    padded.push(exit);
    padded
}

fn with_r1_and_zero(code: u32, off: i16) -> bpf_insn {
    let mut instruction = bpf_insn { code: code as u8, off, ..bpf_insn::default() };
    instruction.set_dst_reg(1);
    instruction
}

fn jump_over(count: usize) -> bpf_insn {
    let blank = bpf_insn::default();
    match i16::try_from(count) {
        Ok(off) => bpf_insn { code: (BPF_JMP | BPF_JA) as u8, off, ..blank },
        // The long form needs Linux 6.6, as does any function that is this long.
        Err(_) => bpf_insn { code: (BPF_JMP32 | BPF_JA) as u8, imm: count as i32, ..blank },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_exit_changes_and_it_leads_to_the_padding() {
        let exit = bpf_insn { code: EXIT, ..bpf_insn::default() };
        let other = with_r1_and_zero(BPF_ALU64 | BPF_MOV, 0);
        for (behind_exit, jump) in
            [(0, (0x05, 0, 0)), (7, (0x05, 7, 0)), (40_000, (0x06, 0, 40_000))]
        {
            let mut code = vec![other, exit, other, exit];
            code.resize(4 + behind_exit, other);
            let fields =
                |code: &[bpf_insn]| Vec::from_iter(code.iter().map(|i| (i.code, i.off, i.imm)));
            let mut expected = fields(&code);
            expected[3] = jump;

            let padded = with_room_to_grow(&code);
            assert_eq!(fields(&padded[..code.len()]), expected);
            assert!(padded.len() >= 3 * code.len());
        }
    }
}
