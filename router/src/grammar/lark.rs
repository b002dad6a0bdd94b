//! `Lark`, a builder of grammars in llguidance's Lark syntax.

use std::collections::HashMap;
use std::fmt::Write;
use std::num::NonZeroU32;

use serde_json::Value;

use super::StructuredOutput;
use super::any_order::RequiredOrder;
use super::constraint::{Constraint, Schema};
use super::schema::{Budget, ElementSyntax, Enforcement, Refusal, Types, ValueGraph};
use crate::text::Tokenizer;

const ANY_TEXT: &str = "/(?s:.*)/";

/// Stands for the name of rules that are yet to be numbered. No expression contains it.
const UNNUMBERED: &str = "\0";

/// A grammar under construction. Its methods return Lark expressions, for use in later rules.
pub struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    /// The text of the rules defined so far.
    rules: String,
    /// The name of each rule, by its definition, so that each is written only once.
    names: HashMap<String, String>,
    num_names: usize,
    /// How much is enforced of a schema that is not strict.
    leniency: Enforcement,
    has_lenient_schema: bool,
    /// The budgets are separate, so that no schema that may be weakened can get a strict one refused.
    strict_budget: Budget,
    lenient_budget: Budget,
    /// The reason why the first strict schema that failed cannot be enforced.
    refusal: Option<Refusal>,
    /// A NUL and the request's own grammar, if it has one. It is compiled apart, so that it cannot reach these rules.
    user_grammar: String,
}

impl<'a> Lark<'a> {
    /// Matches any tokens, including special ones, which no expression of text matches.
    pub const ANY_TOKENS: &'static str = "<[*]>*";

    pub(super) fn new(tokenizer: &'a Tokenizer, leniency: Enforcement) -> Self {
        Self {
            tokenizer,
            rules: String::new(),
            names: HashMap::new(),
            num_names: 0,
            leniency,
            has_lenient_schema: false,
            strict_budget: Budget::new(Enforcement::Strict),
            lenient_budget: Budget::new(leniency),
            refusal: None,
            user_grammar: String::new(),
        }
    }

    /// True if a lower `leniency` could give another grammar.
    pub(super) fn has_lenient_schema(&self) -> bool {
        self.has_lenient_schema
    }

    /// Returns the grammar's text, with `start` as the expression of its start rule.
    pub(super) fn finish(self, start: &str) -> Result<String, Refusal> {
        self.refusal.map_or_else(|| Ok(format!("start: {start}\n{}{}", self.rules, self.user_grammar)), Err)
    }

    /// Defines a rule, and returns its name, which can be used twice or be repeated.
    pub fn rule(&mut self, body: &str) -> String {
        self.define("rule", "", body)
    }

    /// Defines a terminal, which is matched as one regex, and returns its name.
    pub fn terminal(&mut self, body: &str) -> String {
        self.define("TEXT", "", body)
    }

    /// Returns the name of a rule that `define_declared` defines later, so that rules can refer to it before then.
    pub(super) fn declare(&mut self) -> String {
        self.new_name("rule")
    }

    pub(super) fn define_declared(&mut self, name: &str, body: &str) {
        let _ = writeln!(self.rules, "{name}: {body}");
    }

    /// Adds the lines that `write` returns, which define rules whose names start with the name that it is given.
    pub(super) fn recursive_rules(&mut self, write: impl FnOnce(&str) -> String) -> String {
        let lines = write(UNNUMBERED);
        self.define_once("rule", lines.clone(), |name| lines.replace(UNNUMBERED, name))
    }

    /// Defines `{prefix}_{number}`. In Lark, a name in capitals is a terminal.
    fn define(&mut self, prefix: &str, options: &str, body: &str) -> String {
        self.define_once(prefix, format!("{prefix}{options}: {body}"), |name| format!("{name}{options}: {body}\n"))
    }

    fn define_once(&mut self, prefix: &str, definition: String, write: impl FnOnce(&str) -> String) -> String {
        if let Some(name) = self.names.get(&definition) {
            return name.clone();
        }
        let name = self.new_name(prefix);
        self.rules += &write(&name);
        self.names.insert(definition, name.clone());
        name
    }

    fn new_name(&mut self, prefix: &str) -> String {
        self.num_names += 1;
        format!("{prefix}_{}", self.num_names)
    }

    /// Matches exactly this text, in ordinary tokens.
    pub fn text(text: &str) -> String {
        // llguidance takes JSON's string literals, but DEL only as an escape.
        Value::from(text).to_string().replace('\x7F', r"\u007F")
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
        self.terminal(&without(marker))
    }

