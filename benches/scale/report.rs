//! The table of results, which is printed as it grows and then written into docs/results.md.

use rhumb_sandbox::Result;

use crate::page;

const MARKS: [&str; 2] =
    ["<!-- make bench-scale writes from here -->", "<!-- to here, for make bench-scale -->"];
const HEAD: &str = "| Input | Figure | Must | At a tenth | At full size |\n|---|---|--:|--:|--:|\n";

/// One figure, and the bound that it has to meet.
pub struct Row {
    what: &'static str,
    value: f64,
    bound: Option<Bound>,
}

#[derive(Clone, Copy)]
enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Default)]
pub struct Table {
    lines: String,
    missed: usize,
}

impl Row {
    /// `what` ends with the unit.
    pub fn new(what: &'static str, value: f64) -> Self {
        Self { what, value, bound: None }
    }

    pub fn at_most(self, bound: f64) -> Self {
        Self { bound: Some(Bound::AtMost(bound)), ..self }
    }

    pub fn at_least(self, bound: f64) -> Self {
        Self { bound: Some(Bound::AtLeast(bound)), ..self }
    }

    fn is_met(&self) -> bool {
        match self.bound {
            None => true,
            Some(Bound::AtMost(bound)) => self.value <= bound,
            Some(Bound::AtLeast(bound)) => self.value >= bound,
        }
    }

    fn cell(&self) -> String {
        let decimals = match self.value {
            value if value >= 100.0 || value.fract() == 0.0 => 0,
            10.0.. => 1,
            _ => 2,
        };
        format!("{:.decimals$}{}", self.value, if self.is_met() { "" } else { " **missed**" })
    }
}

impl Table {
    pub fn add(&mut self, name: &str, input: &str, tenth: Vec<Row>, full: Vec<Row>) {
        let mut input = format!("{input} (`{name}`)");
        for (tenth, full) in tenth.iter().zip(&full) {
            let bound = match full.bound {
                None => String::new(),
                Some(Bound::AtMost(bound)) => format!("≤ {bound}"),
                Some(Bound::AtLeast(bound)) => format!("≥ {bound}"),
            };
            let input = std::mem::take(&mut input);
            let line = format!(
                "| {input} | {} | {bound} | {} | {} |\n",
                full.what,
                tenth.cell(),
                full.cell()
            );
            print!("{}{line}", if self.lines.is_empty() { HEAD } else { "" });
            self.lines += &line;
            self.missed += usize::from(!tenth.is_met() || !full.is_met());
        }
    }

    /// Fails if any row has missed its bound.
    pub fn finish(self, rewrites_page: bool) -> Result<()> {
        if rewrites_page {
            page::rewrite(page::RESULTS.as_ref(), MARKS, &format!("{HEAD}{}", self.lines))?;
        }
        match self.missed {
            0 => Ok(()),
            count => Err(format!("{count} of the rows missed their bounds").into()),
        }
    }
}
