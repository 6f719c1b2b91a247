//! Asking the kernel for all that it will tell, and noting what it will not.

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

use nix::net::if_::if_nameindex;
use xskit::{Device, RunningFilter};

use super::diag;
use super::iterator::FileIterator;
use super::sample::Sample;
use crate::support::error::Result;

/// Figures that cannot be had. The names are fields of the JSON.
#[derive(Clone, Debug, PartialEq)]
pub struct Withheld {
    pub figures: &'static [&'static str],
    pub reason: String,
}

pub struct Interface {
    pub device: Device,
    pub sockets: Vec<Sample>,
    pub filters: Vec<RunningFilter>,
}

pub struct Survey {
    pub time: Instant,
    /// By index.
    pub interfaces: BTreeMap<u32, Interface>,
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

    fn sockets(&self, withheld: &mut Vec<Withheld>) -> Result<Vec<Sample>> {
        let why = match &self.iterator {
            Ok(iterator) => return iterator.read(),
            Err(why) => why,
        };
        let read = diag::read();
        withheld.push(match &read {
            Ok(_) => Withheld { figures: &["packets", "bytes", "used"], reason: why.clone() },
            Err(error) if error.kind() == io::ErrorKind::NotFound => Withheld {
                figures: &["queues"],
                reason: format!(
                    "this kernel has no sock_diag for AF_XDP (CONFIG_XDP_SOCKETS_DIAG), and {why}"
                ),
            },
            Err(error) => Withheld {
                figures: &["queues"],
                reason: format!("sock_diag fails ({error}), and {why}"),
            },
        });
        Ok(read.unwrap_or_default())
    }

    /// The named interface, or else each that has a socket or a program.
    pub fn survey(&self) -> Result<Survey> {
        let named = self.only.as_deref().map(Device::query).transpose()?;
        let (mut withheld, mut interfaces) = (Vec::new(), BTreeMap::new());
        let (sockets, time) = (self.sockets(&mut withheld)?, Instant::now());
        let mut by_index = BTreeMap::<_, Vec<_>>::new();
        sockets
            .into_iter()
            .for_each(|socket| by_index.entry(socket.ifindex).or_default().push(socket));
        let devices = match &named {
            Some(device) => vec![device.clone()],
            // One may vanish meanwhile.
            None => if_nameindex()?
                .iter()
                .filter_map(|it| Device::query(&it.name().to_string_lossy()).ok())
                .collect(),
        };
        for device in devices {
            let sockets = by_index.remove(&device.index()).unwrap_or_default();
            if named.is_none() && sockets.is_empty() && device.program_id().is_none() {
                continue;
            }
            let mut withhold = |figures, reason| {
                let news = Withheld { figures, reason };
                withheld.extend(Some(news).filter(|news| !withheld.contains(news)));
            };
            let filters = RunningFilter::all_on(&device).inspect_err(|error| {
                withhold(&["filters"][..], format!("{}; {}", error.reason(), error.remedy()))
            });
            if filters.as_ref().is_ok_and(Vec::is_empty) && device.program_id().is_some() {
                withhold(&["filters"], format!("the program on {} is not xskit's", device.name()));
            }
            if sockets.iter().any(|socket| socket.processes.is_empty()) {
                withhold(&["processes"], "those of other users show only to root".to_owned());
            }
            if sockets.iter().any(|socket| socket.is_zero_copy) {
                withhold(
                    &["rx_dropped"],
                    format!(
                        "in zero-copy mode the NIC counts them: `ethtool -S {}`",
                        device.name()
                    ),
                );
            }
            interfaces.insert(
                device.index(),
                Interface { device, sockets, filters: filters.unwrap_or_default() },
            );
        }
        Ok(Survey { time, interfaces, withheld })
    }
}
