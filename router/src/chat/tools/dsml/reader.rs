//! Turns a call's parameter elements into a JSON object as they come.

use std::mem;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::{AS_JSON, AS_STRING, CLOSING, MAX_KEY_BYTES, PARAMETER, PARAMETER_END, TAG_END};
use crate::chat::tools::{ArgumentReader, Cursor, Miss, marker_start};

#[derive(Default)]
enum Place {
    #[default]
    Between,
    InString,
    /// Held until it ends, since what is not JSON after all must become a string.
    InJson(String),
}

#[derive(Default)]
pub struct Parameters {
    place: Place,
    has_any: bool,
}

impl Parameters {
    /// Reads the tag that opens a parameter.
    fn open(&mut self, text: &mut &str, json: &mut String) -> Result<(), Miss> {
        let mut cursor = Cursor(text);
        if cursor.accept(PARAMETER_END)? {
            *text = cursor.0;
            return Ok(());
        }
        cursor.expect(PARAMETER)?;
        let attributes = cursor.until(TAG_END, MAX_KEY_BYTES + AS_JSON.len())?;
        *text = cursor.0;
        let (key, quote, place) = match attributes.strip_suffix(AS_STRING) {
            Some(key) => (key, "\"", Place::InString),
            None => (attributes.strip_suffix(AS_JSON).unwrap_or(attributes), "", Place::InJson(String::new())),
        };
        let lead = if mem::replace(&mut self.has_any, true) { ", " } else { "{" };
        *json += &format!("{lead}{}: {quote}", Value::from(key));
        self.place = place;
        Ok(())
    }

    fn add(&mut self, text: &str, json: &mut String) {
        if let Place::InJson(held) = &mut self.place {
            *held += text;
        } else {
            let quoted = Value::from(text).to_string();
            *json += &quoted[1..quoted.len() - 1];
        }
    }

    /// At a closing tag, which ends the value unless it is inside one of a JSON value's strings.
    fn close(&mut self, text: &mut &str, json: &mut String) {
        let parse = |text: &str| serde_json::from_str::<IgnoredAny>(text);
        match mem::take(&mut self.place) {
            Place::InJson(held) if parse(&held).is_ok() => *json += held.trim(),
            Place::InJson(held) if parse(&format!("{held}<")).is_err_and(|error| error.is_eof()) => {
                self.place = Place::InJson(held + CLOSING);
                *text = &text[CLOSING.len()..];
            }
            Place::InJson(held) => *json += &Value::from(held).to_string(),
            _ => json.push('"'),
        }
    }
}

impl ArgumentReader for Parameters {
    fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        loop {
            if matches!(self.place, Place::Between) {
                match self.open(text, json) {
                    Ok(()) => continue,
                    Err(Miss::Incomplete) => return false,
                    Err(Miss::Mismatch) => {
                        *json += if self.has_any { "}" } else { "{}" };
                        return true;
                    }
                }
            }
            let value;
            (value, *text) = text.split_at(marker_start(text, CLOSING));
            self.add(value, json);
            if !text.starts_with(CLOSING) {
                return false;
            }
            self.close(text, json);
        }
    }

    /// The object is left open, so that no client takes it for whole.
    fn cut_off(&mut self, text: &mut &str, json: &mut String) {
        if !matches!(self.place, Place::Between) {
            self.add(mem::take(text), json);
        }
        if let Place::InJson(held) = &self.place {
            *json += held;
        }
    }
}
