//! Follows one direction's header compression (RFC 7541), far enough to write its fields out again.
//!
//! h2 does the real decoding, and shows nobody a field that it refuses. [`super::escape`] needs to see
//! those first. The HPACK crates either rebuild their Huffman table for each string or panic on a cut
//! block. An entry of the static table means the same on every connection, so it is kept as its index.

use std::{collections::VecDeque, rc::Rc};

use httlib_huffman::DecoderSpeed;

const STATIC_ENTRIES: usize = 61;
/// The size of the dynamic table. The agent never offers a larger one.
const TABLE_BYTES: usize = 4096;
/// What an entry is counted as on top of its name and value.
const ENTRY_OVERHEAD: usize = 32;
/// The first entries of the static table, which are a request's pseudo-headers.
const PSEUDO_HEADERS: [(&str, &str); 7] = [
    (":authority", ""),
    (":method", "GET"),
    (":method", "POST"),
    (":path", "/"),
    (":path", "/index.html"),
    (":scheme", "http"),
    (":scheme", "https"),
];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Name {
    /// That of this entry of the static table.
    Static(usize),
    Literal(Rc<[u8]>),
}

/// A header field, in a form that needs no dynamic table.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Field {
    pub(crate) name: Name,
    /// None if it is that of the static entry.
    pub(crate) value: Option<Rc<[u8]>>,
}

/// The dynamic table, newest entry first.
///
/// It may keep an entry that the sender has evicted, since it ignores size updates and does not know
/// the lengths of static names. That changes the index of no other entry.
#[derive(Default)]
pub(crate) struct Decoder {
    table: VecDeque<Field>,
    bytes: usize,
}

impl Field {
    /// Its name, unless that is a regular one of the static table.
    pub(crate) fn name(&self) -> Option<&[u8]> {
        match &self.name {
            Name::Static(index) => PSEUDO_HEADERS.get(index - 1).map(|(name, _)| name.as_bytes()),
            Name::Literal(name) => Some(name),
        }
    }

    /// Its value, unless the whole field is a regular one of the static table.
    pub(crate) fn value(&self) -> Option<&[u8]> {
        match (&self.name, &self.value) {
            (Name::Static(index), None) => {
                PSEUDO_HEADERS.get(index - 1).map(|(_, value)| value.as_bytes())
            }
            (_, value) => value.as_deref(),
        }
    }

    fn size(&self) -> usize {
        let name = if let Name::Literal(name) = &self.name { name.len() } else { 0 };
        ENTRY_OVERHEAD + name + self.value.as_ref().map_or(0, |value| value.len())
    }

    /// Appends it to a header block, in a way that changes no table.
    pub(crate) fn encode(&self, block: &mut Vec<u8>) {
        let string = |text: &[u8], block: &mut Vec<u8>| {
            write_integer(text.len(), 7, 0, block);
            block.extend_from_slice(text);
        };
        match (&self.name, &self.value) {
            (Name::Static(index), None) => write_integer(*index, 7, 0x80, block),
            (Name::Static(index), Some(_)) => write_integer(*index, 4, 0, block),
            (Name::Literal(name), _) => {
                block.push(0);
                string(name, block);
            }
        }
        if let Some(value) = &self.value {
            string(value, block);
        }
    }
}

impl Decoder {
    /// The fields of a whole block. None if it is malformed, or they come to over `max_bytes`.
    pub(crate) fn decode(&mut self, mut block: &[u8], max_bytes: usize) -> Option<Vec<Field>> {
        let (mut fields, mut bytes) = (Vec::with_capacity(16), 0);
        while let Some(first) = block.first() {
            let field = match first {
                0x80.. => self.entry(read_integer(&mut block, 7)?)?,
                0x40.. => {
                    let field = self.literal(&mut block, 6)?;
                    self.insert(field.clone());
                    field
                }
                0x20.. => {
                    read_integer(&mut block, 5)?;
                    continue;
                }
                _ => self.literal(&mut block, 4)?,
            };
            bytes += field.size();
            if bytes > max_bytes {
                return None;
            }
            fields.push(field);
        }
        Some(fields)
    }

