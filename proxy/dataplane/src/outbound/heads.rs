//! Each version's request head, as taps and the tracer read it.

use std::ops::Range;

use http::HeaderValue;

use crate::telemetry::requests::Head;

/// Bytes that start with an HTTP/1 request.
pub(crate) struct Http1Head<'a>(pub(crate) &'a mut [u8]);

/// The method and the target in the line that `bytes` start with.
pub(crate) fn request_line(bytes: &[u8]) -> (&[u8], &[u8]) {
    let mut words = bytes.trim_ascii_start().split(u8::is_ascii_whitespace);
    (words.next().unwrap_or_default(), words.next().unwrap_or_default())
}

impl Http1Head<'_> {
    /// Where the values of the fields with this name are.
    fn find(&self, name: &str) -> Vec<Range<usize>> {
        let (mut start, mut found) = (self.0.len() - self.0.trim_ascii_start().len(), Vec::new());
        for line in self.0[start..].split_inclusive(|byte| *byte == b'\n') {
            if line.trim_ascii().is_empty() {
                break;
            }
            if let Some((own, [b':', value @ ..])) = line.split_at_checked(name.len())
                && own.eq_ignore_ascii_case(name.as_bytes())
            {
                let first = start + line.len() - value.trim_ascii_start().len();
                found.push(first..first + value.trim_ascii().len());
            }
            start += line.len();
        }
        found
    }
}

impl Head for Http1Head<'_> {
    fn method_and_target(&self) -> (&[u8], &[u8]) {
        request_line(self.0)
    }

    fn values(&self, name: &str) -> Vec<&[u8]> {
        self.find(name).into_iter().map(|value| &self.0[value]).collect()
    }

    fn edit<T>(
        &mut self,
        name: &'static str,
        edit: impl FnOnce(&mut [u8]) -> Option<T>,
    ) -> Option<T> {
        let value = self.find(name).into_iter().next()?;
        edit(&mut self.0[value])
    }
}

impl Head for http::Request<()> {
    fn method_and_target(&self) -> (&[u8], &[u8]) {
        let target = self.uri().path_and_query().map_or("", |target| target.as_str());
        (self.method().as_str().as_bytes(), target.as_bytes())
    }

    fn values(&self, name: &str) -> Vec<&[u8]> {
        let fields = Vec::from_iter(self.headers().get_all(name).iter().map(HeaderValue::as_bytes));
        match self.uri().authority() {
            Some(authority) if name == "host" && fields.is_empty() => {
                vec![authority.as_str().as_bytes()]
            }
            _ => fields,
        }
    }

    fn edit<T>(
        &mut self,
        name: &'static str,
        edit: impl FnOnce(&mut [u8]) -> Option<T>,
    ) -> Option<T> {
        let field = self.headers_mut().get_mut(name)?;
        let mut value = field.as_bytes().to_vec();
        let result = edit(&mut value)?;
        *field = HeaderValue::from_bytes(&value).ok()?;
        Some(result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_in_any_case_and_only_in_the_head() {
        let mut bytes =
            b"\r\nPOST /a?b HTTP/1.1\r\nX-Id:  one \r\nx-idle: no\r\nx-id:\r\n\r\nx-id: body\r\n"
                .to_vec();
        let mut head = Http1Head(&mut bytes);
        assert_eq!(head.method_and_target(), (&b"POST"[..], &b"/a?b"[..]));
        assert_eq!(head.values("x-id"), [&b"one"[..], b""]);
        head.edit("x-id", |value| Some(value.len()).inspect(|_| value.copy_from_slice(b"two")));
        assert!(bytes.starts_with(b"\r\nPOST /a?b HTTP/1.1\r\nX-Id:  two \r\n"));
    }
}
