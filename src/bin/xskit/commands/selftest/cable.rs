//! A port at each end of the cable, and sending a series from one to the other.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use xskit::socket::Duplex;
use xskit::{Batch, ErrorKind, Filter, Mode, Port, Umem, Want};

use super::series::{PORT, SHORTEST, Series};
use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::port::TestInterface;

/// Twice the slots of a TX ring.
const BATCH: usize = 4096;
/// Few enough for any NIC's rings.
const WINDOW: usize = 16;
/// How long it goes on without progress.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long it waits for packets that may have been dropped.
const SILENCE: Duration = Duration::from_millis(100);
/// A link can have a carrier for seconds before it passes packets.
const LINK_WAIT: Duration = Duration::from_secs(20);

/// The open port at one end of the cable.
#[derive(Debug)]
pub struct CableEnd<F: Framed> {
    pub port: Port<Duplex, F>,
    pub mac: [u8; 6],
    /// One for each socket.
    batches: Vec<Batch<F>>,
    /// The sockets that have received an intact packet.
    pub heard_on: BTreeSet<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SendPattern {
    /// So few at a time that none need be dropped.
    Gentle,
    /// As many as the sender takes.
    Burst,
    /// The same, and the receiver reads only at the end.
    Unread,
}

impl<F: Framed> CableEnd<F> {
    pub fn open(interface: &TestInterface, mode: Mode) -> xskit::Result<Self> {
        let _inside = interface.enter()?;
        let want = |least| if mode >= least { Want::Required } else { Want::Never };
        let builder = Port::builder(interface.device.name(), Filter::udp_port(PORT));
        let builder = builder.native(want(Mode::Native)).zero_copy(want(Mode::ZeroCopy));
        let port = F::port(builder).open()?;
        let batches = port.sockets().iter().map(|socket| socket.batch(BATCH)).collect();
        let mac = interface.device.mac().unwrap_or_default();
        Ok(Self { port, mac, batches, heard_on: BTreeSet::new() })
    }

    pub fn queues(&self) -> usize {
        self.batches.len()
    }

    pub fn umems(&self) -> Vec<Umem<F>> {
        self.port.sockets().iter().map(|socket| socket.umem()).collect()
    }

    /// Sends what it can at once of the series' packets before number `end`.
    pub fn send(&mut self, queue: usize, series: &mut Series, end: usize) -> Result<()> {
        let socket = &mut self.port.sockets_mut()[queue];
        let batch = &mut self.batches[queue];
        socket.try_flush()?;
        for number in series.counts.sent..end.min(series.len()) {
            if let Err(error) = batch.push(&series.packet(number)) {
                match error.kind() {
                    ErrorKind::OutOfFrames | ErrorKind::BatchFull => break,
                    _ => return Err(error.into()),
                }
            }
        }
        let sent = socket.try_send(batch);
        batch.clear();
        series.counts.sent += sent?;
        Ok(())
    }

    fn receive(&mut self, series: &mut Series) -> Result<()> {
        let sockets = self.port.sockets_mut().iter_mut().zip(&mut self.batches);
        for (index, (socket, batch)) in sockets.enumerate() {
            socket.try_recv(batch)?;
            for pieces in batch.packets() {
                let packet: Vec<u8> = pieces.flatten().copied().collect();
                if series.take(&packet) {
                    self.heard_on.insert(index);
                }
            }
            socket.recycle(batch)?;
        }
        Ok(())
    }

    /// Sends `series` from `queue`, and has `to` receive it. Packets that are lost are no error here.
    pub fn transfer(
        &mut self,
        queue: usize,
        to: &mut Self,
        series: &mut Series,
        pattern: SendPattern,
    ) -> Result<()> {
        let mut last_progress = Instant::now();
        while series.counts.received < series.len() {
            let before = series.counts;
            let end =
                if pattern == SendPattern::Gentle { before.received + WINDOW } else { usize::MAX };
            self.send(queue, series, end)?;
            let is_sent = before.sent == series.len();
            if is_sent || pattern != SendPattern::Unread {
                to.receive(series)?;
            }
            let patience =
                if is_sent && pattern != SendPattern::Gentle { SILENCE } else { PATIENCE };
            if series.counts != before {
                last_progress = Instant::now();
            } else if last_progress.elapsed() > patience {
                break;
            } else {
                thread::yield_now();
            }
        }
        let is_stuck = series.counts.sent < series.len() && pattern != SendPattern::Gentle;
        if is_stuck || !self.port.sockets_mut()[queue].flush_timeout(PATIENCE)? {
            let name = self.port.sockets()[queue].info().interface();
            return Err(format!("queue {queue} of {name} has stopped completing packets").into());
        }
        Ok(())
    }

    /// Waits until a packet from here reaches `to`.
    pub fn await_link(&mut self, to: &mut Self) -> Result<()> {
        let tries = (LINK_WAIT.as_millis() / SILENCE.as_millis()) as usize * 10;
        let mut series = Series::new([self.mac, to.mac], vec![SHORTEST; tries]);
        for number in 1..=tries {
            self.send(0, &mut series, number)?;
            thread::sleep(SILENCE / 10);
            to.receive(&mut series)?;
            if series.counts.received > 0 {
                return Ok(());
            }
        }
        let from = self.port.sockets()[0].info().interface();
        let to = to.port.sockets()[0].info().interface();
        Err(format!("no packet from {from} reaches {to}; check the cable between them").into())
    }
}
