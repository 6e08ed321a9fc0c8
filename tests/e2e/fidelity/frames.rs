//! Exchanges of HTTP/2 frames. What an end saw is each stream's events, however they were framed.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpStream},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use loona_hpack::{Decoder, encoder::encode_integer};

use super::{
    Line, Transcript,
    script::{End, PATIENCE, Text},
};

const PREFACE: &[u8; 24] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_BYTES: usize = 16 << 10;

pub const DATA: u8 = 0;
const HEADERS: u8 = 1;
pub const PRIORITY: u8 = 2;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;

const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
pub const PADDED: u8 = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Lines of `name value`, and whether they end the stream. Only fields of one name have an order.
    Fields(String, bool),
    Data(Text),
    /// The end of the stream, in a DATA frame.
    Done,
    Reset(u32),
}

/// Streams are numbered from 0, in the order in which they open.
#[derive(Clone)]
pub enum Step {
    /// This end sends an event on a stream.
    Send(End, usize, Event),
    /// This end waits for a stream's next event. Data is gathered up to this many bytes.
    Take(End, usize, usize),
    /// This end sends a frame on a stream: its type, flags and payload.
    Frame(End, usize, u8, u8, Vec<u8>),
    /// The server sends GOAWAY with this code, and takes nothing after this stream.
    GoAway(usize, u32),
}

/// A connection's writer, shared with the thread that answers its SETTINGS and PING frames.
#[derive(Clone)]
pub struct Wire(Arc<Mutex<TcpStream>>);

pub type Heard = (Wire, u32, Event);

struct Peer {
    heard: mpsc::Receiver<Heard>,
    streams: Vec<(Wire, u32, Vec<Event>)>,
}

pub fn play(line: Line<'_>, script: &Vec<Step>) -> Transcript<(End, usize, Event)> {
    let [(to_client, client), (to_server, server)] =
        [(); 2].map(|()| mpsc::channel()).map(|(to, heard)| (to, Peer { heard, streams: vec![] }));
    let mut peers = [client, server];
    let wire = Wire::open(line.connect(), End::Client, to_client);
    let listener = line.listener.try_clone().unwrap();
    let accepting = thread::spawn(move || {
        let accept = || Some(Wire::open(listener.accept().ok()?.0, End::Server, to_server.clone()));
        std::iter::from_fn(accept).collect::<Vec<_>>()
    });
    let mut seen = Vec::new();
    for step in script {
        if let Step::Send(End::Client, n, _) = *step
            && n == peers[0].streams.len()
        {
            peers[0].streams.push((wire.clone(), 1 + 2 * n as u32, Vec::new()));
        }
        let stream = |end: End, n: usize| {
            let (wire, id, _) = &peers[end as usize].streams[n];
            (wire, *id)
        };
        match *step {
            Step::Send(end, n, ref event) => stream(end, n).0.send(stream(end, n).1, event),
            Step::Frame(end, n, kind, flags, ref payload) => {
                stream(end, n).0.frame(kind, flags, stream(end, n).1, payload);
            }
            Step::GoAway(n, code) => {
                let (wire, id) = stream(End::Server, n);
                wire.frame(GOAWAY, 0, 0, &[id.to_be_bytes(), code.to_be_bytes()].concat());
            }
            Step::Take(end, n, bytes) => {
                seen.push(peers[end as usize].take(n, bytes).map(|event| (end, n, event)));
            }
        }
        if matches!(seen.last(), Some(Err(_))) {
            break;
        }
    }
    socket2::SockRef::from(&line.listener).shutdown(Shutdown::Both).unwrap();
    accepting.join().unwrap().iter().chain([&wire]).for_each(Wire::close);
    seen
}

/// Answers each whole request on a connection with 200 and a short body, after calling `asked`.
pub fn answer(stream: TcpStream, asked: impl Fn()) {
    let (sender, heard) = mpsc::channel();
    Wire::open(stream, End::Server, sender);
    for (wire, id, event) in heard {
        if matches!(event, Event::Fields(_, true) | Event::Done) {
            asked();
            wire.send(id, &Event::Fields(":status 200".into(), false));
            wire.frame(DATA, END_STREAM, id, b"a short body");
        }
    }
}

impl Peer {
    fn take(&mut self, n: usize, bytes: usize) -> Result<Event, String> {
        let mut event = self.next(n)?;
        while let Event::Data(Text(data)) = &mut event
            && data.len() < bytes
        {
            match self.next(n)? {
                Event::Data(Text(more)) => data.extend(more),
                other => return Err(format!("{other:?} after {} bytes", data.len())),
            }
        }
        Ok(event)
    }

