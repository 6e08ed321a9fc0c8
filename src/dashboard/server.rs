//! Serves the page and its API to a browser on this machine, and to no page from anywhere else.

use std::{collections::HashMap, convert::Infallible, io, sync::Arc, time::Duration};

use hyper::{
    HeaderMap, Method, Response, StatusCode,
    header::{self, HeaderValue},
    http::request::Parts,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::{LocalSet, spawn_local},
    time::sleep,
};

use super::api;
use crate::{admin_client::flags::AgentFlags, error::BadInput};

const TEXT: &str = "text/plain; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/main.js", SCRIPT, include_str!("page/main.js")),
    ("/api.js", SCRIPT, include_str!("page/api.js")),
    ("/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/graph.js", SCRIPT, include_str!("page/graph.js")),
    ("/layout.js", SCRIPT, include_str!("page/layout.js")),
    ("/map.js", SCRIPT, include_str!("page/map.js")),
    ("/panel.js", SCRIPT, include_str!("page/panel.js")),
];
/// The page loads nothing from elsewhere, runs no script that is not its own, and is shown in no frame.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Ends at Ctrl-C or SIGTERM, so that the demo can clean up.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    })
}

pub async fn run(listener: std::net::TcpListener, agents: AgentFlags) -> anyhow::Result<()> {
    listener.set_nonblocking(true)?;
    let (listener, agents) = (TcpListener::from_std(listener)?, Arc::new(agents));
    let accept = async {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ACCEPT_BACKOFF).await;
                continue;
            };
            let agents = agents.clone();
            let service = service_fn(move |request| {
                let (agents, (head, _)) = (agents.clone(), request.into_parts());
                async move { Ok::<_, Infallible>(respond(answer(&agents, &head).await)) }
            });
            // The timer ends a connection that sends no request.
            spawn_local(
                http1::Builder::new()
                    .timer(TokioTimer::new())
                    .serve_connection(TokioIo::new(stream), service),
            );
        }
    };
    LocalSet::new().run_until(accept).await
}

async fn answer(agents: &AgentFlags, head: &Parts) -> (StatusCode, &'static str, String) {
    let path = head.uri.path();
    if !is_from_own_page(&head.headers, path) {
        return (
            StatusCode::FORBIDDEN,
            TEXT,
            "only the dashboard's own page may ask, at 127.0.0.1 or localhost\n".into(),
        );
    }
    if head.method != Method::GET && head.method != Method::HEAD {
        return (StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n".into());
    }
    if let Some((_, kind, text)) = FILES.into_iter().find(|(name, ..)| *name == path) {
        return (StatusCode::OK, kind, text.into());
    }
    let query: HashMap<_, _> =
        form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).collect();
    let value = |key| query.get(key).map_or("", |value| value);
    let result = match path {
        "/api/edges" => api::edges(agents).await,
        "/api/calls" => api::calls(agents, value("from"), value("to")).await,
        "/api/explain" => {
            api::explain(agents, value("pod"), value("target"), value("address")).await
        }
        _ => return (StatusCode::NOT_FOUND, TEXT, "there is no such page\n".into()),
    };
    match result {
        Ok(json) => (StatusCode::OK, "application/json", json.to_string()),
        Err(error) if error.is::<BadInput>() => {
            (StatusCode::BAD_REQUEST, TEXT, format!("{error}\n"))
        }
        Err(error) => (StatusCode::BAD_GATEWAY, TEXT, format!("{error}\n")),
    }
}

/// Another site's name can be made to resolve to loopback, and its script can send requests there. The first shows
/// in `Host`, and the second in `Origin` or `Sec-Fetch-Site`. Any port will do, since an SSH tunnel changes it.
fn is_from_own_page(headers: &HeaderMap, path: &str) -> bool {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
    let Some(host) = text("host") else { return false };
    let name = host
        .rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map_or(host, |(name, _)| name);
    // A link to the page may be anywhere.
    let is_followed_link = path == "/" && text("sec-fetch-mode") == Some("navigate");
    ["127.0.0.1", "localhost", "[::1]"].iter().any(|own| own.eq_ignore_ascii_case(name))
        && text("origin").is_none_or(|origin| origin.strip_prefix("http://") == Some(host))
        && (is_followed_link
            || text("sec-fetch-site").is_none_or(|site| matches!(site, "same-origin" | "none")))
}

fn respond((status, kind, body): (StatusCode, &'static str, String)) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
