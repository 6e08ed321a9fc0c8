//! OpenTelemetry's spans, as a collector gets them.

use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    trace::v1::Span,
};
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

use crate::{
    mesh::{Layout, Mesh},
    routes::rig::{Rig, V1, VERSIONS, background_runtime},
    support::{becomes, eventually, listen},
};

const SAMPLED: &str = "00-0123456789abcdef0123456789abcdef-00000000000000aa-01";
const FLAG: &str = "--otlp-endpoint=http://127.0.0.1:4317";

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let scopes = request
            .into_inner()
            .resource_spans
            .into_iter()
            .flat_map(|resource| resource.scope_spans);
        self.0.lock().unwrap().extend(scopes.flat_map(|scope| scope.spans));
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

fn traced_rig() -> Rig {
    let mut rig = Rig::start(false, &[]);
    rig.agent.process.kill().unwrap();
    rig.agent = rig.second_agent_with(&[FLAG]);
    rig
}

#[test]
fn a_sampled_request_gets_a_span_between_its_clients_and_its_servers() {
    let (rig, collector) = (traced_rig(), Collector::default());
    let (listener, service) =
        (listen(&rig.cluster.node, 4317), TraceServiceServer::new(collector.clone()));
    listener.set_nonblocking(true).unwrap();
    background_runtime().spawn(async {
        let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener).unwrap());
        Server::builder().serve_with_incoming(service, incoming).await
    });
    for version in VERSIONS {
        let mut client = rig.client(version, V1);
        let unsampled = SAMPLED.replace("aa-01", "aa-00");
        assert_eq!(
            client.get_with("/", &[&format!("traceparent: {unsampled}")]).sent("traceparent"),
            unsampled
        );
        assert_eq!(client.get("/").sent("traceparent"), "");
        let reply =
            client.get_with("/pay?card=4111", &[&format!("traceparent: {SAMPLED}"), "script: 503"]);
        becomes(|| collector.0.lock().unwrap().len(), 1);

        let span = collector.0.lock().unwrap().remove(0);
        let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
        let traceparent = |parent| format!("00-{}-{}-01", hex(&span.trace_id), hex(parent));
        assert_eq!(traceparent(&span.parent_span_id), SAMPLED);
        assert_eq!(traceparent(&span.span_id), reply.sent("traceparent"));
        assert!(span.start_time_unix_nano < span.end_time_unix_nano);
        assert_eq!((span.name.as_str(), span.status.as_ref().unwrap().code), ("GET default/v1", 2));
        let attributes = format!("{:?}", span.attributes);
        assert!(
            ["\"/pay\"", "IntValue(503)", "default/pod/local"]
                .iter()
                .all(|part| attributes.contains(part)),
            "{attributes}"
        );
        assert!(!attributes.contains("4111"));
    }
}

#[test]
fn a_collector_that_never_answers_or_is_away_costs_only_spans() {
    let rig = traced_rig();
    let silent = listen(&rig.cluster.node, 4317);
    let (mut client, header) = (rig.client(VERSIONS[0], V1), format!("traceparent: {SAMPLED}"));
    let mut call =
        |count| (0..count).for_each(|_| assert_eq!(client.get_with("/", &[&header]).status, 200));
    call(20);
    drop(silent);
    call(20);
    eventually("they are counted", || rig.metric("rhumb_spans_dropped_total") == 40);
    assert!(rig.agent.log().contains("cannot export spans"));
}

#[test]
fn with_no_collector_named_no_byte_changes() {
    let mesh = Mesh::start(Layout::OneNode);
    mesh.open(&format!(
        "GET /?a=b HTTP/1.1\r\nHost: app\r\nTraceParent:  {SAMPLED}\r\ntracestate: a=b\r\n\r\n"
    ));
    becomes(|| mesh.metric(0, "protocol=\"http1\""), 1);
    let rig = Rig::start(false, &[]);
    let reply = rig.client(VERSIONS[1], V1).get_with("/", &[&format!("traceparent: {SAMPLED}")]);
    assert_eq!(reply.sent("traceparent"), SAMPLED);
}
