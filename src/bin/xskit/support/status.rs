//! What the kernel says of this process in `/proc/self/status`.

/// The set of bits on the line that starts with `label`, such as `CapEff:`.
pub fn bits(label: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let digits = status.lines().find_map(|line| line.strip_prefix(label))?;
    u64::from_str_radix(digits.trim(), 16).ok()
}
