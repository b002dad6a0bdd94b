//! `ValueWriter`, which turns the unquoted text of one parameter into JSON of a type that the schema allows.

use std::mem;

use serde_json::Value;

use crate::chat::tools::arguments::push_escaped;
use crate::chat::tools::python::{parse_literal, repr};
use crate::chat::tools::value_types::ValueTypes;

/// Streams a value as a string as soon as it can be nothing else, and holds any other until it ends.
pub struct ValueWriter {
    types: ValueTypes,
    /// The text so far. `None` once it is being streamed.
    held: Option<String>,
}

impl ValueWriter {
    /// `is_text` says that the markup has shown the value to be a string, if the schema allows one.
    pub fn new(types: ValueTypes, is_text: bool, json: &mut String) -> Self {
        let mut writer = Self { types, held: Some(String::new()) };
        if is_text && writer.types.allows_strings() {
            writer.start_string(json);
        }
        writer.push("", json);
        writer
    }

    pub fn push(&mut self, text: &str, json: &mut String) {
        let Some(held) = &mut self.held else {
            return push_escaped(text, json);
        };
        *held += text;
        if self.types.allows_strings() && !may_become_other(held, &self.types) {
            self.start_string(json);
        }
    }

    pub fn finish(self, json: &mut String) {
        match &self.held {
            Some(text) => *json += &self.convert(text).unwrap_or_else(|| Value::from(text.as_str()).to_string()),
            None => json.push('"'),
        }
    }

    /// Flushes a value that was cut off, and leaves it open.
    pub fn finish_truncated(self, json: &mut String) {
        json.extend(self.held);
    }

    fn start_string(&mut self, json: &mut String) {
        json.push('"');
        push_escaped(&mem::take(&mut self.held).unwrap_or_default(), json);
    }

    /// Returns `text` as JSON, unless it is to be taken as a string.
    fn convert(&self, text: &str) -> Option<String> {
        let json = parse_literal(text)?;
        // If no string fits, a value of the wrong type is still closer to what the model meant.
        let fits = || serde_json::from_str(&json).is_ok_and(|value| self.types.allows(&value));
        (!self.types.allows_strings() || (!self.types.lists(text) && fits())).then_some(json)
    }
}

/// True if `start` may begin an allowed value that is not a string.
fn may_become_other(start: &str, types: &ValueTypes) -> bool {
    let may_spell = |constant: &Value| constant.to_string().starts_with(start) || repr(constant).starts_with(start);
    let may_be_longer = match start.chars().next() {
        Some(first) => types.may_start_with(first),
        None => types.allows_numbers_or_containers(),
    };
    may_be_longer || types.constants().iter().any(may_spell)
}