    /// Matches the expression of terminals `text`, then `markup`. Up to the first marker token they are one terminal,
    /// or `text` would consume the markup's first characters.
    pub fn text_then(&mut self, text: &str, markup: &str) -> String {
        let first_marker = self.tokenizer.find_marker(markup);
        let (plain, rest) = markup.split_at(first_marker.map_or(markup.len(), |marker| marker.bytes.start));
        let text = if plain.is_empty() { text.into() } else { format!("({text}) {}", Self::text(plain)) };
        format!("{} {}", self.terminal(&text), self.markup(rest))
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
        let text = without(marker);
        // After a `max_tokens`, llguidance has room for only 255 more nested grammars, and each bounded string or
        // number is one. So this is nested too, and `compiled_first` can put the others before it.
        let bounded_text = self.rule(&format!("%lark {{ start[max_tokens={max_tokens}]: {text}\n}}"));
        Some(format!("{bounded_text} <[{id}]>"))
    }

    /// Matches nothing, but makes llguidance compile `expression` before what follows. See `max_tokens_through`.
    pub fn compiled_first(expression: &str) -> String {
        format!("({expression})~0")
    }

    /// Matches any tokens, of which the first is not `marker`.
    pub fn tokens_not_starting_with(&self, marker: &str) -> String {
        let any = Self::ANY_TOKENS;
        self.tokenizer.marker_id(marker).map_or_else(|| any.into(), |id| format!("(<[^{id}]> {any})?"))
    }

    /// Matches the text that `output` asks for.
    pub fn structured_output(&mut self, output: &StructuredOutput) -> String {
        match &output.constraint {
            Constraint::JsonSchema(schema) => {
                self.json_of_types(schema, Types::ALL, output.is_strict, RequiredOrder::AsListed)
            }
            Constraint::Regex(regex) => self.rule(&regex_literal(regex)),
            Constraint::Choice(texts) => {
                // One terminal is far quicker to match than one for each text.
                let choices = self.terminal(&Vec::from_iter(texts.iter().map(|text| Self::text(text))).join(" | "));
                self.rule(&choices)
            }
            Constraint::Grammar(grammar) => {
                self.user_grammar = format!("\0{grammar}");
                "@user".into()
            }
        }
    }

    /// Matches a tool's arguments as one JSON object. Unless `is_strict`, what cannot be enforced is ignored rather
    /// than refused.
    pub fn json(&mut self, schema: &Schema, is_strict: bool) -> String {
        self.json_of_types(schema, Types::OBJECT, is_strict, RequiredOrder::Any)
    }

    fn json_of_types(&mut self, schema: &Schema, types: Types, is_strict: bool, order: RequiredOrder) -> String {
        self.compile(schema, types, is_strict).map(|graph| graph.write_json(self, order)).unwrap_or_default()
    }

    /// Matches a tool's arguments as one element each, in any order, and then the expression `end`. Returns `None` if
    /// the syntax cannot write them, as when a name contains its `name_end`, or cannot hold them to a strict schema.
    pub fn try_elements(
        &mut self,
        syntax: &ElementSyntax,
        schema: &Schema,
        is_strict: bool,
        end: &str,
    ) -> Option<String> {
        let graph = self.compile(schema, Types::OBJECT, is_strict)?;
        let fits = graph.fits_elements(syntax) && !(is_strict && graph.loses_keywords(syntax));
        fits.then(|| graph.write_elements(self, syntax, end))
    }

    /// Returns `None` if the schema is refused, which `finish` then reports.
    fn compile<'s>(&mut self, schema: &'s Schema, types: Types, is_strict: bool) -> Option<ValueGraph<'s>> {
        self.has_lenient_schema |= !is_strict;
        let graph = if is_strict {
            ValueGraph::build(schema, types, Enforcement::Strict, &mut self.strict_budget)
        } else {
            self.lenient_budget.with_half(|budget| ValueGraph::build(schema, types, self.leniency, budget))
        };
        graph.map_err(|refusal| self.refusal.get_or_insert(refusal)).ok()
    }
}

fn without(marker: &str) -> String {
    format!("{ANY_TEXT} & ~({ANY_TEXT} {} {ANY_TEXT})", Lark::text(marker))
}

/// Writes a regex as a Lark literal. Slashes, newlines and NULs are escaped, since they would end it, and `\d` becomes
/// `[0-9]`, since it would match the digits of every script.
pub(super) fn regex_literal(regex: &str) -> String {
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
