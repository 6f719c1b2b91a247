//! The in-memory workloads beside the same in C on libxdp, in instructions and in time. Run it through
//! `scripts/bench-memory`, which builds the C.
//!
//! With `--check` it only counts our instructions, and fails if one is over its budget. With `layers`,
//! `cold` or `shapes` it prints only that table.

mod udp;
mod workloads;

use std::process::Command;
use std::{env, fs};

use workloads::{KernelCore, ROUND, Shape, WORKLOADS};
use xskit_lab::median_by;

/// Instructions a packet on x86-64 with AVX2, in the order of `WORKLOADS`. Each is about 5% over what
/// was last measured, for the compiler's moods.
const BUDGETS: [f64; 8] = [6.3, 7.3, 32.0, 6.8, 7.9, 32.0, 6.8, 32.0];
/// The most that `Socket` and the executor may take, as a multiple of the bare queues' instructions.
const LAYER_COST: f64 = 1.10;
const TIMED_ROUNDS: u64 = 1000;
/// In place of a layer of ours, this names the program in C.
const C: &str = "c";

/// A layer, and what it does.
type Workload<'a> = (&'a str, &'a str);

/// The command that plays one workload and prints its nanoseconds: the program, then its arguments.
fn command_line((layer, name): Workload<'_>, shape: Shape, rounds: u64) -> Vec<String> {
    let mut words = Vec::new();
    if layer == C {
        words
            .push(env::var("XSKIT_MEMORY_PEER").expect("scripts/bench-memory names the C program"));
    } else {
        words.push(env::current_exe().unwrap().display().to_string());
        words.push("--play".to_owned());
        words.push(layer.to_owned());
    }
    words.extend([
        name.to_owned(),
        rounds.to_string(),
        shape.stride.to_string(),
        shape.frames.to_string(),
        shape.sockets.to_string(),
        (shape.kernel as u8).to_string(),
        u8::from(shape.is_shuffled).to_string(),
    ]);
    words
}

