//! The sizes of the rings on each queue, and how its frames are shared among the UDP sockets.

use crate::bind::SocketOptions;
use crate::device::Device;
use crate::port::FrameLimit;
use crate::socket::Socket;

/// The default size of each RX ring.
const DEFAULT_DEPTH: u32 = 512;
/// The largest capacity of a `Datagrams`.
pub(crate) const MAX_BATCH: u32 = 256;
/// The size of each TX ring. It is small, so that a socket on a link that is down ties up few of the
/// frames that all of them send from.
pub(crate) const TX_RING: u32 = 256;
/// Frames that stay in each fill ring even if every reader stalls. In zero-copy mode the host's own
/// traffic needs them too.
const FILL_MARGIN: u32 = 64;

/// An interface with more queues than this gets fewer frames for each.
const FEW_QUEUES: usize = 8;
/// Enough for seven sockets with a depth of 128.
const FRAMES_AMONG_MANY: u32 = 2560;

/// The most frames that each of many queues gets by default. Traffic spreads over them, so each needs less
/// room for it.
pub(super) fn default_frame_limit(device: &Device) -> FrameLimit {
    let for_driver = device.rings().map_or(0, |rings| rings.rx).saturating_mul(4) / 3;
    FrameLimit { above_queues: FEW_QUEUES, frames: FRAMES_AMONG_MANY + for_driver }
}

/// For the socket that only holds a queue's fill and completion rings for those that join. It never
/// receives, hence the RX ring of one slot. The port sizes the other two rings by the number of frames.
pub(super) fn of_first() -> SocketOptions {
    SocketOptions::new().rx_ring(1).tx_ring(TX_RING).drop_oversize(true)
}

/// How many of the receive frames of the queue of `first` its sockets may hold, together.
pub(super) fn rx_budget(first: &Socket) -> u32 {
    let receiving = first.info().device_queue().receiving;
    let spare = (receiving.fill_frames - receiving.driver_frames) as u32;
    spare - FILL_MARGIN.min(spare / 2)
}

/// For a UDP socket's own socket on each queue, with the most frames that it can hold there.
pub(super) fn of_joining(rx_budget: u32, depth: Option<u32>) -> (SocketOptions, u32) {
    // By default a socket holds at most a quarter of the spare frames, so that four fit.
    let depth = depth.unwrap_or(DEFAULT_DEPTH.min(1 << (rx_budget / 8).max(1).ilog2()));
    // A reader that stalls holds a full RX ring, and the last batch that it took.
    (
        SocketOptions::new().rx_ring(depth).tx_ring(TX_RING),
        depth.saturating_add(depth.min(MAX_BATCH)),
    )
}

#[cfg(feature = "testing")]
#[cfg(test)]
mod tests {
    use super::*;
    use crate::port::Joiners;
    use crate::testing::{MemoryKernel, Profile};
    use crate::umem::Umem;

    /// Four UDP sockets on one queue: one stalls, and the others echo bursts.
    fn echo_beside_a_stalled_reader(profile: &Profile, frames: u32) {
        let umem = Umem::builder().frames(frames).build().unwrap();
        let options = Joiners::size_shared_rings(of_first(), frames);
        let (mut kernel, queues) = MemoryKernel::with_profile(profile, &umem, &options).unwrap();
        let mut first = Socket::new(queues).unwrap();
        let (options, held) = of_joining(rx_budget(&first), None);
        assert!(4 * held <= rx_budget(&first), "{profile} has no room with {frames} frames");
        let [stalled, mut echoing @ ..] = [(); 4].map(|()| first.join(&options).unwrap());
        while kernel.deliver_to(&stalled, &[0; 60]) {}

        let mut batches = [(); 3].map(|()| umem.batch(MAX_BATCH as usize));
        let mut asked = 0;
        let mut answered = 0;
        for round in 0..20 {
            for socket in &mut echoing {
                let before = asked;
                while kernel.deliver_to(socket, &[1; 60]) {
                    asked += 1;
                }
                assert!(asked > before && kernel.pass(1) == 1, "{profile} stalls in round {round}");
            }
            for _ in 0..1000 {
                for (socket, batch) in echoing.iter_mut().zip(&mut batches) {
                    if batch.is_empty() {
                        socket.try_recv(batch).unwrap();
                    }
                    socket.try_send(batch).unwrap();
                }
                answered += kernel.transmit(usize::MAX, |packet| assert_eq!(packet, [1; 60]));
                while kernel.complete(0) {}
                // The watcher's thread does this for a socket that is left with packets.
                first.try_flush().unwrap();
                if answered == asked {
                    break;
                }
            }
            assert_eq!(answered, asked, "{profile} with {frames} frames");
            for socket in &mut echoing {
                assert_eq!(socket.try_recv(&mut batches[0]).unwrap(), 0);
            }
        }
        assert_eq!(kernel.faults(), [""; 0], "{profile}");
        assert_eq!(umem.census().user + umem.census().lost, 0);
    }

    #[test]
    fn every_driver_serves_udp_sockets_down_to_the_smallest_default() {
        for profile in Profile::ALL {
            for frames in [64, 1536, FRAMES_AMONG_MANY, 8192] {
                echo_beside_a_stalled_reader(profile, frames);
            }
        }
    }

    #[test]
    fn a_burst_from_every_socket_overruns_no_driver() {
        for profile in Profile::ALL {
            let umem = Umem::builder().frames(8192).build().unwrap();
            let options = Joiners::size_shared_rings(of_first(), 8192);
            let (mut kernel, queues) =
                MemoryKernel::with_profile(profile, &umem, &options).unwrap();
            let mut first = Socket::new(queues).unwrap();
            let (options, _) = of_joining(rx_budget(&first), None);
            let mut batch = umem.batch(TX_RING as usize);
            let _senders = [(); 4].map(|()| {
                let mut socket = first.join(&options).unwrap();
                batch.alloc(usize::MAX, 60).unwrap();
                assert_eq!(socket.try_send(&mut batch).unwrap(), TX_RING as usize);
                socket
            });
            let mut sent = 0;
            for _ in 0..100 {
                sent += kernel.transmit(usize::MAX, |_| {});
                while kernel.complete(0) {}
                first.try_flush().unwrap();
            }
            assert_eq!((sent, kernel.faults()), (4 * TX_RING as usize, &[][..]), "{profile}");
        }
    }
}
