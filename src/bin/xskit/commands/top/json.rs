//! The report for programs.

use serde_json::{Value, json};

use super::rates::{
    CountAndRate, FilterReport, InterfaceReport, QueueReport, RuleReport, TopReport, TrafficRate,
};
use super::survey::{DROPS, RINGS, Withheld};

pub fn render(report: &TopReport) -> String {
    let object = json!({
        "seconds": report.seconds,
        "interfaces": report.interfaces.iter().map(interface).collect::<Value>(),
        "withheld": report.withheld.iter().map(withheld).collect::<Value>(),
    });
    object.to_string()
}

fn withheld(withheld: &Withheld) -> Value {
    json!({ "figures": withheld.figures, "reason": withheld.reason })
}

fn interface(interface: &InterfaceReport) -> Value {
    json!({
        "name": interface.name,
        "program_id": interface.program.map(|(id, _)| id),
        "queues": interface.queues.iter().map(queue).collect::<Value>(),
        "filters": interface.filters.iter().map(filter).collect::<Value>(),
    })
}

fn count(count: CountAndRate) -> Value {
    json!({ "total": count.total, "per_second": count.per_second })
}

fn rate(rate: Option<TrafficRate>) -> Value {
    match rate {
        Some(TrafficRate { packets, bytes }) => json!({ "packets": packets, "bytes": bytes }),
        None => json!({ "packets": null, "bytes": null }),
    }
}

fn queue(queue: &QueueReport) -> Value {
    let rings = queue.levels.map(|level| json!({ "used": level.used, "size": level.size }));
    let processes = queue.processes.iter().map(|(id, name)| json!({ "id": id, "name": name }));
    json!({
        "queue": queue.number,
        "mode": queue.mode.to_string(),
        "sockets": queue.sockets,
        "processes": processes.collect::<Value>(),
        "rx_per_second": rate(queue.traffic[0]),
        "tx_per_second": rate(queue.traffic[1]),
        "drops": DROPS.into_iter().zip(queue.drops.map(count)).collect::<Value>(),
        "rx_fill_empty": count(queue.fill_empty),
        "rings": RINGS.into_iter().zip(rings).collect::<Value>(),
    })
}

fn filter(filter: &FilterReport) -> Value {
    json!({
        "program_id": filter.program_id,
        "rules": filter.rules.iter().map(rule).collect::<Value>(),
        "unclaimed": count(filter.unclaimed),
    })
}

fn rule(rule: &RuleReport) -> Value {
    json!({ "rule": rule.number, "action": rule.action(), "hits": count(rule.hits) })
}
