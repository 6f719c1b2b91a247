//! What is tried in each mode.

use std::thread;
use std::time::{Duration, Instant};

use xskit::testing::Namespace;
use xskit::{ErrorKind, Mode};

use self::TransferDirection::{In, Out};
use super::cable::{CableEnd, SendPattern};
use super::series::{PacketCounts, SHORTEST, Series};
use crate::support::error::Result;
use crate::support::framing::{ETHERNET_HEADER, Framed};
use crate::support::port::TestInterface;
use crate::support::report;

/// More than a socket's ring and a NIC's hold together.
const BURST: usize = 8192;
/// Enough to show that a queue works, and for RSS to choose it.
const FEW: usize = 64;
const REOPENINGS: usize = 3;
const RELEASE_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct CheckOutcome {
    pub name: &'static str,
    pub counts: PacketCounts,
    pub failure: Option<String>,
    /// What it could not try.
    pub note: Option<String>,
}

/// The outcome of one mode.
#[derive(Debug)]
pub struct ModeOutcome {
    pub mode: Mode,
    /// Why the driver did not grant it.
    pub refusal: Option<String>,
    /// They end with the first that fails.
    pub checks: Vec<CheckOutcome>,
}

pub fn have_passed(outcomes: &[ModeOutcome]) -> bool {
    let mut checks = outcomes.iter().flat_map(|outcome| &outcome.checks).peekable();
    checks.peek().is_some() && checks.all(|check| check.failure.is_none())
}

/// The two ends while one mode is tried, and what the current check has found.
struct ModeTest<'a, F: Framed> {
    interface: &'a TestInterface,
    mode: Mode,
    longest: usize,
    /// Absent only while it is closed.
    near: Option<CableEnd<F>>,
    far: CableEnd<F>,
    counts: PacketCounts,
    note: Option<String>,
}

/// As the interface under test sees it.
#[derive(Clone, Copy)]
enum TransferDirection {
    Out,
    In,
}

impl ModeOutcome {
    pub fn run<F: Framed>(
        interface: &TestInterface,
        far: &TestInterface,
        mode: Mode,
    ) -> Result<Self> {
        let longest = interface.device.mtu().min(far.device.mtu()) as usize + ETHERNET_HEADER;
        let far = CableEnd::<F>::open(far, Mode::Generic)?;
        let near = match CableEnd::open(interface, mode) {
            Err(error)
                if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::MtuTooLarge) =>
            {
                let refusal = Some(format!("{}; {}", error.reason(), error.remedy()));
                return Ok(Self { mode, refusal, checks: Vec::new() });
            }
            near => Some(near?),
        };
        report::note(format_args!("testing {} in {mode} mode", interface.device.name()));
        let mut test = ModeTest {
            interface,
            mode,
            longest,
            near,
            far,
            counts: PacketCounts::default(),
            note: None,
        };
        let all: [(_, fn(&mut _) -> _); 6] = [
            ("sizes", ModeTest::sizes),
            ("queues", ModeTest::queues),
            ("burst", ModeTest::burst),
            ("stalled_reader", ModeTest::stalled_reader),
            ("reopen", ModeTest::reopen),
            ("frames", ModeTest::close),
        ];
        let mut checks = Vec::new();
        for (name, check) in all {
            let failure = check(&mut test).err().map(|error| error.to_string());
            let has_failed = failure.is_some();
            let counts = std::mem::take(&mut test.counts);
            checks.push(CheckOutcome { name, counts, failure, note: test.note.take() });
            if has_failed {
                break;
            }
        }
        Ok(Self { mode, refusal: None, checks })
    }
}

