//! The built-in chat renderer for DeepSeek-V3.2 and V4, which ship Python encoders in place of chat templates.

mod options;
mod prompt_text;
mod turns;
mod version;

use serde_json::{Value, json};

use self::options::ReasoningOptions;
use self::turns::TurnWriter;
use self::version::Version;
use super::conversation::{Conversation, Message, PromptEnding};
use super::renderer::{ChatRenderer, TemplateError};
use super::tojson::dumps;
use super::tools::ToolSyntax;
use crate::grammar::Constraint;
use crate::model_config::ModelConfig;

/// Message fields that DeepSeek's encoders read and this renderer does not. They are refused, since a client would
/// expect them to have an effect.
const UNSUPPORTED_FIELDS: [&str; 5] = ["tools", "response_format", "content_blocks", "task", "wo_eos"];

/// A renderer that writes the same prompts as DeepSeek's encoders.
pub struct DeepSeekRenderer {
    version: Version,
    /// True for V4-Flash-0731 and its successors, which have three levels of effort in place of two.
    has_three_efforts: bool,
    bos: String,
    eos: String,
}

impl DeepSeekRenderer {
    /// Returns `None` unless the model is DeepSeek-V3.2 or V4.
    pub fn for_model(config: &ModelConfig) -> Option<Self> {
        let version = match config.model_type.as_deref()? {
            "deepseek_v32" => Version::V3_2,
            "deepseek_v4" => Version::V4,
            _ => return None,
        };
        let token =
            |name: &str, default: &str| config.special_tokens.get(name).cloned().unwrap_or_else(|| default.into());
        Some(Self {
            version,
            has_three_efforts: config.has_dspark_head,
            bos: token("bos_token", prompt_text::BOS),
            eos: token("eos_token", prompt_text::EOS),
        })
    }

    /// The sections that follow the system prompt, on the tools and on the response format.
    fn instructions(&self, conversation: &Conversation) -> Vec<String> {
        let mut sections = Vec::new();
        if let Some(tools) = &conversation.tools {
            let schemas: Vec<_> = tools.offered.iter().map(|tool| dumps(&self.version.tool_json(tool))).collect();
            let [before, after] =
                if self.version == Version::V4 { prompt_text::V4_TOOLS } else { prompt_text::V3_2_TOOLS };
            sections.extend(tools.preamble.clone());
            sections.push([before, &schemas.join("\n"), after].concat());
        }
        if let Some(Constraint::JsonSchema(schema)) =
            conversation.structured_output.as_ref().map(|output| &output.constraint)
            && !schema.is_empty()
        {
            let schema = Value::from(schema.clone());
            sections.push(if self.version == Version::V4 && schema == json!({"type": "object"}) {
                prompt_text::V4_JSON_OBJECT.into()
            } else {
                [prompt_text::RESPONSE_FORMAT, &dumps(&schema)].concat()
            });
        }
        sections
    }

    /// The index of the first message after the user's last one.
    fn start_of_last_answer(&self, messages: &[Message]) -> usize {
        let is_v4 = self.version == Version::V4;
        let is_from_user = |role: &str| matches!(role, "user" | "developer") || (is_v4 && role == "tool");
        messages.iter().rposition(|message| is_from_user(&message.role)).map_or(0, |last| last + 1)
    }

    fn check_messages(&self, conversation: &Conversation) -> Result<(), TemplateError> {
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
        self.check_messages(conversation)?;
        let ReasoningOptions { is_thinking, keeps_reasoning, effort } =
            ReasoningOptions::resolve(conversation, self.version)?;
        let mut text = self.bos.clone();
        if is_thinking && self.version == Version::V4 {
            text += effort.instruction(self.has_three_efforts);
        }
        let messages = self.version.normalize(conversation.messages.clone());

        // The index of the next message to write.
        let mut index = 0;
        if let Some(system) = messages.first().filter(|first| first.role == "system") {
            text += &system.content;
            index += 1;
        }
        for section in self.instructions(conversation) {
            text.extend(["\n\n", &section]);
        }

        let first_with_reasoning = if keeps_reasoning { 0 } else { self.start_of_last_answer(&messages) };
        let mut writer = TurnWriter::new(self.version, &self.eos, text);
        for turn in messages[index..].chunk_by(|first, second| self.version.share_turn(first, second)) {
            writer.write(turn, is_thinking && index >= first_with_reasoning);
            index += turn.len();
        }
        if conversation.ending == PromptEnding::NewTurn {
            writer.open_answer(is_thinking);
        }
        Ok(writer.finish())
    }

    fn markup(&self) -> String {
        use prompt_text::{ASSISTANT, REMINDER, RESULT_TAGS, USER};
        [&self.bos, &self.eos, USER, ASSISTANT, REMINDER, RESULT_TAGS].concat()
    }

    fn tool_syntax(&self) -> &'static dyn ToolSyntax {
        self.version.tool_syntax()
    }

    /// The prompt always opens reasoning or rules it out, so the model never opens it itself.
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
