//! One HTTP request to an agent's admin page, on a connection that the caller has made.
//!
//! [`super::conn`] and `rhumb probe` both use it.

use std::{io, pin::Pin};

use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use hyper::{Request, StatusCode, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite};
use tokio_util::io::StreamReader;

/// A response's body, which for `/tap` and `/top` never ends.
pub type Body = Pin<Box<dyn AsyncBufRead + Send>>;

/// Sends `GET page`, and returns once the response's head has come.
pub async fn get(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    page: &str,
) -> anyhow::Result<(StatusCode, Body)> {
    let request = Request::get(page).header(HOST, "localhost").body(String::new())?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let response = sender.send_request(request).await?;
    let status = response.status();
    let chunks = response.into_body().into_data_stream().map_err(io::Error::other);
    Ok((status, Box::pin(StreamReader::new(chunks))))
}
