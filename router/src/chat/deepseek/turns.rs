//! Writes what follows the system prompt, a turn at a time.

use std::collections::HashMap;

use super::prompt_text::{ASSISTANT, REMINDER, USER, V3_2_DEVELOPER};
use super::{DeepSeekRenderer, Version};
use crate::chat::conversation::Message;
use crate::chat::reasoning;
use crate::chat::renderer::ChatRenderer;

impl Version {
    /// Whether two neighbours are in one turn.
    pub(super) fn share_turn(self, one: &Message, next: &Message) -> bool {
        [one, next].iter().all(|message| message.role == "tool" || (self == Self::V4 && message.role == "user"))
    }
}

pub struct TurnWriter<'a> {
    renderer: &'a DeepSeekRenderer,
    text: String,
    /// If an answer is due, what comes before its `<think>` or `</think>`.
    answer_prefix: Option<&'static str>,
    /// The place of each of the latest calls, by its id.
    call_positions: HashMap<&'a str, usize>,
}

impl<'a> TurnWriter<'a> {
    pub fn new(renderer: &'a DeepSeekRenderer, text: String) -> Self {
        Self { renderer, text, answer_prefix: None, call_positions: HashMap::new() }
    }

    pub fn finish(self) -> String {
        self.text
    }

    pub fn write(&mut self, turn: &'a [Message], with_reasoning: bool) {
        let first = &turn[0];
        match (first.role.as_str(), self.renderer.version) {
            ("assistant", _) => self.write_answer(first, with_reasoning),
            ("system", _) => self.text += &first.content,
            ("latest_reminder", _) => self.text.extend([REMINDER, &first.content]),
            ("tool", Version::V3_2) => {
                self.text += "\n\n<function_results>";
                self.sort_results_by_call(turn)
                    .iter()
                    .for_each(|result| self.write_wrapped("\n<result>", result, "</result>"));
                self.text += "\n</function_results>";
                self.answer_prefix = Some("\n\n");
            }
            (role, Version::V3_2) => {
                // V3.2 opens an answer even where none was given.
                if self.answer_prefix.is_some() {
                    self.open_answer(false);
                }
                self.text += USER;
                self.write_wrapped(if role == "developer" { V3_2_DEVELOPER } else { "" }, first, "");
                self.answer_prefix = Some(ASSISTANT);
            }
            (_, Version::V4) => {
                for (index, message) in self.sort_results_by_call(turn).into_iter().enumerate() {
                    self.text += if index == 0 { USER } else { "\n\n" };
                    match message.role.as_str() {
                        "tool" => self.write_wrapped("<tool_result>", message, "</tool_result>"),
                        _ => self.write_wrapped("", message, ""),
                    }
                }
                self.answer_prefix = Some(ASSISTANT);
            }
        }
    }

    pub fn open_answer(&mut self, with_reasoning: bool) {
        self.text += self.answer_prefix.take().unwrap_or(ASSISTANT);
        self.text += if with_reasoning { reasoning::OPEN } else { reasoning::CLOSE };
    }

    fn write_wrapped(&mut self, before: &str, message: &Message, after: &str) {
        self.text.extend([before, &message.content, after]);
    }

    fn write_answer(&mut self, message: &'a Message, with_reasoning: bool) {
        if self.answer_prefix.is_some() || self.renderer.version == Version::V4 {
            self.open_answer(with_reasoning);
        }
        if with_reasoning {
            self.text.extend([message.reasoning.as_deref().unwrap_or_default(), reasoning::CLOSE]);
        }
        self.text += &message.content;
        if !message.calls.is_empty() {
            self.text.extend(["\n\n", &self.renderer.tool_syntax().write_history(&message.calls)]);
            let calls = message.calls.iter().enumerate();
            self.call_positions = calls.filter_map(|(position, call)| Some((call.id.as_deref()?, position))).collect();
        }
        self.text += &self.renderer.eos;
    }

    /// Results bear no ids in the prompt, so only their order tells which call each answers.
    fn sort_results_by_call(&self, turn: &'a [Message]) -> Vec<&'a Message> {
        let mut results: Vec<_> = turn.iter().filter(|message| message.role == "tool").collect();
        results
            .sort_by_key(|result| result.call_id.as_deref().and_then(|id| self.call_positions.get(id)).unwrap_or(&0));
        let mut results = results.into_iter();
        let mut next_result = |message: &Message| if message.role == "tool" { results.next() } else { None };
        turn.iter().map(|message| next_result(message).unwrap_or(message)).collect()
    }
}
