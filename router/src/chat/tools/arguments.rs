//! Passes a call's arguments on as they come.

use std::mem;

use super::{Cursor, ScanError};

pub trait ArgumentReader: Send {
    /// Consumes what it can of `text`, and adds to `json`. True once the arguments are complete.
    fn read(&mut self, text: &mut &str, json: &mut String) -> bool;

    /// Adds what `read` was holding back, when the answer ends first.
    fn finish_truncated(&mut self, _text: &mut &str, _json: &mut String) {}
}

/// Arguments that were known by the time the name was.
impl ArgumentReader for String {
    fn read(&mut self, _: &mut &str, json: &mut String) -> bool {
        *json += &mem::take(self);
        true
    }
}

/// For a syntax in which the JSON stands between markers, or is left out.
pub fn delimited_arguments(cursor: &mut Cursor) -> Result<Box<dyn ArgumentReader>, ScanError> {
    match cursor.peek()? {
        '{' => Ok(JsonArguments::at_depth(0)),
        '<' | '`' => Ok(Box::new("{}".to_owned())),
        _ => Err(ScanError::Mismatch),
    }
}

/// Copies a JSON object, from its opening brace.
pub struct JsonArguments {
    /// How many brackets are open, those around the arguments included.
    depth: usize,
    /// How many are open outside the arguments. What follows the arguments in those is skipped.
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
                // Markup, where the model left a bracket open.
                '<' | '`' => return true,
                _ => {}
            }
            *text = &text[next.len_utf8()..];
            if !self.is_past_arguments {
                json.push(next);
            }
            self.is_past_arguments |= self.depth == self.enclosing_depth;
            if self.depth == 0 {
                return true;
            }
        }
        false
    }
}
