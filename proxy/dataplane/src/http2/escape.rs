//! Takes a request past h2 when its target or one of its values is not what the `http` crate can hold.
//!
//! gRPC clients send an `:authority` such as `a:1,b:2`, curl leaves `<` in a query, and servers accept
//! both. On the way in, each such field is moved into a [`CARRIER`] field, and a pseudo-header gets a
//! stand-in. On the way out it is put back, so the server sees what the client sent.

use std::{borrow::Cow, io};

use http::{
    HeaderMap, HeaderName, HeaderValue,
    uri::{Authority, PathAndQuery},
};

use super::{
    frames::{CONTINUATION, END_HEADERS, HEADERS, Head, MAX_PAYLOAD_BYTES},
    hpack::{Decoder, Field, Name},
    settings::MAX_HEADER_BYTES,
};

/// The field whose value is another field, as HPACK in hexadecimal. It never leaves the agent.
const CARRIER: &str = "rhumb-escaped";
/// The same, in the form that is looked up with no parsing.
static CARRIER_NAME: HeaderName = HeaderName::from_static(CARRIER);
/// Beyond h2's own limit, so that a block which is only somewhat too large gets its 431.
const MAX_BLOCK_BYTES: usize = 2 * MAX_HEADER_BYTES as usize;
/// Sets the size of HPACK's table to zero. A receiver that has lowered its limit insists on some such update.
const EMPTY_TABLE: u8 = 0x20;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
/// The length of the stream dependency and weight that [`PRIORITY`] announces.
const PRIORITY_BYTES: usize = 5;

/// Changes the fields of a header block, and says whether it did.
type Edit = fn(&mut Vec<Field>) -> bool;

/// Reads every header block of one direction of a connection.
pub(crate) struct HeaderRewriter {
    edit: Edit,
    decoder: Decoder,
    /// The frames so far of a block that is not complete.
    frames: Vec<(Head, Vec<u8>)>,
    frame_bytes: usize,
    mode: Mode,
}

#[derive(PartialEq)]
enum Mode {
    /// No block has been changed, so the receiver's table follows the sender's, and blocks pass as they are.
    Passing,
    /// The receiver's table is out of step, so every block is written out without it.
    Rewriting,
    /// A block made no sense. All passes as it is, and the receiver will say what is wrong.
    GivenUp,
}

impl HeaderRewriter {
    /// For what a client sends to h2.
    pub(crate) fn escaping() -> Self {
        Self::new(escape)
    }

    /// For what h2 sends to a server.
    pub(crate) fn restoring() -> Self {
        Self::new(restore)
    }

    fn new(edit: Edit) -> Self {
        Self {
            edit,
            decoder: Decoder::default(),
            frames: Vec::new(),
            frame_bytes: 0,
            mode: Mode::Passing,
        }
    }

    /// Takes a HEADERS or CONTINUATION frame.
    pub(crate) fn push(
        &mut self,
        head: Head,
        payload: &[u8],
        out: &mut impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let is_in_order = match self.frames.first() {
            None => head.kind == HEADERS,
            Some((first, _)) => head.kind == CONTINUATION && head.stream == first.stream,
        };
        self.frames.push((head, payload.to_vec()));
        // Counting each frame itself bounds a flood of empty ones.
        self.frame_bytes += payload.len() + size_of::<(Head, Vec<u8>)>();
        if !is_in_order || self.frame_bytes > MAX_BLOCK_BYTES || self.mode == Mode::GivenUp {
            return self.interrupt(out);
        }
        if head.flags & END_HEADERS == 0 {
            return Ok(());
        }
        let Some(mut fields) = self.decode() else { return self.interrupt(out) };
        if (self.edit)(&mut fields) {
            self.mode = Mode::Rewriting;
        }
        if self.mode == Mode::Rewriting {
            write_block(self.frames[0].0, &fields, out);
            self.frames.clear();
        }
        self.release(out);
        Ok(())
    }

    /// The size of the block that is not complete.
    pub(crate) fn held_bytes(&self) -> usize {
        self.frame_bytes
    }

