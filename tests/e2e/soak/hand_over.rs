//! The connections that a fault run keeps open through a hand-over.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    time::Duration,
};

use rhumb_sandbox::Host;

use crate::{
    handover::transfer::Transfer,
    support::{accept, carries},
};

/// The Service of the one backend that has no faults.
pub const STEADY: ([u8; 4], u16) = ([10, 0, 2, 9], 7000);
/// Enough that moving them takes a while, so that a kill can come in the middle.
const IDLE: usize = 60;

pub struct Held {
    idle: Vec<(TcpStream, TcpStream)>,
    transfers: [Transfer; 2],
}

impl Held {
    pub const COUNT: usize = IDLE + 2;

    pub fn open(client: &Host, listener: &TcpListener) -> Self {
        let open = || {
            let mut client = client.connect(STEADY).unwrap();
            client.write_all(b"\0").unwrap();
            let mut server = accept(listener);
            server.read_exact(&mut [0]).unwrap();
            for stream in [&client, &server] {
                stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
                stream.set_write_timeout(Some(Duration::from_secs(60))).unwrap();
            }
            carries(&server, &client, "\0");
            (client, server)
        };
        let (up, down) = (open(), open());
        let transfers = [Transfer::flowing(&up.0, &up.1), Transfer::flowing(&down.1, &down.0)];
        Self { idle: (0..IDLE).map(|_| open()).collect(), transfers }
    }

    /// How many are whole. Each of the others must have been reset: none may hang, or be wrong, or seem to end.
    pub fn survivors(self) -> usize {
        let is_whole = |result: std::io::Result<()>| {
            assert!(
                result.as_ref().err().is_none_or(|e| e.kind() != std::io::ErrorKind::WouldBlock)
            );
            result.is_ok()
        };
        let idle = self.idle.into_iter().map(|(mut client, mut server)| {
            let mut byte = [0];
            client.write_all(b"!")?;
            assert_eq!((server.read(&mut byte)?, &byte), (1, b"!"));
            Ok(())
        });
        idle.chain(self.transfers.map(Transfer::end)).map(is_whole).filter(|whole| *whole).count()
    }
}
