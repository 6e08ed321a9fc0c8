//! Text for people: progress on standard error, and paragraphs that fit 80 columns.
//!
//! The subcommands print through it, so that their output wraps alike and holds no control characters
//! from a user's data.

use std::io::{IsTerminal, Write, stderr};

use textwrap::{Options, WordSeparator, WordSplitter};

const WIDTH: usize = 80;

/// One line that says what is being done. It is drawn only on a terminal, and goes when dropped.
pub struct Progress {
    is_shown: bool,
}

impl Progress {
    pub fn new() -> Self {
        let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        Self { is_shown: stderr().is_terminal() && !is_dumb }
    }

    pub fn hidden() -> Self {
        Self { is_shown: false }
    }

    pub fn say(&self, text: &str) {
        if self.is_shown {
            let text: String = escaped(text).chars().take(WIDTH - 1).collect();
            let _ = write!(stderr(), "\r\x1b[K{text}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.say("");
    }
}

/// The lines of `text`, wrapped to stand `indent` columns in. Later ones hang by `hang` more.
pub fn wrap(text: &str, indent: usize, hang: &str) -> Vec<String> {
    let options = Options::new(WIDTH - indent)
        .subsequent_indent(hang)
        .word_separator(WordSeparator::AsciiSpace)
        .word_splitter(WordSplitter::NoHyphenation);
    textwrap::wrap(&escaped(text), options).into_iter().map(String::from).collect()
}

/// The lines of a shell command, which still works when they are pasted. It may break inside single quotes, so a
/// space there must be one that can be a line break, as in JSON.
pub fn wrap_command(command: &str, indent: usize) -> Vec<String> {
    let options = Options::new(WIDTH - indent - " \\".len())
        .subsequent_indent("  ")
        .break_words(false)
        .word_separator(WordSeparator::AsciiSpace)
        .word_splitter(WordSplitter::NoHyphenation);
    // A value stays on the line of its flag.
    let command = escaped(command).replace("--set ", "--set\u{a0}");
    let lines = textwrap::wrap(&command, options);
    let mut lines: Vec<_> =
        lines.iter().map(|line| line.replace("--set\u{a0}", "--set ")).collect();
    let (mut quotes, all_but_last) = (0, lines.len().saturating_sub(1));
    for line in &mut lines[..all_but_last] {
        quotes += line.replace(r"'\''", "").matches('\'').count();
        line.push_str(if quotes % 2 == 0 { " \\" } else { "" });
    }
    lines
}

/// Prints a warning on standard error.
pub fn warn(text: &str) {
    let _ = writeln!(stderr(), "{}", wrap(text, 0, "  ").join("\n"));
}

/// Text from a file or a cluster must not steer the terminal.
pub fn escaped(text: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if steers(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}
