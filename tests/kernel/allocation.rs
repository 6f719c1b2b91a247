//! The data path never allocates.

#![expect(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use xskit::testing::MemoryKernel;
use xskit::{SocketOptions, Umem};

use crate::rig::Rig;

in_every_mode!(a_socket_on_the_kernel);

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
/// Allocated and not freed, modulo the word size.
    static BYTES: Cell<usize> = const { Cell::new(0) };
}

/// Allocated by any thread, and not freed.
pub static BYTES_OF_PROCESS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get().wrapping_add(layout.size()));
        BYTES_OF_PROCESS.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get().wrapping_sub(layout.size()));
        BYTES_OF_PROCESS.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
fn the_counter_counts() {
    assert_eq!(allocations_in(|| drop(std::hint::black_box(Box::new(1)))), 1);
}

#[test]
fn the_queues_and_every_batch_operation() {
    let umem = Umem::builder().frames(4096).build().unwrap();
    let (mut kernel, (mut fill, mut comp, mut rx, mut tx)) =
        MemoryKernel::new(&umem, &SocketOptions::new()).unwrap();
    let mut batch = umem.batch(64);
    let mut other = umem.batch(64);
    let allocations = allocations_in(|| {
        for _ in 0..200 {
            assert_eq!(kernel.deliver_unwritten(48, 60), 48);
            rx.recv(&mut batch).unwrap();
            let mut index = 0..;
            batch.retain_mut(|packet| {
                index.next().unwrap() % 8 != 0 && packet.grow_front(4).is_ok()
            });
            batch.move_if(&mut other, |_| index.next().unwrap() % 2 == 0).unwrap();
            batch.push(&[0; 60]).unwrap();
            batch.push_frame(other.pop().unwrap()).unwrap();
            comp.alloc(&mut batch, 4, 60).unwrap();
            // Errors must not allocate either.
            assert!(rx.recv(&mut batch).is_err());
            assert!(batch.push(&[]).is_err());
            tx.send(&mut batch).unwrap();
            tx.kick().unwrap();
            kernel.complete_all();
            comp.reap_into(&mut fill).unwrap();
            fill.recycle(&mut other).unwrap();
            other.clear();
            fill.refill(1).unwrap();
        }
    });
    assert_eq!(allocations, 0);
}

fn a_socket_on_the_kernel(rig: &Rig) {
    let mut socket = rig.socket();
    let client = rig.client();
    let mut batch = socket.batch(16);
    let reply = rig.outbound(&[0; 18]);
    let allocations = allocations_in(|| {
        for _ in 0..300 {
            client.send(&[0; 18]).unwrap();
            client.send(&[0; 18]).unwrap();
            drop(socket.recv_one().unwrap());
            socket.recv(&mut batch).unwrap();
            socket.recycle(&mut batch).unwrap();
            batch.push(&reply).unwrap();
            socket.send_all(&mut batch).unwrap();
            socket.send_one(&reply).unwrap();
            socket.flush().unwrap();
        }
    });
    assert_eq!(allocations, 0);
}

#[test]
fn a_default_socket_takes_under_a_mebibyte_besides_its_umem_and_rings() {
    Rig::with(xskit::Mode::Native, |rig| {
        let before = BYTES.get();
        let _socket = rig.socket_with(Umem::builder(), rig.options());
        let bytes = BYTES.get().wrapping_sub(before);
        assert!((1..1 << 20).contains(&bytes), "{bytes}");
        println!("{bytes} bytes");
    });
}
