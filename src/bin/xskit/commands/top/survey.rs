//! Asking the kernel for all that it will tell, and noting what it will not.

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

use nix::net::if_::if_nameindex;
use xskit::Device;
use xskit::diagnostics::RunningFilter;

use super::diag;
use super::iterator::FileIterator;
use crate::support::error::Result;

#[derive(Clone, Copy, Debug, Default)]
pub struct RingSample {
    /// 0 if the socket has none.
    pub size: u32,
    /// How many slots were ever produced and consumed, modulo 2^32.
    pub indices: Option<[u32; 2]>,
}

/// The latest descriptors of a ring, which stand for all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lengths {
    pub descriptors: u64,
    pub packets: u64,
    pub bytes: u64,
}

/// The names of [`SocketSample::drops`], as the tool's other reports have them.
pub const DROPS: [&str; 4] = ["rx_ring_full", "rx_dropped", "rx_invalid", "tx_invalid"];
/// The names of [`SocketSample::rings`].
pub const RINGS: [&str; 4] = ["rx", "tx", "fill", "comp"];

/// What the kernel tells of one AF_XDP socket at one moment.
#[derive(Clone, Debug, Default)]
pub struct SocketSample {
    pub inode: u64,
    /// Those that have it open.
    pub processes: Vec<u32>,
    pub ifindex: u32,
    pub queue: u32,
    pub is_zero_copy: bool,
    pub drops: [u64; 4],
    /// Times that the kernel found the queue's fill ring empty.
    pub fill_empty: u64,
    pub rings: [RingSample; 4],
    /// Of the RX ring and the TX ring.
    pub lengths: [Lengths; 2],
}

/// Figures that cannot be had. The names are fields of the JSON.
#[derive(Clone, Debug, PartialEq)]
pub struct Withheld {
    pub figures: &'static [&'static str],
    pub reason: String,
}

pub struct InterfaceSurvey {
    pub device: Device,
    pub sockets: Vec<SocketSample>,
    pub filters: Vec<RunningFilter>,
}

pub struct Survey {
    pub time: Instant,
    /// By index.
    pub interfaces: BTreeMap<u32, InterfaceSurvey>,
    pub withheld: Vec<Withheld>,
}

pub struct Surveyor {
    iterator: std::result::Result<FileIterator, String>,
    only: Option<String>,
}

impl Surveyor {
    pub fn new(only: Option<String>) -> Self {
        Self { iterator: FileIterator::load(), only }
    }

    fn sockets(&self, withheld: &mut Vec<Withheld>) -> Result<Vec<SocketSample>> {
        let why = match &self.iterator {
            Ok(iterator) => return iterator.read(),
            Err(why) => why,
        };
        let error = match diag::read() {
            Ok(sockets) => {
                withheld
                    .push(Withheld { figures: &["packets", "bytes", "used"], reason: why.clone() });
                return Ok(sockets);
            }
            Err(error) => error,
        };
        let reason = if error.kind() == io::ErrorKind::NotFound {
            format!("this kernel has no sock_diag for AF_XDP (CONFIG_XDP_SOCKETS_DIAG), and {why}")
        } else {
            format!("sock_diag fails ({error}), and {why}")
        };
        withheld.push(Withheld { figures: &["queues"], reason });
        Ok(Vec::new())
    }

    /// The named interface, or else each that has a socket or a program.
    pub fn survey(&self) -> Result<Survey> {
        let devices = match &self.only {
            Some(name) => vec![Device::query(name)?],
            None => all_devices()?,
        };
        let mut withheld = Vec::new();
        let mut by_index = BTreeMap::<_, Vec<_>>::new();
        for socket in self.sockets(&mut withheld)? {
            by_index.entry(socket.ifindex).or_default().push(socket);
        }
        let time = Instant::now();
        let mut interfaces = BTreeMap::new();
        for device in devices {
            let sockets = by_index.remove(&device.index()).unwrap_or_default();
            let is_in_use = !sockets.is_empty() || device.program_id().is_some();
            if is_in_use || self.only.is_some() {
                interfaces
                    .insert(device.index(), InterfaceSurvey::read(device, sockets, &mut withheld));
            }
        }
        Ok(Survey { time, interfaces, withheld })
    }
}

impl InterfaceSurvey {
    /// Reads the filters of `device`, and adds to `withheld` what cannot be had of it.
    fn read(device: Device, sockets: Vec<SocketSample>, withheld: &mut Vec<Withheld>) -> Self {
        let mut withhold = |figures: &'static [&'static str], reason: String| {
            let entry = Withheld { figures, reason };
            if !withheld.contains(&entry) {
                withheld.push(entry);
            }
        };
        let name = device.name();
        let filters = match RunningFilter::all_on(&device) {
            Ok(filters) => {
                if filters.is_empty() && device.program_id().is_some() {
                    withhold(&["filters"], format!("the program on {name} is not xskit's"));
                }
                filters
            }
            Err(error) => {
                withhold(&["filters"], format!("{}; {}", error.reason(), error.remedy()));
                Vec::new()
            }
        };
        if sockets.iter().any(|socket| socket.processes.is_empty()) {
            withhold(&["processes"], "those of other users show only to root".to_owned());
        }
        if sockets.iter().any(|socket| socket.is_zero_copy) {
            let reason = format!("in zero-copy mode the NIC counts them: `ethtool -S {name}`");
            withhold(&["rx_dropped"], reason);
        }
        Self { device, sockets, filters }
    }
}

fn all_devices() -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    for entry in &if_nameindex()? {
        // One may vanish meanwhile.
        if let Ok(device) = Device::query(&entry.name().to_string_lossy()) {
            devices.push(device);
        }
    }
    Ok(devices)
}
