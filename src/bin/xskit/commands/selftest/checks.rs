//! What is tried in each mode.

use std::thread;
use std::time::{Duration, Instant};

use xskit::{ErrorKind, Mode, Statistics};

use super::cable::{End, Pace, Side};
use super::series::{SHORTEST, Series, Tally};
use crate::support::error::Result;
use crate::support::framing::{ETHERNET_HEADER, Framed};
use crate::support::report;

/// More than a socket's ring and a NIC's hold together.
const BURST: usize = 8192;
/// Enough to show that a queue works, and for RSS to choose it.
const FEW: usize = 64;
const REOPENINGS: usize = 3;
const RELEASE_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Check {
    pub name: &'static str,
    pub tally: Tally,
    pub failure: Option<String>,
    /// What it could not try.
    pub note: Option<String>,
}

/// The outcome of one mode.
#[derive(Debug)]
pub struct Trial {
    pub mode: Mode,
    /// Why the driver did not grant it.
    pub refusal: Option<String>,
    /// They end with the first that fails.
    pub checks: Vec<Check>,
}

pub fn have_passed(trials: &[Trial]) -> bool {
    let mut checks = trials.iter().flat_map(|trial| &trial.checks).peekable();
    checks.peek().is_some() && checks.all(|check| check.failure.is_none())
}

struct Bench<'a, F: Framed> {
    side: &'a Side,
    mode: Mode,
    longest: usize,
    /// Absent only while it is closed.
    near: Option<End<F>>,
    far: End<F>,
    tally: Tally,
    note: Option<String>,
}

#[derive(Clone, Copy)]
enum Way {
    Out,
    In,
}

impl Trial {
    pub fn run<F: Framed>(side: &Side, far: &Side, mode: Mode) -> Result<Self> {
        let longest = side.device.mtu().min(far.device.mtu()) as usize + ETHERNET_HEADER;
        let far = End::<F>::open(far, Mode::Generic)?;
        let near = match End::open(side, mode) {
            Err(error)
                if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::MtuTooLarge) =>
            {
                let refusal = Some(format!("{}; {}", error.reason(), error.remedy()));
                return Ok(Self { mode, refusal, checks: Vec::new() });
            }
            near => Some(near?),
        };
        report::note(format_args!("testing {} in {mode} mode", side.device.name()));
        let mut bench =
            Bench { side, mode, longest, near, far, tally: Tally::default(), note: None };
        let all: [(_, fn(&mut _) -> _); 6] = [
            ("sizes", Bench::sizes),
            ("queues", Bench::queues),
            ("burst", Bench::burst),
            ("stalled_reader", Bench::stalled_reader),
            ("reopen", Bench::reopen),
            ("frames", Bench::close),
        ];
        let mut checks = Vec::new();
        for (name, check) in all {
            let failure = check(&mut bench).err().map(|error| error.to_string());
            let (tally, has_failed) = (std::mem::take(&mut bench.tally), failure.is_some());
            checks.push(Check { name, tally, failure, note: bench.note.take() });
            if has_failed {
                break;
            }
        }
        Ok(Self { mode, refusal: None, checks })
    }
}

