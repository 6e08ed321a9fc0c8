//! Sends the workers' spans to a collector, by OTLP over gRPC.
//!
//! A collector that is slow or away costs only spans: the workers' queue fills, and they drop what does not fit.

use std::{
    str::FromStr,
    time::{Duration, SystemTime},
};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{ExportTraceServiceRequest, trace_service_client::TraceServiceClient},
    common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value::Value},
    resource::v1::Resource,
    trace::v1::{self as otlp, ResourceSpans, ScopeSpans, span::SpanKind, status::StatusCode},
};
use prometheus_client::metrics::counter::Counter;
use rhumb_dataplane::Span;
use tokio::{sync::mpsc, time::sleep};
use tonic::transport::Endpoint;

const MAX_BATCH: usize = 512;
/// How long a batch that is not full waits for more.
const BATCH_DELAY: Duration = Duration::from_millis(500);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the next batch waits after a failure.
const FAILURE_BACKOFF: Duration = Duration::from_secs(1);

/// A collector's address, such as `http://otel-collector.monitoring:4317`.
#[derive(Clone, Debug)]
pub struct OtlpEndpoint(Box<Endpoint>);

impl FromStr for OtlpEndpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_usable = |endpoint: &Endpoint| {
            let uri = endpoint.uri();
            uri.scheme_str() == Some("http") && uri.port().is_some() && uri.path() == "/"
        };
        let endpoint = Endpoint::from_shared(text.to_owned()).ok().filter(is_usable);
        let endpoint = endpoint.ok_or(
            "expected http://HOST:PORT, for OTLP over gRPC with no TLS; the usual port is 4317",
        )?;
        Ok(Self(Box::new(endpoint.connect_timeout(EXPORT_TIMEOUT).timeout(EXPORT_TIMEOUT))))
    }
}

/// Sends spans for as long as they come. `dropped` counts those that the collector does not take.
pub(crate) async fn export(
    endpoint: OtlpEndpoint,
    node: String,
    mut queue: mpsc::Receiver<Span>,
    dropped: Counter,
) {
    let mut client = TraceServiceClient::new(endpoint.0.connect_lazy());
    let (mut batch, mut is_failing) = (Vec::new(), false);
    while let Some(first) = queue.recv().await {
        if queue.len() < MAX_BATCH {
            sleep(BATCH_DELAY).await;
        }
        batch.push(first);
        batch.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(MAX_BATCH - 1));
        let count = batch.len() as u64;
        let result = client.export(request(&node, batch.drain(..).map(convert).collect())).await;
        match &result {
            Ok(reply) => {
                let rejected = reply
                    .get_ref()
                    .partial_success
                    .as_ref()
                    .map_or(0, |partial| partial.rejected_spans);
                dropped.inc_by(rejected.unsigned_abs().min(count));
            }
            Err(status) => {
                if !is_failing {
                    tracing::warn!(collector = %endpoint.0.uri(), why = status.message(), "cannot export spans");
                }
                dropped.inc_by(count);
                sleep(FAILURE_BACKOFF).await;
            }
        }
        is_failing = result.is_err();
    }
}

fn request(node: &str, spans: Vec<otlp::Span>) -> ExportTraceServiceRequest {
    let attributes = attributes([("service.name", text("rhumb")), ("k8s.node.name", text(node))]);
    let scope = InstrumentationScope {
        name: "rhumb".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    };
    let resource_spans = vec![ResourceSpans {
        resource: Some(Resource { attributes, ..Default::default() }),
        scope_spans: vec![ScopeSpans { scope: Some(scope), spans, ..Default::default() }],
        ..Default::default()
    }];
    ExportTraceServiceRequest { resource_spans }
}

/// The attributes have OpenTelemetry's conventional names where there are any.
fn convert(Span { context, start, end, request }: Span) -> otlp::Span {
    let nanoseconds = |time: SystemTime| {
        time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
    };
    let number = |value: Option<i64>| value.map(Value::IntValue);
    let response = request.response;
    let target = request.route.as_ref().or(request.service.as_ref()).or(request.workload.as_ref());
    let code = if response.is_failure() { StatusCode::Error } else { StatusCode::Unset };
    otlp::Span {
        trace_id: context.trace_id.into(),
        span_id: context.span_id.into(),
        parent_span_id: context.parent_id.into(),
        name: target
            .map_or(request.method.clone(), |target| format!("{} {target}", request.method)),
        kind: SpanKind::Client.into(),
        start_time_unix_nano: nanoseconds(start),
        end_time_unix_nano: nanoseconds(end),
        status: Some(otlp::Status { code: code.into(), message: String::new() }),
        attributes: attributes([
            ("http.request.method", text(&request.method)),
            ("url.path", text(&request.path)),
            ("http.response.status_code", number(response.status.map(i64::from))),
            ("rpc.grpc.status_code", number(response.grpc_status.map(i64::from))),
            ("error.type", response.error.and_then(|error| text(error.name()))),
            (
                "http.request.resend_count",
                number((request.retries > 0).then_some(request.retries.into())),
            ),
            ("rhumb.caller", text(&request.from_workload)),
            ("rhumb.caller_pod", text(&request.from)),
            ("rhumb.service", request.service.as_deref().and_then(text)),
            ("rhumb.route", request.route.as_deref().and_then(text)),
            ("rhumb.callee", request.workload.as_deref().and_then(text)),
            ("rhumb.callee_pod", request.pod.as_deref().and_then(text)),
            ("rhumb.endpoint", request.endpoint.as_deref().and_then(text)),
            ("rhumb.mtls", Some(Value::BoolValue(request.mtls))),
        ]),
        ..Default::default()
    }
}

fn text(value: &str) -> Option<Value> {
    (!value.is_empty()).then(|| Value::StringValue(value.into()))
}

/// Those that have a value.
fn attributes<const N: usize>(all: [(&str, Option<Value>); N]) -> Vec<KeyValue> {
    let present = all.into_iter().filter(|(_, value)| value.is_some());
    present
        .map(|(key, value)| KeyValue {
            key: key.into(),
            value: Some(AnyValue { value }),
            ..Default::default()
        })
        .collect()
}
