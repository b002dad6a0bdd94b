//! The sentinel that traces a request's text through a chat template: it is inserted into the conversation, and found
//! again in the prompt.

use std::collections::HashSet;
use std::mem;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Deserializer, Map, Value};

use crate::chat::conversation::{Conversation, Message};
use crate::grammar::Constraint;

/// Templates look these keys up in a tool, so they get no sentinel even if a token has the same name.
const TOOL_KEYS: [&str; 7] = ["name", "description", "parameters", "properties", "required", "type", "function"];

/// A rendered prompt, and the places in it where the request's text could start a control token.
pub struct RenderedPrompt {
    pub text: String,
    /// The byte offset just after each such character, in ascending order.
    pub untrusted_offsets: Vec<usize>,
}

impl RenderedPrompt {
    /// A prompt in which every control token is taken as it stands.
    pub fn trusted(text: String) -> Self {
        Self { text, untrusted_offsets: Vec::new() }
    }
}

/// One request's sentinel. To "mark" a character is to insert the sentinel after it.
pub struct Sentinel<'a> {
    /// The sentinel's text. It is digits, which no escaping or change of case alters, and random, so that no caller can
    /// send it.
    digits: String,
    start_chars: &'a [char],
    names: &'a HashSet<String>,
    /// The tokens that stay unmarked in assistant and system messages. See `ControlTokens::answer_markup`.
    answer_markup: &'a [String],
    has_marked: bool,
}

impl<'a> Sentinel<'a> {
    pub fn new(start_chars: &'a [char], names: &'a HashSet<String>, answer_markup: &'a [String]) -> Self {
        Self {
            digits: fastrand::u64(10_u64.pow(11)..10_u64.pow(12)).to_string(),
            start_chars,
            names,
            answer_markup,
            has_marked: false,
        }
    }

    /// Marks all of a conversation's text in place. Returns false if there was nothing to mark.
    pub fn mark(&mut self, conversation: &mut Conversation) -> bool {
        // Every field is named, so that a new one cannot be forgotten here.
        let Conversation { messages, tools, structured_output, variables, ending: _, thinking: _, reasoning_budget: _ } =
            conversation;
        for message in messages {
            self.mark_message(message);
        }
        if let Some(tools) = tools {
            for tool in &mut tools.offered {
                self.mark_object(&mut tool.function, Self::mark_text_and_name);
            }
            if let Some(preamble) = &mut tools.preamble {
                self.mark_start_chars(preamble, true);
            }
        }
        if let Some(Constraint::JsonSchema(schema)) = structured_output.as_mut().map(|output| &mut output.constraint) {
            self.mark_object(schema, Self::mark_text_and_name);
        }
        // Names stay unmarked in variables, because a variable may be meant to choose a token by its name.
        self.mark_object(variables, Self::mark_text);
        self.has_marked
    }

    /// Removes the sentinels from a prompt that was rendered from a marked conversation, and records where they were.
    pub fn remove_from(&self, marked: &str) -> RenderedPrompt {
        let mut text = String::with_capacity(marked.len());
        let mut untrusted_offsets = Vec::new();
        for piece in marked.split(&self.digits) {
            text += piece;
            untrusted_offsets.push(text.len());
        }
        // No sentinel follows the last piece.
        untrusted_offsets.pop();
        RenderedPrompt { text, untrusted_offsets }
    }

    fn mark_message(&mut self, message: &mut Message) {
        let Message { role, content, reasoning, calls, calls_text, call_id, other } = message;
        let allows_answer_markup = matches!(role.as_str(), "assistant" | "system");
        for text in reasoning.iter_mut().chain(calls_text).chain([content]) {
            self.mark_start_chars(text, allows_answer_markup);
        }
        for text in call_id.iter_mut().chain([role]) {
            self.mark_text(text);
        }
        for call in calls {
            for text in call.id.iter_mut().chain([&mut call.name]) {
                self.mark_text_and_name(text);
            }
            match &mut call.arguments {
                Value::String(json) if serde_json::from_str::<IgnoredAny>(json).is_ok() => self.mark_json_text(json),
                arguments => self.mark_value(arguments, Self::mark_text_and_name),
            }
        }
        self.mark_object(other, Self::mark_text);
    }

