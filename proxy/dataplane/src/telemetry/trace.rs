//! A span for each request that is part of a sampled trace, by W3C Trace Context.
//!
//! The workers put finished spans in a bounded queue. The agent's exporter sends them on.

use std::time::SystemTime;

use prometheus_client::metrics::counter::Counter;
use rhumb_traffic::RequestEvent;
use tokio::sync::mpsc;

/// How many spans may wait for the exporter. Later ones are dropped, and counted.
const QUEUE_LENGTH: usize = 4096;

/// The length of a `traceparent` of version 00, and where its parts are.
const TRACEPARENT_BYTES: usize = 55;
const TRACE_ID: std::ops::Range<usize> = 3..35;
const PARENT_ID: std::ops::Range<usize> = 36..52;
const FLAGS: std::ops::Range<usize> = 53..55;
const SAMPLED: u8 = 1;

/// The workers' end of the queue.
#[derive(Clone)]
pub struct Tracer {
    queue: mpsc::Sender<Span>,
    /// How many spans never reached the collector.
    pub dropped: Counter,
}

/// A request's way through the agent.
pub struct Span {
    /// Its place in its trace.
    pub context: SpanContext,
    /// When the request's head came.
    pub start: SystemTime,
    /// When its response ended.
    pub end: SystemTime,
    /// The request, with no header and no query.
    pub request: RequestEvent,
}

/// A span's ids.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct SpanContext {
    pub trace_id: [u8; 16],
    pub parent_id: [u8; 8],
    pub span_id: [u8; 8],
}

impl Tracer {
    /// A tracer, and the exporter's end of its queue.
    pub fn new() -> (Self, mpsc::Receiver<Span>) {
        let (queue, spans) = mpsc::channel(QUEUE_LENGTH);
        (Self { queue, dropped: Counter::default() }, spans)
    }

    pub(crate) fn send(&self, span: Span) {
        if self.queue.try_send(span).is_err() {
            self.dropped.inc();
        }
    }
}

impl SpanContext {
    /// A new span under a valid and sampled `traceparent`, which is changed to name it. Any other is left alone.
    pub(crate) fn continue_in(traceparent: &mut [u8]) -> Option<Self> {
        let (known, rest) = traceparent.split_at_mut_checked(TRACEPARENT_BYTES)?;
        let is_well_formed = known.iter().enumerate().all(|(index, byte)| match index {
            2 | 35 | 52 => *byte == b'-',
            _ => matches!(byte, b'0'..=b'9' | b'a'..=b'f'),
        });
        // A later version may have more fields.
        let has_valid_end = match &known[..2] {
            b"00" => rest.is_empty(),
            b"ff" => false,
            _ => rest.first().is_none_or(|next| *next == b'-'),
        };
        let [flags] = decode(&known[FLAGS])?;
        let (trace_id, parent_id) = (decode(&known[TRACE_ID])?, decode(&known[PARENT_ID])?);
        let has_ids = trace_id != [0; 16] && parent_id != [0; 8];
        if !(is_well_formed && has_valid_end && has_ids) || flags & SAMPLED == 0 {
            return None;
        }
        let span_id = fastrand::u64(1..).to_be_bytes();
        hex::encode_to_slice(span_id, &mut known[PARENT_ID]).ok()?;
        Some(Self { trace_id, parent_id, span_id })
    }
}

fn decode<const N: usize>(digits: &[u8]) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    hex::decode_to_slice(digits, &mut bytes).ok().map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACE: &str = "0123456789abcdef0123456789abcdef";

    #[test]
    fn only_a_valid_and_sampled_traceparent_gets_a_new_parent() {
        for (version, end) in [("00", "01"), ("00", "03"), ("01", "01-more")] {
            let mut value = format!("{version}-{TRACE}-00000000000000aa-{end}").into_bytes();
            let context = SpanContext::continue_in(&mut value).unwrap();
            assert_eq!((hex::encode(context.trace_id), context.parent_id[7]), (TRACE.into(), 0xaa));
            assert_eq!(
                value,
                format!("{version}-{TRACE}-{}-{end}", hex::encode(context.span_id)).as_bytes()
            );
        }
        for text in [
            format!("00-{TRACE}-00000000000000aa-00"),
            format!("00-{TRACE}-00000000000000aa-01-more"),
            format!("ff-{TRACE}-00000000000000aa-01"),
            format!("00-{TRACE}-00000000000000AA-01"),
            format!("00-{TRACE}-0000000000000000-01"),
            format!("00-{}-00000000000000aa-01", "0".repeat(32)),
            format!("00-{TRACE}"),
            "é".repeat(40),
        ] {
            let mut value = text.clone().into_bytes();
            assert_eq!((SpanContext::continue_in(&mut value), value), (None, text.into_bytes()));
        }
    }

    #[test]
    fn a_full_queue_drops_spans_and_counts_them() {
        let (tracer, spans) = Tracer::new();
        let context = SpanContext { trace_id: [1; 16], parent_id: [1; 8], span_id: [2; 8] };
        let (start, end) = (SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH);
        (0..QUEUE_LENGTH + 7)
            .for_each(|_| tracer.send(Span { context, start, end, request: Default::default() }));
        assert_eq!((spans.len(), tracer.dropped.get()), (QUEUE_LENGTH, 7));
    }
}