/// Does what a [`command_line`] asks for.
fn play(arguments: &[String]) {
    let [layer, name, rounds, stride, frames, sockets, kernel, is_shuffled] = arguments else {
        panic!("--play takes eight arguments");
    };
    let shape = Shape {
        stride: stride.parse().unwrap(),
        frames: frames.parse().unwrap(),
        sockets: sockets.parse().unwrap(),
        kernel: KernelCore::ALL[kernel.parse::<usize>().unwrap()],
        is_shuffled: is_shuffled == "1",
    };
    let rounds = rounds.parse().unwrap();
    let time = if layer == udp::LAYER {
        udp::run(name, rounds)
    } else {
        workloads::run((layer, name), shape, rounds)
    };
    println!("{}", time.as_nanos());
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn nanoseconds_per_packet(workload: Workload<'_>, shape: Shape) -> f64 {
    let words = command_line(workload, shape, TIMED_ROUNDS);
    let printed = output(Command::new(&words[0]).args(&words[1..]));
    let total: f64 = printed.trim().parse().unwrap();
    total / TIMED_ROUNDS as f64 / packets_in_round(workload)
}

fn packets_in_round((layer, _): Workload<'_>) -> f64 {
    if layer == udp::LAYER { udp::ROUND as f64 } else { ROUND as f64 }
}

/// Callgrind's count for a whole run, without the stand-in kernel's turns.
fn total_instructions(workload: Workload<'_>, shape: Shape, rounds: u64) -> f64 {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut valgrind = Command::new("valgrind");
    valgrind.arg("--tool=callgrind");
    if workload.0 == udp::LAYER {
        valgrind.arg("--toggle-collect=*socket_turn");
    } else {
        valgrind.args(["--toggle-collect=*kernel_turn*", "--collect-atstart=yes"]);
    }
    valgrind.arg(format!("--callgrind-out-file={}", file.path().display()));
    valgrind.args(command_line(workload, shape, rounds));
    output(&mut valgrind);
    let profile = fs::read_to_string(&file).unwrap();
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap();
    total.parse().unwrap()
}

/// The difference between a long and a short run, so that setting up does not count.
fn instructions_per_packet(workload: Workload<'_>, shape: Shape) -> f64 {
    const SHORT: u64 = 100;
    const LONG: u64 = 600;
    let short = total_instructions(workload, shape, SHORT);
    let long = total_instructions(workload, shape, LONG);
    (long - short) / (LONG - SHORT) as f64 / packets_in_round(workload)
}

fn has_avx2() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn check_budgets() {
    if !has_avx2() {
        eprintln!("SKIPPED the instruction budgets: they are for x86-64 with AVX2");
        return;
    }
    let counts = WORKLOADS.map(|workload| instructions_per_packet(workload, Shape::USUAL));
    for (index, (layer, name)) in WORKLOADS.into_iter().enumerate() {
        println!(
            "{layer} {name}: {:.2} instructions a packet, of {}",
            counts[index], BUDGETS[index]
        );
    }
    for (index, (layer, name)) in WORKLOADS.into_iter().enumerate() {
        let count = counts[index];
        // No workload can copy its descriptors in fewer.
        assert!(count >= 1.0, "the count for {layer} {name} is broken");
        assert!(count <= BUDGETS[index], "{layer} {name} is over its budget");
        let on_queues = WORKLOADS.iter().position(|&other| other == ("queues", name)).unwrap();
        let most = counts[on_queues] * LAYER_COST;
        assert!(count <= most, "{layer} {name} costs too much more than the queues");
    }
    if udp::can_run() {
        for (name, budget) in udp::WORKLOADS {
            let count = instructions_per_packet((udp::LAYER, name), Shape::USUAL);
            println!("udp {name}: {count:.0} instructions a datagram, of {budget}");
            assert!(count >= 100.0, "the count for udp {name} is broken");
            assert!(count <= budget, "udp {name} is over its budget");
        }
    }
}

/// Medians over the rounds: nanoseconds for each packet, and the first's over the second's.
struct Times {
    first: f64,
    second: f64,
    ratio: f64,
}

fn time_in_turns(first: (Workload<'_>, Shape), second: (Workload<'_>, Shape)) -> Times {
    let mut rounds = Vec::new();
    for _ in 0..xskit_lab::rounds(15) {
        let first = nanoseconds_per_packet(first.0, first.1);
        let second = nanoseconds_per_packet(second.0, second.1);
        rounds.push(Times { first, second, ratio: first / second });
    }
    Times {
        first: median_by(&rounds, |round| round.first),
        second: median_by(&rounds, |round| round.second),
        ratio: median_by(&rounds, |round| round.ratio),
    }
}

/// The queues beside C, and each higher layer beside the queues.
fn compare_layers() {
    println!(
        "| Workload | Layer | Instructions | ns | Compared with | Its instructions | Its ns | Ratio, instructions | Ratio, time |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for ours @ (layer, name) in WORKLOADS {
        let other_layer = if layer == "queues" { C } else { "queues" };
        let label = if other_layer == C { "libxdp C" } else { other_layer };
        let other = (other_layer, name);
        let count = instructions_per_packet(ours, Shape::USUAL);
        let other_count = instructions_per_packet(other, Shape::USUAL);
        let count_ratio = count / other_count;
        let Times { first, second, ratio } =
            time_in_turns((ours, Shape::USUAL), (other, Shape::USUAL));
        println!(
            "| {name} | {layer} | {count:.1} | {first:.2} | {label} | {other_count:.1} | {second:.2} | {count_ratio:.2} | {ratio:.2} |"
        );
    }
}

fn compare_shapes() {
    println!("| Queues, with | Workload | ns | libxdp C, ns | Ratio |\n|---|---|---|---|---|");
    let mut rows = vec![("a stride of 4160", "l2fwd", Shape { stride: 4160, ..Shape::USUAL })];
    for name in ["rxdrop", "txpush", "l2fwd"] {
        rows.push((
            "the kernel on the other core",
            name,
            Shape { kernel: KernelCore::Other, ..Shape::USUAL },
        ));
    }
    for (label, name, shape) in rows {
        let Times { first, second, ratio } =
            time_in_turns((("queues", name), shape), ((C, name), shape));
        println!("| {label} | {name} | {first:.2} | {second:.2} | {ratio:.2} |");
    }
}

/// Forwarding beside C, where the packets are in no near cache.
fn compare_cold() {
    println!(
        "| Packets | Order of frames | l2fwd, ns | C, ns | Rate ÷ C's | Balancer, ns | C, ns | Rate ÷ C's |"
    );
    println!("{}|", "|---".repeat(8));
    let shapes = [
        ("in the L3 cache", Shape::USUAL),
        (
            "just written by another core",
            Shape { kernel: KernelCore::OtherWriting, ..Shape::USUAL },
        ),
        ("out of the cache", Shape { frames: Shape::USUAL.frames * 10, ..Shape::USUAL }),
    ];
    for (label, shape) in shapes {
        for (order, is_shuffled) in [("rising", false), ("random", true)] {
            let shape = Shape { is_shuffled, ..shape };
            let cells = ["l2fwd", "balance"].map(|name| {
                let Times { first, second, ratio } =
                    time_in_turns((("queues", name), shape), ((C, name), shape));
                format!("{first:.1} | {second:.1} | {:.2}", 1.0 / ratio)
            });
            println!("| {label} | {order} | {} |", cells.join(" | "));
        }
    }
}

fn compare_sizes() {
    println!(
        "\n| `Socket`, with ten times the | Workload | Instructions | Ratio to the usual, time |\n|---|---|---|---|"
    );
    let more_frames = Shape { frames: Shape::USUAL.frames * 10, ..Shape::USUAL };
    let more_sockets = Shape { sockets: 10, ..Shape::USUAL };
    for (label, shape) in [("frames", more_frames), ("sockets", more_sockets)] {
        for name in ["rxdrop", "l2fwd"] {
            let workload = ("socket", name);
            let count = instructions_per_packet(workload, shape);
            let times = time_in_turns((workload, shape), (workload, Shape::USUAL));
            println!("| {label} | {name} | {count:.1} | {:.2} |", times.ratio);
        }
    }
}

fn measure_udp() {
    println!("\n| The UDP socket echoes | Instructions | ns |\n|---|---|---|");
    for (name, _) in udp::WORKLOADS {
        let workload = (udp::LAYER, name);
        let count = instructions_per_packet(workload, Shape::USUAL);
        let times: Vec<_> = (0..xskit_lab::rounds(15))
            .map(|_| nanoseconds_per_packet(workload, Shape::USUAL))
            .collect();
        println!("| {name} | {count:.0} | {:.0} |", median_by(&times, |&time| time));
    }
}

fn main() {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.first().map(String::as_str) {
        Some("--play") => play(&arguments[1..]),
        Some("--check") => check_budgets(),
        Some("layers") => compare_layers(),
        Some("cold") => compare_cold(),
        Some("shapes") => compare_shapes(),
        _ if env::var_os("XSKIT_MEMORY_PEER").is_some() => {
            compare_layers();
            println!();
            compare_cold();
            println!();
            compare_shapes();
            compare_sizes();
            if udp::can_run() {
                measure_udp();
            }
        }
        _ => eprintln!("SKIPPED the comparison with C: run scripts/bench-memory"),
    }
}
