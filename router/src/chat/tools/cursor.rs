//! Reads from the front of a text that may go on. Every method but `until` skips white space first.

use serde_json::{Deserializer, Value};

use crate::limits::MAX_TOOL_NAME_BYTES;

/// A name, with room for what Kimi-K2 writes around it.
const MAX_NAME_BYTES: usize = MAX_TOOL_NAME_BYTES + 32;

pub enum ScanError {
    /// It depends on text that has not come.
    Incomplete,
    Mismatch,
}

pub struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    pub fn peek(&mut self) -> Result<char, ScanError> {
        self.0 = self.0.trim_start();
        self.0.chars().next().ok_or(ScanError::Incomplete)
    }

    /// Consumes the literal if it comes next.
    pub fn accept(&mut self, literal: &str) -> Result<bool, ScanError> {
        self.0 = self.0.trim_start();
        match self.0.strip_prefix(literal) {
            Some(rest) => {
                self.0 = rest;
                Ok(true)
            }
            None if literal.starts_with(self.0) => Err(ScanError::Incomplete),
            None => Ok(false),
        }
    }

    pub fn expect(&mut self, literal: &str) -> Result<(), ScanError> {
        self.accept(literal)?.then_some(()).ok_or(ScanError::Mismatch)
    }

    /// A tool's name, which ends at markup or with its line.
    pub fn name(&mut self) -> Result<&'a str, ScanError> {
        self.peek()?;
        let end = self.0.find(['<', '`', '"', '\n']);
        match end.unwrap_or(self.0.len()) {
            length if length == 0 || length > MAX_NAME_BYTES => Err(ScanError::Mismatch),
            _ if end.is_none() => Err(ScanError::Incomplete),
            length => {
                let name;
                (name, self.0) = self.0.split_at(length);
                Ok(name.trim_end())
            }
        }
    }

    /// The text before a literal, if it has at most `max_bytes` bytes. Both are consumed.
    pub fn until(&mut self, literal: &str, max_bytes: usize) -> Result<&'a str, ScanError> {
        let (text, rest) = self.0.split_at(find_marker_or_prefix(self.0, literal));
        if text.len() > max_bytes {
            return Err(ScanError::Mismatch);
        }
        self.0 = rest.strip_prefix(literal).ok_or(ScanError::Incomplete)?;
        Ok(text)
    }

    /// A JSON value with something after it, since a number could go on.
    pub fn json(&mut self) -> Result<Value, ScanError> {
        self.peek()?;
        let mut values = Deserializer::from_str(self.0).into_iter();
        match values.next() {
            Some(Ok(value)) if values.byte_offset() < self.0.len() => {
                self.0 = &self.0[values.byte_offset()..];
                Ok(value)
            }
            Some(Err(error)) if !error.is_eof() => Err(ScanError::Mismatch),
            _ => Err(ScanError::Incomplete),
        }
    }
}

/// Where the marker first is in a text, or else could begin if the text went on.
pub fn find_marker_or_prefix(text: &str, marker: &str) -> usize {
    let could_begin = || text.char_indices().map(|(start, _)| start).find(|&start| marker.starts_with(&text[start..]));
    text.find(marker).or_else(could_begin).unwrap_or(text.len())
}
