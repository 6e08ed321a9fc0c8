//! One event of a tap, printed as text or as JSON.

use std::{
    io,
    io::{IsTerminal, Write},
    time::{Duration, SystemTime},
};

use anstyle::Style;
use serde::Serialize;

use crate::terminal::{escaped, wrap};

/// What a line from an agent comes to.
pub enum Heard {
    /// A flow or a request, which `--count` counts.
    Call(Line),
    Lookup(Line),
    Pulse {
        pods: usize,
        lost: u64,
    },
    Nothing,
}

pub struct Line {
    /// One short word.
    pub label: String,
    pub style: Style,
    pub what: String,
    pub why: String,
}

impl Line {
    pub fn print(&self) -> io::Result<()> {
        let Self { label, style, what, why } = self;
        // In a pipe each event is one line, for grep.
        let text = match io::stdout().is_terminal() {
            true => {
                [wrap(what, 18, "  "), wrap(why, 18, "  ")].concat().join(&format!("\n{:18}", ""))
            }
            false => escaped(&format!("{what}; {why}")),
        };
        let (s, label) = (unix_time().as_secs(), escaped(label));
        let time = format!("{:02}:{:02}:{:02}", s / 3600 % 24, s / 60 % 60, s % 60);
        writeln!(anstream::stdout(), "{time} {style}{label:<8}{style:#} {text}")
    }
}

pub fn print_json(node: &str, event: &impl Serialize) -> anyhow::Result<()> {
    let mut json = serde_json::to_value(event)?;
    json.as_object_mut().into_iter().for_each(|all| all.retain(|_, value| !value.is_null()));
    (json["node"], json["unixMilliseconds"]) =
        (node.into(), (unix_time().as_millis() as u64).into());
    Ok(writeln!(io::stdout(), "{json}")?)
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
