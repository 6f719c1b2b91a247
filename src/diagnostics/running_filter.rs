//! Reading the counters of a bundled program from outside its process.

use nix::net::if_::if_indextoname;

use crate::device::Device;
use crate::error::Result;
use crate::filter::{self, Action};
use crate::program::{self, MapContents, RunningRules};

/// A filter that any process runs on an interface with the bundled [`Program`](crate::Program).
///
/// A process's UDP sockets show as a filter with one rule, which takes the datagrams of all of them.
///
/// ```no_run
/// for filter in xskit::diagnostics::RunningFilter::all_on(&xskit::Device::query("eth0")?)? {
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
    /// The action for each entry of `hits`. It is empty if the program does not tell, and `hits` then ends with
    /// the last count that is not 0.
    pub actions: Vec<Action>,
    /// As in [`FilterStatistics`](crate::program::FilterStatistics::unclaimed).
    pub unclaimed: u64,
}

impl RunningFilter {
    /// There are several if processes share the interface, and none under a program that is not xskit's.
    ///
    /// # Errors
    ///
    /// [`PermissionDenied`](crate::ErrorKind::PermissionDenied) without `CAP_SYS_ADMIN`.
    pub fn all_on(device: &Device) -> Result<Vec<Self>> {
        let mut filters = Vec::new();
        for program in program::programs_on(device)? {
            if let Some(contents) = MapContents::read(&program)? {
                filters.push(Self::new(program.id, contents));
            }
        }
        Ok(filters)
    }

    fn new(program_id: u32, contents: MapContents) -> Self {
        let MapContents { rules, mut hits, unclaimed } = contents;
        let actions = match rules {
            RunningRules::Table(table) => filter::actions_in(&table, interface_name),
            RunningRules::Udp => vec![Action::Socket, Action::Pass],
        };
        while hits.len() > actions.len() && hits.last() == Some(&0) {
            hits.pop();
        }
        Self { program_id, hits, actions, unclaimed }
    }
}

/// The name of the interface that a rule redirects to, or its index if it is gone.
fn interface_name(index: u32) -> String {
    match if_indextoname(index) {
        Ok(name) => name.to_string_lossy().into_owned(),
        Err(_) => index.to_string(),
    }
}
