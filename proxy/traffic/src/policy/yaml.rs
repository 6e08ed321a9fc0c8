//! Writes a [`Plan`] as manifests, with its reasons in comments.

use std::fmt;

use rhumb_destination_core::API_VERSION;
use serde_json::json;

use super::{Plan, Policy, StrictCut};
use crate::party::Party;

/// A length of time in its largest unit that gives at least 2, such as `90 s`, `45 min` or `3 d`.
pub fn span(seconds: f64) -> String {
    let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min")];
    let (length, unit) =
        units.into_iter().find(|(length, _)| seconds >= 2.0 * length).unwrap_or((1.0, "s"));
    format!("{:.0} {unit}", (seconds / length).floor())
}

fn spans(shortest_and_longest: [f64; 2]) -> String {
    match shortest_and_longest.map(span) {
        [shortest, longest] if shortest == longest => longest,
        [shortest, longest] => format!("{shortest} to {longest}"),
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [shortest, longest] = self.watched_seconds;
        if shortest > longest {
            return comment(f, "No enrolled or observed workload matches, so there is no policy.");
        }
        let period = spans(self.watched_seconds);
        comment(
            f,
            &format!("These policies let in the callers that were seen over the last {period}."),
        )?;
        comment(f, "A caller that is rarer than that, such as a nightly job, will be refused.")?;
        comment(f, "Apply them in this order. Each holds all the callers of its port, and those")?;
        comment(f, "that close a workload's other ports come last.")?;
        for workload in &self.unlabelled {
            comment(
                f,
                &format!("{workload} has no lasting label to select it by, and so no policy."),
            )?;
        }
        comment(f, "")?;
        comment(f, self.strict_heading())?;
        for cut in &self.strict_cuts {
            comment(f, &format!("- {cut}"))?;
            cut.fix.iter().try_for_each(|command| comment(f, &format!("    {command}")))?;
        }
        if self.strict_cuts.iter().any(|cut| cut.open_connections > 0) {
            comment(
                f,
                "Then write the policies again, to drop the addresses of closed connections.",
            )?;
        }
        self.policies.iter().try_for_each(|policy| policy.fmt(f))
    }
}

impl fmt::Display for StrictCut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {}:{}: ", self.from, self.to, self.port)?;
        match (self.stays_plaintext, self.open_connections) {
            (true, _) => f.write_str("it calls in plaintext"),
            (false, 1) => f.write_str("1 connection from before mTLS"),
            (false, count) => write!(f, "{count} connections from before mTLS"),
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Party::Workload { namespace, kind, name } = Party::of(&self.workload) else {
            return Ok(());
        };
        writeln!(f, "---")?;
        let (ports, suffix) = match self.port {
            Some(port) => (format!("port {port}"), port.to_string()),
            None => ("all other ports".into(), "other-ports".into()),
        };
        comment(
            f,
            &format!("{}, {ports}, watched for {}", self.workload, spans(self.watched_seconds)),
        )?;
        if self.has_outsiders {
            comment(
                f,
                "It allows only the addresses that were seen. If others may call, as from the",
            )?;
            comment(f, "internet or through a new node, widen cidrs before you apply it.")?;
        }
        if !self.doubts.is_empty() {
            comment(f, "It only audits, because:")?;
        }
        self.doubts.iter().try_for_each(|doubt| comment(f, &format!("- {doubt}")))?;
        // JSON is YAML too, and keeps any text a string.
        writeln!(f, "apiVersion: {API_VERSION}\nkind: AuthorizationPolicy\nmetadata:")?;
        writeln!(
            f,
            "  namespace: {}\n  name: {}",
            json!(namespace),
            json!(format!("{kind}-{name}-{suffix}"))
        )?;
        writeln!(f, "spec:\n  podSelector:\n    matchLabels:")?;
        self.selector
            .iter()
            .try_for_each(|(key, value)| writeln!(f, "      {}: {}", json!(key), json!(value)))?;
        self.port.iter().try_for_each(|port| writeln!(f, "  ports: [{port}]"))?;
        writeln!(f, "  mode: {}", if self.doubts.is_empty() { "enforce" } else { "audit" })?;
        if self.service_accounts.is_empty() && self.addresses.is_empty() {
            return writeln!(f, "  allow: {{}}");
        }
        writeln!(f, "  allow:")?;
        let accounts = (self.service_accounts.iter()).map(|(account, callers)| {
            (
                account.to_string(),
                Vec::from_iter(callers.iter().map(|name| name.as_str())).join(", "),
            )
        });
        list(f, "serviceAccounts", accounts.collect())?;
        let ranges = (self.addresses.iter()).map(|(address, note)| {
            (format!("{address}/{}", if address.is_ipv4() { 32 } else { 128 }), note.clone())
        });
        list(f, "cidrs", ranges.collect())
    }
}

fn list(f: &mut fmt::Formatter<'_>, key: &str, items: Vec<(String, String)>) -> fmt::Result {
    if !items.is_empty() {
        writeln!(f, "    {key}:")?;
    }
    items.iter().try_for_each(|(item, note)| {
        write!(f, "      - {} ", json!(item))?;
        comment(f, note)
    })
}

/// Nothing in `text` can end the comment.
fn comment(f: &mut fmt::Formatter<'_>, text: &str) -> fmt::Result {
    let printable: String =
        text.chars().map(|c| if matches!(c, ' '..='~') { c } else { '?' }).collect();
    writeln!(f, "{}", format!("# {printable}").trim_end())
}
