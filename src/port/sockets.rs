//! Making a port's UMEMs, and binding its sockets.

use std::sync::Arc;

use super::config::PortConfig;
use super::plan::{InterfacePlan, SocketPlan};
use crate::bind::{self, Binding, Directions, SocketOptions};
use crate::device::{Device, Quirk};
use crate::error::{Error, Result};
use crate::placement::{Place, Survey, Work};
use crate::queue::BondMember;
use crate::socket::{Direction, Duplex, RecvOnly, SendOnly, Socket};
use crate::umem::{Framing, Region, Umem};
use crate::want::Want;

/// Binds the first socket of a queue, with the rings that this direction needs.
pub(crate) trait BindSocket: Direction + Sized {
    const DIRECTIONS: Directions;

    fn bind<F: Framing>(binding: &Binding, umem: &Umem<F>) -> Result<Socket<Self, F>>;
}

impl BindSocket for Duplex {
    const DIRECTIONS: Directions = Directions::Both;

    fn bind<F: Framing>(binding: &Binding, umem: &Umem<F>) -> Result<Socket<Self, F>> {
        Socket::new(binding.rx_tx(umem)?)
    }
}

impl BindSocket for RecvOnly {
    const DIRECTIONS: Directions = Directions::Rx;

    fn bind<F: Framing>(binding: &Binding, umem: &Umem<F>) -> Result<Socket<Self, F>> {
        Socket::receiver(binding.rx(umem)?)
    }
}

impl BindSocket for SendOnly {
    const DIRECTIONS: Directions = Directions::Tx;

    fn bind<F: Framing>(binding: &Binding, umem: &Umem<F>) -> Result<Socket<Self, F>> {
        Socket::sender(binding.tx(umem)?)
    }
}

/// A queue that has its UMEM, and is yet to be bound.
pub(super) struct PreparedQueue<F: Framing> {
    interface: String,
    pub(super) number: u32,
    options: SocketOptions,
    pub(super) umem: Umem<F>,
    /// That of its worker, if that is pinned.
    node: Option<u32>,
}

/// Maps the UMEMs of `plan`, which touches no interface. On a bond's members, `bond_members` has the state
/// of each; otherwise it is empty.
pub(super) fn prepare<D: BindSocket, F: Framing>(
    config: &PortConfig,
    plan: &SocketPlan,
    bond_members: &[Arc<BondMember>],
) -> Result<Vec<PreparedQueue<F>>> {
    let mut places = place_queues::<D>(config, plan)?.into_iter();
    let mut prepared = Vec::new();
    for (index, InterfacePlan { device, queues }) in plan.interfaces.iter().enumerate() {
        let mut own_umem = config.umem.clone().frames(plan.frames);
        let nic_node = device.numa_node();
        if !config.hints.is_empty() {
            own_umem = own_umem.rx_hints(true);
        }
        let mut options = plan.options.clone();
        options.bond_member = bond_members.get(index).cloned();
        for &number in queues {
            let located = |error: Error| error.on_queue(device.name(), number);
            let node = places.next().and_then(|place| place.node);
            let umem = match &config.shared_umem {
                Some(region) => Umem::from_region(Arc::clone(region)),
                None => {
                    own_umem.clone().near(node.or(nic_node)).build_for_framing().map_err(located)?
                }
            };
            if options.wants_zero_copy() == Want::Required {
                check_zero_copy(device, number, &umem.region).map_err(located)?;
            }
            let interface = device.name().to_owned();
            prepared.push(PreparedQueue {
                interface,
                number,
                options: options.clone(),
                umem,
                node,
            });
        }
    }
    Ok(prepared)
}

/// Whether the workers' nodes have changed since `queues` were prepared. Some drivers choose their
/// interrupts' cores anew when a program is attached.
pub(super) fn have_moved<D: BindSocket, F: Framing>(
    config: &PortConfig,
    plan: &SocketPlan,
    queues: &[PreparedQueue<F>],
) -> Result<bool> {
    let places = place_queues::<D>(config, plan)?;
    Ok(places.iter().zip(queues).any(|(place, queue)| place.node != queue.node))
}

/// For each queue, where the worker of its first socket will be.
fn place_queues<D: BindSocket>(config: &PortConfig, plan: &SocketPlan) -> Result<Vec<Place>> {
    let work = if D::DIRECTIONS.receives() { Work::Receive } else { Work::Send };
    let mut survey = Survey::default();
    let mut sockets = 0;
    for InterfacePlan { device, queues } in &plan.interfaces {
        for &queue in queues {
            for _ in 0..config.sockets_per_queue {
                survey.add_queue(device, queue, work, config.core_of(sockets));
                sockets += 1;
            }
        }
    }
    Ok(survey.plan()?.into_iter().step_by(config.sockets_per_queue as usize).collect())
}

/// The plan cannot make this check, which depends on the kind of pages that the UMEM has got.
fn check_zero_copy(device: &Device, queue: u32, region: &Region) -> Result<()> {
    // Such a driver is unsafe only until its carrier comes, which opening waits for later.
    if device.has(Quirk::PostsBeforeFailing) && !device.has_carrier() {
        return Ok(());
    }
    bind::check_zero_copy_is_safe(device, queue, region)
}

/// Gives the sockets of the first queue, then those of the second, and so on.
pub(super) fn bind<D: BindSocket, F: Framing>(
    config: &PortConfig,
    queues: Vec<PreparedQueue<F>>,
) -> Result<Vec<Socket<D, F>>> {
    let mut sockets = Vec::new();
    for queue in queues {
        let binding = Binding::new(&queue.interface, queue.number).options(queue.options.clone());
        let first = sockets.len();
        sockets.push(D::bind(&binding, &queue.umem)?);
        for _ in 1..config.sockets_per_queue {
            let joined = sockets[first].join(&queue.options)?;
            sockets.push(joined);
        }
    }
    for (index, socket) in sockets.iter().enumerate() {
        if let Some(core) = config.core_of(index) {
            socket.info.chosen_core.get_or_init(|| core);
        }
    }
    Ok(sockets)
}

#[cfg(feature = "testing")]
#[cfg(test)]
mod tests {
    use super::*;
    use crate::filter::Filter;
    use crate::port::config::ProgramSource;
    use crate::port::plan::Site;
    use crate::testing::Model;
    use crate::umem::SingleBuffer;

    #[test]
    fn frames_that_are_unsafe_for_the_driver_are_refused_before_any_bind() {
        let mut config = PortConfig::new(ProgramSource::Bundled(Filter::all()));
        config.umem = Umem::builder().frame_size(2048);
        let prepare_on = |driver, zero_copy| {
            let device = Model { driver, ..Model::default() }.device();
            let plan = SocketPlan {
                site: Site::NamedInterface,
                native: Want::Required,
                options: SocketOptions::new().zero_copy(zero_copy),
                frames: 64,
                interfaces: vec![InterfacePlan { device, queues: vec![0] }],
            };
            prepare::<Duplex, SingleBuffer>(&config, &plan, &[]).map(drop)
        };
        prepare_on("ice", Want::Required).unwrap();
        prepare_on("igb", Want::Preferred).unwrap();
        let error = prepare_on("igb", Want::Required).unwrap_err();
        assert!(error.remedy().contains("4096-byte frames"), "{error}");
    }
}
