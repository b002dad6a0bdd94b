//! The prompts of DeepSeek-V3.2 and V4, which ship Python encoders in place of templates.

mod options;
mod prompt_text;
mod turns;

use self::options::ReasoningOptions;
use self::turns::TurnWriter;
use super::conversation::{Conversation, PromptEnding};
use super::renderer::{ChatRenderer, TemplateError};
use super::tojson::dumps;
use super::tools::{DSML_V3_2, DSML_V4, ToolSyntax};
use crate::grammar::Constraint;
use crate::model_config::ModelConfig;

/// What DeepSeek's encoders read from a message, and a client could expect to have an effect.
const UNSUPPORTED_FIELDS: [&str; 5] = ["tools", "response_format", "content_blocks", "task", "wo_eos"];

#[derive(Clone, Copy, PartialEq)]
enum Version {
    V3_2,
    V4,
}

pub struct DeepSeekRenderer {
    version: Version,
    bos: String,
    eos: String,
}

impl DeepSeekRenderer {
    /// `None` for any other model.
    pub fn of(config: &ModelConfig) -> Option<Self> {
        let version = match config.model_type.as_deref()? {
            "deepseek_v32" => Version::V3_2,
            "deepseek_v4" => Version::V4,
            _ => return None,
        };
        let token = |name: &str, usual: &str| config.special_tokens.get(name).cloned().unwrap_or_else(|| usual.into());
        Some(Self { version, bos: token("bos_token", prompt_text::BOS), eos: token("eos_token", prompt_text::EOS) })
    }

    /// What follows the system prompt.
    fn instructions(&self, conversation: &Conversation) -> Vec<String> {
        let mut sections = Vec::new();
        if let Some(tools) = &conversation.tools {
            let schemas: Vec<_> = tools.offered.iter().map(|tool| dumps(&tool.function.clone().into())).collect();
            let [before, after] =
                if self.version == Version::V4 { prompt_text::V4_TOOLS } else { prompt_text::V3_2_TOOLS };
            sections.extend(tools.preamble.clone());
            sections.push([before, &schemas.join("\n"), after].concat());
        }
        if let Some(Constraint::JsonSchema(schema)) = conversation.format.as_ref().map(|format| &format.constraint)
            && !schema.is_empty()
        {
            sections.push([prompt_text::RESPONSE_FORMAT, &dumps(&schema.clone().into())].concat());
        }
        sections
    }

    /// The index of the message after the user's last.
    fn start_of_last_answer(&self, conversation: &Conversation) -> usize {
        let is_v4 = self.version == Version::V4;
        let is_users = |role: &str| matches!(role, "user" | "developer") || (is_v4 && role == "tool");
        conversation.messages.iter().rposition(|message| is_users(&message.role)).map_or(0, |last| last + 1)
    }

    fn check(&self, conversation: &Conversation) -> Result<(), TemplateError> {
        for (index, message) in conversation.messages.iter().enumerate() {
            match message.role.as_str() {
                "system" | "developer" | "user" | "assistant" | "tool" => {}
                "latest_reminder" if self.version == Version::V4 => {}
                role => return Err(TemplateError::UnsupportedRole { index, role: role.into() }),
            }
            if let Some(field) = UNSUPPORTED_FIELDS.into_iter().find(|&field| message.other.contains_key(field)) {
                return Err(TemplateError::UnsupportedField { index, field });
            }
        }
        Ok(())
    }
}

impl ChatRenderer for DeepSeekRenderer {
    fn render(&self, conversation: &Conversation) -> Result<String, TemplateError> {
        self.check(conversation)?;
        let ReasoningOptions { is_thinking, keeps_reasoning, has_maximum_effort } =
            ReasoningOptions::resolve(conversation, self.version)?;
        let mut text = self.bos.clone();
        if has_maximum_effort {
            text += prompt_text::MAXIMUM_EFFORT;
        }

        let system = conversation.messages.first().filter(|first| first.role == "system");
        text.extend(system.map(|system| system.content.as_str()));
        text.extend(self.instructions(conversation).iter().flat_map(|section| ["\n\n", section.as_str()]));

        let reasoning_start = if keeps_reasoning { 0 } else { self.start_of_last_answer(conversation) };
        let (mut turns, mut index) = (TurnWriter::new(self, text), usize::from(system.is_some()));
        for turn in conversation.messages[index..].chunk_by(|one, next| self.version.share_turn(one, next)) {
            turns.write(turn, is_thinking && index >= reasoning_start);
            index += turn.len();
        }
        if conversation.ending == PromptEnding::NewTurn {
            turns.open_answer(is_thinking);
        }
        Ok(turns.finish())
    }

    fn markup(&self) -> String {
        [
            &self.bos,
            &self.eos,
            prompt_text::USER,
            prompt_text::ASSISTANT,
            prompt_text::REMINDER,
            prompt_text::RESULT_TAGS,
        ]
        .concat()
    }

    fn tool_syntax(&self) -> &'static dyn ToolSyntax {
        match self.version {
            Version::V3_2 => &DSML_V3_2,
            Version::V4 => &DSML_V4,
        }
    }

    /// The prompt always opens reasoning or rules it out.
    fn may_reason(&self) -> bool {
        false
    }

    fn has_reasoning_switch(&self) -> bool {
        true
    }

    fn can_resume_reasoning(&self, conversation: &Conversation) -> bool {
        ReasoningOptions::resolve(conversation, self.version).is_ok_and(|options| options.is_thinking)
    }
}
