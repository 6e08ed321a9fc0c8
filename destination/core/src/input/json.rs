//! A document of any size, held in no more memory than its text.
//!
//! A `serde_json::Value` takes 72 bytes for a value that took two in the file. So a YAML or JSON document is first
//! written out again as [`JsonText`]. A reader walks that as [`Json`], and makes a `Value` of one small part at a time.

use std::fmt;

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;

/// The most values in one object. The API server stores none of over 1.5 MiB, which has fewer.
const MAX_VALUES: usize = 1_000_000;

/// Documents as valid JSON with no white space, one on each line.
#[derive(Default)]
pub struct JsonText(String);

/// One value of a [`JsonText`].
#[derive(Clone, Copy)]
pub struct Json<'a>(&'a str);

impl JsonText {
    /// Reads JSON documents that follow one another.
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        serde_json::Deserializer::from_str(text).into_iter().collect()
    }

    /// The documents, in order.
    pub fn documents(&self) -> impl Iterator<Item = Json<'_>> {
        self.0.lines().map(Json)
    }
}

impl FromIterator<Self> for JsonText {
    fn from_iter<I: IntoIterator<Item = Self>>(texts: I) -> Self {
        texts.into_iter().reduce(|all, next| Self(all.0 + &next.0)).unwrap_or_default()
    }
}

impl<'de> Deserialize<'de> for JsonText {
    fn deserialize<D: Deserializer<'de>>(document: D) -> Result<Self, D::Error> {
        let mut bytes = Vec::new();
        Writer(&mut bytes).deserialize(document)?;
        bytes.push(b'\n');
        String::from_utf8(bytes).map(Self).map_err(Error::custom)
    }
}

impl<'a> Json<'a> {
    /// Whether it is `null`.
    pub fn is_null(self) -> bool {
        self.0 == "null"
    }

    /// None unless it is a string.
    pub fn string(self) -> Option<String> {
        serde_json::from_str(self.0).ok()
    }

    /// None unless it is a number.
    pub fn number(self) -> Option<&'a str> {
        self.0.starts_with(|first: char| first == '-' || first.is_ascii_digit()).then_some(self.0)
    }

    /// None unless it is a list.
    pub fn items(self) -> Option<impl Iterator<Item = Self>> {
        self.0.strip_prefix('[').map(values_in)
    }

    /// None unless it is a map.
    pub fn fields(self) -> Option<impl Iterator<Item = (String, Self)>> {
        let mut values = values_in(self.0.strip_prefix('{')?);
        Some(std::iter::from_fn(move || Some((values.next()?.string()?, values.next()?))))
    }

    /// The fields that have these names, if it is a map.
    pub fn named<const N: usize>(self, names: [&str; N]) -> [Option<Self>; N] {
        let mut found = [None; N];
        for (key, value) in self.fields().into_iter().flatten() {
            if let Some(index) = names.iter().position(|name| *name == key) {
                found[index] = Some(value);
            }
        }
        found
    }

    /// The error is its cause, for a value with too many parts.
    pub(crate) fn to_value(self) -> Result<Value, String> {
        if self.0.len() > MAX_VALUES && self.count_values() > MAX_VALUES {
            return Err(format!(
                "the object has over {MAX_VALUES} values, which is more than Kubernetes stores"
            ));
        }
        serde_json::from_str(self.0).map_err(|error| error.to_string())
    }

    /// Each value inside it follows a comma or an opening bracket.
    fn count_values(self) -> usize {
        let (mut count, mut is_in_string) = (0, false);
        let mut bytes = self.0.bytes();
        while let Some(byte) = bytes.next() {
            match (byte, is_in_string) {
                (b'"', _) => is_in_string = !is_in_string,
                (b'\\', true) => _ = bytes.next(),
                (b',' | b'[' | b'{', false) => count += 1,
                _ => {}
            }
        }
        count
    }
}

/// The values of a list, or the keys and values of a map, given its text after the opening bracket.
fn values_in(mut rest: &str) -> impl Iterator<Item = Json<'_>> {
    std::iter::from_fn(move || {
        let mut stream = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        stream.next()?.ok()?;
        let (value, after) = rest.split_at(stream.byte_offset());
        // One character follows each: a comma, a colon or the closing bracket.
        rest = after.get(1..)?;
        Some(Json(value))
    })
}

/// Writes whatever it is shown as JSON.
struct Writer<'a>(&'a mut Vec<u8>);

impl Writer<'_> {
    fn scalar<E: Error>(self, value: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(self.0, &value).map_err(E::custom)
    }

    /// Ends a list or a map, in place of the comma after its last entry.
    fn close(self, bracket: u8) {
        self.0.pop_if(|last| *last == b',');
        self.0.push(bracket);
    }
}

impl<'de> DeserializeSeed<'de> for Writer<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        value.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Writer<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any valid JSON value")
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.scalar(())
    }

    fn visit_none<E: Error>(self) -> Result<(), E> {
        self.scalar(())
    }

    fn visit_some<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        self.deserialize(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.0.push(b'[');
        while items.next_element_seed(Writer(self.0))?.is_some() {
            self.0.push(b',');
        }
        self.close(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        self.0.push(b'{');
        while let Some(key) = fields.next_key::<String>()? {
            Writer(self.0).scalar(key)?;
            self.0.push(b':');
            fields.next_value_seed(Writer(self.0))?;
            self.0.push(b',');
        }
        self.close(b'}');
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rebuilt(json: Json<'_>) -> Value {
        match (json.items(), json.fields()) {
            (Some(items), _) => items.map(rebuilt).collect(),
            (_, Some(fields)) => fields.map(|(key, value)| (key, rebuilt(value))).collect(),
            _ => json.to_value().unwrap(),
        }
    }

    #[test]
    fn walking_the_text_gives_the_value_that_was_read() {
        let value =
            json!({"a,\"]\n": [1, -2.5, null, true, "x,", [], {}, [[","]]], "": {"b": "\\"}});
        let text = JsonText::parse(&format!("{value:#} 7 {value}")).unwrap();
        assert_eq!(Vec::from_iter(text.documents().map(rebuilt)), [value.clone(), json!(7), value]);
    }

    #[test]
    fn an_object_is_too_large_by_its_values_and_not_by_its_text() {
        let fits = |value: Value| {
            JsonText::parse(&value.to_string())
                .unwrap()
                .documents()
                .all(|one| one.to_value().is_ok())
        };
        assert!(fits(json!([",\"[".repeat(MAX_VALUES)])));
        assert!(fits(json!(vec![0; MAX_VALUES])));
        assert!(!fits(json!(vec![0; MAX_VALUES + 1])));
    }
}