    fn entry(&self, index: usize) -> Option<Field> {
        match index {
            0 => None,
            1..=STATIC_ENTRIES => Some(Field { name: Name::Static(index), value: None }),
            _ => self.table.get(index - STATIC_ENTRIES - 1).cloned(),
        }
    }

    fn literal(&self, block: &mut &[u8], prefix_bits: u8) -> Option<Field> {
        let name = match read_integer(block, prefix_bits)? {
            0 => Name::Literal(read_string(block)?),
            index => self.entry(index)?.name,
        };
        Some(Field { name, value: Some(read_string(block)?) })
    }

    fn insert(&mut self, field: Field) {
        self.bytes += field.size();
        self.table.push_front(field);
        while self.bytes > TABLE_BYTES {
            self.bytes -= self.table.pop_back().map_or(self.bytes, |oldest| oldest.size());
        }
    }
}

fn read_integer(block: &mut &[u8], prefix_bits: u8) -> Option<usize> {
    let limit = (1 << prefix_bits) - 1;
    let mut value = usize::from(*block.split_off_first()?) & limit;
    if value < limit {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *block.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn read_string(block: &mut &[u8]) -> Option<Rc<[u8]>> {
    let is_huffman = *block.first()? >= 0x80;
    let length = read_integer(block, 7)?;
    let bytes = block.split_off(..length)?;
    if !is_huffman {
        return Some(bytes.into());
    }
    let mut text = Vec::with_capacity(length * 2);
    httlib_huffman::decode(bytes, &mut text, DecoderSpeed::FourBits).ok()?;
    Some(text.into())
}

fn write_integer(value: usize, prefix_bits: u8, flags: u8, block: &mut Vec<u8>) {
    let limit = (1 << prefix_bits) - 1;
    block.push(flags | value.min(limit) as u8);
    let Some(mut rest) = value.checked_sub(limit) else { return };
    while rest >= 0x80 {
        block.push(0x80 | rest as u8);
        rest >>= 7;
    }
    block.push(rest as u8);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_out_again_means_the_same_to_another_decoder() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut sender, mut decoder) = (loona_hpack::Encoder::new(), Decoder::default());
        let names = [":path", "cookie", "x-a", "x-b"];
        for _ in 0..500 {
            let field = |_| {
                let value = vec![rng.u8(b'a'..b'd'); *rng.choice(&[0, 1, 127, 900, 5000]).unwrap()];
                (names[rng.usize(..4)].as_bytes().to_vec(), value)
            };
            let sent: Vec<_> = (0..4).map(field).collect();
            let block = sender.encode(sent.iter().map(|(name, value)| (&name[..], &value[..])));
            let mut again = Vec::new();
            decoder
                .decode(&block, usize::MAX)
                .unwrap()
                .iter()
                .for_each(|field| field.encode(&mut again));
            assert_eq!(loona_hpack::Decoder::new().decode(&again).unwrap(), sent);
        }
    }

    #[test]
    fn huffman_strings_are_read_and_no_bytes_cause_a_panic() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let text: Vec<u8> = (0..rng.usize(..20)).map(|_| rng.u8(..)).collect();
            let mut coded = Vec::new();
            httlib_huffman::encode(&text, &mut coded).unwrap();
            let block = [&[0x04, 0x80 | coded.len() as u8], &coded[..]].concat();
            let fields = Decoder::default().decode(&block, 1000).unwrap();
            assert_eq!(fields[0].value.as_deref(), Some(&text[..]));
            let noise = [&[0x04, 0x80 | text.len() as u8], &text[..]].concat();
            for noise in [text, noise] {
                Decoder::default().decode(&noise, 1000);
            }
        }
    }
}
