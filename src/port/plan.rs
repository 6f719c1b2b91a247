//! Deciding what a port will bind, and refusing one that is sure to fail.
//!
//! Attaching a program resets many NICs, and so does detaching it again. So every check that needs no
//! attempt is made here first. Planning changes nothing, and works on a modelled device too.
//!
//! Whether the driver takes a native program is left to the attach. The limits differ between kernels, and
//! a program that is refused was never attached.

use super::config::{OPERATION, PortConfig, ProgramSource, UdpRings};
use crate::bind::{self, Directions, Precheck, SocketOptions, SocketSupport};
use crate::device::{Device, ProgramMode, Quirk};
use crate::error::{Error, Result};
use crate::program;
use crate::sys::process;
use crate::umem::{Census, Layout, Region};
use crate::want::{Fallback, FallbackKind, Want};

/// What a plan depends on besides the settings and the interface itself.
#[derive(Clone, Debug)]
pub(super) struct Environment {
    may_load_programs: bool,
    sockets: SocketSupport,
    /// In bytes. `None` if no limit applies.
    memlock_limit: Option<u64>,
    /// Empty unless the interface is a bond whose members can be bound in its place.
    pub(super) bond_members: Vec<Device>,
}

impl Environment {
    pub(super) fn read(config: &PortConfig, device: &Device) -> Result<Self> {
        Ok(Self {
            may_load_programs: program::has_capabilities(),
            sockets: SocketSupport::probe(&config.options, config.multi_buffer),
            memlock_limit: process::memlock_limit(),
            bond_members: device.bindable_members()?,
        })
    }
}

/// How a port is to be opened.
#[derive(Debug)]
pub(super) struct Plan<'a> {
    pub(super) config: &'a PortConfig,
    /// The interface as it was before anything was attached or bound.
    pub(super) device: &'a Device,
    pub(super) first_choice: SocketPlan,
    /// The bond itself, if the first choice is its members and only a preference.
    pub(super) second_choice: Option<SocketPlan>,
    /// The preferences that planning has already given up.
    pub(super) fallbacks: Vec<Fallback>,
    planner: Planner<'a>,
}

/// Which sockets to bind, and under what kind of program.
#[derive(Clone, Debug)]
pub(super) struct SocketPlan {
    pub(super) site: Site,
    pub(super) native: Want,
    pub(super) options: SocketOptions,
    /// Of each queue's UMEM.
    pub(super) frames: u32,
    pub(super) interfaces: Vec<InterfacePlan>,
}

/// Where a port's program and sockets go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Site {
    NamedInterface,
    BondMembers,
}

/// An interface, and the queues to bind there.
#[derive(Clone, Debug)]
pub(super) struct InterfacePlan {
    pub(super) device: Device,
    pub(super) queues: Vec<u32>,
}

/// Plans a port on `device` whose sockets have these `directions`.
pub(super) fn plan<'a>(
    config: &'a PortConfig,
    directions: Directions,
    device: &'a Device,
    environment: &'a Environment,
) -> Result<Plan<'a>> {
    let planner = Planner { config, directions, environment };
    planner.check_settings(device).map_err(|error| error.on(device.name()))?;

    let on_device = planner.plan_sockets(Site::NamedInterface, vec![device.clone()]);
    let mut second_choice = None;
    let mut fallbacks = Vec::new();
    let first_choice = if planner.is_worth_binding_members(device)? {
        let on_members = planner.plan_sockets(Site::BondMembers, environment.bond_members.clone());
        match on_members {
            // Only the members have native mode.
            _ if config.native_for_program()? == Want::Required => on_members?,
            Ok(on_members) => {
                second_choice = on_device.ok();
                on_members
            }
            Err(error) => {
                fallbacks.push(members_failed(&error));
                on_device?
            }
        }
    } else {
        on_device?
    };
    Ok(Plan { config, device, first_choice, second_choice, fallbacks, planner })
}

/// Why a bond is bound itself, when `error` came from its members.
pub(super) fn members_failed(error: &Error) -> Fallback {
    let member = error.interface().unwrap_or("a member");
    Fallback::new(FallbackKind::ZeroCopy, format!("on {member}, {}", error.reason()))
}

impl Plan<'_> {
    /// Whether the sockets of `choice` bind before the program is attached, to leave the carrier alone.
    pub(super) fn binds_first(&self, choice: &SocketPlan) -> bool {
        let devices = || choice.interfaces.iter().map(|interface| &interface.device);
        devices().any(|device| device.has(Quirk::DropsCarrierAtBind))
            && self.planner.can_bind_first(devices())
    }

    /// A new plan in the place of `earlier`, if attaching has added queues. `devices` are the interfaces of
    /// `earlier` as they are now.
    pub(super) fn for_added_queues(
        &self,
        earlier: &SocketPlan,
        devices: Vec<Device>,
    ) -> Result<Option<SocketPlan>> {
        let mut interfaces = earlier.interfaces.iter().zip(&devices);
        if interfaces.all(|(before, now)| before.queues == self.planner.queues_of(now)) {
            return Ok(None);
        }
        self.planner.plan_sockets(earlier.site, devices).map(Some)
    }
}

