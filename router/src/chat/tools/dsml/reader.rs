//! The streaming reader that converts a DSML call's parameter elements to a JSON object.

use std::mem;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::tags::{AS_JSON, AS_STRING, CLOSING_TAG_START, MAX_KEY_BYTES, PARAMETER, PARAMETER_END, TAG_END};
use crate::chat::tools::arguments::{ArgumentReader, push_escaped};
use crate::chat::tools::cursor::{Cursor, ScanError, find_marker_or_prefix};

#[derive(Default)]
enum State {
    #[default]
    BetweenParameters,
    /// Inside a string value, which is streamed.
    InString,
    /// Inside a JSON value. It is held until it ends, since text that turns out not to be JSON must become a string.
    InJson(String),
}

/// The `ArgumentReader` for one DSML call.
#[derive(Default)]
pub struct ParameterReader {
    state: State,
    has_parameters: bool,
}

impl ParameterReader {
    /// Reads the tag that opens a parameter, or skips the one that closes the previous parameter.
    fn read_tag(&mut self, text: &mut &str, json: &mut String) -> Result<(), ScanError> {
        let mut cursor = Cursor { rest: text };
        if cursor.accept(PARAMETER_END)? {
            *text = cursor.rest;
            return Ok(());
        }
        cursor.expect(PARAMETER)?;
        let attributes = cursor.until(TAG_END, MAX_KEY_BYTES + AS_JSON.len())?;
        *text = cursor.rest;
        let (key, quote, state) = match attributes.strip_suffix(AS_STRING) {
            Some(key) => (key, "\"", State::InString),
            None => (attributes.strip_suffix(AS_JSON).unwrap_or(attributes), "", State::InJson(String::new())),
        };
        let separator = if self.has_parameters { ", " } else { "{" };
        self.has_parameters = true;
        *json += &format!("{separator}{}: {quote}", Value::from(key));
        self.state = state;
        Ok(())
    }

    fn append_value(&mut self, text: &str, json: &mut String) {
        if let State::InJson(held) = &mut self.state {
            *held += text;
        } else {
            push_escaped(text, json);
        }
    }

    /// Handles a closing tag, which ends the value unless it is inside a string of a JSON value.
    fn end_value(&mut self, text: &mut &str, json: &mut String) {
        let parse = |text: &str| serde_json::from_str::<IgnoredAny>(text);
        match mem::take(&mut self.state) {
            State::InJson(held) if parse(&held).is_ok() => *json += held.trim(),
            // JSON that can go on with `<` must be inside a string.
            State::InJson(held) if parse(&format!("{held}<")).is_err_and(|error| error.is_eof()) => {
                self.state = State::InJson(held + CLOSING_TAG_START);
                *text = &text[CLOSING_TAG_START.len()..];
            }
            State::InJson(held) => *json += &Value::from(held).to_string(),
            _ => json.push('"'),
        }
    }
}

impl ArgumentReader for ParameterReader {
    fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        loop {
            if matches!(self.state, State::BetweenParameters) {
                match self.read_tag(text, json) {
                    Ok(()) => continue,
                    Err(ScanError::Incomplete) => return false,
                    Err(ScanError::Mismatch) => {
                        *json += if self.has_parameters { "}" } else { "{}" };
                        return true;
                    }
                }
            }
            let (value, rest) = text.split_at(find_marker_or_prefix(text, CLOSING_TAG_START));
            *text = rest;
            self.append_value(value, json);
            if !text.starts_with(CLOSING_TAG_START) {
                return false;
            }
            self.end_value(text, json);
        }
    }

    /// Leaves the object open, so that no client mistakes it for complete arguments.
    fn finish_truncated(&mut self, text: &mut &str, json: &mut String) {
        if !matches!(self.state, State::BetweenParameters) {
            self.append_value(mem::take(text), json);
        }
        if let State::InJson(held) = &self.state {
            *json += held;
        }
    }
}
