//! Setting up a new socket's sending side, and finding out what it can offload.

use std::os::fd::BorrowedFd;

use libbpf_rs::btf::{Btf, types};
use nix::errno::Errno;

use super::diagnose::{self, BindStep};
use super::options::{OPERATION, SocketOptions};
use crate::device::{Device, Features, Quirk};
use crate::error::{Error, ErrorKind, Result};
use crate::queue::Sending;
use crate::sys::{abi, sock};
use crate::umem::{Layout, TxOffloads};
use crate::want::{Fallback, FallbackKind, Want};

/// `SO_SNDBUF` limits the skbs in flight. The kernel doubles the value that it is given, and twice this
/// covers what it charges for a packet of any size.
const SEND_BUFFER_PER_SLOT: u32 = 4096;
/// The head and the 17 fragments of an skb.
pub(crate) const COPY_MODE_PIECES: usize = 18;

/// A socket with a TX ring that has sent nothing yet.
pub(crate) struct TxSetup<'a> {
    pub(crate) fd: BorrowedFd<'a>,
    pub(crate) slots: u32,
    pub(crate) completion_slots: u32,
    pub(crate) options: &'a SocketOptions,
    pub(crate) device: &'a Device,
    pub(crate) layout: &'a Layout,
    pub(crate) zero_copy: bool,
    /// Whether the kernel took the UMEM with room for requests.
    pub(crate) has_metadata: bool,
}

impl TxSetup<'_> {
    pub(crate) fn run(&self, fallbacks: &mut Vec<Fallback>) -> Result<Sending> {
        let mut sending =
            if self.zero_copy { self.for_driver()? } else { self.for_copying(fallbacks)? };
        // A packet must fit both rings whole.
        sending.max_pieces = sending.max_pieces.min(self.slots.min(self.completion_slots) as usize);
        if !self.has_metadata {
            sending.offloads = TxOffloads::default();
        }
        let reason = why_no_checksum_offload(self.device, self.layout, self.has_metadata);
        match self.options.checksum_offload {
            Want::Never => sending.offloads.checksum = false,
            _ if sending.offloads.checksum => {}
            Want::Required => return Err(no_checksum_offload(reason)),
            Want::Preferred if self.layout.has_tx_metadata() => {
                fallbacks.push(Fallback::new(FallbackKind::ChecksumOffload, reason))
            }
            Want::Preferred => {}
        }
        Ok(sending)
    }

    fn for_driver(&self) -> Result<Sending> {
        let features = self.device.features()?;
        let offloads = features.map(|features| TxOffloads {
            checksum: driver_offloads_checksums(self.device, &features),
            timestamp: features.tx_timestamp,
            launch_time: features.tx_launch_time,
        });
        Ok(Sending {
            budget: self.slots,
            offloads: offloads.unwrap_or_default(),
            max_pieces: features.map_or(1, |features| features.zero_copy_max_pieces.max(1)),
            needs_padding: self.device.has(Quirk::LosesRunts),
            needs_more_kicks: self.device.has(Quirk::NeedsMoreKicks),
            is_down_without_program: self.device.has(Quirk::DownWithoutProgram),
            shares_tx_ring: false,
        })
    }

    fn failed(&self, step: BindStep) -> impl Fn(Errno) -> Error {
        move |errno| diagnose::explain(step, errno, self.device, self.layout)
    }

    fn for_copying(&self, fallbacks: &mut Vec<Fallback>) -> Result<Sending> {
        let set = |level, name, value: u32| sock::set_option(self.fd, level, name, value);
        let slots = self.slots.max(abi::DEFAULT_TX_BUDGET);
        let bytes = slots.saturating_mul(SEND_BUFFER_PER_SLOT).min(1 << 29);
        // Without CAP_NET_ADMIN the plain option gives as much as `net.core.wmem_max` allows.
        set(libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, bytes)
            .or_else(|_| set(libc::SOL_SOCKET, libc::SO_SNDBUF, bytes))
            .map_err(self.failed(BindStep::Rings))?;

        let wanted = self.options.tx_budget.unwrap_or(self.slots);
        let (budget, has_budget) = match set(libc::SOL_XDP, abi::XDP_MAX_TX_SKB_BUDGET, wanted) {
            Ok(()) => (wanted, true),
            // The kernel has the option, but the ring is smaller than the least that it takes.
            Err(Errno::EACCES) if wanted < abi::DEFAULT_TX_BUDGET => (abi::DEFAULT_TX_BUDGET, true),
            Err(errno) => {
                let error = self.failed(BindStep::TxBudget)(errno);
                if self.options.tx_budget.is_some() {
                    return Err(error);
                }
                fallbacks.push(Fallback::new(FallbackKind::TxBudget, error.reason()));
                (abi::DEFAULT_TX_BUDGET, false)
            }
        };
        if let Some(packets) = self.options.xmit_batch {
            if !kernel_has_xmit_batch() {
                return Err(no_xmit_batch());
            }
            set(libc::SOL_XDP, abi::XDP_GENERIC_XMIT_BATCH, packets)
                .map_err(self.failed(BindStep::Rings))?;
        }

        // Before Linux 6.17 a frame can complete while its skb lives, and the skb would then write its
        // timestamp into a frame that has a new owner. `XDP_MAX_TX_SKB_BUDGET` arrived with the fix,
        // so its presence stands in for it.
        let mut offloads =
            TxOffloads { checksum: true, timestamp: has_budget, launch_time: has_budget };
        // The kernel reads no TX metadata for skbs that point into the UMEM.
        if self.device.has(Quirk::SendsFromUmem) {
            offloads = TxOffloads::default();
        }
        Ok(Sending {
            budget,
            offloads,
            max_pieces: copy_mode_pieces(self.device, self.layout),
            shares_tx_ring: !has_budget,
            ..Sending::default()
        })
    }
}

