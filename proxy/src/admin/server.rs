//! The admin address: `/ready`, `/live` and `/metrics` for anyone, and the other pages for local peers.
//!
//! This module accepts the connections, and [`super::router`] answers them.

use std::{
    convert::Infallible,
    fs, io,
    net::SocketAddr,
    path::Path,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use prometheus_client::registry::Registry;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UnixListener},
    runtime::{Builder, Handle},
    sync::{Semaphore, watch},
    task::AbortHandle,
    time::{sleep, timeout},
};

use super::{
    handlers::AdminHandlers,
    http::Body,
    router::{AdminRouter, Readiness},
};
use crate::watchdog::Watchdog;

const MAX_CONNECTIONS: usize = 256;
/// How long a connection may last, so that silent ones cannot keep probes out.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a stream may last, so that one whose reader has stalled ends some time. Its command connects again.
const STREAM_TIMEOUT: Duration = Duration::from_secs(3600);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Serves on a thread of its own, so that probes are answered while rules are being written.
pub(crate) struct AdminServer {
    runtime: Handle,
    router: Arc<AdminRouter>,
}

/// Serves `/ready`, `/live` and `/metrics` until the process ends, and returns the bound address.
pub fn serve_admin(
    address: SocketAddr,
    registry: Registry,
    readiness: watch::Receiver<Readiness>,
) -> io::Result<SocketAddr> {
    Ok(AdminServer::start(registry, readiness, Arc::default(), None)?.listen(address, false)?.0)
}

impl AdminServer {
    pub(crate) fn start(
        registry: Registry,
        readiness: watch::Receiver<Readiness>,
        watchdog: Arc<Watchdog>,
        handlers: Option<AdminHandlers>,
    ) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let admin = Self {
            runtime: runtime.handle().clone(),
            router: AdminRouter { registry, readiness, watchdog, handlers }.into(),
        };
        let run = move || runtime.block_on(std::future::pending::<()>());
        thread::Builder::new().name("admin".into()).spawn(run).map(|_| admin)
    }

    /// Starts the watchdog's checks, on this thread since it is free when the others are stuck.
    pub(crate) fn start_watchdog(&self, is_supervised: bool) {
        self.runtime.spawn(self.router.watchdog.clone().run(is_supervised));
    }

    /// Runs a task that does little work, on this thread.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// Listens until aborted. With `wait_if_in_use`, an address that is in use is taken once it is free.
    pub(crate) fn listen(
        &self,
        address: SocketAddr,
        wait_if_in_use: bool,
    ) -> io::Result<(SocketAddr, AbortHandle)> {
        let bind = move || {
            let listener = std::net::TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            TcpListener::from_std(listener)
        };
        let _inside = self.runtime.enter();
        let mut bound = match bind() {
            Err(error) if !wait_if_in_use || error.kind() != io::ErrorKind::AddrInUse => {
                return Err(error);
            }
            bound => bound.ok(),
        };
        let address = bound.as_ref().map_or(Ok(address), TcpListener::local_addr)?;
        let router = self.router.clone();
        let task = tokio::spawn(async move {
            let listener = loop {
                match bound.take().or_else(|| bind().ok()) {
                    Some(listener) => break listener,
                    None => sleep(RETRY_INTERVAL).await,
                }
            };
            let accept = || async {
                let (stream, peer) = listener.accept().await?;
                Ok((stream, peer.ip().to_canonical().is_loopback()))
            };
            serve(router, accept).await;
        });
        Ok((address, task.abort_handle()))
    }

    /// Listens on a Unix socket too, which tells this agent from another on the same node.
    pub(crate) fn listen_at(&self, path: &Path) -> io::Result<()> {
        use std::os::unix::fs::FileTypeExt;
        if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
            fs::remove_file(path)?;
        }
        let _inside = self.runtime.enter();
        let (listener, router) = (UnixListener::bind(path)?, self.router.clone());
        tokio::spawn(async move {
            serve(router, || async { Ok((listener.accept().await?.0, true)) }).await
        });
        Ok(())
    }
}

/// `accept` gives a connection, and whether its peer is on this machine.
async fn serve<S, F>(router: Arc<AdminRouter>, accept: impl Fn() -> F)
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    F: Future<Output = io::Result<(S, bool)>>,
{
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, is_local)) = accept().await else {
            sleep(RETRY_INTERVAL).await;
            continue;
        };
        let router = router.clone();
        tokio::spawn(async move {
            let (router, is_stream) = (&router, &AtomicBool::new(false));
            let service = service_fn(|request| async move {
                let (request, _) = request.into_parts();
                let response = router.answer(&request.method, &request.uri, is_local).await;
                is_stream.store(matches!(response.body(), Body::Lines(_)), Relaxed);
                Ok::<_, Infallible>(response)
            });
            let mut connection = pin!(
                http1::Builder::new()
                    .keep_alive(false)
                    .serve_connection(TokioIo::new(stream), service)
            );
            if timeout(CONNECTION_TIMEOUT, &mut connection).await.is_err()
                && is_stream.load(Relaxed)
            {
                let _ = timeout(STREAM_TIMEOUT, connection).await;
            }
            drop(slot);
        });
    }
}