impl<F: Framed> ModeTest<'_, F> {
    /// The sender, and the receiver.
    fn ends(&mut self, direction: TransferDirection) -> (&mut CableEnd<F>, &mut CableEnd<F>) {
        let near = self.near.as_mut().expect("no check follows one that fails to open it");
        match direction {
            Out => (near, &mut self.far),
            In => (&mut self.far, near),
        }
    }

    fn transfer(
        &mut self,
        direction: TransferDirection,
        queue: usize,
        lens: Vec<usize>,
        pattern: SendPattern,
    ) -> Result<()> {
        let (from, to) = self.ends(direction);
        let mut series = Series::new([from.mac, to.mac], lens);
        let result = from.transfer(queue, to, &mut series, pattern);
        self.counts.add(series.counts);
        let PacketCounts { sent, received, damaged, repeated } = series.counts;
        let handled = match direction {
            Out => "sent",
            In => "received",
        };
        if damaged + repeated > 0 {
            let harm = format!("{damaged} were damaged and {repeated} came twice");
            return Err(format!("of the packets it {handled}, {harm}").into());
        }
        result?;
        let least = if pattern == SendPattern::Gentle { series.len() } else { 1 };
        if received < least {
            let lost = sent - received;
            return Err(format!("{lost} of {sent} packets to be {handled} were lost").into());
        }
        Ok(())
    }

    /// Shows that no packet is lost in either direction.
    fn exchange(&mut self, lens: &[usize]) -> Result<()> {
        self.transfer(Out, 0, lens.to_vec(), SendPattern::Gentle)?;
        self.transfer(In, 0, lens.to_vec(), SendPattern::Gentle)
    }

    fn await_link(&mut self) -> Result<()> {
        let (near, far) = self.ends(Out);
        near.await_link(far)?;
        far.await_link(near)
    }

    fn sizes(&mut self) -> Result<()> {
        self.await_link()?;
        // Every size of a standard MTU, and beyond it those near a boundary of a frame or a piece.
        let is_tried = |&len: &usize| len <= 1514 || (len + 1) % 64 <= 2 || len == self.longest;
        let lens: Vec<_> = (SHORTEST..=self.longest).filter(is_tried).collect();
        self.exchange(&lens)
    }

    fn queues(&mut self) -> Result<()> {
        let (near, far) = self.ends(Out);
        let ours = near.queues();
        let theirs = far.queues();
        for queue in 0..ours {
            self.transfer(Out, queue, vec![SHORTEST; FEW], SendPattern::Gentle)?;
        }
        // A veth receives on the queue that its peer sent on.
        let count = FEW * ours.div_ceil(theirs);
        for queue in 0..theirs {
            self.transfer(In, queue, vec![SHORTEST; count], SendPattern::Gentle)?;
        }
        let (near, _) = self.ends(Out);
        let silent: Vec<_> = (0..ours).filter(|queue| !near.heard_on.contains(queue)).collect();
        if !silent.is_empty() {
            self.note =
                Some(format!("nothing was steered to the queues {silent:?}, which only sent"));
        }
        Ok(())
    }

    fn burst(&mut self) -> Result<()> {
        self.transfer(Out, 0, vec![SHORTEST; BURST], SendPattern::Burst)?;
        self.transfer(In, 0, vec![SHORTEST; BURST], SendPattern::Burst)?;
        self.exchange(&[SHORTEST; FEW])
    }

    fn stalled_reader(&mut self) -> Result<()> {
        // RSS gives each queue its share.
        let (near, _) = self.ends(Out);
        let count = BURST / 2 * near.queues();
        self.transfer(In, 0, vec![SHORTEST; count], SendPattern::Unread)?;
        self.exchange(&[SHORTEST; FEW])
    }

    /// Closes with packets on their way in both directions.
    fn reopen(&mut self) -> Result<()> {
        for _ in 0..REOPENINGS {
            for direction in [In, Out] {
                let (from, to) = self.ends(direction);
                let mut series = Series::new([from.mac, to.mac], vec![SHORTEST; 8 * FEW]);
                from.send(0, &mut series, usize::MAX)?;
            }
            self.close()?;
            self.near = Some(CableEnd::open(self.interface, self.mode)?);
            self.await_link()?;
            self.exchange(&[self.longest; FEW])?;
        }
        Ok(())
    }

    /// Closes the port, after which every frame must be back in its pool.
    fn close(&mut self) -> Result<()> {
        let (near, _) = self.ends(Out);
        let total = near.port.counters().read();
        let umems = near.umems();
        let start = Instant::now();
        self.near = None;
        let _inside = self.interface.namespace.as_ref().map(Namespace::enter).transpose()?;
        while let Some(umem) = umems.iter().find(|umem| umem.census().pool < umem.frames()) {
            if start.elapsed() > RELEASE_WAIT {
                return Err(format!("frames are missing after closing: {:?}", umem.census()).into());
            }
            thread::sleep(Duration::from_millis(10));
        }
        if total.spurious_completions + total.rx_invalid + total.drops.tx_invalid > 0 {
            return Err(format!("descriptors were spurious or invalid: {total:?}").into());
        }
        Ok(())
    }
}
