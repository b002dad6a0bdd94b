//! The turns of a DeepSeek prompt, which follow its system prompt.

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
}

impl<'a> TurnWriter<'a> {
    pub fn new(version: Version, eos: &'a str, text: String) -> Self {
        Self { version, eos, text, answer_prefix: None }
    }

    pub fn finish(self) -> String {
        self.text
    }

    /// Writes one turn: a message, or several that `Version::share_turn` joins.
    pub fn write(&mut self, turn: &[Message], with_reasoning: bool) {
        let first = &turn[0];
        match (first.role.as_str(), self.version) {
            ("assistant", _) => self.write_answer(first, with_reasoning),
            ("latest_reminder", _) => self.text.extend([REMINDER, &first.content]),
            ("tool", Version::V3_2) => {
                self.text += "\n\n<function_results>";
                for result in turn {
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
                for (index, message) in turn.iter().enumerate() {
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

    fn write_answer(&mut self, message: &Message, with_reasoning: bool) {
        if self.answer_prefix.is_some() || self.version == Version::V4 {
            self.open_answer(with_reasoning);
        }
        if with_reasoning {
            self.text.extend([message.reasoning.as_deref().unwrap_or_default(), reasoning::CLOSE]);
        }
        self.text += &message.content;
        if !message.calls.is_empty() {
            self.text.extend(["\n\n", &self.version.tool_syntax().write_history(&message.calls)]);
        }
        self.text += self.eos;
    }
}
