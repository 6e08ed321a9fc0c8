//! A server for HTTP/1 and HTTP/2 that keeps each request, and answers as the request tells it to.
//!
//! The header `script` lists a step for each time that a request with this `id` comes, and the last is repeated: a
//! status, `hang`, `late` (by 300 ms), `drop`, `stall` (a head and no end), `drip` (a byte every 50 ms, ten times) or
//! `grpc-N`.

use std::{
    convert::Infallible,
    future::pending,
    net::{SocketAddr, TcpListener},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use http_body_util::{BodyExt, Channel};
use hyper::{HeaderMap, Request, Response, body::Incoming, server::conn, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};

/// A request as its server saw it.
#[derive(Clone, Debug)]
pub struct Seen {
    pub pod: &'static str,
    pub target: String,
    pub host: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub peer: SocketAddr,
    pub at: Instant,
}

#[derive(Default)]
pub struct Echoes {
    seen: Mutex<Vec<Seen>>,
    /// Makes the pod `copy` hang, whatever the script.
    pub is_copy_stuck: AtomicBool,
}

/// All of a header's values, as a server would read them. Empty if it has none.
pub fn header(headers: &HeaderMap, name: &str) -> String {
    Vec::from_iter(headers.get_all(name).iter().map(|value| value.to_str().unwrap())).join(",")
}

impl Echoes {
    /// The requests that came with this `id`, in order.
    pub fn with_id(&self, id: &str) -> Vec<Seen> {
        self.seen
            .lock()
            .unwrap()
            .iter()
            .filter(|seen| header(&seen.headers, "id") == id)
            .cloned()
            .collect()
    }

    pub async fn serve(self: Arc<Self>, pod: &'static str, listener: TcpListener) {
        listener.set_nonblocking(true).unwrap();
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        while let Ok((stream, peer)) = listener.accept().await {
            let echoes = self.clone();
            tokio::spawn(async move {
                let mut start = [0; 3];
                let _ = (stream.set_nodelay(true), stream.peek(&mut start).await);
                let service = service_fn(move |request| echoes.clone().answer(pod, peer, request));
                let io = TokioIo::new(stream);
                match &start {
                    b"PRI" => {
                        conn::http2::Builder::new(TokioExecutor::new())
                            .serve_connection(io, service)
                            .await
                    }
                    _ => conn::http1::Builder::new().serve_connection(io, service).await,
                }
            });
        }
    }

    async fn answer(
        self: Arc<Self>,
        pod: &'static str,
        peer: SocketAddr,
        request: Request<Incoming>,
    ) -> Result<Response<Channel<Bytes, Infallible>>, &'static str> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(|_| "the body was cut")?.to_bytes();
        let (id, script) = (header(&head.headers, "id"), header(&head.headers, "script"));
        let steps: Vec<_> = script.split(',').collect();
        let step = match pod {
            "copy" if self.is_copy_stuck.load(Relaxed) => "hang",
            _ if steps.len() == 1 => steps[0],
            _ => steps[self.with_id(&id).len().min(steps.len() - 1)],
        };
        let is_grpc = header(&head.headers, "content-type") == "application/grpc";
        let host = head.uri.authority().map_or(header(&head.headers, "host"), ToString::to_string);
        let target = head.uri.path_and_query().unwrap().to_string();
        let seen =
            Seen { pod, target, host, headers: head.headers, body, peer, at: Instant::now() };
        self.seen.lock().unwrap().push(seen);

        let (mut sender, body) = Channel::new(1);
        let mut response = Response::builder().header("pod", pod).header("colour", "red");
        if is_grpc {
            response = response.header("content-type", "application/grpc");
        }
        let (pieces, pause, ends) = match (step, step.strip_prefix("grpc-")) {
            (_, Some(status)) => {
                return Ok(response.header("grpc-status", status).body(body).unwrap());
            }
            ("hang", _) => pending().await,
            ("late", _) => {
                tokio::time::sleep(Duration::from_millis(300)).await;
                (0, 0, true)
            }
            ("drop", _) => return Err("as the script says"),
            ("stall", _) => (1, 0, false),
            ("drip", _) => (10, 50, true),
            _ => (0, 0, true),
        };
        if pieces == 0 && !is_grpc {
            response = response.header("content-length", 0);
        }
        tokio::spawn(async move {
            for _ in 0..pieces {
                // Five zeros are also an empty gRPC message.
                let _ = sender.send_data(Bytes::from_static(&[0; 5])).await;
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
            if !ends {
                pending::<()>().await;
            }
            if is_grpc {
                let _ = sender
                    .send_trailers(HeaderMap::from_iter([(
                        "grpc-status".parse().unwrap(),
                        0.into(),
                    )]))
                    .await;
            }
        });
        Ok(response.status(step.parse().unwrap_or(200)).body(body).unwrap())
    }
}
