//! The steps that all chat routes share: from a conversation to a plan, and to the parser of its answer.

use super::answer_parser::AnswerParser;
use super::error::ApiError;
use super::request::prompt_edits::PromptEdits;
use super::response::headers::StatsHeaders;
use super::server::Server;
use crate::chat::Conversation;
use crate::generation::{Options, Plan, StopDetector};

/// What a chat route needs from the prompt in order to write its response.
pub struct PreparedChat {
    pub parser: AnswerParser,
    pub prompt_tokens: usize,
    pub headers: StatsHeaders,
}

/// Renders and tokenises a conversation, and plans the generation of its answer.
pub fn plan_chat(
    server: &Server,
    conversation: Conversation,
    options: Options,
) -> Result<(Plan, PreparedChat), ApiError> {
    let (plan, chat, _) = plan_edited_chat(server, conversation, &PromptEdits::default(), options)?;
    Ok((plan, chat))
}

/// Does as `plan_chat`, with `edits` applied to the prompt's tokens. It also returns the rendered text.
pub fn plan_edited_chat(
    server: &Server,
    conversation: Conversation,
    edits: &PromptEdits,
    mut options: Options,
) -> Result<(Plan, PreparedChat, String), ApiError> {
    let tokenizer = server.generator.tokenizer();
    let prompt = server.chat.prompt(conversation, tokenizer)?;
    edits.check_length(server, &prompt.text)?;
    options.grammar = prompt.grammar(tokenizer)?;
    options.markers = prompt.markers(tokenizer);
    let mut ids = edits.add_chat_bos(server, prompt.ids(tokenizer)?)?;
    edits.truncate(server, &mut ids, options.max_new_tokens)?;
    let headers = StatsHeaders::new(&server.info, prompt.text.chars().count());
    let parser = AnswerParser::new(prompt.parser(), &options, server.chat.call_cache.clone());
    options.stop_detector = (!options.stop.is_empty()).then(|| parser.for_new_choice());
    let chat = PreparedChat { parser, prompt_tokens: ids.len(), headers };
    let plan = server.generator.plan(&[ids], options)?;
    Ok((plan, chat, prompt.text))
}
