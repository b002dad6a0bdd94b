//! `Lark`, a builder of grammars in llguidance's Lark syntax.

use std::collections::HashMap;
use std::fmt::Write;
use std::num::NonZeroU32;

use serde_json::Value;

use super::StructuredOutput;
use super::constraint::{Constraint, Schema};
use super::schema;
use crate::limits::MAX_GRAMMAR_BYTES;
use crate::text::Tokenizer;

const ANY_TEXT: &str = "/(?s:.*)/";

/// The limit on the total size of all definitions, repeats included. A repeat adds nothing to the grammar's length, but
/// takes time to build.
pub const MAX_DEFINED_BYTES: usize = 20 * MAX_GRAMMAR_BYTES;

/// A grammar under construction. Its methods return Lark expressions, for use in later rules.
pub struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    /// The text of the rules defined so far.
    rules: String,
    /// The name of each rule, by its definition, so that each is written only once.
    names: HashMap<String, String>,
    defined_bytes: usize,
    /// A NUL and the request's own grammar, if it has one. It is compiled apart, so that it cannot reach these rules.
    user_grammar: String,
}

impl<'a> Lark<'a> {
    /// Matches any tokens, including special ones, which no expression of text matches.
    pub const ANY_TOKENS: &'static str = "<[*]>*";

    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, rules: String::new(), names: HashMap::new(), defined_bytes: 0, user_grammar: String::new() }
    }

    /// Returns the grammar's text, with `start` as the expression of its start rule.
    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}{}", self.rules, self.user_grammar)
    }

    /// True if the grammar will be refused for its size, so that building more of it is wasted work.
    pub fn is_too_long(&self) -> bool {
        self.rules.len() > MAX_GRAMMAR_BYTES || self.is_too_repetitive()
    }

    pub fn is_too_repetitive(&self) -> bool {
        self.defined_bytes > MAX_DEFINED_BYTES
    }

    /// Defines a rule, and returns its name, which can be used twice or be repeated.
    pub fn rule(&mut self, body: &str) -> String {
        self.define("rule", "", body)
    }

    /// Defines `{prefix}_{number}`. In Lark, a name in capitals is a terminal, which is matched as one regex.
    fn define(&mut self, prefix: &str, options: &str, body: &str) -> String {
        self.defined_bytes += body.len();
        let number = self.names.len() + 1;
        let name = self.names.entry(format!("{prefix}{options}: {body}")).or_insert_with(|| {
            let _ = writeln!(self.rules, "{prefix}_{number}{options}: {body}");
            format!("{prefix}_{number}")
        });
        name.clone()
    }

    /// Matches exactly this text, in ordinary tokens.
    pub fn text(text: &str) -> String {
        Value::from(text).to_string()
    }

    /// Matches exactly this text, with each marker in it as the model's own token if it has one.
    pub fn markup(&self, mut text: &str) -> String {
        let mut pieces = Vec::new();
        while let Some(marker) = self.tokenizer.find_marker(text) {
            if marker.bytes.start > 0 {
                pieces.push(Self::text(&text[..marker.bytes.start]));
            }
            pieces.push(format!("<[{}]>", marker.id));
            text = &text[marker.bytes.end..];
        }
        if !text.is_empty() {
            pieces.push(Self::text(text));
        }
        pieces.join(" ")
    }

    /// Matches any text that does not contain `marker`.
    pub fn text_without(&mut self, marker: &str) -> String {
        self.define("TEXT", "", &format!("{ANY_TEXT} & ~({ANY_TEXT} {} {ANY_TEXT})", Self::text(marker)))
    }

    /// Matches `min` to `max` characters, none of which is `excluded`. If a whole marker were excluded in place of one
    /// character, llguidance would run out of fuel at a bound of a few hundred.
    pub fn sized_text_without(excluded: char, min: u64, max: Option<u64>) -> String {
        let max = max.map(|max| max.to_string()).unwrap_or_default();
        format!("/[^{excluded}]{{{min},{max}}}/")
    }

    /// Matches the expression of terminals `text`, then `markup`. Up to the first marker token they are one terminal,
    /// or `text` would consume the markup's first characters.
    pub fn text_then(&mut self, text: &str, markup: &str) -> String {
        let first_marker = self.tokenizer.find_marker(markup);
        let (plain, rest) = markup.split_at(first_marker.map_or(markup.len(), |marker| marker.bytes.start));
        let text = if plain.is_empty() { text.into() } else { format!("({text}) {}", Self::text(plain)) };
        format!("{} {}", self.define("TEXT", "", &text), self.markup(rest))
    }

    /// Matches any text, up to and including the first occurrence of `marker`.
    pub fn text_through(&mut self, marker: &str) -> String {
        if self.tokenizer.find_marker(marker).is_none() {
            return self.define("rule", "[lazy]", &format!("{ANY_TEXT} {}", Self::text(marker)));
        }
        let text = self.text_without(marker);
        self.text_then(&text, marker)
    }

    /// Matches as `text_through` does, but forces `marker` after `max_tokens`. Returns `None` unless `marker` is one
    /// token.
    pub fn max_tokens_through(&mut self, marker: &str, max_tokens: NonZeroU32) -> Option<String> {
        let id = self.tokenizer.marker_id(marker)?;
        let text = self.text_without(marker);
        let bounded_text = self.define("rule", &format!("[max_tokens={max_tokens}]"), &text);
        Some(format!("{bounded_text} <[{id}]>"))
    }

    /// Matches any tokens, of which the first is not `marker`.
    pub fn tokens_not_starting_with(&self, marker: &str) -> String {
        let any = Self::ANY_TOKENS;
        self.tokenizer.marker_id(marker).map_or_else(|| any.into(), |id| format!("(<[^{id}]> {any})?"))
    }

    /// Matches the text that `output` asks for.
    pub fn structured_output(&mut self, output: &StructuredOutput) -> String {
        match &output.constraint {
            Constraint::JsonSchema(schema) => self.json(schema, output.is_strict),
            Constraint::Regex(regex) => self.rule(&regex_literal(regex)),
            Constraint::Choice(texts) => {
                self.rule(&Vec::from_iter(texts.iter().map(|text| Self::text(text))).join(" | "))
            }
            Constraint::Grammar(grammar) => {
                self.user_grammar = format!("\0{grammar}");
                "@user".into()
            }
        }
    }

    /// Matches JSON that fits `schema`. Unless `is_strict`, a keyword that cannot be enforced is ignored rather than
    /// refused.
    pub fn json(&mut self, schema: &Schema, is_strict: bool) -> String {
        self.rule(&format!("%json {}", schema::prepare(schema, is_strict)))
    }
}

/// Writes a regex as a Lark literal. Slashes, newlines and NULs are escaped, since they would end it, and `\d` becomes
/// `[0-9]`, since it would match the digits of every script.
fn regex_literal(regex: &str) -> String {
    let mut literal = String::from("/");
    let mut characters = regex.chars();
    while let Some(next) = characters.next() {
        let escaped = if next == '\\' { characters.next() } else { None };
        match (next, escaped) {
            ('/', _) | (_, Some('/')) => literal.push_str(r"\x2F"),
            ('\n', _) | (_, Some('\n')) => literal.push_str(r"\n"),
            ('\0', _) | (_, Some('\0')) => literal.push_str(r"\x00"),
            (_, Some('d')) => literal.push_str("[0-9]"),
            (_, Some(escaped)) => literal.extend(['\\', escaped]),
            // A trailing backslash stays invalid, but must not escape the closing slash.
            ('\\', None) => literal.push_str(r"\x"),
            _ => literal.push(next),
        }
    }
    literal + "/"
}
