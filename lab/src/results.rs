//! Tables and charts for the manual.

use std::path::Path;
use std::{env, fs};

/// A Markdown table. The heading and each row have their cells separated by `|`.
pub fn table(heading: &str, rows: &[String]) -> String {
    let rule = "|---".repeat(heading.split('|').count());
    let mut table = format!("| {heading} |\n{rule}|\n");
    for row in rows {
        table += &format!("| {row} |\n");
    }
    table
}

/// Hands a file to `scripts/bench`, which names a directory in `XSKIT_RESULTS`. Without that it does
/// nothing.
pub fn save(name: &str, contents: &str) {
    if let Some(directory) = env::var_os("XSKIT_RESULTS") {
        fs::write(Path::new(&directory).join(name), contents).unwrap();
    }
}
