//! Readers that stream a tool call's arguments as JSON text while the model generates them.

use std::mem;

use serde_json::Value;

use super::cursor::{Cursor, ScanError};

/// An incremental reader of one call's arguments.
pub trait ArgumentReader: Send {
    /// Consumes what it can of `text`, and appends JSON to `json`. Returns true once the arguments are complete.
    fn read(&mut self, text: &mut &str, json: &mut String) -> bool;

    /// Flushes what `read` was holding back, if the answer ends before the arguments do.
    fn finish_truncated(&mut self, _text: &mut &str, _json: &mut String) {}
}

/// A string is the reader of arguments that were already complete when the call's name was read.
impl ArgumentReader for String {
    fn read(&mut self, _: &mut &str, json: &mut String) -> bool {
        *json += &mem::take(self);
        true
    }
}

/// Chooses the reader for arguments that stand between markers: a JSON object, or nothing, which means `{}`.
pub fn delimited_arguments(cursor: &mut Cursor) -> Result<Box<dyn ArgumentReader>, ScanError> {
    match cursor.peek()? {
        '{' => Ok(JsonArguments::at_depth(0)),
        '<' | '`' => Ok(Box::new("{}".to_owned())),
        _ => Err(ScanError::Mismatch),
    }
}

/// A reader that copies one JSON object, starting at its opening brace.
pub struct JsonArguments {
    /// The number of open brackets, those around the arguments included.
    depth: usize,
    /// The number of brackets around the arguments. Whatever follows the arguments inside those is skipped.
    enclosing_depth: usize,
    is_past_arguments: bool,
    in_string: bool,
    is_escaped: bool,
}

impl JsonArguments {
    pub fn at_depth(enclosing_depth: usize) -> Box<Self> {
        Box::new(Self {
            depth: enclosing_depth,
            enclosing_depth,
            is_past_arguments: false,
            in_string: false,
            is_escaped: false,
        })
    }
}

impl ArgumentReader for JsonArguments {
    fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        while let Some(next) = text.chars().next() {
            match next {
                _ if mem::take(&mut self.is_escaped) => {}
                '"' => self.in_string = !self.in_string,
                _ if self.in_string => self.is_escaped = next == '\\',
                '{' | '[' => self.depth += 1,
                '}' | ']' => self.depth -= 1,
                // Markup outside a string means that the model left a bracket open.
                '<' | '`' => return true,
                _ => {}
            }
            *text = &text[next.len_utf8()..];
            if !self.is_past_arguments {
                json.push(next);
            }
            if self.depth == self.enclosing_depth {
                self.is_past_arguments = true;
            }
            if self.depth == 0 {
                return true;
            }
        }
        false
    }
}

/// Appends `text` to a JSON string that is open.
pub fn push_escaped(text: &str, json: &mut String) {
    let quoted = Value::from(text).to_string();
    *json += &quoted[1..quoted.len() - 1];
}
