//! The steps that all chat routes share: from a conversation to a plan, and from generated tokens to segments.

use super::error::ApiError;
use super::response::headers::StatsHeaders;
use super::server::Server;
use crate::chat::{Conversation, OutputParser, Segment};
use crate::generation::{Options, Output, Plan};

/// The parser of one answer.
pub type AnswerParser = OutputParser;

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
    mut options: Options,
) -> Result<(Plan, PreparedChat), ApiError> {
    let tokenizer = server.generator.tokenizer();
    let prompt = server.chat.prompt(conversation, tokenizer)?;
    server.check_prompt_length(&prompt.text)?;
    options.grammar = prompt.grammar(tokenizer)?;
    options.markers = prompt.markers(tokenizer);
    let ids = prompt.ids(tokenizer)?;
    let headers = StatsHeaders::new(&server.info, prompt.text.chars().count());
    let chat = PreparedChat { parser: prompt.parser(), prompt_tokens: ids.len(), headers };
    let plan = server.generator.plan(&[ids], options)?;
    Ok((plan, chat))
}

/// Feeds the next output of a generation to its parser, and returns the segments that can be sent.
pub fn parse_output(parser: &mut OutputParser, output: &Output) -> Vec<Segment> {
    let is_last = output.summary.is_some();
    parser.read(output.tokens.iter().map(|token| token.text.as_str()), is_last)
}
