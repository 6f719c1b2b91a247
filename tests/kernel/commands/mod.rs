//! What the tool's commands have in common: on links that the host uses, that strip tags, that refuse
//! packets or that are not Ethernet, with text as users write it, and in their JSON.

mod forwarding;
mod host;
mod json;
mod links;
pub mod tags;
mod text;

use std::path::Path;

pub use forwarding::assert_kernels_talk;
use xskit::Mode;
use xskit::testing::Link;

use crate::capture::Tool;
use crate::rig::Rig;

/// Starts a command that needs no file, on the near end.
fn spawn(rig: &Rig, command: &str, filter: Option<&str>) -> Tool {
    Tool::spawn(rig, Path::new("/"), command, filter)
}

/// Starts `l2fwd` between two interfaces of this namespace, and waits until it has opened both.
fn bridge(rig: &Rig, from: &str, to: &str, more: &str) -> Tool {
    let from = Link::existing(rig.near.namespace().clone(), from).unwrap();
    let command = format!("l2fwd --to {to} {more}");
    let mut tool = Tool::spawn_on(&from, Mode::Native, Path::new("/"), &command, None);
    while !tool.messages.contains(&format!("l2fwd on {to}")) && !tool.messages.contains("xskit:") {
        tool = tool.ready();
    }
    tool
}
