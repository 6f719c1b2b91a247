//! Binding a port's sockets, and making a `Port` of them.

use std::sync::Arc;
use std::time::Duration;

use super::builder::PortBuilder;
use super::opened::Port;
use super::program_counts::ProgramCounts;
use super::{succession, watch};
use crate::bind::{Binding, SocketOptions};
use crate::device::Device;
use crate::dump;
use crate::error::{Error, ErrorKind, Result};
use crate::program::{Attached, Fallbacks};
use crate::queue::{BondMember, Roster};
use crate::socket::{Direction, Kept, Socket};
use crate::takeover::Predecessor;
use crate::trace;
use crate::umem::{Framing, Umem};
use crate::want::{Fallback, FallbackKind, Want};

/// Attaching resets many NICs, and a copper link takes seconds to negotiate.
pub(super) const CARRIER_WAIT: Duration = Duration::from_secs(10);

/// An interface, and the queues to bind there.
pub(super) struct Target {
    device: Device,
    pub(super) queues: Vec<u32>,
    bond_member: Option<Arc<BondMember>>,
}

impl<F: Framing> PortBuilder<F> {
    pub(super) fn first_queue(&self) -> u32 {
        self.queues.iter().flatten().next().copied().unwrap_or(0)
    }

    pub(super) fn socket_options(&self) -> SocketOptions {
        let mut options =
            self.zero_copy.into_iter().fold(self.options.clone(), SocketOptions::zero_copy);
        options.sharers = self.sockets_per_queue;
        options.forbids_native = self.native == Want::Never;
        options
    }

    pub(super) fn target(
        &self,
        device: Device,
        count: fn(&Device) -> u32,
        bond_member: Option<Arc<BondMember>>,
    ) -> Target {
        let queues = self.queues.clone().unwrap_or_else(|| (0..count(&device)).collect());
        Target { device, queues, bond_member }
    }

    /// With `old`, it asks that process for the queues at the last moment.
    pub(super) fn bind<D: Direction>(
        &self,
        targets: &[Target],
        old: Option<&Predecessor>,
        bind: impl Fn(&Binding, &Umem<F>) -> Result<Socket<D, F>>,
    ) -> Result<Vec<Socket<D, F>>> {
        let umems = targets.iter().map(|target| target.queues.len()).sum();
        let mut planned = Vec::new();
        for Target { device, queues, bond_member } in targets {
            let mut own_umem = self.umem.clone().near(device.numa_node());
            if !self.hints.is_empty() {
                own_umem = own_umem.rx_hints(true);
            }
            let mut options = self.socket_options();
            options.bond_member.clone_from(bond_member);
            for &queue in queues {
                let located = |error: Error| error.on_queue(device.name(), queue);
                let umem = self
                    .shared_umem
                    .clone()
                    .map_or_else(|| own_umem.build_one_of(umems), Ok)
                    .map_err(located)?;
                let binding = Binding::new(device.name(), queue).options(options.clone());
                old.map_or(Ok(()), |_| binding.check_receiving(device, &umem)).map_err(located)?;
                planned.push((binding, options.clone(), umem));
            }
        }
        if let Some(old) = old {
            planned.iter().for_each(|(_, _, umem)| umem.region.prefault());
            old.release().map_err(|error| error.on(&self.interface))?;
        }
        let mut sockets = Vec::new();
        for (binding, options, umem) in planned {
            let first = sockets.len();
            sockets.push(bind(&binding, &umem)?);
            for _ in 1..self.sockets_per_queue {
                let joined = sockets[first].join(&options)?;
                sockets.push(joined);
            }
        }
        Ok(sockets)
    }

    /// What the sockets keep alive together.
    fn keep(&self, device: &Device, receives: bool, program: Option<Attached>) -> Result<Kept> {
        let dump = self.is_dumpable.then(|| dump::Offer::new(device.name(), device.index()));
        let offer = || {
            let (roster, links) =
                (Roster::default(), program.iter().map(Attached::links).collect());
            succession::offer(device, self.first_queue(), roster.clone(), links)
                .map(|server| (server, roster))
        };
        let succession = (self.is_replaceable && receives).then(offer).transpose()?;
        Ok(Kept { succession, dump: dump.transpose()?, _program: program })
    }

    /// Gathers the sockets' fallbacks, and waits for the link. `device` is the interface as it was before
    /// anything was attached or bound.
    pub(super) fn finish<D: Direction>(
        &self,
        device: &Device,
        mut sockets: Vec<Socket<D, F>>,
        program: Option<Attached>,
        is_native: bool,
        mut fallbacks: Vec<Fallback>,
    ) -> Result<Port<D, F>> {
        let kept =
            Arc::new(self.keep(device, sockets.iter().all(Socket::receives), program.clone())?);
        for socket in &mut sockets {
            for fallback in [socket.info().fallbacks(), socket.umem().fallbacks()].concat() {
                if !fallbacks.contains(&fallback) {
                    fallbacks.push(fallback);
                }
            }
            socket.keep(Arc::clone(&kept));
        }
        // A NIC that is up but had no carrier may be recovering from an earlier program's detach, so it is
        // waited for too. A software interface has no link to negotiate.
        if device.has_carrier() || (device.is_up() && !device.is_software()) {
            match device.wait_for_carrier(CARRIER_WAIT) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    fallbacks.push(Fallback::new(FallbackKind::Link, error.reason()));
                }
                result => result?,
            }
        }
        let bundled = program.as_ref().and_then(Attached::bundled).map(Arc::downgrade);
        let program_counts = Arc::new(ProgramCounts::new(bundled.unwrap_or_default(), &fallbacks));
        let port = Port {
            sockets,
            program,
            is_native,
            fallbacks: Fallbacks::new(&fallbacks),
            program_counts,
        };
        if trace::is_on() {
            let (mode, count) = (port.mode(), port.sockets.len() / self.sockets_per_queue as usize);
            trace::info("mode", device.name(), format_args!("{mode} mode; queues: {count}"));
            trace::fallbacks(device.name(), &[], port.fallbacks());
            watch::trace_link(device, port.sockets.iter().map(|socket| socket.info.device_queue()));
        }
        Ok(port)
    }
}
