//! The queries of the pages about who calls whom: `/calls`, `/edges` and `/requests`.

use hyper::header::HeaderName;
use rhumb_traffic::{CallFilter, RequestFilter};

use super::http::{HttpError, Query};

/// The most headers that one tap shows.
const MAX_SHOWN_HEADERS: usize = 16;

pub(super) fn call_filter(query: Query<'_>) -> Result<CallFilter, HttpError> {
    Ok(CallFilter {
        namespace: query.one("namespace")?,
        from: query.one("from")?,
        to: query.one("to")?,
    })
}

pub(super) fn request_filter(query: Query<'_>) -> Result<RequestFilter, HttpError> {
    let headers: Vec<HeaderName> = query.all("header")?;
    if headers.len() > MAX_SHOWN_HEADERS {
        return Err(HttpError::bad(format!("a tap shows at most {MAX_SHOWN_HEADERS} headers")));
    }
    Ok(RequestFilter {
        calls: call_filter(query)?,
        method: query.one("method")?,
        path_prefix: query.one("path")?,
        route: query.one("route")?,
        statuses: query.all("status")?,
        only_errors: query.one("errors")?.unwrap_or_default(),
        min_seconds: f64::from(query.one::<u32>("minMilliseconds")?.unwrap_or_default()) / 1e3,
        shows_query: query.one("query")?.unwrap_or_default(),
        shown_headers: headers.iter().map(HeaderName::to_string).collect(),
    })
}