    /// Must be called before any other frame is passed on, since none may come inside a block.
    pub(crate) fn interrupt(&mut self, out: &mut impl FnMut(&[u8])) -> io::Result<()> {
        if self.frames.is_empty() {
            return Ok(());
        }
        if self.mode == Mode::Rewriting {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "a header block is malformed or too large",
            ));
        }
        self.mode = Mode::GivenUp;
        self.release(out);
        Ok(())
    }

    fn release(&mut self, out: &mut impl FnMut(&[u8])) {
        self.frames.drain(..).for_each(|(head, payload)| head.write(&payload, out));
        self.frame_bytes = 0;
    }

    fn decode(&mut self) -> Option<Vec<Field>> {
        let ((head, first), rest) = self.frames.split_first()?;
        let mut first = &first[..];
        if head.flags & PADDED != 0 {
            let padding = usize::from(*first.split_off_first()?);
            first = &first[..first.len().checked_sub(padding)?];
        }
        if head.flags & PRIORITY != 0 {
            first = first.get(PRIORITY_BYTES..)?;
        }
        let mut block = Cow::Borrowed(first);
        rest.iter().for_each(|(_, payload)| block.to_mut().extend(payload));
        self.decoder.decode(&block, MAX_BLOCK_BYTES)
    }
}

fn write_block(first: Head, fields: &[Field], out: &mut impl FnMut(&[u8])) {
    let mut block = vec![EMPTY_TABLE];
    fields.iter().for_each(|field| field.encode(&mut block));
    let mut head = Head { flags: first.flags & !(PADDED | PRIORITY | END_HEADERS), ..first };
    let mut rest = &block[..];
    while let Some((part, next @ [_, ..])) = rest.split_at_checked(MAX_PAYLOAD_BYTES) {
        head.write(part, out);
        (head.kind, head.flags, rest) = (CONTINUATION, 0, next);
    }
    Head { flags: head.flags | END_HEADERS, ..head }.write(rest, out);
}

fn escape(fields: &mut Vec<Field>) -> bool {
    let has = |name: &[u8]| fields.iter().any(|field| field.name() == Some(name));
    let has_authority = has(b":authority");
    // Trailers follow their request, which may be on a connection that restores nothing.
    if !has(b":method") {
        return false;
    }
    let mut carriers = Vec::new();
    let mut has_changed = false;
    for field in fields.iter_mut().filter(|field| is_odd(field, has_authority)) {
        has_changed = true;
        let carrier = Field {
            name: Name::Literal(CARRIER.as_bytes().into()),
            value: Some(pack(field).as_bytes().into()),
        };
        let stand_in: &[u8] = match field.name() {
            Some(b":authority") => b"escaped",
            Some(b":path") => b"/",
            Some(b":scheme") => b"http",
            _ => {
                *field = carrier;
                continue;
            }
        };
        field.value = Some(stand_in.into());
        carriers.push(carrier);
    }
    fields.extend(carriers);
    has_changed
}

/// Whether h2 would refuse or change a field that HTTP/2 itself allows.
fn is_odd(field: &Field, has_authority: bool) -> bool {
    let Some(value) = field.value() else { return false };
    let is_odd = match field.name() {
        Some(b":authority") => Authority::try_from(value).is_err(),
        Some(b":path") => {
            let is_kept = |path: PathAndQuery| path.as_str().as_bytes() == value;
            !value.is_empty() && !PathAndQuery::try_from(value).is_ok_and(is_kept)
        }
        // h2 drops the scheme of a request with no authority, and takes it to be `http`.
        Some(b":scheme") => !has_authority && value != b"http",
        Some([b':', ..]) => false,
        Some(name) if name == CARRIER.as_bytes() => true,
        _ => value.iter().any(|byte| byte.is_ascii_control() && *byte != b'\t'),
    };
    // These could end a line where a server converts the request to HTTP/1.
    is_odd && !value.iter().any(|byte| matches!(byte, 0 | b'\r' | b'\n'))
}

