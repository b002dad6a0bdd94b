//! Turns a call's parameter elements into a JSON object as they come.

use std::mem;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::{AS_JSON, AS_STRING, CLOSING_TAG_START, MAX_KEY_BYTES, PARAMETER, PARAMETER_END, TAG_END};
use crate::chat::tools::{ArgumentReader, Cursor, ScanError, find_marker_or_prefix};

#[derive(Default)]
enum State {
    #[default]
    BetweenParameters,
    InString,
    /// Held until it ends, since what is not JSON after all must become a string.
    InJson(String),
}

#[derive(Default)]
pub struct ParameterReader {
    state: State,
    has_parameters: bool,
}

impl ParameterReader {
    /// Reads the tag that opens a parameter.
    fn open(&mut self, text: &mut &str, json: &mut String) -> Result<(), ScanError> {
        let mut cursor = Cursor(text);
        if cursor.accept(PARAMETER_END)? {
            *text = cursor.0;
            return Ok(());
        }
        cursor.expect(PARAMETER)?;
        let attributes = cursor.until(TAG_END, MAX_KEY_BYTES + AS_JSON.len())?;
        *text = cursor.0;
        let (key, quote, state) = match attributes.strip_suffix(AS_STRING) {
            Some(key) => (key, "\"", State::InString),
            None => (attributes.strip_suffix(AS_JSON).unwrap_or(attributes), "", State::InJson(String::new())),
        };
        let lead = if mem::replace(&mut self.has_parameters, true) { ", " } else { "{" };
        *json += &format!("{lead}{}: {quote}", Value::from(key));
        self.state = state;
        Ok(())
    }

    fn add(&mut self, text: &str, json: &mut String) {
        if let State::InJson(held) = &mut self.state {
            *held += text;
        } else {
            let quoted = Value::from(text).to_string();
            *json += &quoted[1..quoted.len() - 1];
        }
    }

    /// At a closing tag, which ends the value unless it is inside one of a JSON value's strings.
    fn close(&mut self, text: &mut &str, json: &mut String) {
        let parse = |text: &str| serde_json::from_str::<IgnoredAny>(text);
        match mem::take(&mut self.state) {
            State::InJson(held) if parse(&held).is_ok() => *json += held.trim(),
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
                match self.open(text, json) {
                    Ok(()) => continue,
                    Err(ScanError::Incomplete) => return false,
                    Err(ScanError::Mismatch) => {
                        *json += if self.has_parameters { "}" } else { "{}" };
                        return true;
                    }
                }
            }
            let value;
            (value, *text) = text.split_at(find_marker_or_prefix(text, CLOSING_TAG_START));
            self.add(value, json);
            if !text.starts_with(CLOSING_TAG_START) {
                return false;
            }
            self.close(text, json);
        }
    }

    /// The object is left open, so that no client takes it for whole.
    fn finish_truncated(&mut self, text: &mut &str, json: &mut String) {
        if !matches!(self.state, State::BetweenParameters) {
            self.add(mem::take(text), json);
        }
        if let State::InJson(held) = &self.state {
            *json += held;
        }
    }
}
