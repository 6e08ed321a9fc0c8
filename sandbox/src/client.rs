//! Clients that report who answered.
//!
//! They run inside a [`Host`], and call a [`crate::Server`].

use std::{
    fmt,
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket},
    time::Duration,
};

use crate::{Host, timeout::scaled_timeout};

/// How long silence is waited out. It covers one lost SYN.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(1500);

/// TCP or UDP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Transport {
    Tcp,
    Udp,
}

/// What came of dialling a [`Server`](crate::Server).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// This server answered, and saw the call come from this address.
    From(String, IpAddr),
    /// The connection was refused.
    Refused,
    /// Nothing came back.
    Dropped,
    /// Something else went wrong.
    Failed(String),
}

/// One HTTP/1.1 connection.
#[derive(Debug)]
pub struct HttpClient(BufReader<TcpStream>);

impl Host {
    /// Dials once.
    pub fn ask(&self, transport: Transport, target: impl Into<SocketAddr>) -> Answer {
        let target = target.into();
        let text = match transport {
            Transport::Tcp => {
                self.http(target).and_then(|mut client| client.get("/")).map(|(_, body)| body)
            }
            Transport::Udp => self.run(|| datagram(target)),
        };
        match text {
            Ok(text) => (text.trim().split_once(' '))
                .and_then(|(name, caller)| Some(Answer::From(name.into(), caller.parse().ok()?)))
                .unwrap_or(Answer::Failed(text)),
            Err(error) => match error.kind() {
                // A datagram that the pod's own rules refuse fails as it is sent.
                ErrorKind::ConnectionRefused | ErrorKind::PermissionDenied => Answer::Refused,
                ErrorKind::TimedOut | ErrorKind::WouldBlock => Answer::Dropped,
                _ => Answer::Failed(error.to_string()),
            },
        }
    }

    /// Opens a TCP connection whose reads and writes give up after ten seconds.
    pub fn connect(&self, target: impl Into<SocketAddr>) -> io::Result<TcpStream> {
        let stream = self
            .run(|| TcpStream::connect_timeout(&target.into(), scaled_timeout(ANSWER_TIMEOUT)))?;
        stream.set_read_timeout(Some(scaled_timeout(Duration::from_secs(10))))?;
        stream.set_write_timeout(Some(scaled_timeout(Duration::from_secs(10))))?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    /// Opens an HTTP/1.1 connection.
    pub fn http(&self, target: impl Into<SocketAddr>) -> io::Result<HttpClient> {
        Ok(HttpClient(BufReader::new(self.connect(target)?)))
    }
}

impl HttpClient {
    /// The status and body of a GET.
    pub fn get(&mut self, path: &str) -> io::Result<(u16, String)> {
        self.0
            .get_mut()
            .write_all(format!("GET {path} HTTP/1.1\r\nHost: sandbox\r\n\r\n").as_bytes())?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if self.0.read_line(&mut head)? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        let head = head.to_ascii_lowercase();
        let after = |label: &str| head.split_once(label)?.1.split_whitespace().next();
        let status = after(" ").and_then(|word| word.parse().ok()).ok_or(ErrorKind::InvalidData)?;
        let length = after("content-length:")
            .and_then(|word| word.parse().ok())
            .ok_or(ErrorKind::InvalidData)?;
        let mut body = String::new();
        self.0.by_ref().take(length).read_to_string(&mut body)?;
        Ok((status, body))
    }
}

fn datagram(target: SocketAddr) -> io::Result<String> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.set_read_timeout(Some(scaled_timeout(ANSWER_TIMEOUT)))?;
    socket.connect(target)?;
    socket.send(b"who?")?;
    let mut reply = [0; 128];
    let length = socket.recv(&mut reply)?;
    Ok(String::from_utf8_lossy(&reply[..length]).into())
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::From(text, _) | Self::Failed(text) => text,
            Self::Refused => "refused",
            Self::Dropped => "dropped",
        })
    }
}