fn restore(fields: &mut Vec<Field>) -> bool {
    let is_carrier = |field: &Field| field.name() == Some(CARRIER.as_bytes());
    let is_request = fields.iter().any(|field| field.name() == Some(b":method"));
    if !is_request || !fields.iter().any(is_carrier) {
        return false;
    }
    let carried = |carrier: Field| unpack(&carrier.value?);
    let carriers: Vec<_> = fields.extract_if(.., |field| is_carrier(field)).collect();
    for original in carriers.into_iter().filter_map(carried).flatten() {
        let is_pseudo = original.name().is_some_and(|name| name.starts_with(b":"));
        match fields.iter_mut().find(|field| is_pseudo && field.name() == original.name()) {
            Some(stand_in) => *stand_in = original,
            None => fields.push(original),
        }
    }
    true
}

/// Whether a request has escaped fields, and so needs a connection that restores them.
pub(crate) fn has_carriers(fields: &HeaderMap) -> bool {
    fields.contains_key(&CARRIER_NAME)
}

/// The pseudo-headers that a request's carriers hold. None if one holds a regular header.
pub(crate) fn pseudo_headers(fields: &HeaderMap) -> Option<Vec<Field>> {
    let carried =
        fields.get_all(&CARRIER_NAME).iter().filter_map(|value| unpack(value.as_bytes())).flatten();
    carried
        .map(|field| field.name().is_some_and(|name| name.starts_with(b":")).then_some(field))
        .collect()
}

/// Makes a request's carriers hold this value of a pseudo-header, or none, in place of what they held.
pub(crate) fn carry(fields: &mut HeaderMap, name: &str, value: Option<&[u8]>) {
    let mut carried = pseudo_headers(fields).unwrap_or_default();
    carried.retain(|field| field.name() != Some(name.as_bytes()));
    carried.extend(value.map(|value| Field {
        name: Name::Literal(name.as_bytes().into()),
        value: Some(value.into()),
    }));
    fields.remove(&CARRIER_NAME);
    for value in carried.iter().flat_map(|field| HeaderValue::try_from(pack(field))) {
        // A peer's limit on headers is reached long before the map is full.
        let _ = fields.try_append(&CARRIER_NAME, value);
    }
}

fn pack(field: &Field) -> String {
    let mut encoded = Vec::new();
    field.encode(&mut encoded);
    hex::encode(encoded)
}

fn unpack(carrier: &[u8]) -> Option<Vec<Field>> {
    Decoder::default().decode(&hex::decode(carrier).ok()?, usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::{
        super::frames::{Piece, Splitter},
        *,
    };

    /// What a rewriter makes of a byte stream, up to its first error.
    fn rewrite(mut rewriter: HeaderRewriter, input: &[u8]) -> Vec<u8> {
        let mut output = Vec::new();
        let out = &mut |bytes: &[u8]| output.extend(bytes);
        let _ = Splitter::new(&[HEADERS, CONTINUATION], 0).feed(input, |piece| match piece {
            Piece::Frame(head, payload) => rewriter.push(head, payload, out),
            Piece::Bytes(_) => rewriter.interrupt(out),
        });
        output
    }

    #[test]
    fn any_target_is_restored_as_it_was_sent_and_no_damage_to_it_causes_a_panic() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..5000 {
            let mut text = || (0..8).map(|_| *rng.choice(b"a/:,%<#?\x01\xff").unwrap()).collect();
            let sent: Vec<(Vec<u8>, Vec<u8>)> = [":method", ":authority", ":path", CARRIER]
                .map(|name| (name.into(), text()))
                .into();
            let fields = sent.iter().map(|(name, value)| (&name[..], &value[..]));
            let mut wire = Vec::new();
            let head = Head { kind: HEADERS, flags: END_HEADERS, stream: 1 };
            head.write(&loona_hpack::Encoder::new().encode(fields), &mut |bytes| {
                wire.extend(bytes)
            });

            let both = |wire: &[u8]| {
                rewrite(HeaderRewriter::restoring(), &rewrite(HeaderRewriter::escaping(), wire))
            };
            assert_eq!(loona_hpack::Decoder::new().decode(&both(&wire)[9..]).unwrap(), sent);

            let mut damaged = wire.repeat(3);
            let place = rng.usize(..damaged.len());
            damaged[place] = rng.u8(..);
            both(&damaged);
        }
    }
}
