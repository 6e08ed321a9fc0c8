//! A stream of bytes that shows any loss, repetition or reordering.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpStream},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use crate::support::eventually;

/// The stream repeats this. Its length is a prime, so that no buffer's size is a multiple of it.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 1_000_003];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
});
const MAX_BYTES: u64 = 8 << 30;

/// One direction of a connection, with a thread at each end.
pub struct Transfer {
    state: Arc<State>,
    threads: [JoinHandle<io::Result<()>>; 2],
}

#[derive(Default)]
struct State {
    sent: AtomicU64,
    received: AtomicU64,
    is_stalled: AtomicBool,
    is_over: AtomicBool,
}

impl Transfer {
    /// The reader is the slower, so every buffer on the way is full.
    pub fn flowing(from: &TcpStream, to: &TcpStream) -> Self {
        Self::start(from, to, State::default())
    }

    /// Nothing is read until it is finished. This returns once the writer is held up.
    pub fn stalled(from: &TcpStream, to: &TcpStream) -> Self {
        let transfer = Self::start(from, to, State { is_stalled: true.into(), ..State::default() });
        eventually("the writer is held up", || {
            let before = transfer.state.sent.load(Relaxed);
            thread::sleep(Duration::from_millis(200));
            before > 0 && before == transfer.state.sent.load(Relaxed)
        });
        transfer
    }

    /// Ends the stream, and checks that all of it has arrived.
    #[track_caller]
    pub fn finish(self) {
        self.end().unwrap();
    }

    /// Like [`Self::finish`], but a reset is only an error. Wrong bytes, or a cut that looks like the end, panic.
    pub fn end(self) -> io::Result<()> {
        self.state.is_over.store(true, Relaxed);
        let [written, read] = self.threads.map(|thread| thread.join().unwrap());
        written.and(read)?;
        let [sent, received] = [&self.state.sent, &self.state.received].map(|n| n.load(Relaxed));
        assert!(sent > 0 && sent == received, "{received} of {sent} bytes");
        Ok(())
    }

    fn start(from: &TcpStream, to: &TcpStream, state: State) -> Self {
        let (from, to, state) =
            (from.try_clone().unwrap(), to.try_clone().unwrap(), Arc::new(state));
        let (writer, reader) = (state.clone(), state.clone());
        let threads =
            [thread::spawn(move || writer.write(&from)), thread::spawn(move || reader.read(&to))];
        Self { state, threads }
    }
}

impl State {
    fn write(&self, mut to: &TcpStream) -> io::Result<()> {
        loop {
            let count = to.write(next(&self.sent))?;
            if self.sent.fetch_add(count as u64, Relaxed) > MAX_BYTES || self.is_over.load(Relaxed)
            {
                return to.shutdown(Shutdown::Write);
            }
        }
    }

    fn read(&self, mut from: &TcpStream) -> io::Result<()> {
        let mut buffer = vec![0; 1 << 16];
        loop {
            if !self.is_over.load(Relaxed) {
                thread::sleep(Duration::from_millis(10));
                if self.is_stalled.load(Relaxed) {
                    continue;
                }
            }
            let wanted = next(&self.received);
            let count = from.read(&mut buffer[..wanted.len()])?;
            assert!(buffer[..count] == wanted[..count], "wrong bytes after {:?}", self.received);
            self.received.fetch_add(count as u64, Relaxed);
            if count == 0 {
                return Ok(());
            }
        }
    }
}

fn next(position: &AtomicU64) -> &'static [u8] {
    let rest = &PATTERN[(position.load(Relaxed) % PATTERN.len() as u64) as usize..];
    &rest[..rest.len().min(1 << 16)]
}
