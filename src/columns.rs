//! Tables and figures for people, in the terminal's width.

use anstyle::{AnsiColor, Style};

use crate::terminal::escaped;

/// No column of names is cut to less than this.
const MIN_NAME_COLUMNS: usize = 12;
const GAP: &str = "  ";

/// Rows under a line of titles. The first columns are text, and the rest are figures.
pub struct Columns {
    text_columns: usize,
    rows: Vec<(Style, Vec<String>)>,
}

impl Columns {
    pub fn new(texts: &[&str], figures: &[&str]) -> Self {
        let titles = texts.iter().chain(figures).map(ToString::to_string).collect();
        Self { text_columns: texts.len(), rows: vec![(Style::new().bold(), titles)] }
    }

    /// A row with one cell is a heading, and may take the whole line.
    pub fn push(&mut self, is_failing: bool, cells: Vec<String>) {
        let style = if is_failing { AnsiColor::Red.on_default() } else { Style::new() };
        self.rows.push((style, cells.iter().map(|cell| escaped(cell)).collect()));
    }

    /// None if there is no row.
    pub fn text(&self, width: usize) -> Option<String> {
        let count = self.rows.get(1).and(self.rows.first())?.1.len();
        let full = || self.rows.iter().map(|(_, cells)| cells).filter(|cells| cells.len() == count);
        let widest =
            |column: usize| full().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
        let mut widths = Vec::from_iter((0..count).map(widest));
        for _ in width..widths.iter().sum::<usize>() + GAP.len() * (count - 1) {
            let longest = widths[..self.text_columns]
                .iter_mut()
                .max()
                .filter(|width| **width > MIN_NAME_COLUMNS);
            longest.into_iter().for_each(|width| *width -= 1);
        }
        let line = |(style, cells): &(Style, Vec<String>)| {
            let pad = |(column, (cell, room)): (usize, (&String, &usize))| match column
                < self.text_columns
            {
                _ if cells.len() == 1 => fit(cell, width),
                true => format!("{:<room$}", fit(cell, *room)),
                false => format!("{cell:>room$}"),
            };
            let padded = Vec::from_iter(cells.iter().zip(&widths).enumerate().map(pad));
            format!("{style}{}{style:#}\n", padded.join(GAP).trim_end())
        };
        Some(self.rows.iter().map(line).collect())
    }
}

/// The columns to use, and the rows that there are.
pub fn terminal_size() -> (usize, usize) {
    let size = terminal_size::terminal_size_of(std::io::stdout())
        .map(|(width, height)| (width.0, height.0));
    let (width, height) = size.unwrap_or((80, 24));
    (usize::from(width).min(120), height.into())
}

/// Cuts the middle out, since a pod's name differs from its siblings' at the end.
pub fn fit(name: &str, room: usize) -> String {
    let all: Vec<_> = name.chars().collect();
    if all.len() <= room {
        return name.into();
    }
    let (head, tail) = (room / 2, (room - room / 2).saturating_sub(1));
    all[..head].iter().chain(&['~']).chain(&all[all.len() - tail..]).collect()
}

pub fn time(seconds: Option<f64>) -> String {
    match seconds {
        None => "-".into(),
        Some(s @ ..0.0995) => format!("{:.1} ms", s * 1e3),
        Some(s @ ..0.9995) => format!("{:.0} ms", s * 1e3),
        Some(s @ ..99.5) => format!("{s:.1} s"),
        Some(s) => format!("{:.0} s", s.min(99_999.0)),
    }
}

/// A rate that is not zero never looks so.
pub fn rate(per_second: f64) -> String {
    match per_second {
        rate if rate > 0.0 && rate < 0.05 => "<0.1".into(),
        rate @ ..1000.0 => format!("{rate:.1}"),
        rate => format!("{rate:.0}"),
    }
}

/// A share that is not zero never looks so.
pub fn percent(ratio: Option<f64>) -> String {
    match ratio {
        None => "-".into(),
        Some(ratio) if ratio > 0.0 && ratio < 0.0005 => "<0.1%".into(),
        Some(ratio) => format!("{:.1}%", ratio * 100.0),
    }
}

pub fn bytes(count: f64) -> String {
    let units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|(size, _)| count >= *size) {
        Some((size, unit)) => format!("{:.1} {unit}", count / size),
        None => format!("{count:.0} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_give_way_to_the_figures_and_steer_no_terminal() {
        let mut table = Columns::new(&["NAME", "OTHER"], &["N"]);
        assert_eq!(table.text(80), None);
        table.push(
            false,
            vec![format!("\x1b[2J{}-end", "a".repeat(90)), "b".repeat(50), "12345".into()],
        );
        table.push(false, vec!["heading".repeat(20)]);
        let text = anstream::adapter::strip_str(&table.text(80).unwrap()).to_string();
        assert!(text.lines().all(|line| line.len() == 80), "{text}");
        assert!(
            text.contains(r"\u{1b}[2J") && text.contains("-end  b") && text.contains(" 12345\n"),
            "{text}"
        );
    }
}
