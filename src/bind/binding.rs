//! Making a socket and binding it to a device queue.

use super::attempt::{Attempt, join_simulated};
use super::diagnose;
use super::mode::{self, ModeRequest};
use super::options::{Directions, OPERATION, SocketOptions};
use super::unbound::{PassedSocket, UnboundSocket};
use crate::device::Device;
#[cfg(doc)]
use crate::error::ErrorKind;
use crate::error::{Error, Result};
use crate::queue::{CompQueue, FillQueue, Queues, RxQueue, SocketInfo, SocketQueues, TxQueue};

use crate::umem::{Framing, Umem};

/// A device queue to bind a socket to, and that socket's settings.
///
/// This is one queue of the many that a NIC has; a [`Port`](crate::Port) opens them all.
///
/// Binding needs `CAP_NET_RAW`, unless you [bring the socket](Self::socket). Packets arrive only once
/// the socket is [registered](crate::Program::register) with an XDP program.
///
/// A [`Umem`] can be bound to any number of queues and devices, and a batch from one of them sent on
/// another without copying. To put several sockets on one queue, see [`FillQueue::join_rx`] and
/// [`CompQueue::join_tx`].
///
/// ```no_run
/// use xskit::{Binding, Device, Filter, Program, Umem};
///
/// let program = Program::builder(Filter::udp_port(7777)).attach("eth0")?;
/// let mut all = Vec::new();
/// for queue in 0..Device::query("eth0")?.rx_queues() {
///     let umem = Umem::builder().build()?;
///     let (fill, comp, rx, tx) = Binding::new("eth0", queue).rx_tx(&umem)?;
///     program.register(&rx)?;
///     all.push((fill, comp, rx, tx));
/// }
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Binding {
    interface: String,
    queue: u32,
    options: SocketOptions,
    socket: Option<PassedSocket>,
}

impl Binding {
    /// Queue number `queue` of `interface`, with the default options.
    pub fn new(interface: &str, queue: u32) -> Self {
        Self {
            interface: interface.to_owned(),
            queue,
            options: SocketOptions::default(),
            socket: None,
        }
    }

    /// Replaces the options.
    pub fn options(mut self, options: SocketOptions) -> Self {
        self.options = options;
        self
    }

    /// Binds `socket` instead of opening one, which takes no capability. It must have been opened in
    /// the network namespace of the thread that binds.
    ///
    /// It serves one bind, of this value or of a clone. A bind that fails uses it up too, unless
    /// the options, the interface or the number of free frames ruled the bind out beforehand.
    pub fn socket(mut self, socket: UnboundSocket) -> Self {
        self.socket = Some(PassedSocket::new(socket));
        self
    }

    /// Binds a socket that receives and sends.
    ///
    /// If the queue is busy this retries for a second or so, since a socket that has just closed
    /// keeps it for a moment.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] for a bad option, before any system call. Then
    /// [`NoSuchDevice`](ErrorKind::NoSuchDevice), [`NoSuchQueue`](ErrorKind::NoSuchQueue),
    /// [`MtuTooLarge`](ErrorKind::MtuTooLarge), [`OutOfFrames`](ErrorKind::OutOfFrames),
    /// [`PermissionDenied`](ErrorKind::PermissionDenied),
    /// [`ResourceLimit`](ErrorKind::ResourceLimit), [`Busy`](ErrorKind::Busy), or
    /// [`Unsupported`](ErrorKind::Unsupported) for a feature that was required.
    pub fn rx_tx<F: Framing>(&self, umem: &Umem<F>) -> Result<Queues<F>> {
        self.bind(umem, Directions::Both).map(SocketQueues::into_all)
    }

    /// Binds a socket that only receives.
    ///
    /// # Errors
    ///
    /// As for [`rx_tx`](Self::rx_tx).
    pub fn rx<F: Framing>(&self, umem: &Umem<F>) -> Result<(FillQueue<F>, RxQueue<F>)> {
        let queues = self.bind(umem, Directions::Rx)?;
        Ok(queues.fill.zip(queues.rx).expect("bound to receive"))
    }

