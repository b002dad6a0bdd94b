//! Puts a marker after certain characters in all of a conversation's text, and finds it again in the prompt.

use std::collections::HashSet;
use std::mem;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Deserializer, Map, Value};

use super::{RenderedPrompt, bare_name};
use crate::chat::conversation::{Conversation, Message};
use crate::grammar::Constraint;

/// Templates look these up in a tool, so they stay unmarked even if a token has such a name.
const STRUCTURE: [&str; 7] = ["name", "description", "parameters", "properties", "required", "type", "function"];

pub struct Sentinel<'a> {
    /// Digits, which no escaping or change of case alters. They are random, so that no caller can send them.
    digits: String,
    start_chars: &'a [char],
    names: &'a HashSet<String>,
    /// Left unmarked in what the assistant has said, and in the instructions to it.
    answer_markup: Vec<String>,
    has_marked: bool,
}

impl<'a> Sentinel<'a> {
    pub fn new(start_chars: &'a [char], names: &'a HashSet<String>, answer_markup: Vec<String>) -> Self {
        Self {
            digits: fastrand::u64(10_u64.pow(11)..10_u64.pow(12)).to_string(),
            start_chars,
            names,
            answer_markup,
            has_marked: false,
        }
    }

    /// A marked copy, unless there is nothing to mark.
    pub fn mark(&mut self, conversation: &Conversation) -> Option<Conversation> {
        let mut copy = conversation.clone();
        let Conversation { messages, tools, format, variables, ending: _, thinking: _, reasoning_budget: _ } =
            &mut copy;
        messages.iter_mut().for_each(|message| self.message(message));
        if let Some(tools) = tools {
            tools.offered.iter_mut().for_each(|tool| self.object(&mut tool.function, Self::data));
            tools.preamble.iter_mut().for_each(|preamble| self.text(preamble, true));
        }
        if let Some(Constraint::JsonSchema(schema)) = format.as_mut().map(|format| &mut format.constraint) {
            self.object(schema, Self::data);
        }
        // A variable may be meant to choose a token by its name.
        self.object(variables, Self::prose);
        self.has_marked.then_some(copy)
    }

    pub fn remove_from(&self, marked: &str) -> RenderedPrompt {
        let (mut text, mut untrusted_offsets) = (String::with_capacity(marked.len()), Vec::new());
        for piece in marked.split(&self.digits) {
            text += piece;
            untrusted_offsets.push(text.len());
        }
        untrusted_offsets.pop();
        RenderedPrompt { text, untrusted_offsets }
    }

    fn message(&mut self, message: &mut Message) {
        let Message { role, content, reasoning, calls, call_id, other } = message;
        let may_have_markup = matches!(role.as_str(), "assistant" | "system");
        reasoning.iter_mut().chain([content]).for_each(|text| self.text(text, may_have_markup));
        call_id.iter_mut().chain([role]).for_each(|text| self.prose(text));
        for call in calls {
            call.id.iter_mut().chain([&mut call.name]).for_each(|text| self.data(text));
            match &mut call.arguments {
                Value::String(json) if serde_json::from_str::<IgnoredAny>(json).is_ok() => self.json_text(json),
                arguments => self.value(arguments, Self::data),
            }
        }
        self.object(other, Self::prose);
    }

    fn object(&mut self, fields: &mut Map<String, Value>, mark: fn(&mut Self, &mut String)) {
        for (mut name, mut value) in mem::take(fields) {
            mark(self, &mut name);
            self.value(&mut value, mark);
            fields.insert(name, value);
        }
    }

    fn value(&mut self, value: &mut Value, mark: fn(&mut Self, &mut String)) {
        match value {
            Value::String(text) => mark(self, text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.value(item, mark)),
            Value::Object(fields) => self.object(fields, mark),
            _ => {}
        }
    }

    fn prose(&mut self, text: &mut String) {
        self.text(text, false);
    }

    /// A string of a schema or a call, which a template may put in brackets.
    fn data(&mut self, text: &mut String) {
        let first = text.chars().next().filter(|_| self.begins_with_name(text));
        self.prose(text);
        self.insert_at(text, first.map(char::len_utf8).as_slice());
    }

    fn begins_with_name(&self, text: &str) -> bool {
        bare_name(text).is_some_and(|name| self.names.contains(name)) && !STRUCTURE.contains(&text)
    }

    fn text(&mut self, text: &mut String, may_have_markup: bool) {
        let spared = if may_have_markup { self.answer_markup.as_slice() } else { &[] };
        let mut is_spared = vec![false; if spared.is_empty() { 0 } else { text.len() }];
        for (start, markup) in spared.iter().flat_map(|markup| text.match_indices(markup.as_str())) {
            is_spared[start..start + markup.len()].fill(true);
        }
        let start_chars =
            text.match_indices(self.start_chars).filter(|&(start, _)| is_spared.get(start) != Some(&true));
        let offsets: Vec<_> = start_chars.map(|(start, start_char)| start + start_char.len()).collect();
        self.insert_at(text, &offsets);
    }

    /// Valid JSON, which an encoding may parse. So only its strings are marked, and an escape counts as what it means.
    fn json_text(&mut self, json: &mut String) {
        let (mut offsets, mut in_string, mut is_at_name, mut end) = (Vec::new(), false, false, 0);
        while let Some(written) = json[end..].chars().next() {
            let (meant, length) = match (written, json.as_bytes().get(end + 1)) {
                ('\\', Some(b'u')) => {
                    (u32::from_str_radix(&json[end + 2..end + 6], 16).ok().and_then(char::from_u32), 6)
                }
                ('\\', escaped) => (escaped.map(|&byte| char::from(byte)), 2),
                _ => (Some(written), written.len_utf8()),
            };
            in_string ^= written == '"';
            if in_string && meant.is_some_and(|meant| is_at_name || self.start_chars.contains(&meant)) {
                offsets.push(end + length);
            }
            let opened = (in_string && written == '"').then(|| &json[end..]);
            let string = opened.and_then(|rest| String::deserialize(&mut Deserializer::from_str(rest)).ok());
            is_at_name = string.is_some_and(|string| self.begins_with_name(&string));
            end += length;
        }
        self.insert_at(json, &offsets);
    }

    fn insert_at(&mut self, text: &mut String, offsets: &[usize]) {
        if offsets.is_empty() {
            return;
        }
        let (mut marked, mut done) = (String::with_capacity(text.len() + offsets.len() * self.digits.len()), 0);
        for &offset in offsets {
            marked.extend([&text[done..offset], &self.digits]);
            done = offset;
        }
        *text = marked + &text[done..];
        self.has_marked = true;
    }
}
