//! The interfaces at the two ends of the test.

use xskit::Device;
use xskit::testing::{Link, VethPair};

use super::args::BenchArgs;
use crate::support::error::Result;
use crate::support::host;
use crate::support::port::{TestInterface, ethernet_device};

pub struct TestPath {
    pub tx: TestInterface,
    /// `None` if the packets come back to `tx`.
    other_end: Option<TestInterface>,
}

impl TestPath {
    /// Makes a private veth pair with `queues` if the user names no interface.
    pub fn new(args: &BenchArgs, queues: usize) -> Result<Self> {
        let Some(tx) = &args.tx else {
            let veth = VethPair::builder().ipv4(false).queues(queues as u32).build()?;
            return Ok(Self { tx: private(veth.near())?, other_end: Some(private(veth.far())?) });
        };
        let tx = named(tx, args)?;
        let mut other_end = None;
        if let Some(rx) = &args.rx {
            other_end = Some(named(rx, args)?).filter(|rx| rx.device.index() != tx.device.index());
        }
        Ok(Self { tx, other_end })
    }

    pub fn rx(&self) -> &TestInterface {
        self.other_end.as_ref().unwrap_or(&self.tx)
    }

    pub fn is_echo(&self) -> bool {
        self.other_end.is_none()
    }

    /// Fails if one of the tester's own interfaces has been switched off, since its loss is not the device's.
    pub fn check_up(&self) -> Result<()> {
        for end in [&self.tx, self.rx()] {
            let _inside = end.enter()?;
            check_up(&Device::query(end.device.name())?)?;
        }
        Ok(())
    }

    pub fn title(&self) -> String {
        let tx = self.tx.device.name();
        match &self.other_end {
            Some(rx) => format!("{tx} to {}", rx.device.name()),
            None => format!("{tx} to an echo and back"),
        }
    }
}

pub fn is_veth(interface: &TestInterface) -> bool {
    interface.device.driver() == Some("veth")
}

fn check_up(device: &Device) -> Result<()> {
    let name = device.name();
    if device.is_up() {
        return Ok(());
    }
    Err(format!("{name} is down; run `ip link set {name} up`").into())
}

fn private(link: &Link) -> Result<TestInterface> {
    Ok(TestInterface { device: link.device()?, namespace: Some(link.namespace().clone()) })
}

fn named(name: &str, args: &BenchArgs) -> Result<TestInterface> {
    let device = ethernet_device(name)?;
    if !args.has_destination()
        && let Some(usage) = host::use_of(&device)?
    {
        let flags = if args.packets.pcap.is_some() { "--gateway or --dst-mac" } else { "--dst" };
        return Err(format!(
            "{name} {usage}, so the test would flood a network that is in use; choose a spare interface, \
             or say where the packets go with {flags}"
        )
        .into());
    }
    check_up(&device)?;
    Ok(TestInterface { device, namespace: None })
}