/// The most frames that a packet may span when it is sent in copy mode.
pub(super) fn copy_mode_pieces(device: &Device, layout: &Layout) -> usize {
    if !device.has(Quirk::SendsFromUmem) {
        return COPY_MODE_PIECES;
    }
    // Such a driver's skbs point into the UMEM: each piece is a fragment, or two if it crosses a page.
    let fragments = COPY_MODE_PIECES - 1;
    if layout.is_aligned() { fragments } else { fragments / 2 }
}

/// Whether the NIC finishes requested checksums in zero-copy mode.
pub(super) fn driver_offloads_checksums(device: &Device, features: &Features) -> bool {
    features.tx_checksum && !device.has(Quirk::BatchesChecksums)
}

/// For a socket that lacks the offload. `has_metadata` is as in [`TxSetup`].
pub(super) fn why_no_checksum_offload(
    device: &Device,
    layout: &Layout,
    has_metadata: bool,
) -> &'static str {
    if !layout.has_tx_metadata() {
        "the Umem was built without `tx_metadata`"
    } else if !has_metadata {
        "this kernel has no TX metadata, which came with Linux 6.11"
    } else if device.has(Quirk::BatchesChecksums) {
        device.effect_of(Quirk::BatchesChecksums)
    } else {
        "the driver lacks it in this mode"
    }
}

pub(super) fn no_checksum_offload(reason: &str) -> Error {
    let reason = format!("checksum offload is required, but {reason}");
    Error::new(ErrorKind::Unsupported, OPERATION, reason, "let xskit compute checksums")
}

pub(super) fn no_xmit_batch() -> Error {
    let reason =
        "XDP_GENERIC_XMIT_BATCH is unsupported: this kernel's BTF shows no sign of that patch";
    let remedy = "leave `SocketOptions::xmit_batch` unset";
    Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy)
}

/// The option's number is not reserved, and may mean anything on another kernel, so it is never just tried.
pub(super) fn kernel_has_xmit_batch() -> bool {
    kernel_has_struct("xsk_batch")
}

fn kernel_has_struct(name: &str) -> bool {
    Btf::from_vmlinux().is_ok_and(|btf| btf.type_by_name::<types::Struct<'_>>(name).is_some())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_probe_tells_present_structs_from_absent_ones() {
        let has_btf = std::path::Path::new("/sys/kernel/btf/vmlinux").exists();
        assert_eq!(super::kernel_has_struct("task_struct"), has_btf);
        assert!(!super::kernel_has_struct("xskit_made_this_up"));
    }
}