    fn next(&mut self, n: usize) -> Result<Event, String> {
        let deadline = Instant::now() + PATIENCE;
        while self.streams.get(n).is_none_or(|(_, _, events)| events.is_empty()) {
            let left = deadline.saturating_duration_since(Instant::now());
            let (wire, id, event) =
                self.heard.recv_timeout(left).map_err(|error| format!("stream {n}: {error}"))?;
            match self.streams.iter_mut().find(|s| Arc::ptr_eq(&s.0.0, &wire.0) && s.1 == id) {
                Some((_, _, events)) => events.push(event),
                None => self.streams.push((wire, id, vec![event])),
            }
        }
        Ok(self.streams[n].2.remove(0))
    }
}

impl Wire {
    /// Starts a connection, with windows so wide that they never close.
    pub fn open(mut stream: TcpStream, end: End, heard: mpsc::Sender<Heard>) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let wire = Self(Arc::new(Mutex::new(stream.try_clone().unwrap())));
        if end == End::Client {
            stream.write_all(PREFACE).unwrap();
        }
        wire.frame(SETTINGS, 0, 0, &[0, 4, 0x40, 0, 0, 0]);
        wire.frame(WINDOW_UPDATE, 0, 0, &[0x40, 0, 0, 0]);
        let reader = wire.clone();
        thread::spawn(move || {
            if end == End::Server {
                stream.read_exact(&mut [0; PREFACE.len()])?;
            }
            reader.read(stream, &heard)
        });
        wire
    }

    pub fn send(&self, id: u32, event: &Event) {
        match event {
            Event::Fields(lines, ends) => {
                let mut block = Vec::new();
                for (name, value) in lines.lines().map(|line| line.split_once(' ').unwrap()) {
                    block.push(0);
                    for text in [name, value] {
                        block.extend(encode_integer(text.len(), 7).into_iter().chain(text.bytes()));
                    }
                }
                // One write, since no other frame may come between these.
                let last = block.len().saturating_sub(1) / FRAME_BYTES;
                let frames = (0..=last).flat_map(|i| {
                    let (kind, flags) =
                        if i == 0 { (HEADERS, u8::from(*ends)) } else { (CONTINUATION, 0) };
                    let part = block.chunks(FRAME_BYTES).nth(i).unwrap_or_default();
                    encode(kind, flags | if i == last { END_HEADERS } else { 0 }, id, part)
                });
                self.write(&frames.collect::<Vec<_>>());
            }
            Event::Data(Text(data)) => {
                data.chunks(FRAME_BYTES).for_each(|part| self.frame(DATA, 0, id, part));
            }
            Event::Done => self.frame(DATA, END_STREAM, id, &[]),
            Event::Reset(code) => self.frame(RST_STREAM, 0, id, &code.to_be_bytes()),
        }
    }

    pub fn close(&self) {
        let _ = self.0.lock().unwrap().shutdown(Shutdown::Both);
    }

    fn frame(&self, kind: u8, flags: u8, id: u32, payload: &[u8]) {
        self.write(&encode(kind, flags, id, payload));
    }

    /// A failure shows in what the other end does not see.
    fn write(&self, bytes: &[u8]) {
        let _ = self.0.lock().unwrap().write_all(bytes);
    }

    fn read(&self, mut stream: TcpStream, heard: &mpsc::Sender<Heard>) -> io::Result<()> {
        let (mut decoder, mut block, mut ends) = (Decoder::new(), Vec::new(), false);
        loop {
            let mut header = [0; 9];
            stream.read_exact(&mut header)?;
            let [a, b, c, kind, flags, id @ ..] = header;
            let mut payload = vec![0; u32::from_be_bytes([0, a, b, c]) as usize];
            stream.read_exact(&mut payload)?;
            let tell = |event| drop(heard.send((self.clone(), u32::from_be_bytes(id), event)));
            if kind == DATA && flags & PADDED != 0 {
                payload = payload[1..payload.len() - usize::from(payload[0])].into();
            }
            match kind {
                DATA => {
                    (!payload.is_empty()).then(|| tell(Event::Data(Text(payload))));
                    (flags & END_STREAM != 0).then(|| tell(Event::Done));
                }
                HEADERS | CONTINUATION => {
                    ends = if kind == HEADERS { flags & END_STREAM != 0 } else { ends };
                    block.extend(payload);
                    if flags & END_HEADERS != 0 {
                        let mut fields = decoder.decode(&std::mem::take(&mut block)).unwrap();
                        fields.sort_by(|a, b| a.0.cmp(&b.0));
                        let lines = fields.iter().map(|(name, value)| {
                            format!("{} {}\n", name.escape_ascii(), value.escape_ascii())
                        });
                        tell(Event::Fields(lines.collect(), ends));
                    }
                }
                RST_STREAM => tell(Event::Reset(u32::from_be_bytes(payload.try_into().unwrap()))),
                SETTINGS if flags & ACK == 0 => self.frame(SETTINGS, ACK, 0, &[]),
                PING if flags & ACK == 0 => self.frame(PING, ACK, 0, &payload),
                _ => {}
            }
        }
    }
}

pub fn encode(kind: u8, flags: u8, id: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &id.to_be_bytes(), payload]
        .concat()
}
