//! Opening a port: choosing its interfaces and its mode, and attaching its program.

use std::sync::Arc;

use super::builder::{PortBuilder, Steering};
use super::opened::Port;
use super::sockets::CARRIER_WAIT;
use super::{bond, succession};
use crate::bind::{self, Binding};
use crate::device::{Device, ProgramMode, Quirk};
use crate::error::{Error, ErrorKind, Result};
use crate::filter::Filter;
use crate::program::{Attached, Program, ProgramBuilder, check_sockets_per_queue};
use crate::queue::BondMember;
use crate::socket::{Direction, Duplex, RecvOnly, SendOnly, Socket};
use crate::takeover::Predecessor;
use crate::trace;
#[cfg(doc)]
use crate::umem::UmemBuilder;
use crate::umem::{Framing, Umem};
use crate::want::{Fallback, FallbackKind, Want};

const OPERATION: &str = "open a port";

impl<F: Framing> PortBuilder<F> {
    /// Attaches the program and binds sockets that receive and send. That resets many NICs, so
    /// on one that is switched on it waits up to ten seconds for the link.
    ///
    /// On a [bond](crate::manual::reference::devices#bonds-vlans-and-bridges) it binds the members
    /// where that gives zero-copy mode, or native mode is required.
    ///
    /// # Errors
    ///
    /// Those of [`UmemBuilder::build`], [`ProgramBuilder::attach`](crate::ProgramBuilder::attach)
    /// and [`Binding::rx_tx`]. Nothing stays attached or bound.
    pub fn open(&self) -> Result<Port<Duplex, F>> {
        self.open_sized(|builder, _| Ok(builder))
    }

    /// Like [`open`](Self::open), for settings that depend on the number of queues. That is known only
    /// once the program is attached, and `size` is then told.
    pub(crate) fn open_sized(
        &self,
        size: impl Fn(Self, usize) -> Result<Self>,
    ) -> Result<Port<Duplex, F>> {
        self.open_receiving(&size, &|binding, umem| Socket::new(binding.rx_tx(umem)?))
    }

