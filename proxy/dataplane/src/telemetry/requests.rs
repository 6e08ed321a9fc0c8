//! Those who want to hear of single requests: `rhumb tap --requests`, and the tracer.
//!
//! While there are none, a request costs two comparisons here, and nothing of it is copied.

use std::{sync::Arc, time::SystemTime};

use rhumb_destination_core::{Name, Snapshot};
use rhumb_traffic::{RequestEvent, RouteName};

use super::{
    tap::taps::Taps,
    trace::{Span, SpanContext, Tracer},
};
use crate::pod_calls::EndedRequest;

/// The most that is kept of a path, a query or a header.
const MAX_TEXT_BYTES: usize = 1024;

/// A request's head, in either version of HTTP.
pub(crate) trait Head {
    fn method_and_target(&self) -> (&[u8], &[u8]);

    /// The values of the fields with this name, which is in lower case.
    fn values(&self, name: &str) -> Vec<&[u8]>;

    /// Lets `edit` change the value of the first such field. If it returns None, nothing has changed.
    fn edit<T>(
        &mut self,
        name: &'static str,
        edit: impl FnOnce(&mut [u8]) -> Option<T>,
    ) -> Option<T>;
}

/// The node's taps, and its tracer if it has one.
#[derive(Clone)]
pub struct RequestWatchers {
    /// The taps.
    pub taps: Arc<Taps>,
    /// None unless spans are exported.
    pub tracer: Option<Tracer>,
}

/// What is kept of a request's head until the request has ended.
pub(crate) struct WatchedRequest {
    event: RequestEvent,
    span: Option<(SpanContext, SystemTime)>,
}

impl RequestWatchers {
    /// None if nobody wants to hear of this request.
    #[inline]
    pub(crate) fn watch(&self, pod: &Name, head: &mut impl Head) -> Option<Box<WatchedRequest>> {
        if self.tracer.is_none() && !self.taps.requests.has_any() {
            return None;
        }
        self.copy(pod, head)
    }

    #[inline(never)]
    fn copy(&self, pod: &Name, head: &mut impl Head) -> Option<Box<WatchedRequest>> {
        let shown_headers = self.taps.shown_headers(pod);
        let headers = shown_headers.iter().flatten().filter_map(|name| {
            let values = Some(head.values(name)).filter(|values| !values.is_empty())?;
            Some((name.clone(), text(&values.join(&b", "[..]))))
        });
        let headers = headers.collect();
        // A request with two has no valid one.
        let is_traced = self.tracer.is_some() && head.values("traceparent").len() == 1;
        let context =
            is_traced.then(|| head.edit("traceparent", SpanContext::continue_in)).flatten();
        if shown_headers.is_none() && context.is_none() {
            return None;
        }
        let (method, target) = head.method_and_target();
        let mut parts = target.splitn(2, |byte| *byte == b'?');
        let path = text(without_user(parts.next().unwrap_or_default()));
        let event = RequestEvent {
            method: text(method),
            path,
            query: parts.next().map(text),
            headers,
            ..Default::default()
        };
        Some(Box::new(WatchedRequest {
            event,
            span: context.map(|context| (context, SystemTime::now())),
        }))
    }

    /// Tells them of a request that has ended.
    pub(crate) fn report(
        &self,
        pod: &Name,
        watched: &WatchedRequest,
        ended: &EndedRequest<'_>,
        snapshot: &Snapshot,
    ) {
        if watched.span.is_none() && !self.taps.wants_result(ended.response, ended.latency) {
            return;
        }
        let server = ended.endpoint.and_then(|endpoint| snapshot.pod_at(endpoint.ip()));
        let by_address = || snapshot.service_with(server?.name.namespace(), ended.endpoint?);
        let event = RequestEvent {
            from: pod.to_string(),
            from_workload: snapshot.pod(pod).map(|pod| pod.workload()).unwrap_or_default(),
            service: ended.service.or_else(|| Some(&by_address()?.name)).map(Name::to_string),
            route: match ended.route {
                Some(RouteName::Rule(label)) => Some(label.to_string()),
                _ => None,
            },
            endpoint: ended.endpoint.map(|endpoint| endpoint.to_string()),
            pod: server.map(|pod| pod.name.to_string()),
            workload: server.map(|pod| pod.workload()),
            mtls: ended.mtls,
            response: ended.response,
            seconds: ended.latency,
            retries: ended.retries,
            ..watched.event.clone()
        };
        self.taps.publish_request(&event);
        if let Some((tracer, (context, start))) = self.tracer.as_ref().zip(watched.span) {
            let request = RequestEvent { query: None, headers: Default::default(), ..event };
            tracer.send(Span { context, start, end: SystemTime::now(), request });
        }
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT_BYTES)]).into()
}

/// A target that is a whole URL may have a password before its host.
fn without_user(target: &[u8]) -> &[u8] {
    let start = target.iter().rposition(|byte| *byte == b'@').filter(|_| !target.starts_with(b"/"));
    &target[start.map_or(0, |at| at + 1)..]
}
