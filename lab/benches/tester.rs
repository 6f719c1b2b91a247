//! `xskit bench` itself: what its sending costs beside txpush, and how well it finds a shaper's rate. It needs
//! root, two cores, `ip` and `tc`.
//!
//! Usage: `cargo build --release --features cli && cargo bench -p xskit-lab --bench tester [-- ROUNDS]`

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xskit::testing::Namespace;
use xskit_lab::{cpu, median_by, results, tool_path};

const SECONDS: f64 = 0.4;
/// Each has a size on the wire, a rate in Mbit/s, and tbf's other settings.
const SHAPERS: [(u32, u32, &str); 3] = [
    (64, 5, "burst 4kb latency 5ms"),
    (512, 100, "burst 32kb latency 50ms"),
    (1518, 200, "burst 64kb latency 200ms"),
];
/// The kernel takes this long at most to notice a new link's carrier.
const LINK_SETTLES: Duration = Duration::from_millis(1200);

fn shell(script: &str) -> Result<()> {
    ensure!(Command::new("sh").args(["-ec", script]).status()?.success(), "{script}");
    Ok(())
}

fn tool(arguments: &str) -> Command {
    let mut command = Command::new(tool_path());
    command.args(arguments.split_whitespace()).arg("--json");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs the tool, and gives one number of its result.
fn figure(arguments: &str, name: &str) -> Result<f64> {
    let output = tool(arguments).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let result: Value = serde_json::from_slice(&output.stdout)?;
    result[name].as_f64().with_context(|| format!("{result} has no {name}"))
}

/// The Mpps that txpush and then bench send on `tx0`, from the same core.
fn sending_rates(
    size: &str,
    has_receiver: bool,
    [receiver, sender]: [usize; 2],
) -> Result<[f64; 2]> {
    let packets =
        format!("--size {size} --dst-mac 02:00:00:00:01:02 --cores {sender} --duration {SECONDS}");
    let mut rxdrop = None;
    if has_receiver {
        let mut child =
            tool(&format!("rxdrop -i in0 --cores {receiver} --duration {}", SECONDS + 0.5))
                .spawn()?;
        // Its first line says that its sockets are open.
        BufReader::new(child.stderr.as_mut().context("no output")?).read_line(&mut String::new())?;
        rxdrop = Some(child);
    }
    let txpush = figure(&format!("txpush -i tx0 {packets}"), "mpps")?;
    if let Some(rxdrop) = rxdrop {
        ensure!(rxdrop.wait_with_output()?.status.success(), "rxdrop failed");
    }
    // Nothing leads to rx0 yet.
    let rx = if has_receiver { "in0" } else { "rx0" };
    let bench = figure(&format!("bench --tx tx0 --rx {rx} --timeout 0.01 {packets}"), "pps")?;
    Ok([txpush, bench / 1e6])
}

fn sending_table(rounds: usize, cores: [usize; 2]) -> Result<String> {
    let mut rows = Vec::new();
    for (has_receiver, far_end) in
        [(false, "the kernel drops them"), (true, "AF_XDP receives them")]
    {
        for size in ["64", "imix"] {
            let mut turns = Vec::new();
            for _ in 0..rounds {
                turns.push(sending_rates(size, has_receiver, cores)?);
            }
            let txpush = median_by(&turns, |[txpush, _]| *txpush);
            let cost = median_by(&turns, |[txpush, bench]| txpush / bench);
            rows.push(format!("{size} | {far_end} | {txpush:.2} | {cost:.2}"));
        }
    }
    let heading = "Size | At the far end | txpush, Mpps | bench's time for each packet ÷ txpush's";
    Ok(results::table(heading, &rows))
}

fn search_table() -> Result<String> {
    shell(
        "ip link add br0 up type bridge mcast_snooping 0
         ip link set in0 master br0
         ip link set out0 master br0",
    )?;
    let mut rows = Vec::new();
    for (size, megabits, settings) in SHAPERS {
        shell(&format!("tc qdisc replace dev out0 root tbf rate {megabits}mbit {settings}"))?;
        // tbf does not count the FCS.
        let pps = f64::from(megabits) * 1e6 / 8.0 / f64::from(size - 4);
        let start = Instant::now();
        let found = figure(&format!("bench --tx tx0 --rx rx0 --search --size {size}"), "ndr_pps")?;
        let seconds = start.elapsed().as_secs();
        let error = (found / pps - 1.0) * 100.0;
        rows.push(format!(
            "{size} | `rate {megabits}mbit {settings}` | {pps:.0} | {found:.0} | {error:+.1}% | {seconds}"
        ));
    }
    Ok(results::table("Size | tbf, searched once | Its pps | `ndr_pps` | Error | Seconds", &rows))
}

fn main() -> Result<()> {
    let namespace = match Namespace::new() {
        Ok(namespace) => namespace,
        Err(error) => {
            eprintln!("SKIPPED the tester's benchmark: {error}");
            return Ok(());
        }
    };
    let cores = *cpu::allowed_cores().first_chunk().context("it needs two cores")?;
    let _inside = namespace.enter()?;
    shell(
        "ip link add tx0 type veth peer name in0
         ip link add rx0 type veth peer name out0
         for link in tx0 in0 rx0 out0; do ip link set $link addrgenmode none up; done",
    )?;
    thread::sleep(LINK_SETTLES);
    let tables = [sending_table(xskit_lab::rounds(9), cores)?, search_table()?].join("\n");
    println!("{tables}");
    results::save("tester.md", &tables);
    Ok(())
}
