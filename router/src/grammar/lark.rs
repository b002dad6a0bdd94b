//! A grammar under construction. Each method returns an expression, for use in later rules.

use std::fmt::Write;
use std::num::NonZeroU32;

use serde_json::Value;

use super::{Pattern, Schema, schema};
use crate::text::Tokenizer;

const ANY_TEXT: &str = "/(?s:.*)/";

pub struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    rules: String,
    count: usize,
}

impl<'a> Lark<'a> {
    /// Special ones too, which no text matches.
    pub const ANY_TOKENS: &'static str = "<[*]>*";

    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, rules: String::new(), count: 0 }
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.rules)
    }

    /// Names an expression, so that it can be used twice or be repeated.
    pub fn rule(&mut self, body: &str) -> String {
        self.define("rule", "", body)
    }

    /// A name in capitals makes a terminal, which is matched as one regex.
    fn define(&mut self, stem: &str, options: &str, body: &str) -> String {
        self.count += 1;
        let name = format!("{stem}_{}", self.count);
        let _ = writeln!(self.rules, "{name}{options}: {body}");
        name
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

    /// Any text, up to and including the first occurrence of the marker.
    pub fn text_through(&mut self, marker: &str) -> String {
        match self.tokenizer.find_marker(marker) {
            Some((_, span)) => format!("{} {}", self.text_without(marker), self.markup(&marker[span.start..])),
            None => self.define("rule", "[lazy]", &format!("{ANY_TEXT} {}", Self::text(marker))),
        }
    }

    /// The same, with the marker forced after `most` tokens. `None` unless the marker is one token.
    pub fn few_tokens_through(&mut self, marker: &str, most: NonZeroU32) -> Option<String> {
        let (id, text) = (self.tokenizer.marker_id(marker)?, self.text_without(marker));
        Some(format!("{} <[{id}]>", self.define("rule", &format!("[max_tokens={most}]"), &text)))
    }

    /// Any tokens, of which the first is not the marker's.
    pub fn tokens_not_opened_by(&self, marker: &str) -> String {
        let any = Self::ANY_TOKENS;
        self.tokenizer.marker_id(marker).map_or_else(|| any.into(), |id| format!("(<[^{id}]> {any})?"))
    }

    pub fn pattern(&mut self, pattern: &Pattern) -> String {
        match pattern {
            Pattern::Json(schema) => self.json(schema, true),
            Pattern::Regex(regex) => self.rule(&regex_literal(regex)),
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
