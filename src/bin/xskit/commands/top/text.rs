//! The report for people, in as many columns as the terminal has.

use std::cmp::Reverse;

use console::measure_text_width;

use super::rates::{
    CountAndRate, FilterReport, InterfaceReport, QueueReport, RingLevel, TopReport,
};
use super::survey::{DROPS, RINGS};
use crate::support::report::escape_text;

const GAP: &str = "  ";
/// The most rules that are shown of one filter.
const BUSIEST: usize = 12;

struct Column {
    title: String,
    cells: Vec<String>,
    is_text: bool,
}

/// No line is wider than `width`.
pub fn render(report: &TopReport, width: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for interface in &report.interfaces {
        describe(&mut lines, interface, width);
        lines.push(String::new());
    }
    if report.interfaces.is_empty() {
        wrap(&mut lines, "No interface here has an AF_XDP socket or an XDP program.", width);
    }
    for withheld in &report.withheld {
        let figures = withheld
            .figures
            .join(", ")
            .replace("used", "ring levels")
            .replace("filters", "hits by rule");
        wrap(&mut lines, &format!("Not shown: {figures}: {}.", withheld.reason), width);
    }
    lines.pop_if(|line| line.is_empty());
    lines.iter().map(|line| console::truncate_str(line.trim_end(), width, "").into()).collect()
}

fn wrap(lines: &mut Vec<String>, text: &str, width: usize) {
    let mut line = String::new();
    for word in escape_text(text).split(' ') {
        if !line.is_empty() && measure_text_width(&line) + measure_text_width(word) > width {
            lines.push(std::mem::replace(&mut line, GAP.to_owned()));
        }
        line += &format!("{word} ");
    }
    lines.push(line);
}

