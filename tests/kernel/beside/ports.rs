//! A handler that sends on every port of its run.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use xskit::executor::{Executor, Ports};
use xskit::packet::udp;
use xskit::testing::VethPair;
use xskit::umem::Framing;
use xskit::{Batch, ErrorKind, Filter, Mode, Port, PortBuilder, Umem};

use super::{StopOnDrop, random_bytes};
use crate::allocation::allocations_in;
use crate::rig::{PORT, Rig, datagram, kernel_socket, numbered, scaled, skip, wait_until};

in_every_mode!(a_port_sends_for_the_worker_of_another);

/// Links to one host each, with these numbers of queues. Their near ends are beside the rig's.
fn links<const COUNT: usize>(rig: &Rig, queues: [u32; COUNT], mtu: u32) -> [VethPair; COUNT] {
    std::array::from_fn(|index| {
        let builder = VethPair::builder().near_end(rig.near.namespace(), &format!("link{index}"));
        builder.queues(queues[index]).mtu(mtu).unfinished_checksums(false).build().unwrap()
    })
}

fn builder_on(link: &VethPair) -> PortBuilder {
    Port::builder(link.near().name(), Filter::udp_port(PORT))
}

fn host_on(link: &VethPair) -> UdpSocket {
    let host = kernel_socket(link.far(), (link.far().ipv4(), 0).into());
    host.connect((link.near().ipv4(), PORT)).unwrap();
    host
}

/// Runs `handler` on `ports` for as long as `test` takes.
fn while_running<F: Framing, H>(
    ports: impl IntoIterator<Item = Port<xskit::socket::Duplex, F>> + Send,
    make_handler: impl Fn() -> H + Sync,
    test: impl FnOnce(),
) where
    H: FnMut(&mut Batch<F>, &mut Ports<'_, F>) -> xskit::Result<()>,
{
    let executor = Executor::new();
    let handle = executor.handle();
    thread::scope(|scope| {
        let run = scope.spawn(|| executor.run_ports(ports, |_| make_handler()));
        let stop = StopOnDrop(&handle);
        test();
        drop(stop);
        run.join().unwrap().unwrap();
    });
}

/// Makes a datagram one from the near end to `port` at the far end. All links have the same addresses.
fn turn_towards(packet: &mut [u8], port: u16) {
    udp::reflect(packet).unwrap();
    xskit::packet::ip::Editor::new(packet).unwrap().set_destination_port(port).unwrap();
}

#[test]
fn packets_go_from_every_port_to_every_port_in_order_with_or_without_one_umem() {
    for shares_umem in [false, true] {
        Rig::with(Mode::Native, |rig| {
            let links = links(rig, [1, 3, 2], 1500);
            let umem = Umem::builder().frames(6 * 4096).build().unwrap();
            let ports = links.each_ref().map(|link| match shares_umem {
                true => builder_on(link).shared_umem(&umem).open().unwrap(),
                false => builder_on(link).open().unwrap(),
            });
            let hosts = links.each_ref().map(host_on);
            let host_ports = hosts.each_ref().map(|host| host.local_addr().unwrap().port());
            let allocations = &AtomicUsize::new(0);
            // The first byte of a payload names the port to leave by, and the second that which it came from.
            let make_handler = || {
                let mut sorted = [0; 3].map(|_| umem.batch(64));
                move |batch: &mut Batch, ports: &mut Ports<'_>| {
                    let forward = || {
                        let choose = |packet: &mut xskit::Packet<'_>| {
                            assert_eq!(usize::from(packet[43]), ports.arrival());
                            let to = usize::from(packet[42]);
                            turn_towards(packet, host_ports[to]);
                            Some(to)
                        };
                        batch.sort_into(&mut sorted, choose).unwrap();
                        for (port, batch) in sorted.iter_mut().enumerate() {
                            ports.send_all(port, batch).unwrap();
                        }
                        assert_eq!(
                            ports.try_send(3, batch).unwrap_err().kind(),
                            ErrorKind::InvalidInput
                        );
                    };
                    allocations.fetch_add(allocations_in(forward), Relaxed);
                    Ok(())
                }
            };
            while_running(ports, make_handler, || {
                // More than any UMEM has frames.
                for round in 0..scaled(60) {
                    for (from, to) in (0..9).map(|pair| (pair / 3, pair % 3)) {
                        let payload =
                            |number| [&[to, from][..], &numbered(round + number)].concat();
                        for number in 0..100 {
                            hosts[usize::from(from)].send(&payload(number)).unwrap();
                        }
                        for number in 0..100 {
                            assert_eq!(datagram(&hosts[usize::from(to)]), payload(number));
                        }
                    }
                }
            });
            assert_eq!(allocations.load(Relaxed), 0);
        });
    }
}

/// The rig's port gets no packet, so its own worker sleeps.
fn a_port_sends_for_the_worker_of_another(rig: &Rig) {
    let [link] = links(rig, [1], 1500);
    let ports = [builder_on(&link).open().unwrap(), rig.port(Filter::none()).open().unwrap()];
    let sender = host_on(&link);
    let receiver = rig.client();
    let (from, to) = (rig.near.endpoint(PORT), rig.far.endpoint(PORT));
    let make_handler = || {
        move |batch: &mut Batch, ports: &mut Ports<'_>| {
            for mut packet in &mut *batch {
                let built = udp::build(from, to, udp::parse(&packet)?.payload)?;
                packet.copy_from_slice(&built);
            }
            ports.send_all(1, batch)
        }
    };
    while_running(ports, make_handler, || {
        for number in 0..2500 {
            sender.send(&numbered(number)).unwrap();
            if number % 50 == 49 {
                for earlier in number - 49..=number {
                    assert_eq!(datagram(&receiver), numbered(earlier));
                }
            }
        }
    });
    link.near().delete().unwrap();
}