    fn mark_object(&mut self, fields: &mut Map<String, Value>, mark: fn(&mut Self, &mut String)) {
        for (mut name, mut value) in mem::take(fields) {
            mark(self, &mut name);
            self.mark_value(&mut value, mark);
            fields.insert(name, value);
        }
    }

    fn mark_value(&mut self, value: &mut Value, mark: fn(&mut Self, &mut String)) {
        match value {
            Value::String(text) => mark(self, text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mark_value(item, mark)),
            Value::Object(fields) => self.mark_object(fields, mark),
            _ => {}
        }
    }

    fn mark_text(&mut self, text: &mut String) {
        self.mark_start_chars(text, false);
    }

    /// Marks a string of a schema or of a tool call. A template may put such a string in brackets, so its first
    /// character is marked too if it begins with a control token's name.
    fn mark_text_and_name(&mut self, text: &mut String) {
        let name_start = text.chars().next().filter(|_| self.begins_with_name(text));
        self.mark_text(text);
        if let Some(first) = name_start {
            self.insert_at(text, &[first.len_utf8()]);
        }
    }

    fn begins_with_name(&self, text: &str) -> bool {
        bare_name(text).is_some_and(|name| self.names.contains(name)) && !TOOL_KEYS.contains(&text)
    }

    fn mark_start_chars(&mut self, text: &mut String, allows_answer_markup: bool) {
        // One flag for each byte, or none at all if no markup is allowed.
        let mut is_allowed = Vec::new();
        if allows_answer_markup {
            is_allowed.resize(text.len(), false);
            for (start, markup) in self.answer_markup.iter().flat_map(|markup| text.match_indices(markup.as_str())) {
                is_allowed[start..start + markup.len()].fill(true);
            }
        }
        let found = text.match_indices(self.start_chars).filter(|&(start, _)| is_allowed.get(start) != Some(&true));
        let offsets: Vec<_> = found.map(|(start, start_char)| start + start_char.len()).collect();
        self.insert_at(text, &offsets);
    }

    /// Marks valid JSON text, which a renderer may parse. To keep it valid, only its strings are marked, and an escape
    /// sequence counts as the character that it stands for.
    fn mark_json_text(&mut self, json: &mut String) {
        let mut offsets = Vec::new();
        let mut in_string = false;
        let mut is_at_name = false;
        let mut position = 0;
        while position < json.len() {
            let rest = &json[position..];
            let (character, length) = first_json_char(rest);
            let is_quote = rest.starts_with('"');
            if is_quote {
                in_string = !in_string;
            }
            position += length;
            if in_string && character.is_some_and(|character| is_at_name || self.start_chars.contains(&character)) {
                offsets.push(position);
            }
            let opens_string = is_quote && in_string;
            is_at_name = opens_string
                && String::deserialize(&mut Deserializer::from_str(rest))
                    .is_ok_and(|string| self.begins_with_name(&string));
        }
        self.insert_at(json, &offsets);
    }

    /// Inserts the sentinel at each of the ascending byte `offsets`.
    fn insert_at(&mut self, text: &mut String, offsets: &[usize]) {
        if offsets.is_empty() {
            return;
        }
        let mut marked = String::with_capacity(text.len() + offsets.len() * self.digits.len());
        let mut copied = 0;
        for &offset in offsets {
            marked.extend([&text[copied..offset], &self.digits]);
            copied = offset;
        }
        *text = marked + &text[copied..];
        self.has_marked = true;
    }
}

/// The first word between a token's brackets, such as `im_end`.
pub fn bare_name(text: &str) -> Option<&str> {
    text.split(['<', '>', '[', ']', '|', '｜', '/']).map(str::trim).find(|word| !word.is_empty())
}

/// Reads one character or escape sequence from the start of valid JSON text. Returns the character, which is `None` for
/// half of a surrogate pair, and the number of bytes read. An escape such as `\n` gives its letter.
fn first_json_char(json: &str) -> (Option<char>, usize) {
    match json.as_bytes() {
        [b'\\', b'u', ..] => (u32::from_str_radix(&json[2..6], 16).ok().and_then(char::from_u32), 6),
        [b'\\', escaped, ..] => (Some(char::from(*escaped)), 2),
        _ => {
            let character = json.chars().next();
            (character, character.map_or(0, char::len_utf8))
        }
    }
}
