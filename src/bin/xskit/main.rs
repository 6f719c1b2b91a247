//! The `xskit` tool: the classic AF_XDP workloads, on the library's public API alone.
//!
//! This file has the command line. `commands` has a module for each command, and `support` has what
//! several of them share. `commands/rxdrop.rs` is the shortest way in.

#![forbid(unsafe_code)]

mod commands;
mod support;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use commands::{
    bench, capture, completions, demo, dump, l2fwd, probe, replay, rxdrop, selftest, top, tune,
    txpush,
};
use support::args::ReceiveArgs;
use support::error::{self, Result};
use support::interrupt::Interrupt;
use support::report;

const EXAMPLES: &str = "\
Examples:
  xskit probe            see whether AF_XDP will work here, and in which mode
  xskit demo             move packets on a private veth pair
  xskit bench            measure loss and latency on a private veth pair
  xskit help txpush      see a command's options and examples

Exit codes: 0 done, 1 failed, 2 bad command line, 141 standard output was closed.";

/// Moves packets through AF_XDP sockets, and says how fast.
#[derive(Debug, Parser)]
#[command(version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Say whether AF_XDP will work here, in which mode, and what to mend
    #[command(after_help = probe::EXAMPLES)]
    Probe(probe::ProbeArgs),
    /// Fit a NIC's queues, rings and interrupts to AF_XDP, or undo that
    #[command(after_help = tune::EXAMPLES)]
    Tune(tune::TuneArgs),
    /// Show the traffic, drops and rings of any process's AF_XDP sockets
    #[command(after_help = top::EXAMPLES)]
    Top(top::TopArgs),
    /// Print or record what a running xskit process receives and sends
    #[command(after_help = dump::EXAMPLES)]
    Dump(dump::DumpArgs),
    /// Receive packets and discard them unread
    #[command(after_help = rxdrop::EXAMPLES)]
    Rxdrop(ReceiveArgs),
    /// Send prebuilt UDP packets
    #[command(after_help = txpush::EXAMPLES, mut_arg("wait", adaptive_by_default))]
    Txpush(txpush::PushArgs),
    /// Swap each packet's MAC addresses and send it back, or bridge two interfaces
    #[command(after_help = l2fwd::EXAMPLES, mut_arg("wait", adaptive_by_default))]
    L2fwd(l2fwd::L2fwdArgs),
    /// Copy or take packets, and write them to a file or print them
    #[command(after_help = capture::EXAMPLES)]
    Capture(capture::CaptureArgs),
    /// Send the packets of a pcap or pcapng file
    #[command(after_help = replay::EXAMPLES)]
    Replay(replay::ReplayArgs),
    /// Measure the loss, latency and highest rate of whatever lies between two interfaces
    #[command(after_help = bench::EXAMPLES, mut_arg("dst_mac", bench::explain_dst_mac))]
    Bench(Box<bench::BenchArgs>),
    /// Try a NIC in each mode over a cable to a second port, and check every byte and frame
    #[command(after_help = selftest::EXAMPLES)]
    Selftest(selftest::SelftestArgs),
    /// Run rxdrop, txpush and l2fwd on a private veth pair
    #[command(after_help = demo::EXAMPLES)]
    Demo(demo::DemoArgs),
    /// Print a script that completes commands and options in a shell
    #[command(after_help = completions::EXAMPLES)]
    Completions(completions::CompletionsArgs),
}

/// For the commands that send, where others would feel a delay.
fn adaptive_by_default(wait: clap::Arg) -> clap::Arg {
    wait.default_value("adaptive")
}

fn run(command: Command) -> Result<()> {
    match command {
        // These four have nothing to finish, so Ctrl-C may end them at once.
        Command::Probe(args) => probe::run(&args),
        Command::Tune(args) => tune::run(&args),
        Command::Selftest(args) => selftest::run(&args),
        Command::Completions(args) => completions::run(&args, Cli::command()),
        Command::Top(args) => top::run(&args, &Interrupt::install()?),
        Command::Dump(args) => dump::run(&args, &Interrupt::install()?),
        Command::Rxdrop(args) => rxdrop::run(&args, &Interrupt::install()?),
        Command::Txpush(args) => txpush::run(&args, &Interrupt::install()?),
        Command::L2fwd(args) => l2fwd::run(&args, &Interrupt::install()?),
        Command::Capture(args) => capture::run(&args, &Interrupt::install()?),
        Command::Replay(args) => replay::run(&args, &Interrupt::install()?),
        Command::Bench(args) => bench::run(&args, &Interrupt::install()?),
        Command::Demo(args) => demo::run(&args, &Interrupt::install()?),
    }
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return error::explain_command_line(&error),
    };
    let Err(error) = run(cli.command) else { return ExitCode::SUCCESS };
    let (code, line) = error::outcome(&error);
    if let Some(line) = line {
        report::note(format_args!("{line}"));
    }
    code
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The words of an example, as a shell would pass them, up to any pipe or redirection.
    fn words(line: &str) -> Vec<&str> {
        let mut words = Vec::new();
        for (index, piece) in line.split('\'').enumerate() {
            let is_quoted = index % 2 == 1;
            if is_quoted {
                words.push(piece);
            } else {
                words.extend(piece.split_whitespace());
            }
        }
        let from_name = words.into_iter().skip_while(|&word| word != "xskit");
        from_name.take_while(|word| !["|", ">", "<"].contains(word)).collect()
    }

    #[test]
    fn every_command_has_examples_that_it_accepts() {
        Cli::command().debug_assert();
        for command in Cli::command().get_subcommands() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let lines = help.lines().skip_while(|&line| line != "Examples:");
            let examples: Vec<_> = lines.map(words).filter(|all| !all.is_empty()).collect();
            assert!(!examples.is_empty(), "{} has no example", command.get_name());
            for example in examples {
                Cli::try_parse_from(&example)
                    .unwrap_or_else(|error| panic!("{example:?}: {error}"));
            }
        }
    }
}
