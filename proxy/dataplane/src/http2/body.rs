//! Moves one direction of a stream. A request's is recorded for a while, so that it can be sent again.
//!
//! `outbound::http2` runs one [`BodyPipe`] for the request and one for the response.

use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h2::{RecvStream, SendStream};
use http::HeaderMap;

use crate::quota::BufferPermit;

/// The most that is kept of one request.
const MAX_REPLAY_BYTES: usize = 64 << 10;
/// What a frame is counted as on top of its data, so that tiny ones are bounded too.
const FRAME_OVERHEAD: usize = 64;
/// The most frames that wait for a stalled receiver. A window of tiny ones would cost far more
/// than its bytes, so the rest are merged.
const MAX_FRAMES: usize = 256;

pub(crate) struct BodyPipe {
    from: RecvStream,
    /// What has been passed on, and for which the sender has not been given room again.
    unreleased: usize,
    /// How many frames have been passed on since the receiver last had room.
    frames: usize,
    /// The data that came after too many frames, to be sent as one.
    merged: Vec<u8>,
    /// What has been read, and not yet handed on in a [`Chunk`].
    permit: BufferPermit,
    /// All that has been read, and its size, for as long as that is kept.
    replay_buffer: Option<(Vec<BodyFrame>, usize)>,
    has_ended: bool,
    frames_read: u64,
}

#[derive(Clone)]
enum BodyFrame {
    /// The data, and whether it ends the stream.
    Data(Bytes, bool),
    Trailers(Box<HeaderMap>),
}

/// Data that counts against its pod until h2 has written it, which may be after its pipe has ended.
pub(crate) struct Chunk {
    bytes: Bytes,
    _permit: BufferPermit,
}

/// Why a pipe has stopped before the end.
pub(crate) enum PipeError {
    /// The sender reset the stream, or its connection was lost.
    Sender(h2::Error),
    /// The receiver reset the stream, or its connection was lost.
    Receiver,
    /// The pod has too much waiting in the agent.
    Full,
}

impl BodyPipe {
    pub(crate) fn new(from: RecvStream, permit: BufferPermit, records: bool) -> Self {
        Self {
            has_ended: from.is_end_stream(),
            from,
            unreleased: 0,
            frames_read: 0,
            frames: 0,
            merged: Vec::new(),
            permit,
            replay_buffer: records.then(Default::default),
        }
    }

    /// How many frames have been read from the sender.
    pub(crate) fn frames_read(&self) -> u64 {
        self.frames_read
    }

    /// Whether the head is all that there is.
    pub(crate) fn is_empty(&self) -> bool {
        self.has_ended
            && self.replay_buffer.as_ref().is_none_or(|(recorded, _)| recorded.is_empty())
    }

    pub(crate) fn can_replay(&self) -> bool {
        self.replay_buffer.is_some()
    }

    pub(crate) fn stop_recording(&mut self) {
        self.replay_buffer = None;
    }

    /// Sends what has been read so far. If that fails, the reply will say why.
    pub(crate) fn replay(&mut self, to: &mut SendStream<Chunk>) {
        // The replay buffer has the merged data too.
        self.merged.clear();
        let mut recorded = self.replay_buffer.iter().flat_map(|(recorded, _)| recorded);
        let _ = recorded.try_for_each(|frame| frame.clone().send(to, self.permit.take()));
    }

    /// Ready once the end has been passed on. `on_trailers` is shown the trailers.
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        to: &mut SendStream<Chunk>,
        mut on_trailers: impl FnMut(&HeaderMap),
    ) -> Poll<Result<(), PipeError>> {
        while !self.has_ended {
            // Reading goes on while the receiver has no room, or trailers could wait for ever.
            // The sender's own window bounds it.
            let Poll::Ready(frame) = self.poll_frame(cx).map_err(PipeError::Sender)? else {
                self.release_capacity(cx, to);
                return to.poll_reset(cx).map(|_| Err(PipeError::Receiver));
            };
            let size = match &frame {
                BodyFrame::Data(bytes, _) => bytes.len(),
                BodyFrame::Trailers(fields) => {
                    on_trailers(fields);
                    0
                }
            };
            let is_merged = self.frames >= MAX_FRAMES && matches!(frame, BodyFrame::Data(_, false));
            let fits = self.permit.add(if is_merged { size } else { size + FRAME_OVERHEAD });
            if !fits {
                return Poll::Ready(Err(PipeError::Full));
            }
            self.unreleased += size;
            self.has_ended = !matches!(frame, BodyFrame::Data(_, false));
            self.record(&frame, size);
            self.frames += 1;
            self.frames_read += 1;
            match frame {
                BodyFrame::Data(bytes, _) if is_merged => self.merged.extend_from_slice(&bytes),
                frame => self
                    .send_merged(to)
                    .and_then(|()| frame.send(to, self.permit.take()))
                    .map_err(|_| PipeError::Receiver)?,
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Keeps a frame for a replay, or gives up on replays if the request has grown too large.
    fn record(&mut self, frame: &BodyFrame, size: usize) {
        let Some((recorded, total)) = &mut self.replay_buffer else { return };
        recorded.push(frame.clone());
        *total += size + FRAME_OVERHEAD;
        if *total > MAX_REPLAY_BYTES {
            self.replay_buffer = None;
        }
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<BodyFrame, h2::Error>> {
        Poll::Ready(Ok(match ready!(self.from.poll_data(cx)).transpose()? {
            Some(bytes) => BodyFrame::Data(bytes, self.from.is_end_stream()),
            None => match ready!(self.from.poll_trailers(cx))? {
                Some(fields) => BodyFrame::Trailers(fields.into()),
                None => BodyFrame::Data(Bytes::new(), true),
            },
        }))
    }

    fn send_merged(&mut self, to: &mut SendStream<Chunk>) -> Result<(), h2::Error> {
        match std::mem::take(&mut self.merged) {
            merged if merged.is_empty() => Ok(()),
            merged => BodyFrame::Data(merged.into(), false).send(to, self.permit.take()),
        }
    }

    /// Lets the sender go on, once the receiver has taken what it was given.
    fn release_capacity(&mut self, cx: &mut Context<'_>, to: &mut SendStream<Chunk>) {
        if self.frames == 0 {
            return;
        }
        to.reserve_capacity(1);
        while to.capacity() == 0 {
            if !matches!(to.poll_capacity(cx), Poll::Ready(Some(Ok(_)))) {
                return;
            }
        }
        to.reserve_capacity(0);
        self.frames = 0;
        // A failure shows as the receiver's reset.
        let _ = self.send_merged(to);
        let _ = self.from.flow_control().release_capacity(std::mem::take(&mut self.unreleased));
    }
}

impl BodyFrame {
    fn send(self, to: &mut SendStream<Chunk>, _permit: BufferPermit) -> Result<(), h2::Error> {
        match self {
            Self::Data(bytes, is_last) => to.send_data(Chunk { bytes, _permit }, is_last),
            Self::Trailers(fields) => to.send_trailers(*fields),
        }
    }
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}
