//! What the processor says of the machine.

/// Whether this is a guest whose memory is hidden from its host: Intel's TDX or AMD's SEV.
#[cfg(target_arch = "x86_64")]
pub(crate) fn is_confidential_guest() -> bool {
    const TDX_LEAF: u32 = 0x21;
    const EXTENDED_LEAVES: u32 = 0x8000_0000;
    const SEV_LEAF: u32 = 0x8000_001f;
    #[allow(unused_unsafe, reason = "newer versions of Rust make it a safe function")]
    // SAFETY: every x86-64 processor has the instruction.
    let cpuid = |leaf| unsafe { std::arch::x86_64::__cpuid(leaf) };
    let is_guest = cpuid(1).ecx >> 31 == 1;
    // The leaf begins with the signature "IntelTDX".
    let has_tdx = cpuid(0).eax >= TDX_LEAF && cpuid(TDX_LEAF).ebx.to_le_bytes() == *b"Inte";
    // Hypervisors show this bit only to guests that may run encrypted.
    let has_sev = cpuid(EXTENDED_LEAVES).eax >= SEV_LEAF && cpuid(SEV_LEAF).eax & 2 != 0;
    is_guest && (has_tdx || has_sev)
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn is_confidential_guest() -> bool {
    false
}