#[derive(Debug)]
struct Planner<'a> {
    config: &'a PortConfig,
    directions: Directions,
    environment: &'a Environment,
}

impl Planner<'_> {
    /// The checks that do not depend on which queues are bound.
    fn check_settings(&self, device: &Device) -> Result<()> {
        self.config.validate()?;
        if let Some(region) = &self.config.shared_umem {
            region.check_process()?;
        }
        if self.directions.receives() {
            self.check_program(device)?;
        }
        if self.needs_to_attach(device) && !self.environment.may_load_programs {
            return Err(program::missing_capabilities());
        }
        self.environment.sockets.check_socket_opens()
    }

    fn check_program(&self, device: &Device) -> Result<()> {
        let config = self.config;
        let refuse = |reason, remedy| Err(Error::invalid(OPERATION, reason, remedy));
        match &config.program {
            ProgramSource::Bundled(filter) => {
                let lacks_room = config.shared_umem.as_ref().is_some_and(|umem| !keeps_hints(umem));
                if !config.hints.is_empty() && lacks_room {
                    return refuse(
                        "the program writes hints, and the shared Umem has no room for them",
                        "build it with `UmemBuilder::rx_hints(true)`",
                    );
                }
                filter.check()
            }
            #[cfg(feature = "udp")]
            ProgramSource::Udp => Ok(()),
            _ if !config.hints.is_empty() => refuse(
                "only the bundled program writes hints",
                "have yours write a struct, and name it to `UmemBuilder::rx_metadata`",
            ),
            _ if config.sharing.starts_chain => refuse(
                "only the bundled program starts a chain",
                "load yours with `xdp-loader`, and use its pinned map",
            ),
            ProgramSource::Custom(_) => Ok(()),
            ProgramSource::Map(_) => {
                let is_native = device.program_mode() == Some(ProgramMode::Native);
                if config.native_for_program()? == Want::Required && !is_native {
                    return refuse(
                        "native mode is required, and no program is attached in it",
                        "attach yours to the driver first",
                    );
                }
                Ok(())
            }
        }
    }

    /// Whether the port cannot open without attaching a program.
    fn needs_to_attach(&self, device: &Device) -> bool {
        if self.directions.receives() {
            return self.config.foreign_map().is_none();
        }
        let needs_it_to_send =
            self.config.zero_copy() == Want::Required && !device.has(Quirk::SendsWithoutProgram);
        device.program_id().is_none() && (self.config.native == Want::Required || needs_it_to_send)
    }

    fn is_worth_binding_members(&self, bond: &Device) -> Result<bool> {
        let config = self.config;
        let members = &self.environment.bond_members;
        if members.is_empty() || !config.program.is_own() || !self.directions.receives() {
            return Ok(false);
        }
        // The process that is being taken over has found that it is not worth it.
        if config.sharing.inherited.on(bond).is_some() {
            return Ok(false);
        }
        let offers_zero_copy = |member: &Device| {
            // Members are bound with zero-copy required, which would override this driver's preference.
            if config.multi_buffer && member.has(Quirk::OverwritesTail) {
                return false;
            }
            match member.features() {
                Ok(Some(features)) => features.zero_copy,
                // Where the kernel does not tell, the bind will.
                Ok(None) => true,
                Err(_) => false,
            }
        };
        Ok(match config.native_for_program()? {
            Want::Never => false,
            Want::Required => true,
            Want::Preferred => {
                config.zero_copy() != Want::Never && members.iter().all(offers_zero_copy)
            }
        })
    }

    fn plan_sockets(&self, site: Site, devices: Vec<Device>) -> Result<SocketPlan> {
        let config = self.config;
        let mut native = config.native_for_program()?;
        let mut options = config.options.clone();
        options.sharers = config.sockets_per_queue;
        options.forbids_native = config.native == Want::Never;
        if site == Site::BondMembers && native != Want::Required {
            // Unless native mode is required, only zero-copy mode makes the members worth binding. Where
            // that mode would drop their links, it stays a preference, which each bind then gives up.
            native = Want::Required;
            let is_under_program = !self.can_bind_first(devices.iter());
            if devices.iter().all(|member| member.link_drop_at_bind(is_under_program).is_none()) {
                options = options.zero_copy(Want::Required);
            }
        }

        let mut interfaces = Vec::new();
        for device in devices {
            let queues = self.queues_of(&device);
            self.check_queues(&device, &queues)?;
            interfaces.push(InterfacePlan { device, queues });
        }
        let first_name = interfaces[0].device.name();
        let layout = self.plan_memory(&interfaces).map_err(|error| error.on(first_name))?;
        if config.udp.is_some() {
            options = UdpRings::size(options, layout.frames);
        }

        let sockets = SocketPlan { site, native, options, frames: layout.frames, interfaces };
        self.check_binds(&sockets, &layout)?;
        self.check_program_reaches(&sockets)?;
        Ok(sockets)
    }

    fn can_bind_first<'d>(&self, mut devices: impl Iterator<Item = &'d Device>) -> bool {
        let config = self.config;
        let may_use_zero_copy = match config.zero_copy() {
            Want::Required => true,
            // A take-over closes and binds under the program, whatever the order was at first.
            Want::Preferred => config.native != Want::Never && !config.may_be_taken_over(),
            Want::Never => false,
        };
        may_use_zero_copy
            && config.foreign_map().is_none()
            && devices.all(|device| device.program_id().is_none())
    }

    fn queues_of(&self, device: &Device) -> Vec<u32> {
        match &self.config.queues {
            Some(queues) => queues.clone(),
            None if self.directions.receives() => (0..device.rx_queues()).collect(),
            None => (0..device.tx_queues()).collect(),
        }
    }

    fn check_queues(&self, device: &Device, queues: &[u32]) -> Result<()> {
        let attach_may_add_queues = device.has(Quirk::GrowsQueues)
            && device.program_id().is_none()
            && self.config.native != Want::Never
            && self.directions.receives()
            && self.needs_to_attach(device);
        for &queue in queues {
            if attach_may_add_queues && queue < device.max_queues() {
                continue;
            }
            bind::check_queue(device, queue, self.directions)
                .map_err(|error| error.on_queue(device.name(), queue))?;
        }
        Ok(())
    }

    /// Gives the layout of each queue's UMEM, if all of them together fit the memlock limit.
    fn plan_memory(&self, interfaces: &[InterfacePlan]) -> Result<Layout> {
        let config = self.config;
        if let Some(region) = &config.shared_umem {
            // Once a socket has registered it, the others can share that and pin nothing.
            let is_pinned = region.accounts().registrations().next().is_some();
            if !is_pinned {
                self.check_memlock(&region.layout, 1)?;
            }
            return Ok(region.layout);
        }
        let mut umem = config.umem.clone();
        let mut queues = 0;
        for interface in interfaces {
            queues += interface.queues.len();
            if self.may_get_zero_copy(&interface.device) {
                umem.raise_default_frames(bind::frames_for_zero_copy(&interface.device));
            }
        }
        let memlock_limit = self.environment.memlock_limit;
        let mut layout = umem.planned_layout(queues, memlock_limit, config.multi_buffer)?;
        if let Some(UdpRings { frame_limit: Some(limit), .. }) = config.udp
            && queues > limit.above_queues
        {
            layout.frames = layout.frames.min(limit.frames);
        }
        self.check_memlock(&layout, queues)?;
        Ok(layout)
    }

    fn may_get_zero_copy(&self, device: &Device) -> bool {
        let lacks_it = matches!(device.features(), Ok(Some(features)) if !features.zero_copy);
        self.config.zero_copy() != Want::Never && self.config.native != Want::Never && !lacks_it
    }

    /// The user's other sockets count against the limit too, but only the bind can tell by how much.
    fn check_memlock(&self, layout: &Layout, umems: usize) -> Result<()> {
        match self.environment.memlock_limit {
            Some(limit) if layout.bytes() * umems as u64 > limit => {
                Err(bind::over_memlock_limit(layout, umems, limit))
            }
            _ => Ok(()),
        }
    }

    fn check_binds(&self, sockets: &SocketPlan, layout: &Layout) -> Result<()> {
        // A shared UMEM may have frames in use now, but their owners could give them back in time.
        let mut frames = Census { pool: layout.frames as usize, user: 0, kernel: 0, lost: 0 };
        for InterfacePlan { device, queues } in &sockets.interfaces {
            let precheck = Precheck {
                options: &sockets.options,
                directions: self.directions,
                device,
                features: device.features().ok().flatten(),
                layout,
                support: &self.environment.sockets,
            };
            for &queue in queues {
                let taken =
                    precheck.run(frames).map_err(|error| error.on_queue(device.name(), queue))?;
                if self.config.shared_umem.is_some() {
                    frames.pool -= taken;
                    frames.kernel += taken;
                }
            }
        }
        Ok(())
    }

    /// A bond takes a native program, but hands it to its members, and so no packet would reach a socket.
    fn check_program_reaches(&self, sockets: &SocketPlan) -> Result<()> {
        if !self.directions.receives() || sockets.native != Want::Required {
            return Ok(());
        }
        for InterfacePlan { device, .. } in &sockets.interfaces {
            if device.has(Quirk::PassesProgramDown) {
                let reason = device.effect_of(Quirk::PassesProgramDown);
                let remedy = "allow generic mode, or open the members or the VF";
                return Err(Error::invalid(OPERATION, reason, remedy).on(device.name()));
            }
        }
        Ok(())
    }
}

fn keeps_hints(umem: &Region) -> bool {
    umem.rx_format().is_some_and(|format| format.is_hints())
}

#[cfg(feature = "testing")]
#[cfg(test)]
mod tests {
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
            let mut host =
                Self::with(without_zero_copy(Model { name: "bond0", ..nic("bond", 16) }));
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
        Host::with(nic("virtio_net", 1)).refuses(
            with_metadata(),
            ErrorKind::Unsupported,
            "lacks it",
        );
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
}
