//! Getting the kernel to work on the rings, and making sense of its answers.

use std::os::fd::AsFd;
use std::sync::Weak;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::PollFlags;

use super::device_queue::QueueMode;
use super::info::SocketInfo;
use crate::device::ProgramMode;
use crate::error::{Error, ErrorKind, Result};
use crate::ring::RawSocket;
use crate::sys::abi::DEFAULT_TX_BUDGET;
use crate::sys::{bpf_program, poll, xsk};

/// Where a [kick](super::TxQueue::kick) left the TX ring.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Kick {
    /// The kernel has taken every packet, or the driver is taking them by itself.
    Done,
    /// Packets remain, because the completion ring, the send buffer or the driver is full. Reap,
    /// and kick again soon: no event announces the moment.
    Again,
    /// The interface is down, or its driver has no carrier. The packets wait for a kick after it is up again.
    LinkDown,
}

impl SocketInfo {
    /// Whether the interface is switched on, with one system call.
    ///
    /// A device that goes down or is deleted wakes no thread that waits on the descriptor, so a
    /// hand-written event loop should ask a few times a second. A socket that gets
    /// [copies](crate::PortBuilder::open_copies) counts as up for as long as their interface exists.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::DeviceGone`] once the interface has been deleted.
    pub fn is_up(&self) -> Result<bool> {
        // The socket itself is bound to a veth, which outlasts the interface that is copied.
        if let Some(hook) = self.copy_hook.get().and_then(Weak::upgrade)
            && bpf_program::has_lost_interface(hook.as_fd())
        {
            return Err(self.failure("use a socket", Errno::ENXIO));
        }
        self.kick_rx()
    }

    /// Has the driver look at the fill ring, or with busy polling runs its NAPI loop. The answer to that
    /// `recvfrom` also tells whether the interface is up, and is an error once it has been deleted.
    pub(crate) fn kick_rx(&self) -> Result<bool> {
        let answer = match self.device_queue().simulated_kernel() {
            Some(kernel) if self.is_asleep_on_fill() => kernel.kick(),
            Some(_) => Ok(()),
            None => xsk::kick_rx(self.as_fd()),
        };
        match answer {
            Err(Errno::ENETDOWN | Errno::ENXIO) => self.is_up_without_kick(),
            // The other answers, such as "no RX ring", come only after those two are ruled out.
            _ => Ok(true),
        }
    }

    fn is_asleep_on_fill(&self) -> bool {
        !self.region.is_inherited() && self.device_queue().fill().needs_wakeup()
    }

    /// Like [`is_up`](Self::is_up), but the driver is not asked, since drivers give `ENETDOWN` and `ENXIO`
    /// for other reasons too.
    #[cold]
    fn is_up_without_kick(&self) -> Result<bool> {
        if self.is_in_memory() {
            return Ok(true);
        }
        match xsk::check_device(self.as_fd()) {
            Ok(()) => Ok(true),
            Err(Errno::ENETDOWN) => Ok(false),
            Err(errno) => Err(self.failure("use a socket", errno)),
        }
    }

    /// Fails once the interface has been deleted.
    pub(crate) fn check_device(&self) -> Result<()> {
        self.is_up()?;
        Ok(())
    }

    /// Wakes a zero-copy driver that went to sleep for lack of frames, if there are some now.
    #[inline]
    pub(crate) fn kick_fill(&self) -> Result<()> {
        let device_queue = self.device_queue();
        if device_queue.mode == QueueMode::ZeroCopy && device_queue.registration().need_wakeup {
            self.region.check_process()?;
            // The new frames must be visible before the flag is read, or both sides could sleep.
            fence(Ordering::SeqCst);
            if device_queue.fill().needs_wakeup() && device_queue.fill().occupied() > 0 {
                self.own_counters().note_kick();
                self.kick_rx()?;
            }
        }
        Ok(())
    }

    /// Has the kernel send what is in the TX ring. Any thread may call this, since it only reads the
    /// ring's indices, and the kernel serialises senders.
    #[inline]
    pub(crate) fn kick_tx(&self) -> Result<Kick> {
        self.region.check_process()?;
        if self.device_queue().mode == QueueMode::Memory {
            Ok(Kick::Done)
        } else {
            self.kick_kernel()
        }
    }

    // One stack frame down to the system call, since the CPU mispredicts each return after it.
    fn kick_kernel(&self) -> Result<Kick> {
        if self.device_queue().kernel_path().is_some() {
            return Ok(Kick::Done);
        }
        if self.device_queue().has_closed_senders.load(Ordering::Relaxed) {
            self.kick_closed_senders();
        }
        self.kick_ring_of(&self.sender)
    }

    /// Kicks the closed sockets that have packets left, unless another thread is doing so just now.
    #[cold]
    fn kick_closed_senders(&self) {
        let device_queue = self.device_queue();
        let Ok(mut closed) = device_queue.closed_senders.try_lock() else { return };
        let is_stuck =
            |socket: &RawSocket| self.kick_ring_of(socket).is_ok() && socket.unsent() > 0;
        closed.retain(|socket| socket.upgrade().is_some_and(|socket| is_stuck(&socket)));
        device_queue.has_closed_senders.store(!closed.is_empty(), Ordering::Relaxed);
    }

