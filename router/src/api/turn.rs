//! From a conversation to a plan, and from tokens to parts: the path that all chat dialects share.

use super::Server;
use super::error::ApiError;
use super::headers::Headers;
use crate::chat::{Conversation, Parser, Part};
use crate::generation::{Options, Output, Plan};

pub struct Turn {
    pub parser: Parser,
    pub prompt_tokens: usize,
    pub headers: Headers,
}

impl Server {
    pub(super) fn plan_turn(&self, conversation: Conversation, mut options: Options) -> Result<(Plan, Turn), ApiError> {
        let (prompt, tokenizer) = (self.chat.prompt(conversation)?, self.generator.tokenizer());
        options.grammar = prompt.grammar(tokenizer)?;
        options.markers = prompt.markers(tokenizer);
        let ids = prompt.ids(tokenizer)?;
        let headers = Headers::new(&self.info, prompt.text.chars().count());
        let turn = Turn { parser: prompt.parser(), prompt_tokens: ids.len(), headers };
        Ok((self.generator.plan(&[ids], options)?, turn))
    }
}

/// The parts that a stretch of an answer makes certain.
pub fn parts(parser: &mut Parser, output: &Output) -> Vec<Part> {
    parser.read(output.tokens.iter().map(|token| token.text.as_str()), output.summary.is_some())
}

/// An id that is unique and fits every provider's pattern.
pub fn unique_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..) >> 32)
}
