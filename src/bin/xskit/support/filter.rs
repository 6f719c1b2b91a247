//! `--filter` and `-F`.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};
use xskit::{Action, Filter, Match};

use super::escape;

/// The library's limit on an expression.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// A command sets the help of `--filter` itself, since each does something else with a match.
#[derive(Clone, Debug, Args)]
pub struct FilterArgs {
    #[arg(long, value_name = "EXPR", value_parser = parse)]
    filter: Option<Match>,
    /// Read the filter from a file, as tcpdump does; # starts a comment
    #[arg(short = 'F', long, value_name = "FILE", conflicts_with = "filter", value_parser = PathBufValueParser::new().try_map(read))]
    filter_file: Option<Match>,
}

impl FilterArgs {
    pub fn expression(&self) -> Option<&Match> {
        self.filter.as_ref().or(self.filter_file.as_ref())
    }

    /// What matches the expression gets [`Action::Socket`].
    pub fn filter(&self) -> Option<Filter> {
        let expression = self.expression()?.clone();
        Some(Filter::none().rule(expression, Action::Socket))
    }
}

fn parse(text: &str) -> Result<Match, String> {
    // clap would drop a control character that the reason quotes.
    let explain =
        |error: xskit::Error| format!("{}; {}", escape::text(error.reason()), error.remedy());
    text.parse().map_err(explain)
}

fn read(path: PathBuf) -> Result<Match, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read it: {error}"))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!(
            "it has over {} MiB; merge neighbouring hosts into networks",
            MAX_FILE_BYTES >> 20
        ));
    }
    // This follows a byte order mark, as Windows writes one.
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    parse(&text)
}