#[test]
fn a_port_that_is_down_holds_up_no_other_and_sends_its_packets_when_it_is_back() {
    Rig::with(Mode::Native, |rig| {
        let links = links(rig, [1, 1], 1500);
        let ports = links.each_ref().map(|link| builder_on(link).open().unwrap());
        let hosts = links.each_ref().map(host_on);
        let host_ports = hosts.each_ref().map(|host| host.local_addr().unwrap().port());
        let refused = &AtomicUsize::new(0);
        let umem = ports[0].sockets()[0].umem();
        let make_handler = || {
            let mut sorted = [umem.batch(64), umem.batch(64)];
            move |batch: &mut Batch, ports: &mut Ports<'_>| {
                batch.sort_into(&mut sorted, |packet| {
                    let to = usize::from(packet[42]);
                    turn_towards(packet, host_ports[to]);
                    Some(to)
                })?;
                for (port, batch) in sorted.iter_mut().enumerate() {
                    ports.try_send(port, batch)?;
                    refused.fetch_add(batch.len(), Relaxed);
                    batch.clear();
                }
                Ok(())
            }
        };
        links[1].near().set_up(false).unwrap();
        while_running(ports, make_handler, || {
            wait_until("the TX ring is full", || {
                for _ in 0..20 {
                    hosts[0].send(&[1]).unwrap();
                }
                hosts[0].send(&[0]).unwrap();
                assert_eq!(datagram(&hosts[0]), [0]);
                refused.load(Relaxed) > 0
            });
            links[1].near().set_up(true).unwrap();
            assert_eq!(datagram(&hosts[1]), [1]);
        });
    });
}

#[test]
fn a_run_ends_when_its_ports_are_taken_over() {
    Rig::with(Mode::Native, |rig| {
        let links = links(rig, [1, 1], 1500);
        let open = || {
            links
                .each_ref()
                .map(|link| builder_on(link).replaceable(true).take_over(true).open().unwrap())
        };
        let echo = |batch: &mut Batch, ports: &mut Ports<'_>| {
            batch.retain_mut(|packet| udp::reflect(packet).is_ok());
            ports.send_all(ports.arrival(), batch)
        };
        let hosts = links.each_ref().map(host_on);
        let mut ports = open();
        for _ in 0..scaled(20) {
            let old = thread::spawn(move || Executor::new().run_ports(ports, |_| echo));
            for host in &hosts {
                host.send(b"served").unwrap();
                assert_eq!(datagram(host), b"served");
            }
            ports = open();
            old.join().unwrap().unwrap();
        }
    });
}

#[test]
fn a_packet_that_is_too_long_for_a_port_is_dropped_and_counted() {
    Rig::with(Mode::Native, |rig| {
        let links = links(rig, [1, 1], 1500);
        links[0].near().set_mtu(3000).unwrap();
        links[0].far().set_mtu(3000).unwrap();
        let small_frames = builder_on(&links[1]).umem(Umem::builder().frame_size(2048));
        let ports = [builder_on(&links[0]).open().unwrap(), small_frames.open().unwrap()];
        let counters = ports[1].counters();
        let hosts = links.each_ref().map(host_on);
        let port = hosts[1].local_addr().unwrap().port();
        let forward = |batch: &mut Batch, ports: &mut Ports<'_>| {
            for mut packet in &mut *batch {
                turn_towards(&mut packet, port);
            }
            ports.send_all(1, batch)
        };
        while_running(
            ports,
            || forward,
            || {
                hosts[0].send(&[7; 2900]).unwrap();
                hosts[0].send(b"fits").unwrap();
                assert_eq!(datagram(&hosts[1]), b"fits");
            },
        );
        assert_eq!(counters.read().drops.tx_dropped, 1);
    });
}

#[test]
fn jumbo_frames_are_copied_between_umems_of_different_frame_sizes() {
    Rig::with(Mode::Native, |rig| {
        let links = links(rig, [1, 1], 9000);
        let open = |link, frame_size| {
            builder_on(link).umem(Umem::builder().frame_size(frame_size)).multi_buffer().open()
        };
        let ports = match (open(&links[0], 4096), open(&links[1], 2048)) {
            (Err(error), _) if error.kind() == ErrorKind::Unsupported => return skip(error),
            (one, other) => [one.unwrap(), other.unwrap()],
        };
        // The two hosts have the same address and port, so a packet only needs its ends swapped.
        let hosts = links
            .each_ref()
            .map(|link| kernel_socket(link.far(), (link.far().ipv4(), PORT).into()));
        let make_handler = || {
            |batch: &mut Batch<_>, ports: &mut Ports<'_, xskit::umem::MultiBuffer>| {
                for mut first in batch.packets_mut().filter_map(|mut pieces| pieces.next()) {
                    xskit::packet::swap_macs(&mut first);
                    first[26..34].rotate_left(4);
                }
                ports.send_all(1 - ports.arrival(), batch)
            }
        };
        while_running(ports, make_handler, || {
            let mut buffer = [0; 9000];
            for (from, len) in [(0, 8900), (1, 8900), (0, 1800), (1, 10), (0, 3900)] {
                hosts[from].send_to(&random_bytes(len), (rig.near.ipv4(), PORT)).unwrap();
                let received = hosts[1 - from].recv(&mut buffer).unwrap();
                assert_eq!(buffer[..received], random_bytes(len));
            }
        });
    });
}
