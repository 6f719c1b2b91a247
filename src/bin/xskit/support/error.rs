//! The tool's error type, and how `main` reports one.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use xskit::ErrorKind;

use super::report::escape_text;

pub type Error = Box<dyn std::error::Error + Send + Sync>;
pub type Result<T> = std::result::Result<T, Error>;

const BAD_COMMAND_LINE: u8 = 2;
/// What a shell reports for a program that SIGPIPE has ended.
const CLOSED_PIPE: u8 = 141;

/// A mistake on the command line that shows only when its options are taken together.
pub fn usage(message: impl Display) -> Error {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, message).into()
}

/// Prints what clap has to say. It would quote an argument with its control characters.
pub fn explain_command_line(error: &clap::Error) -> ExitCode {
    use clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand as BareCommand;
    if !error.use_stderr() || error.kind() == BareCommand {
        error.exit();
    }
    for line in error.render().to_string().split_terminator('\n') {
        let _ = writeln!(io::stderr(), "{}", escape_text(line));
    }
    BAD_COMMAND_LINE.into()
}

/// The exit code for `error`, and the line to print, if any.
pub fn outcome(error: &Error) -> (ExitCode, Option<String>) {
    if error.is::<clap::Error>() {
        return (BAD_COMMAND_LINE.into(), Some(error.to_string()));
    }
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        return (CLOSED_PIPE.into(), None);
    }
    let mut line = format!("xskit: {error}");
    let mut next_cause = error.source();
    while let Some(cause) = next_cause {
        line += &format!(": {cause}");
        next_cause = cause.source();
    }
    // The library's remedy is for a programmer, and here there is a flag.
    if error.downcast_ref().map(xskit::Error::kind) == Some(ErrorKind::MtuTooLarge) {
        line = line.replace("use multi-buffer", "add `--multi-buffer`");
    }
    (ExitCode::FAILURE, Some(line))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_of_a_wrapped_error_is_printed_once() {
        let error = xskit::Error::other("a queue has no partner").into();
        let line = "xskit: cannot handle packets: a queue has no partner";
        assert_eq!(outcome(&error), (ExitCode::FAILURE, Some(line.to_owned())));
    }
}
