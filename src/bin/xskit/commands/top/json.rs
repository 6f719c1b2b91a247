//! The report for programs.

use serde_json::{Value, json};

use super::rates::{Count, FilterReport, Flow, InterfaceReport, Queue, Report};
use super::sample::{DROPS, RINGS};

pub fn render(report: &Report) -> String {
    let withheld =
        report.withheld.iter().map(|it| json!({ "figures": it.figures, "reason": it.reason }));
    let object = json!({
        "seconds": report.seconds,
        "interfaces": report.interfaces.iter().map(interface).collect::<Value>(),
        "withheld": withheld.collect::<Value>(),
    });
    object.to_string()
}

fn interface(interface: &InterfaceReport) -> Value {
    json!({
        "name": interface.name,
        "program_id": interface.program.map(|(id, _)| id),
        "queues": interface.queues.iter().map(queue).collect::<Value>(),
        "filters": interface.filters.iter().map(filter).collect::<Value>(),
    })
}

fn count(count: Count) -> Value {
    json!({ "total": count.total, "per_second": count.per_second })
}

fn flow(flow: Option<Flow>) -> Value {
    json!({ "packets": flow.map(|it| it.packets), "bytes": flow.map(|it| it.bytes) })
}

fn queue(queue: &Queue) -> Value {
    let rings = queue.levels.map(|level| json!({ "used": level.used, "size": level.size }));
    json!({
        "queue": queue.number,
        "mode": queue.mode.to_string(),
        "sockets": queue.sockets,
        "processes": queue.processes.iter().map(|(id, name)| json!({ "id": id, "name": name })).collect::<Value>(),
        "rx_per_second": flow(queue.flows[0]),
        "tx_per_second": flow(queue.flows[1]),
        "drops": DROPS.into_iter().zip(queue.drops.map(count)).collect::<Value>(),
        "rx_fill_empty": count(queue.fill_empty),
        "rings": RINGS.into_iter().zip(rings).collect::<Value>(),
    })
}

fn filter(filter: &FilterReport) -> Value {
    let rules = filter
        .rules
        .iter()
        .map(|it| json!({ "rule": it.number, "action": it.action(), "hits": count(it.hits) }));
    json!({ "program_id": filter.program_id, "rules": rules.collect::<Value>(), "unclaimed": count(filter.unclaimed) })
}
