//! Recovers a custom tool's free text from the JSON arguments of the function that stands for it, as they stream.

use std::mem;

use serde_json::{Map, Value};

use crate::api::common::request::tools::CUSTOM_INPUT;

/// A streaming decoder of `{"input": "…"}`. Its pieces join to the same text however the arguments are divided.
///
/// Arguments in any other form are held back until they end. A sole string in them is then the input, and otherwise
/// they are passed on as they are, so that the client's tool can tell the model what is wrong.
pub struct CustomInputDecoder {
    /// What has yet to come before the input's first character, in reverse order and without white space.
    opening: Vec<char>,
    state: State,
    /// The text that has not been decoded: the arguments so far, or an unfinished escape.
    pending: String,
}

#[derive(PartialEq)]
enum State {
    Opening,
    InString,
    AfterString,
    OtherForm,
}

impl Default for CustomInputDecoder {
    fn default() -> Self {
        let opening = format!("{{\"{CUSTOM_INPUT}\":\"").chars().rev().collect();
        Self { opening, state: State::Opening, pending: String::new() }
    }
}

impl CustomInputDecoder {
    /// Decodes a call's whole arguments.
    pub fn decode(arguments: &str) -> String {
        let mut decoder = Self::default();
        decoder.push(arguments) + &decoder.finish()
    }

    /// Takes the next piece of the arguments, and returns the input that is now certain.
    pub fn push(&mut self, arguments: &str) -> String {
        let mut input = String::new();
        for character in arguments.chars() {
            match self.state {
                State::Opening => self.read_opening(character),
                State::InString => self.read_string(character, &mut input),
                State::AfterString => break,
                State::OtherForm => self.pending.push(character),
            }
        }
        input
    }

    /// Returns the rest of the input, once the arguments have ended.
    pub fn finish(self) -> String {
        let Ok(arguments) = serde_json::from_str::<Map<String, Value>>(&self.pending) else { return self.pending };
        let sole_value = arguments.values().next().filter(|_| arguments.len() == 1);
        match arguments.get(CUSTOM_INPUT).or(sole_value) {
            Some(Value::String(input)) => input.clone(),
            Some(other) if arguments.contains_key(CUSTOM_INPUT) => other.to_string(),
            None if arguments.is_empty() => String::new(),
            _ => self.pending,
        }
    }

    fn read_opening(&mut self, character: char) {
        self.pending.push(character);
        if character.is_ascii_whitespace() {
            return;
        }
        if self.opening.pop() != Some(character) {
            self.state = State::OtherForm;
        } else if self.opening.is_empty() {
            self.pending.clear();
            self.state = State::InString;
        }
    }

    fn read_string(&mut self, character: char, input: &mut String) {
        if self.pending.is_empty() {
            match character {
                '"' => self.state = State::AfterString,
                '\\' => self.pending.push(character),
                _ => input.push(character),
            }
            return;
        }
        self.pending.push(character);
        match serde_json::from_str::<String>(&format!("\"{}\"", self.pending)) {
            Ok(decoded) => {
                self.pending.clear();
                input.push_str(&decoded);
            }
            Err(_) if is_unfinished_escape(&self.pending) => {}
            // An escape that JSON lacks, such as a regex's `\d`, stays as the model wrote it.
            Err(_) if self.pending.chars().count() == 2 => input.push_str(&mem::take(&mut self.pending)),
            // This character broke off a `\u` escape and is no part of it.
            Err(_) => {
                self.pending.pop();
                input.push_str(&mem::take(&mut self.pending));
                self.read_string(character, input);
            }
        }
    }
}

/// True if `text` is the start of a `\u` escape, or of two that make a surrogate pair.
fn is_unfinished_escape(text: &str) -> bool {
    const PAIR: &str = r"\uXXXX\uXXXX";
    let fits = |(given, wanted): (char, char)| if wanted == 'X' { given.is_ascii_hexdigit() } else { given == wanted };
    text.len() < PAIR.len() && text.chars().zip(PAIR.chars()).all(fits)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn decode_by_character(arguments: &str) -> String {
        let mut decoder = CustomInputDecoder::default();
        let input: String = arguments.chars().map(|character| decoder.push(&character.to_string())).collect();
        input + &decoder.finish()
    }

    #[test]
    fn any_text_survives_json() {
        let mut random = fastrand::Rng::with_seed(0);
        let alphabet = ['a', 'u', '"', '\\', '\n', '\u{1}', ' ', '}', '海', '🐙'];
        for _ in 0..500 {
            let text: String = (0..random.usize(..12)).map(|_| random.choice(alphabet).unwrap()).collect();
            let compact = json!({"input": text}).to_string();
            let spaced = format!("{:#}", json!({"input": text, "more": 1}));
            let ascii = compact.replace('海', r"\u6d77").replace('🐙', r"\ud83d\uDC19");
            for arguments in [compact, spaced, ascii] {
                assert_eq!(decode_by_character(&arguments), text, "{arguments}");
                assert_eq!(CustomInputDecoder::decode(&arguments), text, "{arguments}");
            }
        }
    }

    #[test]
    fn arguments_in_another_form_are_not_lost() {
        for (arguments, input) in [
            (r#"{"patch": "a\nb"}"#, "a\nb"),
            (r#"{"why": "x", "input": "a"}"#, "a"),
            (r#"{"input": [1]}"#, "[1]"),
            (r#"{"a": "x", "b": "y"}"#, r#"{"a": "x", "b": "y"}"#),
            (r#"{"input": "\d+ \u12"}"#, r"\d+ \u12"),
            (r#"{"input": "\ud83d!"}"#, r"\ud83d!"),
            (r#"{"input": "cut of"#, "cut of"),
            ("{}", ""),
            ("not JSON", "not JSON"),
        ] {
            assert_eq!(decode_by_character(arguments), input, "{arguments}");
        }
    }
}
