//! A grammar under construction. Each method returns an expression, for use in later rules.

use std::collections::HashMap;
use std::fmt::Write;
use std::num::NonZeroU32;

use serde_json::Value;

use super::{Constraint, Schema, schema};
use crate::limits::MAX_GRAMMAR_BYTES;
use crate::text::Tokenizer;

const ANY_TEXT: &str = "/(?s:.*)/";

/// Definitions that repeat add nothing to a grammar's length, but each takes time to make.
pub const MAX_DEFINED_BYTES: usize = 20 * MAX_GRAMMAR_BYTES;

pub struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    rules: String,
    /// By definition, so that each is written once.
    names: HashMap<String, String>,
    defined_bytes: usize,
}

impl<'a> Lark<'a> {
    /// Special ones too, which no text matches.
    pub const ANY_TOKENS: &'static str = "<[*]>*";

    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, rules: String::new(), names: HashMap::new(), defined_bytes: 0 }
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.rules)
    }

    /// Whether it will be refused, whatever is added.
    pub fn is_too_long(&self) -> bool {
        self.rules.len() > MAX_GRAMMAR_BYTES || self.is_too_repetitive()
    }

    pub fn is_too_repetitive(&self) -> bool {
        self.defined_bytes > MAX_DEFINED_BYTES
    }

    /// Names an expression, so that it can be used twice or be repeated.
    pub fn rule(&mut self, body: &str) -> String {
        self.define("rule", "", body)
    }

    /// A name in capitals makes a terminal, which is matched as one regex.
    fn define(&mut self, prefix: &str, options: &str, body: &str) -> String {
        self.defined_bytes += body.len();
        let number = self.names.len() + 1;
        let name = self.names.entry(format!("{prefix}{options}: {body}")).or_insert_with(|| {
            let _ = writeln!(self.rules, "{prefix}_{number}{options}: {body}");
            format!("{prefix}_{number}")
        });
        name.clone()
    }

    /// Exactly this text, in ordinary tokens.
    pub fn text(text: &str) -> String {
        Value::from(text).to_string()
    }

    /// Exactly this text, with each marker in it as the model's own token if it has one.
    pub fn markup(&self, mut text: &str) -> String {
        let mut pieces = Vec::new();
        while let Some((id, span)) = self.tokenizer.find_marker(text) {
            pieces.extend((span.start > 0).then(|| Self::text(&text[..span.start])));
            pieces.push(format!("<[{id}]>"));
            text = &text[span.end..];
        }
        pieces.extend((!text.is_empty()).then(|| Self::text(text)));
        pieces.join(" ")
    }

    /// Any text that does not spell out the marker.
    pub fn text_without(&mut self, marker: &str) -> String {
        self.define("TEXT", "", &format!("{ANY_TEXT} & ~({ANY_TEXT} {} {ANY_TEXT})", Self::text(marker)))
    }

    /// Text of a bounded number of characters, none of which is `letter`. With a longer marker to keep out,
    /// llguidance would run out of fuel at a bound of a few hundred.
    pub fn sized_text_without(letter: char, min: u64, max: Option<u64>) -> String {
        let max = max.map(|max| max.to_string()).unwrap_or_default();
        format!("/[^{letter}]{{{min},{max}}}/")
    }

    /// An expression of terminals, then markup. They make one terminal as far as the first marker token,
    /// or the text would take the markup's first characters for its own.
    pub fn text_then(&mut self, text: &str, markup: &str) -> String {
        let (plain, rest) =
            markup.split_at(self.tokenizer.find_marker(markup).map_or(markup.len(), |(_, at)| at.start));
        let text = if plain.is_empty() { text.into() } else { format!("({text}) {}", Self::text(plain)) };
        format!("{} {}", self.define("TEXT", "", &text), self.markup(rest))
    }

    /// Any text, up to and including the first occurrence of the marker.
    pub fn text_through(&mut self, marker: &str) -> String {
        if self.tokenizer.find_marker(marker).is_none() {
            return self.define("rule", "[lazy]", &format!("{ANY_TEXT} {}", Self::text(marker)));
        }
        let text = self.text_without(marker);
        self.text_then(&text, marker)
    }

    /// The same, with the marker forced after `max` tokens. `None` unless the marker is one token.
    pub fn max_tokens_through(&mut self, marker: &str, max: NonZeroU32) -> Option<String> {
        let (id, text) = (self.tokenizer.marker_id(marker)?, self.text_without(marker));
        Some(format!("{} <[{id}]>", self.define("rule", &format!("[max_tokens={max}]"), &text)))
    }

    /// Any tokens, of which the first is not the marker's.
    pub fn tokens_not_starting_with(&self, marker: &str) -> String {
        let any = Self::ANY_TOKENS;
        self.tokenizer.marker_id(marker).map_or_else(|| any.into(), |id| format!("(<[^{id}]> {any})?"))
    }

    pub fn constraint(&mut self, constraint: &Constraint) -> String {
        match constraint {
            Constraint::JsonSchema(schema) => self.json(schema, true),
            Constraint::Regex(regex) => self.rule(&regex_literal(regex)),
        }
    }

    /// Unless `is_strict`, keywords that cannot be enforced are passed over rather than refused.
    pub fn json(&mut self, schema: &Schema, is_strict: bool) -> String {
        self.rule(&format!("%json {}", schema::prepare(schema, is_strict)))
    }
}

/// Lark ends a regex at a slash. `\d` would take the digits of every script.
fn regex_literal(regex: &str) -> String {
    let (mut literal, mut characters) = (String::from("/"), regex.chars());
    while let Some(next) = characters.next() {
        let escaped = if next == '\\' { characters.next() } else { None };
        match (next, escaped) {
            ('/', _) | (_, Some('/')) => literal.push_str(r"\x2F"),
            ('\n', _) | (_, Some('\n')) => literal.push_str(r"\n"),
            (_, Some('d')) => literal.push_str("[0-9]"),
            (_, Some(escaped)) => literal.extend(['\\', escaped]),
            // Kept as invalid as it was, without escaping the closing slash.
            ('\\', None) => literal.push_str(r"\x"),
            _ => literal.push(next),
        }
    }
    literal + "/"
}
