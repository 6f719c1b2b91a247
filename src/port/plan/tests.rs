//! Plans for modelled devices.

use nix::errno::Errno;

use super::*;
use crate::device::Features;
use crate::error::ErrorKind;
use crate::filter::Filter;
use crate::port::config::FrameLimit;
use crate::port::{Port, PortBuilder};
use crate::sys::ethtool::{Channels, Rings};
use crate::testing::Model;
use crate::umem::{Framing, Hint, Umem};

const MIB: u64 = 1 << 20;

fn port() -> PortBuilder {
    Port::builder("memory", Filter::all())
}

fn options() -> SocketOptions {
    SocketOptions::new()
}

fn nic(driver: &'static str, queues: u32) -> Model {
    let channels = Channels { rx: queues, tx: queues, combined: queues, max: 16 };
    Model { driver, channels, ..Model::default() }
}

fn without_zero_copy(model: Model) -> Model {
    let features = Features { zero_copy: false, zero_copy_max_pieces: 0, ..model.features };
    Model { features, ..model }
}

/// The inputs of a plan. At first they are root's, on a recent kernel, for sockets in both directions.
struct Host {
    device: Device,
    directions: Directions,
    environment: Environment,
}

impl Host {
    fn with(model: Model) -> Self {
        let environment = Environment {
            may_load_programs: true,
            sockets: SocketSupport::FULL,
            memlock_limit: None,
            bond_members: Vec::new(),
        };
        Self { device: model.device(), directions: Directions::Both, environment }
    }

    fn with_bond(members: [Model; 2]) -> Self {
        let mut host = Self::with(without_zero_copy(Model { name: "bond0", ..nic("bond", 16) }));
        for (name, member) in ["member0", "member1"].into_iter().zip(members) {
            host.environment.bond_members.push(Model { name, ..member }.device());
        }
        host
    }

    fn plan<'a, F: Framing>(&'a self, port: &'a PortBuilder<F>) -> Result<Plan<'a>> {
        plan(&port.config, self.directions, &self.device, &self.environment)
    }

    #[track_caller]
    fn accepts<F: Framing>(&self, port: PortBuilder<F>) -> SocketPlan {
        self.plan(&port).unwrap().first_choice
    }

