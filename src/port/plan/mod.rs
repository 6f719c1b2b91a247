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
mod tests;
