//! Setting up a new socket's sending side, and finding out what it can offload.

use std::os::fd::BorrowedFd;

use libbpf_rs::btf::{Btf, types};
use nix::errno::Errno;

use super::diagnose::{self, Step};
use super::options::{OPERATION, SocketOptions};
use crate::device::{Device, Quirk};
use crate::error::{Error, ErrorKind, Result};
use crate::queue::Sending;
use crate::sys::{abi, xsk};
use crate::umem::{Layout, TxOffloads};
use crate::want::{Fallback, FallbackKind, Want};

/// `SO_SNDBUF` limits the skbs in flight. The kernel doubles the value that it is given, and twice this
/// covers what it charges for a packet of any size.
const SEND_BUFFER_PER_SLOT: u32 = 4096;
/// The head and the 17 fragments of an skb.
pub(super) const COPY_MODE_PIECES: usize = 18;

/// A socket with a TX ring that has sent nothing yet.
pub(super) struct Sender<'a> {
    pub(super) fd: BorrowedFd<'a>,
    pub(super) slots: u32,
    pub(super) completion_slots: u32,
    pub(super) options: &'a SocketOptions,
    pub(super) device: &'a Device,
    pub(super) layout: &'a Layout,
    pub(super) zero_copy: bool,
    /// Whether the kernel took the UMEM with room for requests.
    pub(super) has_metadata: bool,
}

impl Sender<'_> {
    pub(super) fn set_up(&self, fallbacks: &mut Vec<Fallback>) -> Result<Sending> {
        let mut sending =
            if self.zero_copy { self.for_driver()? } else { self.for_copying(fallbacks)? };
        // A packet must fit both rings whole.
        sending.max_pieces = sending.max_pieces.min(self.slots.min(self.completion_slots) as usize);
        if !self.has_metadata {
            sending.offloads = TxOffloads::default();
        }
        let reason = match (self.layout.has_tx_metadata(), self.has_metadata) {
            (false, _) => "the Umem was built without `tx_metadata`",
            (true, false) => "this kernel has no TX metadata, which came with Linux 6.11",
            _ if self.device.has(Quirk::BatchesChecksums) => {
                self.device.effect_of(Quirk::BatchesChecksums)
            }
            (true, true) => "the driver lacks it in this mode",
        };
        match self.options.checksum_offload {
            Want::Never => sending.offloads.checksum = false,
            _ if sending.offloads.checksum => {}
            Want::Required => {
                let reason = format!("checksum offload is required, but {reason}");
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    OPERATION,
                    reason,
                    "let xskit compute checksums",
                ));
            }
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
            checksum: features.tx_checksum && !self.device.has(Quirk::BatchesChecksums),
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

    fn failed(&self, step: Step) -> impl Fn(Errno) -> Error {
        move |errno| diagnose::explain(step, errno, self.device, self.layout)
    }

    fn for_copying(&self, fallbacks: &mut Vec<Fallback>) -> Result<Sending> {
        let set = |level, name, value| xsk::set_u32(self.fd, level, name, value);
        let bytes = self
            .slots
            .max(abi::DEFAULT_TX_BUDGET)
            .saturating_mul(SEND_BUFFER_PER_SLOT)
            .min(1 << 29);
        // Without CAP_NET_ADMIN the plain option gives as much as `net.core.wmem_max` allows.
        set(libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, bytes)
            .or_else(|_| set(libc::SOL_SOCKET, libc::SO_SNDBUF, bytes))
            .map_err(self.failed(Step::Rings))?;

        let wanted = self.options.tx_budget.unwrap_or(self.slots);
        let (budget, has_budget) = match set(libc::SOL_XDP, abi::XDP_MAX_TX_SKB_BUDGET, wanted) {
            Ok(()) => (wanted, true),
            Err(Errno::EACCES) if wanted < abi::DEFAULT_TX_BUDGET => (abi::DEFAULT_TX_BUDGET, true),
            Err(errno) => {
                let error = self.failed(Step::TxBudget)(errno);
                if self.options.tx_budget.is_some() {
                    return Err(error);
                }
                fallbacks.push(Fallback::new(FallbackKind::TxBudget, error.reason()));
                (abi::DEFAULT_TX_BUDGET, false)
            }
        };
        if let Some(packets) = self.options.xmit_batch {
            // The option's number is not reserved, so on another kernel it may mean anything.
            if !kernel_has_struct("xsk_batch") {
                let reason = "XDP_GENERIC_XMIT_BATCH is unsupported: this kernel's BTF shows no sign of that patch";
                let remedy = "leave `SocketOptions::xmit_batch` unset";
                return Err(Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy));
            }
            set(libc::SOL_XDP, abi::XDP_GENERIC_XMIT_BATCH, packets)
                .map_err(self.failed(Step::Rings))?;
        }
        // Such a driver's skbs point into the UMEM: each piece is a fragment, or two if it crosses a page,
        // and the kernel reads no TX metadata for them.
        let from_umem = self.device.has(Quirk::SendsFromUmem);
        let max_pieces = match (from_umem, self.layout.is_aligned()) {
            (false, _) => COPY_MODE_PIECES,
            (true, true) => COPY_MODE_PIECES - 1,
            (true, false) => (COPY_MODE_PIECES - 1) / 2,
        };
        // Before Linux 6.17 a frame can complete while its skb lives, and the skb would then write its
        // timestamp into a frame that has a new owner. `XDP_MAX_TX_SKB_BUDGET` arrived with the fix,
        // so its presence stands in for it.
        let offloads =
            TxOffloads { checksum: true, timestamp: has_budget, launch_time: has_budget };
        let offloads = if from_umem { TxOffloads::default() } else { offloads };
        Ok(Sending {
            budget,
            offloads,
            max_pieces,
            shares_tx_ring: !has_budget,
            ..Sending::default()
        })
    }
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