    /// Like [`open`](Self::open), with sockets that only receive.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    pub fn open_receivers(&self) -> Result<Port<RecvOnly, F>> {
        self.open_receiving(&|it, _| Ok(it), &|binding, umem| Socket::receiver(binding.rx(umem)?))
    }

    /// Binds sockets that only send, on the transmit queues. The filter, or your program, is not used.
    ///
    /// Many drivers send in zero-copy mode only under a native program, so in that mode one that
    /// passes everything is attached, unless the interface already has one. So it is if native mode
    /// is required. If that fails, such a driver gets copy mode.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    pub fn open_senders(&self) -> Result<Port<SendOnly, F>> {
        let (device, _) = self.check()?;
        let targets = [self.target(device.clone(), Device::tx_queues, None)];
        let bind = |builder: &Self| {
            builder.bind(&targets, None, |binding, umem| Socket::sender(binding.tx(umem)?))
        };
        let mut sockets = bind(self)?;
        let zero_copy = sockets.iter().any(|socket| socket.info().is_zero_copy());
        let (mut program, mut fallbacks) = (None, Vec::new());
        if (zero_copy || self.native == Want::Required) && device.program_id().is_none() {
            let cannot_send = !device.has(Quirk::SendsWithoutProgram);
            let passing = Program::builder(Filter::none()).multi_buffer(F::MULTI);
            match passing.native(Want::Required).attach(&self.interface) {
                Ok(attached) => program = Some(Attached::Bundled(Arc::new(attached))),
                Err(error) if self.native == Want::Required => return Err(error),
                Err(error) if cannot_send && self.wants_zero_copy() == Want::Required => {
                    return Err(error);
                }
                Err(error) => {
                    fallbacks.push(Fallback::new(FallbackKind::NativeXdp, error.reason()));
                    if cannot_send {
                        drop(sockets);
                        sockets = bind(&self.clone().zero_copy(Want::Never))?;
                        fallbacks
                            .push(Fallback::new(FallbackKind::ZeroCopy, "it needs native XDP"));
                    }
                }
            }
        }
        let is_native = program.is_some();
        self.finish(&device, sockets, program, is_native, fallbacks)
    }

    fn open_receiving<D: Direction>(
        &self,
        size: &impl Fn(Self, usize) -> Result<Self>,
        bind: &impl Fn(&Binding, &Umem<F>) -> Result<Socket<D, F>>,
    ) -> Result<Port<D, F>> {
        let (device, native) = self.check()?;
        let is_in_use = || {
            Ok::<_, Error>(device.program_id().is_some() || !device.bindable_members()?.is_empty())
        };
        let offer = match self.takes_over && is_in_use()? {
            true => succession::find(&device, self.first_queue(), self.other_user),
            false => Err(None),
        };
        let offer = match offer {
            Ok(offer) => offer,
            Err(refusal) => {
                let explains = |error: &Error| {
                    matches!(error.kind(), ErrorKind::Busy | ErrorKind::PermissionDenied)
                };
                let opened = self.open_on(&device, native, None, size, bind);
                return opened
                    .map_err(|error| refusal.filter(|_| explains(&error)).unwrap_or(error));
            }
        };
        let mut builder = self.clone();
        builder.sharing.inherited = offer.links;
        let port = builder.open_on(&device, native, Some(&offer.from), size, bind)?;
        let process = offer.from.process();
        trace::info(
            "took_over",
            device.name(),
            format_args!("it has taken over from process {process}"),
        );
        Ok(port)
    }

    fn open_on<D: Direction>(
        &self,
        device: &Device,
        native: Want,
        old: Option<&Predecessor>,
        size: &impl Fn(Self, usize) -> Result<Self>,
        bind: &impl Fn(&Binding, &Umem<F>) -> Result<Socket<D, F>>,
    ) -> Result<Port<D, F>> {
        let mut fallbacks = Vec::new();
        let members = self.members_to_bind(device, native)?;
        if let (Steering::Bundled(filter), [_, ..]) = (&self.steering, &members[..]) {
            let required = native == Want::Required;
            let builder =
                if required { self.clone() } else { self.clone().zero_copy(Want::Required) };
            let opened = bond::follow(device, &members).and_then(|states| {
                let program = self.bundled(filter, Want::Required).attach_to_members(&members)?;
                let members = members.iter().zip(states.into_iter().map(Some));
                let program = Some(Attached::Bundled(Arc::new(program)));
                builder.bind_under((program, old), device, members, size, bind, Vec::new())
            });
            match opened {
                Err(error) if !required && error.kind() != ErrorKind::Busy => {
                    let member = error.interface().unwrap_or("a member");
                    let reason = format!("on {member}, {}", error.reason());
                    fallbacks.push(Fallback::new(FallbackKind::ZeroCopy, reason));
                }
                result => return result,
            }
        }
        // The program comes first, since the sockets' mode depends on where it runs.
        let program = self.attach(device, native)?;
        self.bind_under((program, old), device, [(device, None)].into_iter(), size, bind, fallbacks)
    }

    /// The members of a bond, if it is worth binding those instead.
    fn members_to_bind(&self, device: &Device, native: Want) -> Result<Vec<Device>> {
        let members = device.bindable_members()?;
        // Where the kernel does not tell, the bind will.
        let may_have_zero_copy = |member: &Device| {
            member.features().is_ok_and(|has| has.is_none_or(|has| has.zero_copy))
        };
        // They are bound with zero-copy required, which would override this preference.
        let prefers_copy = |member: &Device| {
            F::MULTI
                && member.has(Quirk::OverwritesTail)
                && self.wants_zero_copy() != Want::Required
        };
        let is_worth_it = match native {
            // The process before has found that it is not.
            _ if self.sharing.inherited.on(device).is_some() => false,
            Want::Never => false,
            Want::Required => true,
            Want::Preferred => {
                self.wants_zero_copy() != Want::Never
                    && members.iter().all(|it| may_have_zero_copy(it) && !prefers_copy(it))
            }
        };
        Ok(if is_worth_it { members } else { Vec::new() })
    }

    /// Binds `interfaces`, which are `device` or its members, and has `program` feed their sockets.
    fn bind_under<'a, D: Direction>(
        &self,
        (program, old): (Option<Attached>, Option<&Predecessor>),
        device: &Device,
        interfaces: impl Iterator<Item = (&'a Device, Option<Arc<BondMember>>)>,
        size: &impl Fn(Self, usize) -> Result<Self>,
        bind: &impl Fn(&Binding, &Umem<F>) -> Result<Socket<D, F>>,
        mut fallbacks: Vec<Fallback>,
    ) -> Result<Port<D, F>> {
        let mut targets = Vec::new();
        for (before, bond_member) in interfaces {
            if before.has(Quirk::PostsBeforeFailing) && before.is_up() {
                // Without one, the bind chooses copy mode.
                let _ = before.wait_for_carrier(CARRIER_WAIT);
            }
            // Attaching may have added queues.
            targets.push(self.target(
                Device::query(before.name())?,
                Device::rx_queues,
                bond_member,
            ));
        }
        let queues = targets.iter().map(|target| target.queues.len()).sum();
        let sockets = size(self.clone(), queues)?.bind(&targets, old, bind)?;
        for (socket, slot) in sockets.iter().zip((0..self.sockets_per_queue).cycle()) {
            let key = socket.info().queue() * self.sockets_per_queue + slot;
            match (&program, &self.steering) {
                (Some(Attached::Bundled(program)), _) => program.register_slot(socket, slot)?,
                (Some(Attached::Custom(program)), _) => program.socket_map().insert(key, socket)?,
                // The key is for a socket that joins later.
                (None, Steering::Map(_)) if self.spare_slots > 0 => {}
                (None, Steering::Map(map)) => map.insert(key, socket)?,
                (None, _) => unreachable!("only a port over a map attaches no program"),
            }
        }
        program.iter().try_for_each(Attached::activate)?;
        let found_native = device.program_mode() == Some(ProgramMode::Native);
        let is_native = program.as_ref().map_or(found_native, Attached::is_native);
        fallbacks.extend(program.iter().flat_map(Attached::fallbacks).cloned());
        self.finish(device, sockets, program, is_native, fallbacks)
    }

    fn bundled(&self, filter: &Filter, native: Want) -> ProgramBuilder {
        let mut program = Program::builder(filter.clone())
            .native(native)
            .multi_buffer(F::MULTI)
            .sockets_per_queue(self.sockets_per_queue + self.spare_slots)
            .hints(self.hints.iter().copied());
        program.sharing = Some(self.sharing.clone());
        self.for_host.into_iter().fold(program, ProgramBuilder::for_host)
    }

    fn attach(&self, device: &Device, native: Want) -> Result<Option<Attached>> {
        let refuse =
            |reason, remedy| Err(Error::invalid(OPERATION, reason, remedy).on(&self.interface));
        Ok(match &self.steering {
            Steering::Bundled(filter) => {
                let program = self.bundled(filter, native).attach(&self.interface)?;
                Some(Attached::Bundled(Arc::new(program)))
            }
            _ if !self.hints.is_empty() => {
                return refuse(
                    "only the bundled program writes hints",
                    "have yours write a struct, and name it to `UmemBuilder::rx_metadata`",
                );
            }
            _ if self.sharing.starts_chain => {
                return refuse(
                    "only the bundled program starts a chain",
                    "load yours with `xdp-loader`, and use its pinned map",
                );
            }
            Steering::Custom(program) => {
                let program = program
                    .clone()
                    .native(native)
                    .attach_sharing(&self.interface, &self.sharing)?;
                Some(Attached::Custom(Arc::new(program)))
            }
            Steering::Map(_) => match (native, device.program_mode()) {
                (Want::Required, mode) if mode != Some(ProgramMode::Native) => {
                    return refuse(
                        "native mode is required, and no program is attached in it",
                        "attach yours to the driver first",
                    );
                }
                _ => None,
            },
        })
    }

    fn wants_zero_copy(&self) -> Want {
        self.socket_options().zero_copy
    }

    /// Checks the settings, and gives the interface and how much its program should want native mode.
    fn check(&self) -> Result<(Device, Want)> {
        let invalid =
            |reason, remedy| Err(Error::invalid(OPERATION, reason, remedy).on(&self.interface));
        self.umem.validate().map_err(|error| error.on(&self.interface))?;
        self.options.validate().map_err(|error| error.on(&self.interface))?;
        let Some(native) = bind::native_for(&self.socket_options(), self.native) else {
            return invalid(
                "zero-copy is required, but generic mode has none",
                "drop one of the two",
            );
        };
        if self.queues.as_ref().is_some_and(Vec::is_empty) {
            return invalid("the list of queues is empty", "name at least one, or leave it unset");
        }
        check_sockets_per_queue(self.sockets_per_queue)
            .map_err(|error| error.on(&self.interface))?;
        Ok((Device::query(&self.interface)?, native))
    }
}
