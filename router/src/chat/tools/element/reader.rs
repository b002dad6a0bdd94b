//! The streaming reader that converts a call's parameter elements to a JSON object.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use serde_json::Value;

use super::value::ValueWriter;
use super::{CDATA, ElementMarkup};
use crate::chat::conversation::Tool;
use crate::chat::tools::arguments::ArgumentReader;
use crate::chat::tools::cursor::{Cursor, ScanError, find_any_marker_or_prefix};
use crate::chat::tools::syntax::MAX_KEY_BYTES;
use crate::chat::tools::value_types::ValueTypes;

/// A value that is being read.
struct OpenValue {
    writer: ValueWriter,
    /// See `ElementMarkup::closers`.
    closers: Vec<String>,
    /// Whether the value may end with no closing tag, which models sometimes leave out.
    may_be_unclosed: bool,
}

/// The `ArgumentReader` for one call.
///
/// Nothing in a value is escaped, so a closing tag ends it only if the next parameter or the call's end follows. Any
/// other is part of the value.
pub struct ElementReader {
    markup: ElementMarkup,
    tools: Arc<[Tool]>,
    /// The index of the tool that is called, if it is on offer.
    tool_index: Option<usize>,
    value: Option<OpenValue>,
    given_keys: HashSet<String>,
}

impl ElementReader {
    pub fn new(markup: ElementMarkup, tools: Arc<[Tool]>, name: &str) -> Self {
        let tool_index = tools.iter().position(|tool| tool.name == name);
        Self { markup, tools, tool_index, value: None, given_keys: HashSet::new() }
    }

    fn tool(&self) -> Option<&Tool> {
        self.tools.get(self.tool_index?)
    }

    /// Reads a parameter's tags up to its value, and returns its key.
    fn read_key<'a>(&self, cursor: &mut Cursor<'a>) -> Result<&'a str, ScanError> {
        cursor.expect(self.markup.before_key)?;
        let mut tags = self.markup.after_key.split_inclusive('>').map(str::trim).filter(|tag| !tag.is_empty());
        let key = cursor.until(tags.next().unwrap_or_default(), MAX_KEY_BYTES)?;
        tags.try_for_each(|tag| cursor.expect(tag))?;
        // White space belongs to the value, but for the one newline that the syntax itself writes.
        if self.markup.after_key.ends_with('\n') {
            cursor.accept_adjacent("\n")?;
        }
        Ok(key)
    }

    fn open_value(&mut self, text: &mut &str, json: &mut String) -> Result<OpenValue, ScanError> {
        let mut cursor = Cursor { rest: text };
        let key = self.read_key(&mut cursor)?;
        let is_cdata = self.markup.has_cdata && cursor.accept_adjacent(CDATA)?;
        *text = cursor.rest;

        let separator = if self.given_keys.is_empty() { "{" } else { ", " };
        *json += &format!("{separator}{}: ", Value::from(key));
        self.given_keys.insert(key.into());
        let types = ValueTypes::of(self.tool().and_then(Tool::parameters).unwrap_or(&Default::default()), key);
        Ok(OpenValue {
            writer: ValueWriter::new(types, is_cdata, json),
            closers: self.markup.closers(is_cdata),
            // A strict tool's grammar forces the tag.
            may_be_unclosed: !is_cdata && !self.tool().is_some_and(Tool::is_strict),
        })
    }

    /// Consumes what it can of a value. Returns true once the value has ended.
    fn read_value(&self, value: &mut OpenValue, text: &mut &str, json: &mut String) -> bool {
        let mut possible_ends: Vec<_> = value.closers.iter().map(String::as_str).collect();
        if value.may_be_unclosed {
            possible_ends.push("\n<");
        }
        loop {
            let (content, rest) = text.split_at(find_any_marker_or_prefix(text, &possible_ends));
            value.writer.push(content, json);
            *text = rest;
            match self.end_of_value(value, rest) {
                Ok(after) => {
                    *text = after;
                    return true;
                }
                Err(ScanError::Incomplete) => return false,
                // Every possible end starts with an ASCII character.
                Err(ScanError::Mismatch) => {
                    value.writer.push(&rest[..1], json);
                    *text = &rest[1..];
                }
            }
        }
    }

    /// Returns what follows the value, if it ends at the start of `text`.
    fn end_of_value<'a>(&self, value: &OpenValue, text: &'a str) -> Result<&'a str, ScanError> {
        let mut cursor = Cursor { rest: text };
        for closer in &value.closers {
            if cursor.accept_adjacent(closer)? {
                return self.markup.follows_value(cursor.rest)?.then_some(cursor.rest).ok_or(ScanError::Mismatch);
            }
        }
        if !value.may_be_unclosed || !cursor.accept_adjacent("\n")? {
            return Err(ScanError::Mismatch);
        }
        // The call's own end counts only if the answer ends there too, which `finish_truncated` finds out.
        if cursor.accept_adjacent(&self.markup.call_end())? {
            return cursor.peek().and(Err(ScanError::Mismatch));
        }
        let key = self.read_key(&mut cursor)?;
        let is_listed = self.tool().and_then(|tool| tool.parameters()?.get("properties")?.get(key)).is_some();
        if is_listed && !self.given_keys.contains(key) { Ok(text) } else { Err(ScanError::Mismatch) }
    }
}

impl ArgumentReader for ElementReader {
    fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        loop {
            let mut value = match self.value.take().map_or_else(|| self.open_value(text, json), Ok) {
                Ok(value) => value,
                Err(ScanError::Incomplete) => return false,
                Err(ScanError::Mismatch) => {
                    *json += if self.given_keys.is_empty() { "{}" } else { "}" };
                    return true;
                }
            };
            if !self.read_value(&mut value, text, json) {
                self.value = Some(value);
                return false;
            }
            value.writer.finish(json);
        }
    }

    /// Leaves the object open unless the call has ended, so that no client mistakes it for complete arguments.
    fn finish_truncated(&mut self, text: &mut &str, json: &mut String) {
        let Some(OpenValue { mut writer, closers, .. }) = self.value.take() else {
            return;
        };
        let held = mem::take(text);
        if held.trim() == self.markup.call_end() {
            writer.finish(json);
            json.push('}');
        } else if closers.iter().any(|closer| held.starts_with(closer)) {
            writer.finish(json);
        } else {
            writer.push(held, json);
            writer.finish_truncated(json);
        }
    }
}
