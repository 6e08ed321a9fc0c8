//! Answers one request to the admin address, by its path.
//!
//! [`super::server`] calls it for each request. It answers the probes and `/metrics` itself, and passes
//! the rest to [`super::handlers`].

use std::sync::Arc;

use hyper::{Method, Response, StatusCode, Uri, header::CONTENT_TYPE};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::sync::watch;

use super::{
    handlers::AdminHandlers,
    http::{Body, HttpError, Query},
};
use crate::watchdog::Watchdog;

/// Ready, or the reason why not.
pub(crate) type Readiness = Result<(), String>;

pub(crate) struct AdminRouter {
    pub(crate) registry: Registry,
    pub(crate) readiness: watch::Receiver<Readiness>,
    pub(crate) watchdog: Arc<Watchdog>,
    pub(crate) handlers: Option<AdminHandlers>,
}

impl AdminRouter {
    pub(crate) async fn answer(
        &self,
        method: &Method,
        uri: &Uri,
        is_local: bool,
    ) -> Response<Body> {
        const TEXT: &str = "text/plain; charset=utf-8";
        let refuse = |status, why: &str| Err(HttpError(status, why.into()));
        let handlers =
            self.handlers.as_ref().filter(|_| AdminHandlers::PAGES.contains(&uri.path()));
        let page = match (uri.path(), handlers) {
            _ if method != Method::GET && method != Method::HEAD => {
                refuse(StatusCode::METHOD_NOT_ALLOWED, "use GET")
            }
            (_, Some(_)) if !is_local => refuse(
                StatusCode::FORBIDDEN,
                "this page reveals traffic, so it is served only on the node's loopback interface",
            ),
            (page, Some(handlers)) => {
                (handlers.answer(page, Query(uri.query().unwrap_or_default())).await)
                    .map(|body| ("application/x-ndjson", body))
            }
            ("/live", _) => match self.watchdog.stuck() {
                None => Ok((TEXT, Body::whole("live\n".into()))),
                Some(thread) => {
                    refuse(StatusCode::SERVICE_UNAVAILABLE, &format!("{thread} is stuck"))
                }
            },
            ("/ready", _) => match &*self.readiness.borrow() {
                Ok(()) => Ok((TEXT, Body::whole("ready\n".into()))),
                Err(reason) => refuse(StatusCode::SERVICE_UNAVAILABLE, reason),
            },
            ("/metrics", _) => {
                let (kind, mut text) =
                    ("application/openmetrics-text; version=1.0.0; charset=utf-8", String::new());
                match encode(&mut text, &self.registry) {
                    Ok(()) => Ok((kind, Body::whole(text))),
                    Err(_) => refuse(StatusCode::INTERNAL_SERVER_ERROR, "cannot encode them"),
                }
            }
            _ => refuse(StatusCode::NOT_FOUND, "try /ready, /live or /metrics"),
        };
        let (status, (kind, body)) = match page {
            Ok(page) => (StatusCode::OK, page),
            Err(HttpError(status, why)) => (status, (TEXT, Body::whole(why + "\n"))),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, hyper::header::HeaderValue::from_static(kind));
        response
    }
}
