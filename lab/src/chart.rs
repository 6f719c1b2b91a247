//! Bar charts and line charts as SVG, in panels side by side.

const WIDTH: f64 = 900.0;
const ROW: f64 = 21.0;
const OUR_COLOUR: &str = "#c8501e";
const PEER_COLOUR: &str = "#8796a5";
const OUR_LINE_COLOURS: [&str; 7] =
    [OUR_COLOUR, "#e6a817", "#7a2a08", "#d63384", "#2ca02c", "#9467bd", "#17becf"];
const PEER_LINE_COLOURS: [&str; 4] = ["#000000", "#1f77b4", PEER_COLOUR, "#0b6b75"];

/// One contestant's figure.
#[derive(Debug)]
pub struct Bar {
    /// The contestant.
    pub name: String,
    /// Whether it is xskit.
    pub is_ours: bool,
    /// The bar's length.
    pub value: f64,
}

/// Bars under a title.
#[derive(Debug)]
pub struct BarPanel {
    /// It names the unit too.
    pub title: String,
    /// From the top down.
    pub bars: Vec<Bar>,
}

/// A contestant in a line chart. A peer's line is dashed.
#[derive(Debug)]
pub struct Series {
    /// Its name in the legend.
    pub name: String,
    /// Whether it is xskit.
    pub is_ours: bool,
}

/// A line for each [`Series`], under a title.
#[derive(Debug)]
pub struct LinePanel {
    /// It names the unit of `y` too.
    pub title: String,
    /// The vertical axis.
    pub y: Axis,
    /// The points of each line, in the order of the series.
    pub lines: Vec<Vec<(f64, f64)>>,
}

/// The range of an axis.
#[derive(Clone, Copy, Debug)]
pub enum Axis {
    /// From zero to at least this value.
    Linear(f64),
    /// From one to at least this value, with a mark at each power of ten.
    Logarithmic(f64),
}

impl Axis {
    /// Round values that are evenly spaced on the axis. The first and the last are its ends.
    fn marks(self) -> Vec<f64> {
        match self {
            Self::Linear(most) => {
                let least_step = most / 6.0;
                let decade = 10_f64.powf(least_step.log10().floor());
                let steps = [1.0, 2.0, 5.0, 10.0].map(|factor| factor * decade);
                let step = steps.into_iter().find(|&step| step >= least_step).unwrap();
                (0..=(most / step).ceil() as u32).map(|mark| f64::from(mark) * step).collect()
            }
            Self::Logarithmic(most) => {
                (0..=most.log10().ceil() as i32).map(|power| 10_f64.powi(power)).collect()
            }
        }
    }

    /// Where `value` is on the axis, from 0 to 1.
    fn place(self, value: f64) -> f64 {
        let end = *self.marks().last().unwrap();
        let place = match self {
            Self::Linear(_) => value / end,
            Self::Logarithmic(_) => value.log10() / end.log10(),
        };
        place.clamp(0.0, 1.0)
    }
}

/// The background is white, so that the text can be read on a dark page too.
fn document(height: f64, body: &str) -> String {
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='{WIDTH}' height='{height}' fill='white'/>\n{body}</svg>\n"
    )
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' text-anchor='{anchor}'>{words}</text>\n")
}

fn title(x: f64, y: f64, words: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' font-weight='bold'>{words}</text>\n")
}

/// Draws the panels in a row, all to one scale.
pub fn bars(panels: &[BarPanel]) -> String {
    const NAME_WIDTH: f64 = 160.0;
    const VALUE_WIDTH: f64 = 50.0;
    let panel_width = WIDTH / panels.len() as f64;
    let mut highest: f64 = 0.0;
    let mut rows = 0;
    for panel in panels {
        rows = rows.max(panel.bars.len());
        for bar in &panel.bars {
            highest = highest.max(bar.value);
        }
    }
    let mut body = String::new();
    for (index, panel) in panels.iter().enumerate() {
        let left = index as f64 * panel_width + NAME_WIDTH;
        body += &title(left, ROW, &panel.title);
        for (row, bar) in panel.bars.iter().enumerate() {
            let y = (row + 2) as f64 * ROW + 4.0;
            let top = y - 12.0;
            let width = bar.value / highest * (panel_width - NAME_WIDTH - VALUE_WIDTH);
            let colour = if bar.is_ours { OUR_COLOUR } else { PEER_COLOUR };
            body += &text(left - 6.0, y, "end", &bar.name);
            body += &format!(
                "<rect x='{left:.0}' y='{top}' width='{width:.0}' height='15' fill='{colour}'/>\n"
            );
            body += &text(left + width + 5.0, y, "start", &format!("{:.2}", bar.value));
        }
    }
    document((rows + 2) as f64 * ROW, &body)
}

