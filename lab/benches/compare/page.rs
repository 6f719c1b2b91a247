//! The tables and the chart that the manual and the README show.

use xskit_lab::chart::{self, Bar, BarPanel};
use xskit_lab::results::{self, table};

use crate::cases::{self, Entrant, Group, Program, Workload};
use crate::report::{Outcome, disturbance};

/// A rate, which says so if the contestant's core was not what limited it.
fn rate_cell(outcome: &Outcome, entrant: usize) -> String {
    let mpps = outcome.mpps(entrant);
    match outcome.limit(entrant) {
        "CPU" => format!("{mpps:.2}"),
        limit => format!("{mpps:.2} ({limit})"),
    }
}

fn cells(outcome: &Outcome, entrant: usize) -> String {
    if entrant == 0 {
        return format!("{} |", rate_cell(outcome, 0));
    }
    format!("{} | {}", rate_cell(outcome, entrant), outcome.rate_ratio(0, entrant))
}

/// The outcomes have the same entrants, and each gets two columns.
fn side_by_side(columns: &[(&str, &Outcome)]) -> String {
    let mut heading = "Contestant".to_owned();
    for (title, _) in columns {
        heading += &format!(" | {title}, Mpps | xskit ÷ it");
    }
    let (_, first) = columns[0];
    let mut rows = Vec::new();
    for (index, entrant) in first.case.entrants.iter().enumerate() {
        let mut row = entrant.name.to_owned();
        for (_, outcome) in columns {
            row += &format!(" | {}", cells(outcome, index));
        }
        rows.push(row);
    }
    table(&heading, &rows) + &disturbance(columns.iter().map(|&(_, outcome)| outcome))
}

fn panel(title: &str, outcome: &Outcome) -> BarPanel {
    let mut bars = Vec::new();
    for (index, entrant) in outcome.case.entrants.iter().enumerate() {
        bars.push(Bar {
            name: entrant.name.to_owned(),
            is_ours: entrant.program == Program::Xskit,
            value: outcome.mpps(index),
        });
    }
    BarPanel { title: format!("{title}, Mpps on one core"), bars }
}

/// `udp` is the entrant on a UDP socket, and `offloaded` the same with GSO or GRO.
fn readme_row(title: &str, outcome: &Outcome, udp: Entrant, offloaded: Entrant) -> String {
    let entrants = [cases::XSKIT, udp, offloaded, cases::V3, cases::LIBXDP, cases::TUNED];
    let rates = entrants.map(|entrant| rate_cell(outcome, outcome.index_of(entrant)));
    format!("{title} | {}", rates.join(" | "))
}

fn readme(send: &Outcome, receive: &Outcome, forward: &Outcome) -> String {
    let against = |outcome: &Outcome, peer| outcome.rate_ratio(0, outcome.index_of(peer)).median;
    let headline = format!(
        "**On one core, xskit receives {:.1} times, forwards {:.1} times and sends {:.1} times as many \
         packets as a UDP socket with\n`recvmmsg` and `sendmmsg`.** That was measured over veth, on \
         @MACHINE@.",
        against(receive, cases::RECVMMSG),
        against(forward, cases::RECVMMSG),
        against(send, cases::SENDMMSG),
    );
    let heading = "Millions of 64-byte packets a second | xskit | UDP socket | The same with GRO and GSO, \
                   for one flow | AF_PACKET V3 | libxdp at its defaults | libxdp, tuned";
    let rows = [
        readme_row("Receiving", receive, cases::RECVMMSG, cases::GRO),
        readme_row("Forwarding", forward, cases::RECVMMSG, cases::GRO),
        readme_row("Sending", send, cases::SENDMMSG, cases::GSO),
    ];
    format!("{headline}\n\n{}{}", table(heading, &rows), disturbance([send, receive, forward]))
}

/// It saves nothing unless all three base cases were run.
pub fn save(outcomes: &[Outcome]) {
    let base_case = |workload| {
        let mut bases = outcomes.iter().filter(|outcome| outcome.case.group == Group::Peers);
        bases.find(|outcome| outcome.case.job.workload == workload)
    };
    let [Some(send), Some(receive), Some(forward)] =
        [Workload::Txpush, Workload::Rxdrop, Workload::L2fwd].map(base_case)
    else {
        return;
    };
    results::save("one-core.md", &side_by_side(&[("Receiving", receive), ("Forwarding", forward)]));
    results::save("sending.md", &side_by_side(&[("Sending", send)]));
    let panels = [panel("Receiving", receive), panel("Forwarding", forward)];
    results::save("one-core.svg", &chart::bars(&panels));
    results::save("headline.md", &readme(send, receive, forward));
}
