//! An agent against other releases of the destination service, whose messages are written by hand.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use prost::{
    bytes::{Buf, BufMut},
    encoding::encode_varint,
};
use rhumb_destination::*;
use rhumb_policy::MtlsMode;
use tokio::{net::TcpListener, runtime::Runtime, sync::watch};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{
    Request, Response, Status,
    body::Body,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    codegen::http,
    server::Grpc,
    transport::{Server, server::TcpIncoming},
};

use crate::{Reader, runtime, service::reader};

/// Passes messages as the bytes that they are.
struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = ();
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, item: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = ();
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<()>, Status> {
        buffer.advance(buffer.remaining());
        Ok(Some(()))
    }
}

fn number(field: u64, value: u64) -> Vec<u8> {
    let mut out = Vec::new();
    [field << 3, value].into_iter().for_each(|n| encode_varint(n, &mut out));
    out
}

fn text(field: u64, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut out = Vec::new();
    let bytes = bytes.as_ref();
    [field << 3 | 2, bytes.len() as u64].into_iter().for_each(|n| encode_varint(n, &mut out));
    [&out, bytes].concat()
}

fn message(field: u64, parts: &[Vec<u8>]) -> Vec<u8> {
    text(field, parts.concat())
}

fn put(name: &str, kind: u64, body: &[Vec<u8>]) -> Vec<u8> {
    message(2, &[text(1, name), message(kind, body)])
}

fn batch(settings: &[Vec<u8>], changes: &[Vec<u8>]) -> Vec<u8> {
    [changes.concat(), message(4, &[number(2, 1)]), message(5, settings)].concat()
}

/// A service that has only Watch.
struct Release {
    runtime: Runtime,
    reader: Reader,
    batches: tokio::sync::mpsc::Sender<Vec<u8>>,
    unimplemented: watch::Receiver<usize>,
    watches: Arc<AtomicUsize>,
}

impl Release {
    fn start() -> Self {
        let runtime = runtime();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address: SocketAddr = listener.local_addr().unwrap();
        let ((batches, queue), (calls, unimplemented)) =
            (tokio::sync::mpsc::channel(8), watch::channel(0));
        let (queue, watches) =
            (Arc::new(std::sync::Mutex::new(Some(queue))), Arc::new(AtomicUsize::new(0)));
        let count = watches.clone();
        let watch = tower::service_fn(move |_: Request<()>| {
            count.fetch_add(1, Relaxed);
            let queue = queue.lock().unwrap().take().ok_or(Status::unavailable("watched twice"));
            std::future::ready(queue.map(|q| Response::new(ReceiverStream::new(q).map(Ok))))
        });
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let (watch, calls) = (watch.clone(), calls.clone());
            async move {
                if request.uri().path().ends_with("/Watch") {
                    return Ok(Grpc::new(Raw).server_streaming(watch, request).await);
                }
                calls.send_modify(|calls| *calls += 1);
                Ok::<_, Infallible>(Status::unimplemented("").into_http())
            }
        });
        runtime.spawn(Server::builder().serve_with_incoming(service, TcpIncoming::from(listener)));
        Self { runtime, reader: reader(address), batches, unimplemented, watches }
    }

    /// Sends a batch, and waits until the reader has it.
    fn send(&mut self, mark: &str, settings: &[Vec<u8>], changes: &[Vec<u8>]) {
        let changes = [changes, &[put(mark, 6, &[])]].concat();
        self.batches.try_send(batch(settings, &changes)).unwrap();
        self.reader.until(&self.runtime, |snapshot| snapshot.namespace(mark).is_some());
        assert_eq!(self.watches.load(Relaxed), 1, "the agent dropped the stream");
    }
}

#[test]
fn what_a_newer_service_adds_is_skipped_or_read_with_caution() {
    let mut release = Release::start();
    let policy = |operator: &str| {
        let selector = message(2, &[message(2, &[text(1, "app"), text(2, operator)])]);
        put("on-prem", 8, &[selector, message(3, &[text(1, "10.0.121.0/24")])])
    };
    let port =
        |port, protocol, app| message(2, &[number(2, port), number(3, protocol), number(4, app)]);
    let service =
        [text(1, "10.0.0.5"), port(80, 0, 77), port(81, 77, 0), number(3, 77), text(900, "new")];
    release.send(
        "first",
        &[number(8, 1), text(900, "new")],
        &[
            put("default/web", 2, &service),
            put("default/route", 900, &[text(1, "new")]),
            message(3, &[text(1, "HTTPRoute"), text(2, "default/web")]),
            policy("Exists"),
            text(900, "new"),
        ],
    );
    let Reader { snapshot, settings, .. } = &release.reader;
    let web = snapshot.service(&"default/web".into()).unwrap();
    assert_eq!(web.ports, [ServicePort { number: 80, ..ServicePort::default() }]);
    assert_eq!((web.steward, settings.cloak), (HandledBy::OtherProxy, true));
    assert_eq!(snapshot.objects().count(), 3);

    let before: Vec<_> = snapshot.policies().cloned().collect();
    release.send("second", &[], &[number(1, 1), policy("Matches")]);
    assert!(release.reader.snapshot.policies().eq(&before));
    assert_eq!(release.reader.snapshot.objects().count(), 2);
}

#[test]
fn an_older_service_with_fewer_fields_and_calls_is_still_followed() {
    let mut release = Release::start();
    release.send("first", &[], &[put("shop/test", 4, &[text(2, "here"), text(3, "10.1.0.5")])]);
    assert!(!release.reader.settings.disabled);
    let name = Name::from("shop/test");
    let report = PodReport { name, uid: Uid(0), status: Some("enrolled".into()), identity: None };
    release
        .reader
        .feed
        .reports
        .send_replace(Reports { pods: vec![report], collisions: Vec::new() });
    release.runtime.block_on(release.unimplemented.changed()).unwrap();
    let signed =
        release.runtime.block_on(release.reader.feed.signer.sign(&"shop/test".into(), &[]));
    assert_eq!(signed, Err(SignError::NoIssuer));
    release.send("second", &[], &[]);
    let Reader { snapshot, settings, .. } = &release.reader;
    assert_eq!(snapshot.mtls_mode(settings, "shop"), MtlsMode::Off);
}

#[test]
fn a_mode_or_policy_that_cannot_be_read_opens_nothing() {
    let mut release = Release::start();
    let selector = message(1, &[message(2, &[text(1, "app"), text(2, "Matches")])]);
    let policy = put("shop/p", 9, &[selector, text(2, "80"), text(4, "*")]);
    release.send("first", &[number(14, 77), text(16, "root")], &[policy]);
    let Reader { snapshot, settings, .. } = &release.reader;
    let inbound = snapshot.inbound(settings, &"shop/test".into(), "here");
    assert_eq!(inbound.mode, MtlsMode::Strict);
    let decision = inbound.authorize("shop/web".parse().ok().as_ref(), [10, 1, 0, 5].into(), 80);
    assert_eq!(decision, Decision::Refused(DenyReason::Policy("shop/p".into())));
}
