//! The turns of a DeepSeek prompt, which follow its system prompt.

use std::collections::HashMap;

use super::prompt_text::{ASSISTANT, REMINDER, USER, V3_2_DEVELOPER};
use super::version::Version;
use crate::chat::conversation::Message;
use crate::chat::reasoning;

/// Appends a conversation to a prompt, one turn at a time.
pub struct TurnWriter<'a> {
    version: Version,
    eos: &'a str,
    text: String,
    /// The text that comes before the next answer's `<think>` or `</think>`. `None` unless an answer is due.
    answer_prefix: Option<&'static str>,
    /// The position of each tool call within the last message that had any, by the call's id.
    call_positions: HashMap<&'a str, usize>,
}

impl<'a> TurnWriter<'a> {
    pub fn new(version: Version, eos: &'a str, text: String) -> Self {
        Self { version, eos, text, answer_prefix: None, call_positions: HashMap::new() }
    }

    pub fn finish(self) -> String {
        self.text
    }

    /// Writes one turn: a message, or several that `Version::share_turn` joins.
    pub fn write(&mut self, turn: &'a [Message], with_reasoning: bool) {
        let first = &turn[0];
        match (first.role.as_str(), self.version) {
            ("assistant", _) => self.write_answer(first, with_reasoning),
            ("system", _) => self.text += &first.content,
            ("latest_reminder", _) => self.text.extend([REMINDER, &first.content]),
            ("tool", Version::V3_2) => {
                self.text += "\n\n<function_results>";
                for result in self.sort_results_by_call(turn) {
                    self.write_wrapped("\n<result>", result, "</result>");
                }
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

    /// Starts the assistant's turn, with reasoning either opened or ruled out.
    pub fn open_answer(&mut self, with_reasoning: bool) {
        self.text += self.answer_prefix.take().unwrap_or(ASSISTANT);
        self.text += if with_reasoning { reasoning::OPEN } else { reasoning::CLOSE };
    }

    fn write_wrapped(&mut self, before: &str, message: &Message, after: &str) {
        self.text.extend([before, &message.content, after]);
    }

    fn write_answer(&mut self, message: &'a Message, with_reasoning: bool) {
        if self.answer_prefix.is_some() || self.version == Version::V4 {
            self.open_answer(with_reasoning);
        }
        if with_reasoning {
            self.text.extend([message.reasoning.as_deref().unwrap_or_default(), reasoning::CLOSE]);
        }
        self.text += &message.content;
        if !message.calls.is_empty() {
            self.text.extend(["\n\n", &self.version.tool_syntax().write_history(&message.calls)]);
            let calls = message.calls.iter().enumerate();
            self.call_positions = calls.filter_map(|(position, call)| Some((call.id.as_deref()?, position))).collect();
        }
        self.text += self.eos;
    }

    /// Puts a turn's tool results in the order of their calls, and leaves its other messages in place. The prompt has
    /// no ids, so only their order tells the model which call each result answers.
    fn sort_results_by_call(&self, turn: &'a [Message]) -> Vec<&'a Message> {
        let call_position = |result: &Message| self.call_positions.get(result.call_id.as_deref()?).copied();
        let mut results: Vec<_> = turn.iter().filter(|message| message.role == "tool").collect();
        results.sort_by_key(|result| call_position(result).unwrap_or(0));

        let mut sorted: Vec<_> = turn.iter().collect();
        for (slot, result) in sorted.iter_mut().filter(|message| message.role == "tool").zip(results) {
            *slot = result;
        }
        sorted
    }
}
