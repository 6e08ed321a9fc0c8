//! A server that says who it is, and who called.
//!
//! Tests put one behind each address, and so can tell where a call really went.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{IpAddr, TcpListener, TcpStream, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicU16, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use crate::{Host, Result};

/// Answers each HTTP/1.1 request without a body, and each UDP datagram, with `NAME CALLER`.
#[derive(Debug)]
pub struct Server {
    name: String,
    delay_micros: AtomicU64,
    status: AtomicU16,
    requests: AtomicU64,
    connections: AtomicU64,
}

impl Server {
    /// Starts serving, for as long as the process lives.
    pub fn start(
        host: &Host,
        name: &str,
        addresses: &[IpAddr],
        ports: &[u16],
    ) -> Result<Arc<Self>> {
        let server = Arc::new(Self {
            name: name.into(),
            delay_micros: 0.into(),
            status: 200.into(),
            requests: 0.into(),
            connections: 0.into(),
        });
        for address in
            addresses.iter().flat_map(|&address| ports.iter().map(move |&port| (address, port)))
        {
            let (tcp, udp) = host.run(|| (TcpListener::bind(address), UdpSocket::bind(address)));
            let (tcp, udp, for_tcp, for_udp) = (tcp?, udp?, server.clone(), server.clone());
            thread::spawn(move || {
                for stream in tcp.incoming().flatten() {
                    let server = for_tcp.clone();
                    thread::spawn(move || server.serve(&stream));
                }
            });
            thread::spawn(move || {
                while let Ok((_, caller)) = udp.recv_from(&mut [0; 64]) {
                    let _ = udp
                        .send_to(format!("{} {}\n", for_udp.name, caller.ip()).as_bytes(), caller);
                }
            });
        }
        Ok(server)
    }

    /// Makes each HTTP reply wait, and gives it this status.
    pub fn behave(&self, delay: Duration, status: u16) {
        self.delay_micros.store(delay.as_micros() as u64, Relaxed);
        self.status.store(status, Relaxed);
    }

    /// The HTTP requests since the last call.
    pub fn take_requests(&self) -> u64 {
        self.requests.swap(0, Relaxed)
    }

    /// The TCP connections since the last call.
    pub fn take_connections(&self) -> u64 {
        self.connections.swap(0, Relaxed)
    }

    fn serve(&self, mut stream: &TcpStream) -> io::Result<()> {
        self.connections.fetch_add(1, Relaxed);
        let body = format!("{} {}\n", self.name, stream.peer_addr()?.ip());
        for line in BufReader::new(stream).lines() {
            if line?.is_empty() {
                self.requests.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_micros(self.delay_micros.load(Relaxed)));
                let (status, length) = (self.status.load(Relaxed), body.len());
                stream.write_all(
                    format!("HTTP/1.1 {status} \r\nContent-Length: {length}\r\n\r\n{body}")
                        .as_bytes(),
                )?;
            }
        }
        Ok(())
    }
}
