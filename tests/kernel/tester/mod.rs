//! `xskit bench`, on devices whose faults are known. This file has the two ports around a device.

mod counts;
mod search;
mod set_up;

use std::os::fd::{AsFd, AsRawFd};

use serde_json::Value;
use xskit::Mode;
use xskit::testing::{Link, Namespace};

use crate::capture::Tool;
use crate::rig::{Rig, try_script, wait_until};
use crate::tool::xskit;

/// The tester has `tx0` and `rx0`, in this thread's namespace. Their other ends are the device's `in0` and `out0`.
struct Bed {
    tester: Namespace,
    device: Namespace,
}

impl Bed {
    fn with(queues: u32, test: impl FnOnce(&Self)) {
        Rig::with(Mode::Native, |_| {
            let bed = Self { tester: Namespace::new().unwrap(), device: Namespace::new().unwrap() };
            let _inside = bed.tester.enter().unwrap();
            let device =
                format!("/proc/{}/fd/{}", std::process::id(), bed.device.as_fd().as_raw_fd());
            let queues = format!("numrxqueues {queues} numtxqueues {queues}");
            for (own, other) in [("tx0", "in0"), ("rx0", "out0")] {
                bed.on_tester(&format!(
                    "ip link add {own} {queues} type veth peer name {other} {queues} netns {device}
                     ip link set {own} addrgenmode none up"
                ));
                bed.on_device(&format!("ip link set {other} addrgenmode none up"));
            }
            for (namespace, name) in [(&bed.tester, "tx0"), (&bed.tester, "rx0")] {
                await_running(namespace, name);
            }
            await_running(&bed.device, "in0");
            await_running(&bed.device, "out0");
            test(&bed);
        });
    }

    /// The device is a bridge.
    fn bridged(queues: u32, test: impl FnOnce(&Self)) {
        Self::with(queues, |bed| {
            bed.on_device(
                "ip link add br0 type bridge mcast_snooping 0
                 ip link set in0 master br0
                 ip link set out0 master br0
                 ip link set br0 addrgenmode none up",
            );
            await_running(&bed.device, "br0");
            test(bed);
        });
    }

    #[track_caller]
    fn on_tester(&self, script: &str) {
        try_script(&self.tester, script).unwrap();
    }

    #[track_caller]
    fn on_device(&self, script: &str) {
        try_script(&self.device, script).unwrap();
    }

    /// Has the bridge drop one in every `period` UDP packets.
    fn drop_every(&self, period: u32) {
        self.on_device(&format!(
            "nft -f - << END
             table bridge faults {{
                 chain forward {{
                     type filter hook forward priority 0
                     meta l4proto udp numgen inc mod {period} 0 drop
                 }}
             }}\nEND"
        ));
    }

    fn device_link(&self, name: &str) -> Link {
        Link::existing(self.device.clone(), name).unwrap()
    }
}

/// A link passes no packet of the kernel's until the kernel has noticed its carrier.
fn await_running(namespace: &Namespace, name: &str) {
    let check = format!("ip link show {name} | grep -q 'state UP'");
    wait_until("the link runs", || try_script(namespace, &check).is_ok());
}

fn start(flags: &str) -> Tool {
    Tool::start(&mut xskit(&format!("bench {flags}")))
}

/// Runs the tester from `tx0` to `rx0`, and gives its JSON.
#[track_caller]
fn through_device(flags: &str) -> Value {
    start(&format!("--tx tx0 --rx rx0 --json {flags}")).summary()
}

/// `sent`, `received`, `lost`, `duplicated` and `reordered`.
fn counts(result: &Value) -> [u64; 5] {
    ["sent", "received", "lost", "duplicated", "reordered"]
        .map(|name| result[name].as_u64().unwrap())
}