/// The attributes of each series' line.
fn strokes(series: &[Series]) -> Vec<String> {
    let mut our_colours = OUR_LINE_COLOURS.iter().cycle();
    let mut peer_colours = PEER_LINE_COLOURS.iter().cycle();
    let mut strokes = Vec::new();
    for one in series {
        let colour = if one.is_ours { our_colours.next() } else { peer_colours.next() }.unwrap();
        let dashes = if one.is_ours { "none" } else { "6 3" };
        strokes.push(format!(
            "fill='none' stroke='{colour}' stroke-width='2' stroke-dasharray='{dashes}'"
        ));
    }
    strokes
}

const LINE_PANEL_HEIGHT: f64 = 290.0;

/// Draws one panel with its top left corner at the origin.
fn line_panel(panel: &LinePanel, width: f64, x: Axis, x_title: &str, strokes: &[String]) -> String {
    const LEFT: f64 = 55.0;
    const TOP: f64 = 38.0;
    const BOTTOM: f64 = LINE_PANEL_HEIGHT - 48.0;
    let right = width - 25.0;
    let x_of = |value| LEFT + (right - LEFT) * x.place(value);
    let y_of = |value| BOTTOM - (BOTTOM - TOP) * panel.y.place(value);
    let mut svg = title(LEFT, 22.0, &panel.title);
    for mark in panel.y.marks() {
        svg += &format!("<path d='M{LEFT} {:.0}H{right:.0}' stroke='#ddd'/>\n", y_of(mark));
        svg += &text(LEFT - 6.0, y_of(mark) + 4.0, "end", &mark.to_string());
    }
    for mark in x.marks() {
        svg += &format!("<path d='M{:.0} {TOP}V{BOTTOM}' stroke='#ddd'/>\n", x_of(mark));
        svg += &text(x_of(mark), BOTTOM + 18.0, "middle", &mark.to_string());
    }
    svg += &text(LEFT.midpoint(right), BOTTOM + 37.0, "middle", x_title);
    for (line, stroke) in panel.lines.iter().zip(strokes) {
        let mut points = String::new();
        for &(x_value, y_value) in line {
            points += &format!("{:.0},{:.0} ", x_of(x_value), y_of(y_value));
        }
        svg += &format!("<polyline points='{points}' {stroke}/>\n");
    }
    svg
}

/// Draws the panels in rows of `columns`, each with the horizontal axis `x`, above one legend.
pub fn lines(
    series: &[Series],
    x: Axis,
    x_title: &str,
    panels: &[LinePanel],
    columns: usize,
) -> String {
    const LEGEND_COLUMNS: usize = 4;
    let strokes = strokes(series);
    let panel_width = WIDTH / columns as f64;
    let mut body = String::new();
    for (index, panel) in panels.iter().enumerate() {
        let left = (index % columns) as f64 * panel_width;
        let top = (index / columns) as f64 * LINE_PANEL_HEIGHT;
        body += &format!("<g transform='translate({left} {top})'>\n");
        body += &line_panel(panel, panel_width, x, x_title, &strokes);
        body += "</g>\n";
    }
    let legend_top = panels.len().div_ceil(columns) as f64 * LINE_PANEL_HEIGHT + 14.0;
    for (index, (one, stroke)) in series.iter().zip(&strokes).enumerate() {
        let left = 25.0 + (index % LEGEND_COLUMNS) as f64 * 218.0;
        let y = legend_top + (index / LEGEND_COLUMNS) as f64 * ROW;
        body += &format!("<path d='M{left} {y}h24' {stroke}/>\n");
        body += &text(left + 30.0, y + 4.0, "start", &one.name);
    }
    document(legend_top + series.len().div_ceil(LEGEND_COLUMNS) as f64 * ROW, &body)
}
