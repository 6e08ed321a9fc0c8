//! One request and its response, on one connection to a server.
//!
//! Both move at once, so interim responses and responses that come early need nothing special. An
//! exchange is polled in two stages: [`Exchange::poll_head`] until it is known how the server answered,
//! and [`Exchange::poll_end`] until both messages are through. A request can be retried only if the
//! first stage ends with no answer.

use std::{
    io,
    task::{Context, Poll, ready},
};

use super::{
    body::{Stop, Transfer},
    framing::Framing,
    head,
    head::Head,
};
use crate::net::{relay::HalfDuplex, socket::Socket};

/// How the server answered.
pub(crate) enum Answer {
    /// The response's head has come. One that cannot be parsed has no status.
    Head { status: Option<u16> },
    /// The exchange cannot be followed any further, and no head has come yet.
    Unframed,
    /// The server's connection ended before any response: in order, or with this error.
    None(Option<io::Error>),
}

/// What the two connections are good for, once an exchange is over.
#[derive(Clone, Copy)]
pub(crate) enum End {
    /// Both can take another request.
    Reusable,
    /// The server's can take another request, and the client has been told to close.
    CloseAfterResponse,
    /// What follows depends on this server and this client, so the TCP relay takes over.
    Pinned,
}

pub(crate) struct Exchange {
    pub(crate) server: Socket,
    pub(crate) response: Transfer,
    head: head::Request,
    sending: Sending,
    receiving: Receiving,
    /// Whether some of the final response's body came together with its head.
    head_came_with_body: bool,
    /// Whether the server ended its stream in the middle of the final response.
    pub(crate) is_cut_short: bool,
    /// Whether the server has sent a `100 Continue`.
    pub(crate) has_continued: bool,
    /// Whether to keep that from the client. Some send their body again for each one.
    pub(crate) drops_continue: bool,
}

/// The client's side of an exchange, which outlasts it.
pub(crate) struct Client<'a> {
    pub(crate) socket: &'a Socket,
    /// What has been read from the client. The request is at its front.
    pub(crate) request: &'a mut Transfer,
}

enum Sending {
    Request,
    Sent,
    /// The client has ended its stream, and the server has been told.
    Ended,
    /// The rest of the client's stream is the TCP relay's to carry.
    Unframed,
    /// A server that answers early and closes fails the write. Its response is still there to read.
    Failed(io::Error),
}

#[derive(Clone, Copy)]
enum Receiving {
    Nothing,
    /// A head, of which this many bytes have been seen to be partial.
    Head(usize),
    Interim,
    /// The final response. It either ends the connection, or has been changed to say so, or neither.
    Final {
        closes: bool,
        is_made_last: bool,
    },
    /// All of the final response has been passed on.
    Ended(End),
    /// Something whose end cannot be known.
    Unframed,
}

impl Exchange {
    /// Starts to send the request from its beginning.
    pub(crate) fn new(server: Socket, head: head::Request, request: &mut Transfer) -> Self {
        request.begin(head.framing);
        Self {
            server,
            response: Transfer::new(Vec::new()),
            head,
            sending: Sending::Request,
            receiving: Receiving::Nothing,
            head_came_with_body: false,
            is_cut_short: false,
            has_continued: false,
            drops_continue: false,
        }
    }

    /// Whether the client has ended its stream after the request.
    pub(crate) fn client_has_ended(&self) -> bool {
        matches!(self.sending, Sending::Ended)
    }

    /// Whether the server has sent more of the final response than its head.
    pub(crate) fn has_body_begun(&self) -> bool {
        self.head_came_with_body || self.response.has_read()
    }

    pub(crate) fn has_response_ended(&self) -> bool {
        matches!(self.receiving, Receiving::Ended(_))
    }

    /// Whether the server's connection could take another request, with nothing more read or written.
    pub(crate) fn is_spent(&self) -> bool {
        matches!(
            (&self.sending, self.receiving),
            (Sending::Sent, Receiving::Final { closes: false, .. })
        ) && self.response.is_complete()
            && !self.response.has_more()
    }

