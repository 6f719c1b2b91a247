//! One spell of sending at one rate: what is asked for, and what came of it.

use std::time::Duration;

use super::tally::Latency;

/// A sender that reaches this share of the asked rate has kept up.
const KEEPS_UP: f64 = 0.97;
/// A sender that waits for its interface for this share of the time had CPU to spare.
const HELD_BACK: f64 = 0.05;
/// A shorter burst says nothing of anyone's highest rate.
const FULL_SPEED_TIME: Duration = Duration::from_millis(50);

/// A trial ends at the first of its limits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// `None` is as many as possible.
    pub pps: Option<f64>,
    pub duration: Option<Duration>,
    pub count: Option<u64>,
    pub catch_up: CatchUp,
}

/// How a sender makes up for the time that it has lost in a stall. The faster it does, the surer it is to reach
/// its rate on a busy machine, and the likelier to overflow a short queue in the device.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CatchUp {
    Barely,
    #[default]
    Gently,
    Quickly,
}

impl CatchUp {
    /// How many times as fast as its rate the sender may go.
    pub fn peak_factor(self) -> f64 {
        match self {
            Self::Barely => 1.01,
            Self::Gently => 1.25,
            Self::Quickly => 4.0,
        }
    }
}

impl Load {
    pub fn lasting(duration: Duration, pps: Option<f64>) -> Self {
        Self { pps, duration: Some(duration), ..Self::default() }
    }
}

/// Every packet that was sent is `received`, `lost` or `tester_dropped`.
#[derive(Clone, Debug, Default)]
pub struct Trial {
    pub load: Load,
    pub sent: u64,
    pub received: u64,
    pub lost: u64,
    pub duplicated: u64,
    pub reordered: u64,
    /// They came back with a stamp that cannot be read, and so are lost too.
    pub damaged: u64,
    /// They came back, but the tester had no room for them.
    pub tester_dropped: u64,
    /// The sending interface refused them, so they are not among those sent.
    pub refused: u64,
    pub latency: Option<Latency>,
    /// How much the device's delay grew from the start to the end.
    pub queue_growth: Duration,
    pub send_time: Duration,
    /// The part of that in which the sender waited for its interface.
    pub held_back: Duration,
    pub is_on_veth: bool,
    /// From the first packet that came back to the last.
    pub receive_time: Duration,
    /// With the wait for the last packets.
    pub whole_time: Duration,
    /// How many cores were busy while it sent: on the whole machine, and in this process.
    pub busy_cores: f64,
    pub tester_cores: f64,
}

fn ratio(over: f64, under: f64) -> f64 {
    if under > 0.0 { over / under } else { 0.0 }
}

impl Trial {
    /// The time that the rates refer to. The last packet has its share too, though no sender waits that out.
    fn seconds(&self) -> f64 {
        let scheduled = self.load.pps.map_or(0.0, |pps| (self.sent + self.refused) as f64 / pps);
        self.send_time.as_secs_f64().max(scheduled)
    }

    pub fn sent_pps(&self) -> f64 {
        ratio(self.sent as f64, self.seconds())
    }

    pub fn received_pps(&self) -> f64 {
        ratio(self.received as f64, self.seconds().max(self.receive_time.as_secs_f64()))
    }

    pub fn mpps_per_core(&self) -> f64 {
        ratio(self.received_pps() / 1e6, self.busy_cores)
    }

    /// The share of the sent packets that the device lost.
    pub fn loss(&self) -> f64 {
        ratio(self.lost as f64, self.sent as f64)
    }

    /// The share of the asked rate that the senders handed to their interface.
    fn share_sent(&self) -> f64 {
        let handed_over_pps = ratio((self.sent + self.refused) as f64, self.seconds());
        self.load.pps.map_or(1.0, |asked| handed_over_pps / asked)
    }

    /// Whether the interface set the pace, and not the sender's core.
    fn was_held_back(&self) -> bool {
        self.held_back > self.send_time.mul_f64(HELD_BACK)
    }

    /// Whether the sender missed its rate or, at full speed, found no limit but its own.
    fn fell_short(&self) -> bool {
        match self.load.pps {
            Some(_) => self.received + self.lost > 0 && self.share_sent() < KEEPS_UP,
            None => self.received == self.sent + self.refused && self.send_time >= FULL_SPEED_TIME,
        }
    }

    /// Over veth a packet keeps its frame until it has left the device, so a long queue there slows the sender.
    pub fn was_held_back_by_device(&self) -> bool {
        self.is_on_veth && self.was_held_back()
    }

    /// In what ways the tester itself was the limit, each with a remedy.
    pub fn tester_limits(&self) -> Vec<String> {
        let mut limits = Vec::new();
        if self.tester_dropped > 0 {
            limits.push(format!(
                "it dropped {} packets that had come back, which are not counted as lost; give it more \
                 flows and --rx-cores, or a lower --pps",
                self.tester_dropped
            ));
        }
        if self.refused > 0 {
            limits.push(format!(
                "its interface refused {} packets, which are not counted as sent; check the link and the MTU \
                 at both ends, or give a lower --pps",
                self.refused
            ));
        }
        if self.fell_short() && !self.was_held_back_by_device() {
            let shortfall = match self.load.pps {
                Some(_) => {
                    format!("it sent only {:.0}% of the asked rate", self.share_sent() * 100.0)
                }
                None => "the device lost nothing of all that it could send".to_owned(),
            };
            let remedy = if self.was_held_back() {
                "its interface took no more, so check the line rate, and pause frames with `ethtool -a`"
            } else if self.is_on_veth {
                "give it more --cores, or idle ones, since over veth they also do the kernel's work in the device"
            } else {
                "give it more --cores, or idle ones"
            };
            limits.push(format!("{shortfall}; {remedy}"));
        }
        limits
    }
}