/// Three digits and a unit, such as `1.25M`.
fn short(number: f64) -> String {
    let step = (0..4).find(|&step| number < 999.5 * 1000_f64.powi(step)).unwrap_or(4);
    let number = number / 1000_f64.powi(step);
    let decimals = match number {
        // A small rate is not to look like none.
        _ if step == 0 && number > 0.0 && number < 0.5 => 1,
        _ if step == 0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{number:.decimals$}{}", ["", "k", "M", "G", "T"][step as usize])
}

fn column<T>(title: &str, rows: &[T], cell: impl Fn(&T) -> String) -> Column {
    Column {
        title: title.to_owned(),
        cells: rows.iter().map(|row| escape_text(&cell(row))).collect(),
        is_text: false,
    }
}

impl Column {
    fn text(self) -> Self {
        Self { is_text: true, ..self }
    }

    /// The title and the cells, all as wide.
    fn padded(&self) -> Vec<String> {
        let all = || [&self.title].into_iter().chain(&self.cells);
        let width = all().map(|cell| measure_text_width(cell)).max().unwrap_or(0);
        let side = if self.is_text { console::Alignment::Left } else { console::Alignment::Right };
        all().map(|cell| format!("{GAP}{}", console::pad_str(cell, width, side, None))).collect()
    }
}

/// The groups of columns stand side by side as far as they fit. The rest go below, each time after `key`.
fn table(lines: &mut Vec<String>, key: &Column, groups: Vec<Vec<Column>>, width: usize) {
    let key = key.padded();
    let width_of = |rows: &[String]| measure_text_width(&rows[0]);
    let mut rows = key.clone();
    for group in groups {
        let group: Vec<_> = group.iter().map(Column::padded).collect();
        let whole: usize = group.iter().map(|column| width_of(column)).sum();
        for (at, column) in group.iter().enumerate() {
            let needed = if at == 0 { whole } else { width_of(column) };
            if rows != key && width_of(&rows) + needed > width {
                lines.append(&mut rows);
                rows = key.clone();
            }
            for (row, cell) in rows.iter_mut().zip(column) {
                *row += cell;
            }
        }
    }
    lines.append(&mut rows);
}

fn describe(lines: &mut Vec<String>, interface: &InterfaceReport, width: usize) {
    let program = match interface.program {
        Some((id, mode)) => format!("XDP program {id}, {}", format!("{mode:?}").to_lowercase()),
        None => "no XDP program".to_owned(),
    };
    wrap(lines, &format!("{}: {program}", interface.name), width);
    if !interface.queues.is_empty() {
        queues(lines, &interface.queues, width);
    }
    for filter in &interface.filters {
        lines.push(String::new());
        if interface.filters.len() > 1 {
            lines.push(format!("{GAP}program {}", filter.program_id));
        }
        rules(lines, filter, width);
    }
}

fn queues(lines: &mut Vec<String>, queues: &[QueueReport], width: usize) {
    let mut traffic = Vec::new();
    for (at, ring) in ["rx", "tx"].iter().enumerate() {
        let packets =
            |queue: &QueueReport| short_or_dash(queue.traffic[at].map(|rate| rate.packets));
        let bytes = |queue: &QueueReport| short_or_dash(queue.traffic[at].map(|rate| rate.bytes));
        traffic.push(column(&format!("{ring} pkt/s"), queues, packets));
        traffic.push(column(&format!("{ring} B/s"), queues, bytes));
    }
    let all_drops =
        |queue: &QueueReport| short(queue.drops.iter().map(|count| count.per_second).sum());
    traffic.push(column("drop/s", queues, all_drops));

    let mut levels = Vec::new();
    for (at, ring) in RINGS.iter().enumerate() {
        levels.push(column(&format!("{ring} %"), queues, |queue| percent(queue.levels[at])));
    }
    let owner = vec![
        column("mode", queues, |queue| queue.mode.to_string()).text(),
        column("process", queues, processes).text(),
    ];
    let mut groups = vec![traffic, levels, owner];

    // A cause gets a column once it has occurred.
    let mut add_cause = |title: &str, count_of: &dyn Fn(&QueueReport) -> CountAndRate| {
        if queues.iter().any(|queue| count_of(queue).total > 0) {
            groups.push(vec![column(title, queues, |queue| rate_and_total(count_of(queue)))]);
        }
    };
    for (at, cause) in DROPS.iter().enumerate() {
        add_cause(cause, &|queue| queue.drops[at]);
    }
    add_cause("rx_fill_empty", &|queue| queue.fill_empty);

    let key = column("queue", queues, |queue| queue.number.to_string());
    table(lines, &key, groups, width);
}

fn short_or_dash(number: Option<f64>) -> String {
    number.map_or("-".to_owned(), short)
}

fn percent(level: RingLevel) -> String {
    match level.used {
        Some(used) if level.size > 0 => {
            (100 * u64::from(used)).div_ceil(level.size.into()).to_string()
        }
        _ => "-".to_owned(),
    }
}

fn processes(queue: &QueueReport) -> String {
    let mut each = Vec::new();
    for (id, name) in &queue.processes {
        each.push(format!("{id} {}", name.as_deref().unwrap_or("?")));
    }
    each.join(", ")
}

fn rate_and_total(count: CountAndRate) -> String {
    format!("{}/s of {}", short(count.per_second), short(count.total as f64))
}

fn rules(lines: &mut Vec<String>, filter: &FilterReport, width: usize) {
    let mut rules: Vec<_> = filter.rules.iter().collect();
    // The busiest first: by rate, and then by total.
    rules.sort_by_key(|rule| Reverse(rule.hits.total));
    rules.sort_by(|one, other| other.hits.per_second.total_cmp(&one.hits.per_second));
    let hidden = rules.len().saturating_sub(BUSIEST);
    rules.truncate(BUSIEST);
    rules.sort_by_key(|rule| rule.number.unwrap_or(usize::MAX));
    let columns = vec![
        column("action", &rules, |rule| rule.action().unwrap_or("?".to_owned())).text(),
        column("hits/s", &rules, |rule| short(rule.hits.per_second)),
        column("hits", &rules, |rule| short(rule.hits.total as f64)),
    ];
    let key = column(" rule", &rules, |rule| match rule.number {
        Some(number) => number.to_string(),
        None => "other".to_owned(),
    });
    table(lines, &key, vec![columns], width);
    if hidden > 0 {
        lines.push(format!("{GAP}and {hidden} rules with fewer hits"));
    }
    if filter.unclaimed.total > 0 {
        lines.push(format!("{GAP}unclaimed: {}", rate_and_total(filter.unclaimed)));
    }
}

#[cfg(test)]
mod tests {
    use super::super::rates::TrafficRate;
    use super::*;

    #[test]
    fn numbers_keep_to_five_places() {
        let texts = [0.0, 0.2, 7.0, 999.4, 999.6, 12_345.0, 999_600.0, 14.88e6, 1.25e10].map(short);
        assert_eq!(texts, ["0", "0.2", "7", "999", "1.00k", "12.3k", "1.00M", "14.9M", "12.5G"]);
    }

    #[test]
    fn a_narrow_terminal_loses_no_figure_and_a_name_stays_text() {
        let queue = QueueReport {
            number: 3,
            mode: xskit::Mode::ZeroCopy,
            sockets: 1,
            processes: vec![(4242, Some("a\x1b[2J\nb".to_owned()))],
            traffic: [
                Some(TrafficRate { packets: 1100.0, bytes: 2200.0 }),
                Some(TrafficRate { packets: 3300.0, bytes: 4400.0 }),
            ],
            drops: [5, 6, 7, 8].map(|total| CountAndRate { total, per_second: 1.0 }),
            fill_empty: CountAndRate::default(),
            levels: [11, 22, 33, 44].map(|used| RingLevel { used: Some(used), size: 100 }),
        };
        let interface = InterfaceReport {
            name: "eth0".to_owned(),
            program: None,
            queues: vec![queue],
            filters: vec![],
        };
        let report = TopReport { seconds: 1.0, interfaces: vec![interface], withheld: vec![] };
        for width in [30, 40, 80, 250] {
            let lines = render(&report, width);
            assert!(
                lines.iter().all(|line| line.len() <= width && !line.contains(char::is_control))
            );
            for figure in ["1.10k", "4.40k", "1/s of 8", " 44", "zero-copy", r"4242 a\u{1b}[2J\nb"]
            {
                assert!(
                    lines.iter().any(|line| line.contains(figure)),
                    "{figure} at {width}: {lines:#?}"
                );
            }
        }
        assert_eq!(render(&report, 250).len(), 3);
    }
}