    /// Binds a socket that only sends. It needs no XDP program, except with some zero-copy drivers.
    ///
    /// # Errors
    ///
    /// As for [`rx_tx`](Self::rx_tx).
    pub fn tx<F: Framing>(&self, umem: &Umem<F>) -> Result<(CompQueue<F>, TxQueue<F>)> {
        let queues = self.bind(umem, Directions::Tx)?;
        Ok(queues.comp.zip(queues.tx).expect("bound to send"))
    }

    fn bind<F: Framing>(&self, umem: &Umem<F>, directions: Directions) -> Result<SocketQueues<F>> {
        let bound = self.check_and_bind(umem, directions);
        bound.map_err(|error| error.on_queue(&self.interface, self.queue))
    }

    fn check_and_bind<F: Framing>(
        &self,
        umem: &Umem<F>,
        directions: Directions,
    ) -> Result<SocketQueues<F>> {
        let options = &self.options;
        let queue = self.queue;
        let region = &umem.region;
        let passed = self.socket.as_ref();

        options.validate()?;
        region.check_process()?;
        crate::sys::closing::finish_here();
        let device = &Device::query(&self.interface)?;
        diagnose::check_queue(device, queue, directions)?;
        if directions.receives() && !options.drop_oversize {
            diagnose::check_mtu(device, &region.layout)?;
        }
        mode::bind_in_best_mode(options, (device, queue), region, passed, |request, fallback| {
            let attempt = Attempt {
                options,
                device,
                queue,
                region,
                directions,
                request,
                passed,
                joins: None,
            };
            attempt.run(Vec::from_iter(fallback))
        })
    }
}

/// Binds one more socket to the device queue of `member`.
pub(crate) fn join<F: Framing>(
    member: &SocketInfo,
    options: &SocketOptions,
    directions: Directions,
) -> Result<SocketQueues<F>> {
    let queues =
        check_and_join(member, options, directions).map_err(|error| member.locate(error))?;
    member.leave_maps_if_closed();
    Ok(queues)
}

fn check_and_join<F: Framing>(
    member: &SocketInfo,
    options: &SocketOptions,
    directions: Directions,
) -> Result<SocketQueues<F>> {
    options.validate()?;
    member.region.check_process()?;
    if let Some(kernel) = member.device_queue().simulated_kernel() {
        return join_simulated(kernel, member, options, directions);
    }
    let device = &Device::query(member.interface())?;
    if !member.is_bound_to(device) {
        let reason = "the interface of that name here is not the one that the queue is bound to";
        let remedy = "join from the socket's own network namespace";
        return Err(Error::invalid(OPERATION, reason, remedy));
    }
    let attempt = Attempt {
        options,
        device,
        queue: member.queue(),
        region: &member.region,
        directions,
        request: if member.is_zero_copy() { ModeRequest::ZeroCopy } else { ModeRequest::Copy },
        passed: None,
        joins: Some(member.device_queue()),
    };
    attempt.run(Vec::new())
}

impl<F: Framing> FillQueue<F> {
    /// Binds another socket that receives on the same device queue, from this fill queue's frames.
    /// Of `options`, only the RX ring's size applies; the mode is inherited.
    ///
    /// When it is dropped, its unread packets go to the pool; [`refill`](Self::refill) makes up for them.
    ///
    /// # Errors
    ///
    /// As for [`Binding::rx_tx`].
    pub fn join_rx(&self, options: &SocketOptions) -> Result<RxQueue<F>> {
        Ok(join(&self.info, options, Directions::Rx)?.rx.expect("bound to receive"))
    }
}

impl<F: Framing> CompQueue<F> {
    /// Binds another socket that sends on the same device queue, and whose frames return here. Of
    /// `options`, only those for sending apply; the mode is inherited.
    ///
    /// Packets that are in its ring when it is dropped leave with a later kick of another socket.
    ///
    /// In copy mode before Linux 6.17 it shares the first socket's TX ring, as a
    /// [fallback](SocketInfo::fallbacks) says. Sending then finds no room while another thread sends.
    ///
    /// # Errors
    ///
    /// As for [`Binding::rx_tx`].
    pub fn join_tx(&self, options: &SocketOptions) -> Result<TxQueue<F>> {
        Ok(join(&self.info, options, Directions::Tx)?.tx.expect("bound to send"))
    }
}
