//! The in-memory workloads beside the same in C on libxdp, in instructions and in time. Run it through
//! `scripts/bench-memory`, which builds the C.
//!
//! With `--check` it only counts our instructions, and fails if one is over its budget.

mod common;
#[path = "common/turns.rs"]
mod turns;
#[path = "common/workloads.rs"]
mod workloads;

use std::process::Command;
use std::{env, fs};

use turns::median;
use workloads::{ROUND, Shape, WORKLOADS};

/// Instructions a packet on x86-64 with AVX2, in the order of `WORKLOADS`. Each is about 5% over what
/// was last measured, for the compiler's moods.
const BUDGETS: [f64; 8] = [6.3, 7.3, 19.6, 6.8, 7.9, 19.8, 6.8, 19.8];
/// The most that `Socket` and the executor may take, as a multiple of the bare queues' instructions.
const LAYER_COST: f64 = 1.10;
const TIMED_ROUNDS: u64 = 3000;
const C: &str = "c";

/// The command that plays one workload and prints its nanoseconds.
fn contestant((layer, name): (&str, &str), shape: Shape, rounds: u64) -> Vec<String> {
    let program = match layer {
        C => vec![env::var("XSKIT_MEMORY_PEER").expect("scripts/bench-memory names the C program")],
        _ => vec![env::current_exe().unwrap().display().to_string(), "--play".into(), layer.into()],
    };
    let numbers = [
        rounds,
        shape.stride.into(),
        shape.frames.into(),
        shape.sockets as u64,
        shape.two_cores.into(),
    ];
    program
        .into_iter()
        .chain([name.into()])
        .chain(numbers.map(|number| number.to_string()))
        .collect()
}

fn play(arguments: &[String]) {
    let number = |at: usize| arguments[at].parse::<u32>().unwrap();
    let shape = Shape {
        stride: number(3),
        frames: number(4),
        sockets: number(5) as usize,
        two_cores: number(6) == 1,
    };
    println!(
        "{}",
        workloads::run((&arguments[0], &arguments[1]), shape, number(2).into()).as_nanos()
    );
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn nanoseconds(workload: (&str, &str), shape: Shape) -> f64 {
    let words = contestant(workload, shape, TIMED_ROUNDS);
    let total: f64 = output(Command::new(&words[0]).args(&words[1..])).trim().parse().unwrap();
    total / TIMED_ROUNDS as f64 / ROUND as f64
}

/// The difference between a long and a short run, so that setting up does not count.
fn instructions(workload: (&str, &str), shape: Shape) -> f64 {
    const ROUNDS: [u64; 2] = [100, 600];
    let file = env::temp_dir().join(format!("xskit-callgrind-{}", std::process::id()));
    let [short, long] = ROUNDS.map(|rounds| {
        let mut valgrind = Command::new("valgrind");
        valgrind.args([
            "--tool=callgrind",
            "--toggle-collect=*kernel_turn*",
            "--collect-atstart=yes",
        ]);
        valgrind.arg(format!("--callgrind-out-file={}", file.display()));
        output(valgrind.args(contestant(workload, shape, rounds)));
        let profile = fs::read_to_string(&file).unwrap();
        profile
            .lines()
            .find_map(|line| line.strip_prefix("totals: "))
            .unwrap()
            .parse::<f64>()
            .unwrap()
    });
    fs::remove_file(file).unwrap();
    (long - short) / (ROUNDS[1] - ROUNDS[0]) as f64 / ROUND as f64
}

fn check() {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        let counts = WORKLOADS.map(|workload| instructions(workload, Shape::USUAL));
        for (((layer, name), count), budget) in WORKLOADS.iter().zip(counts).zip(BUDGETS) {
            println!("{layer} {name}: {count:.2} instructions a packet, of {budget}");
        }
        // No workload can copy its descriptors in fewer than one, so that would be a broken count.
        let is_within =
            counts.iter().zip(BUDGETS).all(|(count, budget)| (1.0..=budget).contains(count));
        assert!(is_within, "a workload is over its budget");
        for ((layer, name), count) in WORKLOADS.into_iter().zip(counts) {
            let bare = counts[WORKLOADS.iter().position(|&it| it == ("queues", name)).unwrap()];
            assert!(
                count <= bare * LAYER_COST,
                "{layer} {name} costs too much more than the queues"
            );
        }
        return;
    }
    eprintln!("SKIPPED the instruction budgets: they are for x86-64 with AVX2");
}

/// The medians of each one's time, and of their ratio.
fn race(ours: ((&str, &str), Shape), other: ((&str, &str), Shape)) -> [f64; 3] {
    let turn = |_| [ours, other].map(|(workload, shape)| nanoseconds(workload, shape));
    let times: Vec<_> = (0..turns::rounds(15)).map(turn).collect();
    [|[a, _]: [f64; 2]| a, |[_, b]: [f64; 2]| b, |[a, b]: [f64; 2]| a / b]
        .map(|of| median(times.iter().copied().map(of)))
}

fn compare() {
    let usual = Shape::USUAL;
    println!(
        "| Workload | Layer | Instructions | ns | Compared with | Its instructions | Its ns | Ratio, instructions | Ratio, time |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for ours @ (layer, name) in WORKLOADS {
        let (other, label) =
            if layer == "queues" { ((C, name), "libxdp C") } else { (("queues", name), "queues") };
        let ([own, its], [own_time, its_time, ratio]) = (
            [ours, other].map(|workload| instructions(workload, usual)),
            race((ours, usual), (other, usual)),
        );
        println!(
            "| {name} | {layer} | {own:.1} | {own_time:.2} | {label} | {its:.1} | {its_time:.2} | {:.2} | {ratio:.2} |",
            own / its
        );
    }

    println!("\n| Queues, with | Workload | ns | libxdp C, ns | Ratio |\n|---|---|---|---|---|");
    let (coloured, two_cores) =
        (Shape { stride: 4160, ..usual }, Shape { two_cores: true, ..usual });
    let other_core =
        ["rxdrop", "txpush", "l2fwd"].map(|name| ("the kernel on the other core", name, two_cores));
    for (label, name, shape) in
        [("a stride of 4160", "l2fwd", coloured)].into_iter().chain(other_core)
    {
        let [own, its, ratio] = race((("queues", name), shape), ((C, name), shape));
        println!("| {label} | {name} | {own:.2} | {its:.2} | {ratio:.2} |");
    }

    println!(
        "\n| `Socket`, with ten times the | Workload | Instructions | Ratio to the usual, time |\n|---|---|---|---|"
    );
    for (label, shape) in [
        ("frames", Shape { frames: usual.frames * 10, ..usual }),
        ("sockets", Shape { sockets: 10, ..usual }),
    ] {
        for workload in [("socket", "rxdrop"), ("socket", "l2fwd")] {
            let (count, [.., ratio]) =
                (instructions(workload, shape), race((workload, shape), (workload, usual)));
            println!("| {label} | {} | {count:.1} | {ratio:.2} |", workload.1);
        }
    }
}

fn main() {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.first().map(String::as_str) {
        Some("--play") => play(&arguments[1..]),
        Some("--check") => check(),
        _ if env::var_os("XSKIT_MEMORY_PEER").is_some() => compare(),
        _ => eprintln!("SKIPPED the comparison with C: run scripts/bench-memory"),
    }
}
