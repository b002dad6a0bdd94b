//! `Cursor`, a scanner over text of which more may yet arrive.

use serde_json::{Deserializer, Value};

use crate::limits::MAX_TOOL_NAME_BYTES;

/// The longest text that is read as a tool's name, with room for what Kimi-K2 writes around the name.
const MAX_NAME_BYTES: usize = MAX_TOOL_NAME_BYTES + 32;

/// Why a scan did not succeed.
pub enum ScanError {
    /// The result depends on text that has not arrived.
    Incomplete,
    /// The text is something else, whatever follows.
    Mismatch,
}

/// A position in a text that may be incomplete. Every method but `until` and `accept_adjacent` skips white space first.
pub struct Cursor<'a> {
    /// The text that has not been consumed.
    pub rest: &'a str,
}

impl<'a> Cursor<'a> {
    /// Returns the next character without consuming it.
    pub fn peek(&mut self) -> Result<char, ScanError> {
        self.rest = self.rest.trim_start();
        self.rest.chars().next().ok_or(ScanError::Incomplete)
    }

    /// Consumes `literal` if it comes next, and returns whether it did.
    pub fn accept(&mut self, literal: &str) -> Result<bool, ScanError> {
        self.rest = self.rest.trim_start();
        self.accept_adjacent(literal)
    }

    /// Like `accept`, but white space is not skipped.
    pub fn accept_adjacent(&mut self, literal: &str) -> Result<bool, ScanError> {
        match self.rest.strip_prefix(literal) {
            Some(rest) => {
                self.rest = rest;
                Ok(true)
            }
            None if literal.starts_with(self.rest) => Err(ScanError::Incomplete),
            None => Ok(false),
        }
    }

    /// Consumes `literal`, which must come next.
    pub fn expect(&mut self, literal: &str) -> Result<(), ScanError> {
        self.accept(literal)?.then_some(()).ok_or(ScanError::Mismatch)
    }

    /// Consumes the first of `literals` that comes next, and returns whether there was one.
    pub fn accept_any(&mut self, literals: &[&str]) -> Result<bool, ScanError> {
        for literal in literals {
            if self.accept(literal)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Reads a tool's name, which ends at markup or at the end of its line.
    pub fn name(&mut self) -> Result<&'a str, ScanError> {
        self.name_before(&[])
    }

    /// Reads a tool's name, which also ends at any of `terminators`.
    pub fn name_before(&mut self, terminators: &[&str]) -> Result<&'a str, ScanError> {
        self.peek()?;
        for (end, next) in self.rest.char_indices() {
            if end > MAX_NAME_BYTES {
                return Err(ScanError::Mismatch);
            }
            let (name, rest) = self.rest.split_at(end);
            if matches!(next, '<' | '`' | '"' | '\n') || terminators.iter().any(|text| rest.starts_with(text)) {
                self.rest = rest;
                return if name.is_empty() { Err(ScanError::Mismatch) } else { Ok(name.trim_end()) };
            }
            if terminators.iter().any(|text| text.starts_with(rest)) {
                break;
            }
        }
        Err(ScanError::Incomplete)
    }

    /// Consumes text through `literal`, and returns what came before it, which may have at most `max_bytes`.
    pub fn until(&mut self, literal: &str, max_bytes: usize) -> Result<&'a str, ScanError> {
        let (text, rest) = self.rest.split_at(find_marker_or_prefix(self.rest, literal));
        if text.len() > max_bytes {
            return Err(ScanError::Mismatch);
        }
        self.rest = rest.strip_prefix(literal).ok_or(ScanError::Incomplete)?;
        Ok(text)
    }

    /// Reads a JSON value. Some text must follow it, since otherwise a number could still go on.
    pub fn json(&mut self) -> Result<Value, ScanError> {
        self.peek()?;
        let mut values = Deserializer::from_str(self.rest).into_iter();
        match values.next() {
            Some(Ok(value)) if values.byte_offset() < self.rest.len() => {
                self.rest = &self.rest[values.byte_offset()..];
                Ok(value)
            }
            Some(Err(error)) if !error.is_eof() => Err(ScanError::Mismatch),
            _ => Err(ScanError::Incomplete),
        }
    }
}

/// The offset of the first `marker` in `text`, or else of a prefix of `marker` that ends `text`, or else `text.len()`.
pub fn find_marker_or_prefix(text: &str, marker: &str) -> usize {
    let could_begin = || text.char_indices().map(|(start, _)| start).find(|&start| marker.starts_with(&text[start..]));
    text.find(marker).or_else(could_begin).unwrap_or(text.len())
}

/// The least `find_marker_or_prefix` of any of `markers`.
pub fn find_any_marker_or_prefix(text: &str, markers: &[&str]) -> usize {
    markers.iter().map(|marker| find_marker_or_prefix(text, marker)).min().unwrap_or(text.len())
}