    #[track_caller]
    fn refuses<F: Framing>(&self, port: PortBuilder<F>, kind: ErrorKind, words: &str) {
        let error = self.plan(&port).unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn by_default_every_queue_of_the_direction_is_bound() {
    let channels = Channels { rx: 2, tx: 3, combined: 0, max: 8 };
    let mut host = Host::with(Model { channels, ..Model::default() });
    assert_eq!(host.accepts(port()).interfaces[0].queues, [0, 1]);
    host.directions = Directions::Tx;
    assert_eq!(host.accepts(port()).interfaces[0].queues, [0, 1, 2]);
    assert_eq!(host.accepts(port().queues([2, 0, 2])).interfaces[0].queues, [0, 2]);
}

#[test]
fn a_queue_must_exist_in_each_direction_that_is_used() {
    let channels = Channels { rx: 4, tx: 2, combined: 0, max: 8 };
    let mut host = Host::with(Model { channels, ..Model::default() });
    host.refuses(port(), ErrorKind::NoSuchQueue, "queue 2: the interface has 2 transmit");
    host.directions = Directions::Rx;
    host.accepts(port());
    host.refuses(port().queues([4]), ErrorKind::NoSuchQueue, "4 receive");
}

#[test]
fn a_queue_that_the_program_may_add_is_left_to_the_bind() {
    let virtio = nic("virtio_net", 1);
    let host = Host::with(virtio);
    host.accepts(port().queues([2]));
    host.refuses(port().queues([16]), ErrorKind::NoSuchQueue, "queue 16");
    host.refuses(port().queues([2]).native(Want::Never), ErrorKind::NoSuchQueue, "queue 2");
    let attached = Host::with(Model { program: Some(ProgramMode::Native), ..virtio });
    attached.refuses(port().queues([2]), ErrorKind::NoSuchQueue, "queue 2");
}

#[test]
fn added_queues_share_the_memlock_limit() {
    let mut host = Host::with(nic("virtio_net", 1));
    host.environment.memlock_limit = Some(8 * MIB);
    let port = port();
    let plan = host.plan(&port).unwrap();
    let with_queues = |queues| {
        let now = vec![nic("virtio_net", queues).device()];
        plan.for_added_queues(&plan.first_choice, now).unwrap()
    };
    assert_eq!(plan.first_choice.frames, 1536);
    assert!(with_queues(1).is_none());
    assert_eq!(with_queues(3).unwrap().frames, 512);
}

#[test]
fn the_mtu_must_fit_a_frame_of_a_socket_that_receives() {
    let mut host = Host::with(Model { mtu: 9000, ..Model::default() });
    host.refuses(port(), ErrorKind::MtuTooLarge, "the MTU is 9000");
    host.accepts(port().multi_buffer());
    host.accepts(port().options(options().drop_oversize(true)));
    host.directions = Directions::Tx;
    host.accepts(port());
}

#[test]
fn the_umems_must_fit_the_memlock_limit_together() {
    let mut host = Host::with(nic("", 4));
    host.environment.memlock_limit = Some(8 * MIB);
    let with_frames = |frames| port().umem(Umem::builder().frames(frames));
    assert_eq!(host.accepts(port()).frames, 384);
    host.accepts(with_frames(512));
    host.refuses(with_frames(513), ErrorKind::ResourceLimit, "each of its 4 Umems needs 2052");

    let shared = |frames| port().shared_umem(&Umem::builder().frames(frames).build().unwrap());
    host.accepts(shared(2048));
    host.refuses(shared(2049), ErrorKind::ResourceLimit, "the Umem needs 8196 KiB");
}

#[test]
fn the_fill_rings_must_find_their_frames() {
    let host = Host::with(nic("", 2));
    let umem = Umem::builder().frames(64);
    let filling = |frames| port().options(options().fill_frames(frames));
    host.accepts(filling(64).umem(umem.clone()));
    host.refuses(filling(65).umem(umem.clone()), ErrorKind::OutOfFrames, "queue 0");
    let shared = umem.build().unwrap();
    host.accepts(filling(32).shared_umem(&shared));
    host.refuses(filling(33).shared_umem(&shared), ErrorKind::OutOfFrames, "queue 1");
}

#[test]
fn what_zero_copy_mode_lacks_is_refused_only_if_that_is_required() {
    let required = || port().zero_copy(Want::Required);
    assert_eq!(Host::with(nic("ice", 1)).accepts(required()).native, Want::Required);

    let host = Host::with(without_zero_copy(nic("tun", 1)));
    host.accepts(port());
    host.refuses(required(), ErrorKind::Unsupported, "the tun driver has no zero-copy");

    let host = Host::with(nic("mlx5_core", 1));
    let few = Umem::builder().frames(256);
    host.accepts(port().umem(few.clone()));
    host.refuses(required().umem(few), ErrorKind::Unsupported, "can stall");
    host.accepts(port().multi_buffer());
    host.refuses(required().multi_buffer(), ErrorKind::Unsupported, "no multi-buffer");
}

#[test]
fn the_default_umem_grows_with_the_nics_ring() {
    let with_ring = |driver, rx| Model { rings: Rings { rx, tx: 1024 }, ..nic(driver, 2) };
    let host = Host::with(with_ring("mlx5_core", 8192));
    // Required zero-copy mode is refused if the driver would get too few frames.
    assert_eq!(host.accepts(port().zero_copy(Want::Required)).frames, 13_824);
    assert_eq!(host.accepts(port()).frames, 13_824);
    assert_eq!(host.accepts(port().zero_copy(Want::Never)).frames, 8192);
    assert_eq!(host.accepts(port().umem(Umem::builder().frames(512))).frames, 512);

    let mut for_udp = port().zero_copy(Want::Required);
    for_udp.config.udp =
        Some(UdpRings { has_long_packets: false, frame_limit: None, is_replaceable: false });
    assert_eq!(host.accepts(for_udp).frames, 13_824);

    let frames = |model| Host::with(model).accepts(port()).frames;
    assert_eq!(frames(with_ring("mlx5_core", 1024)), 8192);
    assert_eq!(frames(with_ring("ice", 8160)), 13_784);
    assert_eq!(frames(without_zero_copy(with_ring("bnxt_en", 8191))), 8192);
}

#[test]
fn a_port_binds_first_only_where_that_spares_the_carrier() {
    let binds_first = |model, port: PortBuilder| {
        let host = Host::with(model);
        let plan = host.plan(&port).unwrap();
        plan.binds_first(&plan.first_choice)
    };
    let ice = nic("ice", 16);
    assert!(binds_first(ice, port()));
    assert!(binds_first(Model { max_mtu: 1500, ..nic("gve", 8) }, port()));
    assert!(!binds_first(nic("i40e", 16), port()));
    assert!(!binds_first(ice, port().native(Want::Never)));
    assert!(!binds_first(Model { program: Some(ProgramMode::Native), ..ice }, port()));
    // It binds under its program, and so gets copy mode if the host uses the link.
    assert!(!binds_first(ice, port().replaceable(true)));
    assert!(binds_first(ice, port().replaceable(true).zero_copy(Want::Required)));
}

#[test]
fn a_bonds_members_are_not_made_to_drop_their_links() {
    let wanted = |driver, port: PortBuilder| {
        let member = Model { is_used_by_host: true, ..nic(driver, 2) };
        let sockets = Host::with_bond([member, member]).accepts(port);
        assert_eq!(sockets.site, Site::BondMembers);
        sockets.options.wants_zero_copy()
    };
    assert_eq!(wanted("ice", port()), Want::Required);
    assert_eq!(wanted("ice", port().replaceable(true)), Want::Preferred);
    assert_eq!(wanted("ena", port()), Want::Preferred);
    assert_eq!(wanted("i40e", port().replaceable(true)), Want::Required);
}

#[test]
fn a_driver_that_has_withdrawn_native_mode_is_left_to_refuse_the_program() {
    let mut ena = without_zero_copy(nic("ena", 16));
    ena.features.native = false;
    Host::with(ena).accepts(port().zero_copy(Want::Required));
}

#[test]
fn the_last_setting_of_zero_copy_mode_wins() {
    let host = Host::with(Model::default());
    let wanted = |port: PortBuilder| host.accepts(port).options.wants_zero_copy();
    let never = || options().zero_copy(Want::Never);
    assert_eq!(wanted(port().zero_copy(Want::Required).options(never())), Want::Never);
    assert_eq!(wanted(port().options(never()).zero_copy(Want::Required)), Want::Required);
    assert_eq!(wanted(port().zero_copy(Want::Required).options(options())), Want::Required);
}

#[test]
fn required_checksum_offload_needs_metadata_and_a_mode_that_has_it() {
    let plain = || port().options(options().checksum_offload(Want::Required));
    let with_metadata = || plain().umem(Umem::builder().tx_metadata(true));
    let host = Host::with(Model::default());
    host.refuses(plain(), ErrorKind::Unsupported, "`tx_metadata`");
    host.accepts(with_metadata());
    host.refuses(with_metadata().zero_copy(Want::Required), ErrorKind::Unsupported, "lacks it");
    Host::with(nic("virtio_net", 1)).refuses(with_metadata(), ErrorKind::Unsupported, "lacks it");
}

#[test]
fn what_only_copy_mode_needs_is_refused_if_that_mode_is_certain() {
    let budget = || port().options(options().tx_budget(64));
    let mut host = Host::with(Model::default());
    host.environment.sockets.lacks_tx_budget = true;
    host.accepts(budget());
    host.refuses(budget().zero_copy(Want::Never), ErrorKind::Unsupported, "SKB_BUDGET");
    host.refuses(budget().native(Want::Never), ErrorKind::Unsupported, "SKB_BUDGET");

    let host = Host::with(without_zero_copy(Model::default()));
    let jumbo = || port().multi_buffer().options(options().comp_ring(64));
    host.accepts(jumbo().sockets_per_queue(3));
    host.refuses(jumbo().sockets_per_queue(4), ErrorKind::InvalidInput, "72 completion slots");
}

#[test]
fn an_old_kernel_has_no_multi_buffer_port() {
    let mut host = Host::with(Model::default());
    host.environment.sockets.lacks_multi_buffer = true;
    host.refuses(port().multi_buffer(), ErrorKind::Unsupported, "Linux 6.6");
}

#[test]
fn capabilities_are_asked_for_only_where_they_are_used() {
    let mut host = Host::with(Model::default());
    host.environment.may_load_programs = false;
    host.refuses(port(), ErrorKind::PermissionDenied, "load the XDP program");
    host.directions = Directions::Tx;
    host.accepts(port());
    host.refuses(port().native(Want::Required), ErrorKind::PermissionDenied, "XDP program");
    host.environment.sockets.refusal = Some(Errno::EPERM);
    host.refuses(port(), ErrorKind::PermissionDenied, "CAP_NET_RAW");
}

#[test]
fn a_shared_umem_must_have_room_for_hints() {
    let host = Host::with(Model::default());
    let on_umem = |keeps_hints| {
        let umem = Umem::builder().frames(64).rx_hints(keeps_hints).build().unwrap();
        port().hints([Hint::Headers]).shared_umem(&umem)
    };
    host.accepts(on_umem(true));
    host.refuses(on_umem(false), ErrorKind::InvalidInput, "rx_hints(true)");
}

#[test]
fn a_bonds_members_come_first_where_all_have_zero_copy() {
    let host = Host::with_bond([nic("ice", 2), nic("ice", 1)]);
    let port = port();
    let plan = host.plan(&port).unwrap();
    assert_eq!(plan.first_choice.site, Site::BondMembers);
    assert_eq!(plan.first_choice.interfaces.len(), 2);
    assert_eq!(plan.first_choice.options.wants_zero_copy(), Want::Required);
    assert_eq!(plan.second_choice.unwrap().site, Site::NamedInterface);
    assert_eq!(host.accepts(port.clone().zero_copy(Want::Never)).site, Site::NamedInterface);

    let host = Host::with_bond([nic("ice", 1), without_zero_copy(nic("tun", 1))]);
    assert_eq!(host.accepts(port.clone()).site, Site::NamedInterface);
    assert_eq!(host.accepts(port.native(Want::Required)).site, Site::BondMembers);
}

#[test]
fn a_bond_is_bound_itself_if_a_member_would_fail() {
    let host = Host::with_bond([nic("ice", 2), nic("ice", 1)]);
    let port = port().queues([1]);
    let plan = host.plan(&port).unwrap();
    assert_eq!(plan.first_choice.site, Site::NamedInterface);
    assert!(plan.fallbacks[0].reason().starts_with("on member1, "), "{:?}", plan.fallbacks);
    host.refuses(port.native(Want::Required), ErrorKind::NoSuchQueue, "member1 queue 1");
}

#[test]
fn native_mode_is_refused_where_the_program_would_run_elsewhere() {
    let host = Host::with(nic("hv_netvsc", 1));
    host.accepts(port());
    host.refuses(port().native(Want::Required), ErrorKind::InvalidInput, "the VF");
}

#[test]
fn rings_for_udp_follow_the_frames_of_each_queue() {
    let frame_limit = Some(FrameLimit { above_queues: 8, frames: 2560 });
    let mut port = port();
    port.config.udp =
        Some(UdpRings { has_long_packets: false, frame_limit, is_replaceable: false });
    for (queues, frames, tx_ring) in [(8, 8192, 1024), (9, 2560, 256)] {
        let sockets = Host::with(nic("", queues)).accepts(port.clone());
        assert_eq!(sockets.frames, frames);
        let mut expected = options()
            .fill_frames(frames / 4 * 3)
            .comp_ring(frames.next_power_of_two())
            .tx_ring(tx_ring);
        expected.has_deepest_rx_ring = true;
        assert_eq!(format!("{:?}", sockets.options), format!("{expected:?}"));
    }
}
