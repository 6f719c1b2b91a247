//! Reading the counters of a bundled program from outside its process.
//!
//! The maps are known by their names and sizes, so one whose layout changes needs a new name.

use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};
use nix::errno::Errno;
use nix::net::if_::if_indextoname;

use super::dispatcher::Dispatcher;
use super::libbpf::{ONLY_KEY, explain};
use super::queue_table;
use super::rules::sum_over_cpus;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::filter::{self, Action, MAX_VERDICTS};
use crate::sys::bpf_program::Loaded;

const OPERATION: &str = "read the filter's counters";

/// A filter that any process runs on an interface with the bundled [`Program`](crate::Program).
///
/// ```no_run
/// for filter in xskit::RunningFilter::all_on(&xskit::Device::query("eth0")?)? {
///     println!("program {}: {:?}", filter.program_id, filter.hits);
/// }
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct RunningFilter {
    /// As `bpftool prog` lists it.
    pub program_id: u32,
    /// The packets of each rule since the filter was set, and last those that matched none.
    pub hits: Vec<u64>,
    /// The action for each of those. It is empty if the program does not tell, and `hits` then ends with
    /// the last count that is not 0.
    pub actions: Vec<Action>,
    /// As in [`FilterStatistics`](crate::FilterStatistics::unclaimed).
    pub unclaimed: u64,
}

impl RunningFilter {
    /// There are several if processes share the interface, and none under a program that is not xskit's.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::PermissionDenied`] without `CAP_SYS_ADMIN`.
    pub fn all_on(device: &Device) -> Result<Vec<Self>> {
        let attached = match device.program_id().map(Loaded::by_id) {
            None | Some(Err(Errno::ENOENT)) => return Ok(Vec::new()),
            Some(Err(Errno::EPERM)) => {
                let (reason, remedy) = ("it needs CAP_SYS_ADMIN", "run as root");
                return Err(Error::new(ErrorKind::PermissionDenied, OPERATION, reason, remedy));
            }
            Some(loaded) => loaded.map_err(|errno| Error::os(OPERATION, errno))?,
        };
        let programs = match Dispatcher::on(device) {
            Some(chain) => {
                chain.members(device)?.into_iter().map(|member| member.program).collect()
            }
            None if attached.name.as_bytes() == queue_table::NAME.to_bytes() => entries(&attached),
            None => vec![attached],
        };
        let ours = programs.iter().filter(|program| program.name.starts_with("xskit"));
        let read = ours.filter_map(|program| Self::read(program).transpose());
        read.collect::<libbpf_rs::Result<_>>().map_err(|error| explain(OPERATION, &error))
    }

    fn read(program: &Loaded) -> libbpf_rs::Result<Option<Self>> {
        let maps: Vec<_> = maps_of(program).collect();
        let find =
            |name: &str, kind| maps.iter().find(|it| it.name() == name && it.map_type() == kind);
        let (Some(settings), Some(hits)) =
            (find("settings", MapType::Array), find("hits", MapType::PercpuArray))
        else {
            return Ok(None);
        };
        let settings = settings.lookup(&ONLY_KEY, MapFlags::ANY)?.unwrap_or_default();
        let Some(&generation) = settings.first_chunk::<4>() else { return Ok(None) };
        let table = find("tables", MapType::Array).map(|it| it.lookup(&generation, MapFlags::ANY));
        let name = |index| {
            if_indextoname(index).map_or(index.to_string(), |it| it.to_string_lossy().into())
        };
        let actions = filter::actions_in(&table.transpose()?.flatten().unwrap_or_default(), name);
        let mut hits = sum_over_cpus(hits, u32::from_ne_bytes(generation), MAX_VERDICTS)?;
        hits.truncate(
            hits.iter().rposition(|&it| it > 0).map_or(0, |last| last + 1).max(actions.len()),
        );
        // A program that is compiled to take no packets has no such map.
        let unclaimed = find("unclaimed", MapType::PercpuArray)
            .map_or(Ok(0), |map| sum_over_cpus(map, 0, 1).map(|it| it[0]))?;
        Ok(Some(Self { program_id: program.id, hits, actions, unclaimed }))
    }
}

fn maps_of(program: &Loaded) -> impl Iterator<Item = MapHandle> {
    program.map_ids.iter().filter_map(|&id| MapHandle::from_map_id(id).ok())
}

/// Each program in the table of `root`, once.
fn entries(root: &Loaded) -> Vec<Loaded> {
    let Some(table) = maps_of(root).next() else { return Vec::new() };
    let entry =
        |queue: u32| table.lookup(&queue.to_ne_bytes(), MapFlags::ANY).ok()??.try_into().ok();
    let ids: std::collections::BTreeSet<_> =
        (0..table.max_entries()).filter_map(entry).map(u32::from_ne_bytes).collect();
    ids.into_iter().filter_map(|id| Loaded::by_id(id).ok()).collect()
}
