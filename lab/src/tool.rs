//! Finding the `xskit` tool.

use std::path::PathBuf;

/// Cargo puts the tool in the directory above this program's. It panics if the tool has not been built.
pub fn tool_path() -> PathBuf {
    let this_program = std::env::current_exe().unwrap();
    let path = this_program.parent().unwrap().with_file_name("xskit");
    assert!(path.exists(), "build the tool first: cargo build --release --features cli");
    path
}