    #[inline(always)]
    fn kick_ring_of(&self, socket: &RawSocket) -> Result<Kick> {
        if self.is_zero_copy() { self.kick_driver(socket) } else { self.kick_copy(socket) }
    }

    #[inline(always)]
    fn kick_copy(&self, socket: &RawSocket) -> Result<Kick> {
        let Some(tx) = &socket.tx else { return Ok(Kick::Done) };
        let progress = || (tx.consumed(), self.device_queue().comp().produced());
        // Packets that another thread adds meanwhile are that thread's to kick.
        let end = tx.produced();
        let remaining = || end.wrapping_sub(tx.consumed()).cast_signed().max(0).cast_unsigned();
        // Before Linux 6.17, a kick that stops at its budget does not publish the consumer index. It
        // then looks stuck, so one more try is allowed for each budget's worth of packets.
        let mut unseen = remaining();
        let budget = self.sending.budget.max(DEFAULT_TX_BUDGET);
        while remaining() > 0 {
            let before = progress();
            self.own_counters().note_kick();
            match xsk::kick_tx(socket.as_fd()) {
                // The device dropped one packet, and the others are still in the ring.
                Err(Errno::EBUSY) => {
                    self.own_counters().tx_dropped.fetch_add(1, Ordering::Relaxed);
                }
                Ok(()) | Err(Errno::EAGAIN) if progress() != before => {}
                Err(Errno::EAGAIN) if unseen >= budget => unseen -= budget,
                Ok(()) | Err(Errno::EAGAIN | Errno::ENOBUFS | Errno::ENOMEM | Errno::EINTR) => {
                    return Ok(if remaining() > 0 { Kick::Again } else { Kick::Done });
                }
                Err(Errno::ENETDOWN) => return Ok(Kick::LinkDown),
                Err(errno) => return Err(self.failure("send", errno)),
            }
        }
        Ok(Kick::Done)
    }

    #[inline(always)]
    fn kick_driver(&self, socket: &RawSocket) -> Result<Kick> {
        let Some(tx) = &socket.tx else { return Ok(Kick::Done) };
        let device_queue = self.device_queue();
        // The new packets must be visible before the flag is read, or both sides could sleep.
        fence(Ordering::SeqCst);
        let busy_polling = self.prefers_busy_poll.load(Ordering::Relaxed);
        if !device_queue.registration().need_wakeup || busy_polling || tx.needs_wakeup() {
            let before = tx.consumed();
            self.own_counters().note_kick();
            let answer = match device_queue.simulated_kernel() {
                Some(kernel) => kernel.kick(),
                None => xsk::kick_tx(socket.as_fd()),
            };
            match answer {
                // With busy polling, `sendto` runs the RX queue's NAPI loop and skips the wake-up.
                // virtio-net and igb send from another loop, which would never run; `poll` still wakes
                // that one.
                Ok(()) if busy_polling && tx.consumed() == before && tx.occupied() > 0 => {
                    poll::one(socket.as_fd(), PollFlags::POLLOUT, Duration::ZERO)
                        .map_err(|errno| self.failure("send", errno))?;
                }
                Ok(()) => {}
                Err(Errno::EAGAIN | Errno::EBUSY | Errno::ENOBUFS | Errno::EINTR) => {
                    return Ok(Kick::Again);
                }
                Err(errno @ (Errno::ENETDOWN | Errno::ENXIO)) => {
                    return self.explain_refusal(errno);
                }
                Err(errno) => return Err(self.failure("send", errno)),
            }
        }
        // Any driver stops at a full completion ring, and reaping does not start it again.
        let may_stop = self.sending.needs_more_kicks
            || device_queue.tx_in_flight() > device_queue.comp().size() as usize;
        Ok(if may_stop && tx.occupied() > 0 { Kick::Again } else { Kick::Done })
    }

    /// Tells a driver that lacks its program from a device that is down or gone.
    #[cold]
    fn explain_refusal(&self, errno: Errno) -> Result<Kick> {
        let may_lack_program = errno == Errno::ENXIO || self.sending.is_down_without_program;
        if self.is_up_without_kick()? && may_lack_program && !self.has_native_program() {
            return Err(self.failure("send", Errno::EINVAL).errno(errno));
        }
        Ok(Kick::LinkDown)
    }

    fn has_native_program(&self) -> bool {
        if let Some(kernel) = self.device_queue().simulated_kernel() {
            return kernel.has_program();
        }
        self.device().is_some_and(|device| device.program_mode() == Some(ProgramMode::Native))
    }

    #[cold]
    fn failure(&self, operation: &'static str, errno: Errno) -> Error {
        let error = match errno {
            Errno::ENXIO => Error::new(
                ErrorKind::DeviceGone,
                operation,
                "the interface was deleted, or moved to another network namespace",
                "drop the socket, and open a new one when the interface is back",
            ),
            Errno::EINVAL if self.is_zero_copy() => Error::new(
                ErrorKind::Unsupported,
                operation,
                "the driver sends in zero-copy mode only while a native XDP program is attached",
                "open the socket through a `Port`, or attach a `Program` with `Filter::none()`",
            ),
            _ => Error::os(operation, errno),
        };
        self.locate(error.errno(errno))
    }
}
