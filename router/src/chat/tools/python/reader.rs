//! The streaming reader that converts a Python call's keyword arguments to a JSON object.

use std::mem;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::string::StringReader;
use crate::chat::tools::arguments::{ArgumentReader, push_escaped};

/// The `ArgumentReader` for a Python call, from just after its opening parenthesis. A tuple becomes a list.
pub struct LiteralReader {
    /// The JSON that closes each open bracket. The first is the call's own.
    closers: Vec<char>,
    /// The JSON that is due before the next key or value. It is held back, since a comma may be a trailing one.
    separator: &'static str,
    /// Whether the innermost bracket is the call or a dict, and a key comes next.
    expects_key: bool,
    string: Option<StringReader>,
    /// The text since the last punctuation, which is a key, a number or a constant.
    word: String,
    has_unquoted_text: bool,
}

impl LiteralReader {
    pub fn in_call() -> Self {
        Self {
            closers: vec!['}'],
            separator: "{",
            expects_key: true,
            string: None,
            word: String::new(),
            has_unquoted_text: false,
        }
    }

    /// True if a value was no literal, as in `city=Paris`, and was taken as a string.
    pub fn has_unquoted_text(&self) -> bool {
        self.has_unquoted_text
    }

    fn push_item(&mut self, item: &str, json: &mut String) {
        json.extend([mem::take(&mut self.separator), item]);
    }

    fn end_word(&mut self, json: &mut String) {
        let word = mem::take(&mut self.word);
        let item = match word.trim() {
            "" => return,
            key if self.expects_key => Value::from(key).to_string(),
            "True" | "true" => "true".into(),
            "False" | "false" => "false".into(),
            "None" | "null" => "null".into(),
            number if serde_json::from_str::<IgnoredAny>(number).is_ok() => number.into(),
            other => {
                self.has_unquoted_text = true;
                Value::from(other).to_string()
            }
        };
        self.push_item(&item, json);
    }

    /// Handles a character outside strings, other than an opening quote.
    fn read_character(&mut self, next: char, json: &mut String) {
        match next {
            '(' | '[' | '{' => {
                self.end_word(json);
                self.expects_key = next == '{';
                self.push_item(if self.expects_key { "{" } else { "[" }, json);
                self.closers.push(if self.expects_key { '}' } else { ']' });
            }
            ')' | ']' | '}' => {
                self.end_word(json);
                if mem::take(&mut self.separator) == "{" {
                    json.push('{');
                }
                json.extend(self.closers.pop());
                self.expects_key = false;
            }
            ',' => {
                self.end_word(json);
                self.separator = ", ";
                self.expects_key = self.closers.last() == Some(&'}');
            }
            '=' | ':' if self.expects_key => {
                self.end_word(json);
                *json += ": ";
                self.expects_key = false;
            }
            _ if next.is_whitespace() && self.word.is_empty() => {}
            _ => self.word.push(next),
        }
    }
}

impl ArgumentReader for LiteralReader {
    fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        while !self.closers.is_empty() {
            if let Some(string) = self.string {
                if !string.read(text, json) {
                    return false;
                }
                self.string = None;
                json.push('"');
            }
            match text.chars().next() {
                None => return false,
                Some('\'' | '"') if matches!(self.word.as_str(), "" | "r") => {
                    self.string = StringReader::open(text, !self.word.is_empty());
                    if self.string.is_none() {
                        return false;
                    }
                    self.word.clear();
                    self.push_item("\"", json);
                }
                Some(next) => {
                    *text = &text[next.len_utf8()..];
                    self.read_character(next, json);
                }
            }
        }
        true
    }

    /// Leaves the object open, so that no client mistakes it for complete arguments.
    fn finish_truncated(&mut self, text: &mut &str, json: &mut String) {
        if self.string.is_some() {
            push_escaped(mem::take(text), json);
        } else {
            self.end_word(json);
            *json += mem::take(text);
        }
    }
}
