//! A port that takes over from another.

use xskit::executor::Executor;
use xskit::packet::udp;
use xskit::program::CustomProgramBuilder;
use xskit::{Action, Batch, ErrorKind, Filter, Port, PortBuilder, Socket};

use super::restarts::while_attached;
use super::*;
use crate::examples::assert_echoes;
use crate::own_program::STEER;
use crate::rig::{PATIENCE, payload};
use crate::startup::assert_fails;
use crate::ways::every_way;

in_driver_modes!(the_old_executor_ends_and_the_new_one_has_every_queue);

fn port(rig: &Rig) -> PortBuilder {
    rig.port(Filter::udp_port(PORT)).replaceable(true).take_over(true)
}

fn echo(batch: &mut Batch, socket: &mut Socket) -> xskit::Result<()> {
    batch.retain_mut(|packet| udp::reflect(packet).is_ok());
    socket.send_all(batch)
}

fn the_old_executor_ends_and_the_new_one_has_every_queue(rig: &Rig) {
    let serve = |port: Port| {
        let executor = Executor::new();
        (executor.handle(), thread::spawn(|| executor.run(port, |_| echo)))
    };
    let first = port(rig).open().unwrap();
    let old_program = Arc::clone(first.program().unwrap());
    let (_, old) = serve(first);
    assert_echoes(rig, 20);
    let second = while_attached(rig, || port(rig).open().unwrap());
    assert_eq!(second.mode(), rig.mode);
    old.join().unwrap().unwrap();
    // The old process has no say any more.
    old_program.set_filter(&Filter::none().otherwise(Action::Drop)).unwrap();
    drop(old_program);
    let (handle, new) = serve(second);
    rig.restore_link();
    assert_echoes(rig, 20);
    handle.stop();
    new.join().unwrap().unwrap();
}

#[test]
fn an_idle_socket_ends_in_every_way_of_waiting() {
    with_queues(1, |rig| {
        let mut old = port(rig).open().unwrap();
        for way in every_way() {
            let socket = old.into_iter().next().unwrap();
            let serving = thread::spawn(move || way.echo(socket).map_err(|error| error.kind()));
            old = port(rig).open().unwrap();
            assert!(matches!(serving.join().unwrap(), Ok(()) | Err(ErrorKind::Stopped)), "{way:?}");
        }
    });
}

#[test]
fn a_port_that_fails_to_open_leaves_the_old_one_alone() {
    with_queues(2, |rig| {
        let mut old = port(rig).queues([0]).open().unwrap();
        let client = rig.client();
        assert_fails(port(rig).queues([0, 2]).open(), ErrorKind::NoSuchQueue, &["queue 2"]);
        assert_fails(port(rig).take_over(false).open(), ErrorKind::Busy, &["of xskit in process"]);
        let builder = port(rig);
        assert_fails(as_nobody(|| builder.open()), ErrorKind::PermissionDenied, &["another user"]);
        let socket = &mut old.sockets_mut()[0];
        wait_until("a flow lands on its queue", || {
            crate::rig::kernel_socket(&rig.far, (rig.far.ipv4(), 0).into())
                .send_to(b"still here", client.peer_addr().unwrap())
                .unwrap();
            socket.info().occupancy().rx > 0
        });
        assert_eq!(payload(socket), b"still here");
    });
}

#[test]
fn the_old_sockets_give_what_they_hold_and_a_program_of_ones_own_can_follow() {
    with_queues(1, |rig| {
        let mut old = port(rig).open().unwrap().into_iter().next().unwrap();
        let client = rig.client();
        client.send(b"held").unwrap();
        let own =
            Port::with_program("near0", CustomProgramBuilder::from_bytes(STEER)).take_over(true);
        let opening = thread::spawn(move || own.open().unwrap());
        wait_until("it has left the map", || {
            let before = old.info().occupancy().rx;
            client.send(b"later").unwrap();
            // The ping takes the same queue, and comes later.
            rig.assert_ping_works();
            old.info().occupancy().rx == before
        });
        assert_eq!(payload(&mut old), b"held");
        let end =
            std::iter::repeat_with(|| old.recv_one_timeout(PATIENCE)).find(Result::is_err).unwrap();
        assert_fails(end, ErrorKind::Stopped, &["taking over"]);
        drop(old);
        let new = opening.join().unwrap();
        assert!(
            xskit::diagnostics::RunningFilter::all_on(&rig.near.device().unwrap())
                .unwrap()
                .is_empty()
        );
        assert!(new.mode() == Mode::Native && rig.near.device().unwrap().program_id().is_some());
    });
}

#[test]
fn one_worker_answers_what_each_of_its_sockets_holds_and_a_joined_socket_ends_too() {
    with_queues(3, |rig| {
        let mut old = port(rig).open().unwrap();
        let mut joined = old.sockets_mut()[0].join(&rig.options()).unwrap();
        let counters = old.counters();
        // Each has a port of its own, so that they spread over the queues.
        for _ in 0..60 {
            let client = crate::rig::kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
            client.send_to(&[0; 18], (rig.near.ipv4(), PORT)).unwrap();
        }
        let builder = port(rig);
        let opening = thread::spawn(move || builder.open().map(drop));
        let mut batch = joined.batch(1);
        assert_fails(joined.recv_timeout(&mut batch, PATIENCE), ErrorKind::Stopped, &[]);
        // The one that is empty comes first.
        let executor = Executor::new().cores([nix::sched::sched_getcpu().unwrap()]);
        executor.run([joined].into_iter().chain(old), |_| echo).unwrap();
        assert_eq!(counters.read().tx_packets, 60);
        opening.join().unwrap().unwrap();
    });
}
