//! The streaming reader that converts a call's parameter elements to a JSON object.

use std::mem;
use std::sync::Arc;

use serde_json::Value;

use super::value::ValueWriter;
use super::{CDATA, CDATA_END, ElementMarkup};
use crate::chat::conversation::Tool;
use crate::chat::tools::arguments::ArgumentReader;
use crate::chat::tools::cursor::{Cursor, ScanError, find_any_marker_or_prefix};
use crate::chat::tools::syntax::MAX_KEY_BYTES;
use crate::chat::tools::value_types::ValueTypes;

/// A value that is being read.
struct OpenValue {
    writer: ValueWriter,
    /// The texts that may end it, the longest first.
    closers: Vec<String>,
}

/// The `ArgumentReader` for one call.
///
/// Nothing in a value is escaped, so a closing tag ends it only if the next parameter or the call's end follows. Any
/// other is part of the value.
pub struct ElementReader {
    markup: ElementMarkup,
    tools: Arc<[Tool]>,
    name: String,
    value: Option<OpenValue>,
    has_parameters: bool,
}

impl ElementReader {
    pub fn new(markup: ElementMarkup, tools: Arc<[Tool]>, name: &str) -> Self {
        Self { markup, tools, name: name.into(), value: None, has_parameters: false }
    }

    /// Reads a parameter's tags, up to its value.
    fn open_value(&mut self, text: &mut &str, json: &mut String) -> Result<OpenValue, ScanError> {
        let markup = &self.markup;
        let mut cursor = Cursor { rest: text };
        cursor.expect(markup.before_key)?;
        let mut tags = markup.after_key.split_inclusive('>').map(str::trim).filter(|tag| !tag.is_empty());
        let key = cursor.until(tags.next().unwrap_or_default(), MAX_KEY_BYTES)?;
        tags.try_for_each(|tag| cursor.expect(tag))?;
        // White space belongs to the value, but for the one newline that the syntax itself writes.
        if markup.after_key.ends_with('\n') {
            cursor.accept_adjacent("\n")?;
        }
        let is_cdata = markup.has_cdata && cursor.accept_adjacent(CDATA)?;
        *text = cursor.rest;

        let separator = if mem::replace(&mut self.has_parameters, true) { ", " } else { "{" };
        *json += &format!("{separator}{}: ", Value::from(key));
        let schema = self.tools.iter().find(|tool| tool.name == self.name).and_then(Tool::parameters);
        let types = ValueTypes::of(schema.unwrap_or(&Default::default()), key);
        let closers = match is_cdata {
            true => vec![format!("{CDATA_END}{}", markup.value_end())],
            false => vec![markup.after_value.trim_end().into(), markup.value_end().into()],
        };
        Ok(OpenValue { writer: ValueWriter::new(types, is_cdata, json), closers })
    }

    /// Consumes what it can of a value. Returns true once it has consumed the closing tag.
    fn read_value(&self, value: &mut OpenValue, text: &mut &str, json: &mut String) -> bool {
        let closers: Vec<_> = value.closers.iter().map(String::as_str).collect();
        loop {
            let (content, rest) = text.split_at(find_any_marker_or_prefix(text, &closers));
            value.writer.push(content, json);
            *text = rest;
            let Some(after) = closers.iter().find_map(|closer| rest.strip_prefix(closer)) else {
                return false;
            };
            let Ok(is_end) = self.markup.follows_value(after) else {
                return false;
            };
            *text = after;
            if is_end {
                return true;
            }
            value.writer.push(&rest[..rest.len() - after.len()], json);
        }
    }
}

impl ArgumentReader for ElementReader {
    fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        loop {
            let mut value = match self.value.take().map_or_else(|| self.open_value(text, json), Ok) {
                Ok(value) => value,
                Err(ScanError::Incomplete) => return false,
                Err(ScanError::Mismatch) => {
                    *json += if self.has_parameters { "}" } else { "{}" };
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

    /// Leaves the object open, so that no client mistakes it for complete arguments.
    fn finish_truncated(&mut self, text: &mut &str, json: &mut String) {
        let Some(OpenValue { mut writer, closers }) = self.value.take() else {
            return;
        };
        let held = mem::take(text);
        if closers.iter().any(|closer| held.starts_with(closer)) {
            writer.finish(json);
        } else {
            writer.push(held, json);
            writer.finish_truncated(json);
        }
    }
}