impl<F: Framed> Bench<'_, F> {
    /// The sender, and the receiver.
    fn ends(&mut self, way: Way) -> (&mut End<F>, &mut End<F>) {
        let near = self.near.as_mut().expect("no check follows one that fails to open it");
        match way {
            Way::Out => (near, &mut self.far),
            Way::In => (&mut self.far, near),
        }
    }

    fn transfer(&mut self, way: Way, queue: usize, lens: Vec<usize>, pace: Pace) -> Result<()> {
        let (from, to) = self.ends(way);
        let mut series = Series::new([from.mac, to.mac], lens);
        let result = from.transfer(queue, to, &mut series, pace);
        self.tally.add(series.tally);
        let Tally { sent, received, damaged, repeated } = series.tally;
        let way = if matches!(way, Way::Out) { "sent" } else { "received" };
        let least = if pace == Pace::Gentle { series.len() } else { 1 };
        if damaged + repeated > 0 {
            Err(format!(
                "of the packets it {way}, {damaged} were damaged and {repeated} came twice"
            )
            .into())
        } else if result.is_ok() && received < least {
            Err(format!("{} of {sent} packets to be {way} were lost", sent - received).into())
        } else {
            result
        }
    }

    /// Shows that no packet is lost in either direction.
    fn exchange(&mut self, lens: &[usize]) -> Result<()> {
        [Way::Out, Way::In]
            .into_iter()
            .try_for_each(|way| self.transfer(way, 0, lens.to_vec(), Pace::Gentle))
    }

    fn await_link(&mut self) -> Result<()> {
        [Way::Out, Way::In].into_iter().try_for_each(|way| {
            let (from, to) = self.ends(way);
            from.await_link(to)
        })
    }

    fn sizes(&mut self) -> Result<()> {
        self.await_link()?;
        // Every size of a standard MTU, and beyond it those near a boundary of a frame or a piece.
        let is_tried = |&len: &usize| len <= 1514 || (len + 1) % 64 <= 2 || len == self.longest;
        self.exchange(&Vec::from_iter((SHORTEST..=self.longest).filter(is_tried)))
    }

    fn queues(&mut self) -> Result<()> {
        let (near, far) = self.ends(Way::Out);
        let (ours, theirs) = (near.queues(), far.queues());
        for queue in 0..ours {
            self.transfer(Way::Out, queue, vec![SHORTEST; FEW], Pace::Gentle)?;
        }
        // A veth receives on the queue that its peer sent on.
        for queue in 0..theirs {
            self.transfer(
                Way::In,
                queue,
                vec![SHORTEST; FEW * ours.div_ceil(theirs)],
                Pace::Gentle,
            )?;
        }
        let (near, _) = self.ends(Way::Out);
        let silent: Vec<_> = (0..ours).filter(|queue| !near.heard_on.contains(queue)).collect();
        if !silent.is_empty() {
            self.note =
                Some(format!("nothing was steered to the queues {silent:?}, which only sent"));
        }
        Ok(())
    }

    fn burst(&mut self) -> Result<()> {
        self.transfer(Way::Out, 0, vec![SHORTEST; BURST], Pace::Burst)?;
        self.transfer(Way::In, 0, vec![SHORTEST; BURST], Pace::Burst)?;
        self.exchange(&[SHORTEST; FEW])
    }

    fn stalled_reader(&mut self) -> Result<()> {
        // RSS gives each queue its share.
        let count = BURST / 2 * self.ends(Way::Out).0.queues();
        self.transfer(Way::In, 0, vec![SHORTEST; count], Pace::Unread)?;
        self.exchange(&[SHORTEST; FEW])
    }

    /// Closes with packets on their way in both directions.
    fn reopen(&mut self) -> Result<()> {
        for _ in 0..REOPENINGS {
            for way in [Way::In, Way::Out] {
                let (from, to) = self.ends(way);
                from.send(
                    0,
                    &mut Series::new([from.mac, to.mac], vec![SHORTEST; 8 * FEW]),
                    usize::MAX,
                )?;
            }
            self.close()?;
            self.near = Some(End::open(self.side, self.mode)?);
            self.await_link()?;
            self.exchange(&[self.longest; FEW])?;
        }
        Ok(())
    }

    /// Closes the port, after which every frame must be back in its pool.
    fn close(&mut self) -> Result<()> {
        let (near, _) = self.ends(Way::Out);
        let sockets = near.port.sockets().iter();
        let total: Statistics =
            sockets.map(|socket| socket.info().statistics()).sum::<xskit::Result<_>>()?;
        let (umems, start) = (near.umems(), Instant::now());
        self.near = None;
        let _inside = self.side.namespace.as_ref().map(|it| it.enter()).transpose()?;
        while let Some(umem) = umems.iter().find(|umem| umem.census().pool < umem.frames()) {
            if start.elapsed() > RELEASE_WAIT {
                return Err(format!("frames are missing after closing: {:?}", umem.census()).into());
            }
            thread::sleep(Duration::from_millis(10));
        }
        if total.spurious_completions + total.rx_invalid + total.tx_invalid > 0 {
            return Err(format!("descriptors were spurious or invalid: {total:?}").into());
        }
        Ok(())
    }
}