    /// Stops following the exchange, wherever it has got to, if that lets it move to the next agent. It then ends
    /// as [`End::Pinned`].
    pub(crate) fn pin(&mut self, client: &Client<'_>) {
        // On a port with routes, the relay will take nothing more from the client.
        let has_all_been_sent = matches!(self.sending, Sending::Sent) && !client.request.has_more();
        if self.server.can_pause() && (has_all_been_sent || !self.head.is_routed) {
            self.receiving = Receiving::Unframed;
        }
    }

    /// Sends the request, and passes interim responses on. An error must reset both connections.
    ///
    /// While `is_draining`, the response's head is changed to ask the client to close.
    pub(crate) fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut Client<'_>,
        is_draining: bool,
    ) -> Poll<io::Result<Answer>> {
        self.send(cx, client)?;
        if matches!(self.sending, Sending::Unframed) {
            self.receiving = Receiving::Unframed;
        }
        loop {
            self.receiving = match self.receiving {
                Receiving::Nothing => match ready!(self.poll_read(cx)) {
                    Ok(0) => return Poll::Ready(Ok(self.unanswered(None))),
                    Ok(_) => Receiving::Head(0),
                    Err(error) => return Poll::Ready(Ok(self.unanswered(Some(error)))),
                },
                Receiving::Head(seen) if head::may_be_whole(&self.response.bytes, seen) => {
                    // A client that has pipelined more would have to send that again.
                    let may_close = is_draining && !client.request.has_more();
                    let (status, next) = self.read_head(may_close);
                    if matches!(next, Receiving::Final { .. } | Receiving::Unframed) {
                        self.receiving = next;
                        return Poll::Ready(Ok(Answer::Head { status }));
                    }
                    next
                }
                Receiving::Head(_) => {
                    self.receiving = Receiving::Head(self.response.bytes.len());
                    match ready!(self.poll_read(cx)) {
                        Ok(0) => Receiving::Unframed,
                        Ok(_) => self.receiving,
                        Err(error) => {
                            self.flush_after_reset(client);
                            return Poll::Ready(Err(error));
                        }
                    }
                }
                Receiving::Interim => match ready!(self.poll_message(cx, client))? {
                    true => Receiving::Head(0),
                    false => Receiving::Unframed,
                },
                Receiving::Final { .. } | Receiving::Ended(_) | Receiving::Unframed => {
                    return Poll::Ready(Ok(Answer::Unframed));
                }
            };
        }
    }

    /// Moves the rest of both messages. An error must reset both connections.
    pub(crate) fn poll_end(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut Client<'_>,
    ) -> Poll<io::Result<End>> {
        self.send(cx, client)?;
        let end = match (&self.sending, self.receiving) {
            (Sending::Unframed, _) => End::Pinned,
            (_, Receiving::Final { closes, is_made_last }) => {
                let is_complete = ready!(self.poll_message(cx, client))?;
                self.is_cut_short = !is_complete && !self.response.is_framing_lost();
                let has_excess = !self.response.bytes.is_empty();
                let end = if !is_complete || closes || has_excess {
                    End::Pinned
                } else if is_made_last {
                    End::CloseAfterResponse
                } else {
                    End::Reusable
                };
                self.receiving =
                    if is_complete { Receiving::Ended(end) } else { Receiving::Unframed };
                end
            }
            (_, Receiving::Ended(end)) => end,
            _ => End::Pinned,
        };
        // The response came early. On a port with routes the next request has to be found, so the upload is followed.
        if self.head.is_routed && matches!(self.sending, Sending::Request) {
            if !matches!(end, End::Pinned) {
                ready!(self.server.poll_readable(cx));
            }
            return Poll::Ready(Ok(End::Pinned));
        }
        let sending = std::mem::replace(&mut self.sending, Sending::Ended);
        Poll::Ready(match sending {
            Sending::Sent => Ok(end),
            Sending::Request | Sending::Ended | Sending::Unframed => Ok(End::Pinned),
            Sending::Failed(error) => {
                if matches!(end, End::Pinned) {
                    self.flush_after_reset(client);
                }
                Err(error)
            }
        })
    }

    /// After [`End::Pinned`]: sends the rest of the request and no more, while `down` relays the server's bytes.
    pub(crate) fn poll_upload(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut Client<'_>,
        down: &mut HalfDuplex,
    ) -> Poll<io::Result<()>> {
        if matches!(self.sending, Sending::Request) {
            self.send(cx, client)?;
        }
        if !matches!(self.sending, Sending::Request) {
            return Poll::Ready(Ok(()));
        }
        // A server that has closed only its own direction may go on reading.
        let _ = down.poll(cx, &self.server, client.socket, |_| {})?;
        Poll::Pending
    }

    fn send(&mut self, cx: &mut Context<'_>, client: &mut Client<'_>) -> io::Result<()> {
        let Client { socket, request } = client;
        if matches!(self.sending, Sending::Request)
            && let Poll::Ready(stop) = request.poll(cx, socket, &self.server)
        {
            self.sending = match stop {
                Stop::Complete => Sending::Sent,
                Stop::Incomplete => Sending::Unframed,
                Stop::ReadFailed(error) => return Err(error),
                Stop::WriteFailed(error) => Sending::Failed(error),
            };
        }
        // The server must learn of a client that has stopped waiting.
        if matches!(self.sending, Sending::Sent) && !request.has_more() {
            let read = request.poll_read(cx, socket)?;
            if read == Poll::Ready(0) {
                self.server.shutdown_write();
                self.sending = Sending::Ended;
            }
        }
        // While the client is not being read, its reset has to be watched for.
        match self.sending {
            Sending::Sent if !request.has_more() => Ok(()),
            Sending::Sent | Sending::Ended => socket.tcp.poll_reset(cx),
            _ => Ok(()),
        }
    }

    /// Passes on the response that has begun, and says whether its end was found.
    fn poll_message(
        &mut self,
        cx: &mut Context<'_>,
        client: &Client<'_>,
    ) -> Poll<io::Result<bool>> {
        Poll::Ready(match ready!(self.response.poll(cx, &self.server, client.socket)) {
            Stop::Complete => {
                self.response.end();
                Ok(true)
            }
            Stop::Incomplete => Ok(false),
            Stop::ReadFailed(error) | Stop::WriteFailed(error) => Err(error),
        })
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.response.poll_read(cx, &self.server)
    }

    /// A failed write has consumed the connection's error, so the read after it sees a plain end.
    fn unanswered(&mut self, read_error: Option<io::Error>) -> Answer {
        let sending = std::mem::replace(&mut self.sending, Sending::Ended);
        match sending {
            Sending::Failed(write_error) => Answer::None(Some(write_error)),
            _ => Answer::None(read_error),
        }
    }

    fn flush_after_reset(&mut self, client: &Client<'_>) {
        self.response.take_unsent().flush_after_reset(&self.server, client.socket);
    }

    /// Parses the head at the front of the response, and returns its status and the next state.
    fn read_head(&mut self, may_close: bool) -> (Option<u16>, Receiving) {
        let (status, head) = head::response_to(&self.response.bytes, &self.head);
        let next = match head {
            Head::Partial => Receiving::Head(self.response.bytes.len()),
            Head::Unusual | Head::Ambiguous | Head::TooLong => Receiving::Unframed,
            Head::Plain(interim) if status == Some(100) && self.drops_continue => {
                self.response.discard(interim.head_bytes);
                Receiving::Head(0)
            }
            Head::Plain(interim) if status < Some(200) => {
                self.has_continued |= status == Some(100);
                self.response.begin(Framing::sized(interim.head_bytes as u64));
                Receiving::Interim
            }
            Head::Plain(mut response) => {
                self.head_came_with_body = self.response.bytes.len() > response.head_bytes;
                let closes = response.closes || self.head.closes;
                let is_made_last = may_close && !closes;
                if is_made_last {
                    let closing = head::closing(&self.response.bytes[..response.head_bytes]);
                    response.framing.resize_head(response.head_bytes, closing.len());
                    self.response.bytes.splice(..response.head_bytes, closing);
                }
                self.response.begin(response.framing);
                Receiving::Final { closes, is_made_last }
            }
        };
        (status, next)
    }
}
