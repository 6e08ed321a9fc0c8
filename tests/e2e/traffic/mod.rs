//! Who calls whom: the metrics, `stat`, `edges`, `tap --requests`, the dashboard and the spans.

mod dashboard;
mod edges;
mod requests;
mod spans;
mod stat;

use rhumb_sandbox::{Agent, EXCLUDED, HttpClient, Shop, seal};
use serde_json::Value;

use crate::support::rhumb;

/// The shop, its agent, and the API's pool, which is older than the agent.
fn shop() -> (Shop, Agent, Vec<HttpClient>) {
    seal().unwrap();
    let shop = Shop::new().unwrap();
    let pool = shop.open_pool().unwrap();
    let agent = enrol(&shop);
    (shop, agent, pool)
}

fn enrol(shop: &Shop) -> Agent {
    let flags = ["--exclude-cidr", EXCLUDED, "--mtls=permissive", "--workers=2"];
    Agent::start(rhumb(), &shop.cluster, &shop.enrolled(), &flags).unwrap()
}

/// A line for each item of a list, made of the values at these JSON pointers, in alphabetical order.
fn lines(list: &Value, pointers: &[&str]) -> Vec<String> {
    let word = |item: &Value, pointer: &str| match item.pointer(pointer) {
        Some(Value::String(text)) => text.clone(),
        None | Some(Value::Null) => "-".into(),
        Some(other) => other.to_string(),
    };
    let line = |item| Vec::from_iter(pointers.iter().map(|pointer| word(item, pointer))).join(" ");
    let mut lines = Vec::from_iter(list.as_array().unwrap().iter().map(line));
    lines.sort();
    lines
}
