//! How many rounds to run, and their medians.

/// The number on the command line, or `default`.
pub fn rounds(default: usize) -> usize {
    let asked = std::env::args().find_map(|argument| argument.parse().ok());
    asked.unwrap_or(default).max(1)
}

/// The middle value, or the higher of the two in the middle. There must be at least one.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median of one figure of each round.
pub fn median_by<T>(rounds: &[T], figure: impl Fn(&T) -> f64) -> f64 {
    median(rounds.iter().map(figure))
}
