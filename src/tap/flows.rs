//! What `rhumb tap` says of a flow or a lookup.

use std::net::SocketAddr;

use anstyle::{AnsiColor, Style};
use rhumb_proxy::report::{Decision, Event, Lookup};

use super::line::{Heard, Line};

/// With a `class`, only flows of that class are shown, and no lookups.
pub fn hear(event: &Event, class: Option<&str>) -> Heard {
    match event {
        Event::Pulse { pods, lost } => Heard::Pulse { pods: *pods, lost: *lost },
        Event::Flow(flow) if class.is_none_or(|only| only == flow.class) => {
            let colour = if flow.class == "external" { AnsiColor::Cyan } else { AnsiColor::Green };
            let style = if flow.path == "refused" { AnsiColor::Red } else { colour }.on_default();
            Heard::Call(Line {
                label: flow.class.to_uppercase(),
                style,
                what: dialled(flow),
                why: decided(flow),
            })
        }
        Event::Lookup(lookup @ Lookup { from, name, address, collides_with, .. })
            if class.is_none() =>
        {
            let style =
                collides_with.as_ref().map_or(Style::new(), |_| AnsiColor::Yellow.on_default());
            Heard::Lookup(Line {
                label: "DNS".into(),
                style,
                what: format!("{from}: {name} is {address}"),
                why: told(lookup),
            })
        }
        _ => Heard::Nothing,
    }
}

fn dialled(Decision { from, name, target, protocol, .. }: &Decision) -> String {
    let protocol = if protocol == "tcp" { String::new() } else { format!("/{protocol}") };
    match name.as_ref().zip(target.parse::<SocketAddr>().ok()) {
        Some((name, to)) => format!("{from} -> {name}:{}{protocol} ({})", to.port(), to.ip()),
        None => format!("{from} -> {target}{protocol}"),
    }
}

fn decided(flow: &Decision) -> String {
    let path = match flow.path.as_str() {
        "kube-proxy" => "left to kube-proxy",
        "past-kube-proxy" => "sent past kube-proxy",
        "as-dialled" => "sent as dialled",
        "sidecar" => "left to its sidecar",
        other => other,
    };
    let parts = [
        Some(if flow.observed { format!("would be {path}") } else { path.into() }),
        flow.service.as_ref().map(|service| format!("Service {service}")),
        flow.pod.as_ref().map(|pod| format!("pod {pod}")),
        flow.shadows.as_ref().map(|service| format!("shadows {service}")),
        flow.rule.clone(),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn told(lookup: &Lookup) -> String {
    match (&lookup.alias, &lookup.collides_with) {
        (Some(alias), _) if lookup.observed => format!("the pod would be told {alias}"),
        (Some(alias), _) => format!("the pod is told {alias}"),
        (None, service) => format!("collides with Service {}", service.as_deref().unwrap_or("?")),
    }
}
