//! A run as Markdown, and its place in docs/.

use std::{fs, path::Path};

use rhumb_sandbox::Result;

use crate::{
    chart, page,
    results::{Case, DIRECT, HAPROXY, Metric, OTHER, RELEASE, RHUMB, Results, Spread},
    targets::{HEADLINES, OTHERS, Target},
};

const MARKS: [&str; 2] = ["<!-- make bench writes from here -->", "<!-- to here -->"];

/// Rewrites the short table of docs/performance.md, its chart, and the marked part of docs/results.md.
pub fn publish(results: &Results) -> Result<()> {
    let mut all = HEADLINES.iter().chain(&OTHERS);
    if let Some(target) = all.find(|target| results.case(target.case).is_none()) {
        return Err(format!("only a whole run is published, and this lacks {}", target.case).into());
    }
    let summary = Path::new(page::RESULTS).with_file_name("performance.md");
    page::rewrite(&summary, MARKS, &headlines(results))?;
    page::rewrite(Path::new(page::RESULTS), MARKS, &the_rest(results))?;
    fs::write(summary.with_extension("svg"), chart::svg(results))?;
    eprintln!("wrote {}, its chart and {}", summary.display(), page::RESULTS);
    Ok(())
}

pub fn markdown(results: &Results) -> String {
    format!("{}\n{}", headlines(results), the_rest(results))
}

fn headlines(results: &Results) -> String {
    let Results { hardware, rounds, millis, .. } = results;
    let method = format!(
        "{hardware}. Medians of up to {rounds} rounds of {millis} ms, with their quartiles."
    );
    format!("{}\n{method}\n", targets(&HEADLINES, results))
}

fn the_rest(results @ Results { cases, .. }: &Results) -> String {
    let mut parts = vec![targets(&OTHERS, results)];
    // Cases that measure the same things share a table.
    let mut groups: Vec<(Vec<Metric>, Vec<&Case>)> = Vec::new();
    for case in cases {
        let own = case.series.iter().filter(|series| series.contender == RHUMB);
        let sample = own.flat_map(|series| series.rounds.first()).flat_map(|sample| sample.keys());
        let metrics: Vec<_> = sample.copied().filter(|metric| *metric != Metric::Errors).collect();
        match groups.iter_mut().find(|(known, _)| *known == metrics) {
            Some((_, group)) => group.push(case),
            None => groups.push((metrics, vec![case])),
        }
    }
    parts.push("### Every contender\n".into());
    parts.extend(groups.iter().map(|(metrics, cases)| details(metrics, cases)));
    let added = |contender| Spread::of(results.case("lookups")?.added(contender, Metric::Mean));
    parts.extend(added(RHUMB).zip(added(RELEASE)).map(|(now, then)| {
        format!("Capture adds {now} µs to a lookup. In release 0.1.0 it adds {then} µs.\n")
    }));
    if cases.iter().flat_map(|case| &case.series).any(|series| series.contender == OTHER) {
        parts.push(format!("### {OTHER} over {RHUMB}\n"));
        parts.extend(groups.iter().map(|(metrics, cases)| comparison(metrics, cases)));
    }
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

fn targets(targets: &[Target], results: &Results) -> String {
    let rows = targets.iter().filter_map(|target| {
        let case = results.case(target.case)?;
        let (unit, sign) = (target.unit(), if target.wants_more() { "≥" } else { "≤" });
        let rounds = case.values(RHUMB, Metric::Errors).len();
        let measured = target.measured(case, RHUMB).map_or(String::new(), |spread| {
            let text = spread.to_string().replacen(' ', &format!("{unit} "), 1);
            if spread.count < rounds { format!("{text}, in {} rounds", spread.count) } else { text }
        });
        Some(vec![
            target.label.into(),
            format!("`{}`", case.name),
            format!("{sign} {}{unit}", target.must),
            format!("{}{unit}", target.aim),
            measured,
            target.verdict(case).into(),
            case.errors(RHUMB).to_string(),
        ])
    });
    table(&["Work", "Case", "Must", "Aim", "Measured", "Verdict", "Errors"], 2, rows)
}

fn details(metrics: &[Metric], cases: &[&Case]) -> String {
    let base = if metrics.contains(&Metric::Cpu) { HAPROXY } else { DIRECT };
    let is_paired = |metric: &Metric| matches!(metric, Metric::Rate | Metric::Cpu);
    let against = format!("Against {base}");
    let mut headings = vec!["Case", "Through"];
    for metric in metrics {
        headings.push(metric.heading());
        headings.extend(is_paired(metric).then_some(against.as_str()));
    }
    headings.push("Errors");
    let row = |case: &Case, contender: &str| {
        let mut cells = vec![format!("`{}`", case.name), contender.into()];
        for metric in metrics {
            let median = |spread: Spread| format!("{:.*}", spread.decimals(), spread.median);
            cells.push(case.absolute(contender, *metric).map(median).unwrap_or_default());
            let ratio = case.ratio(contender, base, *metric).filter(|_| contender != base);
            cells.extend(is_paired(metric).then(|| cell(ratio)));
        }
        cells.push(case.errors(contender).to_string());
        cells
    };
    let rows =
        cases.iter().flat_map(|case| case.series.iter().map(|series| row(case, &series.contender)));
    table(&headings, 2, rows)
}

fn comparison(metrics: &[Metric], cases: &[&Case]) -> String {
    let headings: Vec<_> =
        ["Case"].into_iter().chain(metrics.iter().map(|metric| metric.heading())).collect();
    let rows = cases.iter().map(|case| {
        let ratios = metrics.iter().map(|metric| cell(case.ratio(OTHER, RHUMB, *metric)));
        [format!("`{}`", case.name)].into_iter().chain(ratios).collect()
    });
    table(&headings, 1, rows)
}

fn cell(spread: Option<Spread>) -> String {
    spread.map(|spread| spread.to_string()).unwrap_or_default()
}

/// The first `words` columns are aligned left, and the others right. With no rows it is empty.
fn table(headings: &[&str], words: usize, rows: impl Iterator<Item = Vec<String>>) -> String {
    let body: String = rows.map(|row| format!("| {} |\n", row.join(" | "))).collect();
    let rule = "---|".repeat(words) + &"--:|".repeat(headings.len() - words);
    if body.is_empty() { body } else { format!("| {} |\n|{rule}\n{body}", headings.join(" | ")) }
}
