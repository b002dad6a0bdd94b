//! vLLM's fields that change a prompt's tokens once it has been rendered: BOS, and truncation.

use serde::Deserialize;
use utoipa::ToSchema;

use super::numbers::Limit;
use crate::api::common::error::{ApiError, check_range};
use crate::api::common::server::Server;
use crate::generation::Overflow;

// The changes that a request asks for in its prompt's tokens.
#[derive(Default, Deserialize, ToSchema)]
pub struct PromptEdits {
    /// Whether to put BOS before the text, if the model has one. The default is true for a raw prompt, and false in
    /// chat, where the template writes it.
    add_special_tokens: Option<bool>,
    /// Keeps this many tokens of the prompt. -1 keeps as many as leave room for the answer.
    truncate_prompt_tokens: Option<Limit>,
    truncation_side: Option<TruncationSide>,
}

/// The end of the prompt that truncation removes. The default is `left`.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum TruncationSide {
    Left,
    Right,
}

impl PromptEdits {
    /// Refuses a text that is far too long, without tokenising all of it. One that will be truncated may be longer.
    pub fn check_length(&self, server: &Server, text: &str) -> Result<(), ApiError> {
        match self.truncate_prompt_tokens {
            Some(_) => server.check_tokenize_length(text),
            None => server.check_prompt_length(text),
        }
    }

    /// Tokenises a raw prompt, with BOS unless the request declines it.
    pub fn encode_raw(&self, server: &Server, text: &str) -> Result<Vec<u32>, ApiError> {
        let tokenizer = server.generator.tokenizer();
        Ok(match self.add_special_tokens {
            Some(false) => tokenizer.encode(text)?,
            _ => tokenizer.encode_prompt(text, None)?,
        })
    }

    /// Puts BOS before a rendered conversation's tokens, if the request asks. As in vLLM, that is on top of the
    /// template's own.
    pub fn add_chat_bos(&self, server: &Server, ids: Vec<u32>) -> Result<Vec<u32>, ApiError> {
        if self.add_special_tokens != Some(true) {
            return Ok(ids);
        }
        Ok([server.generator.tokenizer().encode_prompt("", None)?, ids].concat())
    }

    /// Applies `truncate_prompt_tokens` to a prompt whose answer may have `max_new_tokens`. Returns true if that
    /// removed any token.
    pub fn truncate(
        &self,
        server: &Server,
        ids: &mut Vec<u32>,
        max_new_tokens: Option<usize>,
    ) -> Result<bool, ApiError> {
        let Some(limit) = self.truncate_prompt_tokens else { return Ok(false) };
        let limits = server.info.token_limits();
        check_range("truncate_prompt_tokens", limit.get(), 1..=limits.total)?;
        let longest_that_fits = || {
            let max_new_tokens = max_new_tokens.unwrap_or(0);
            let with_whole_answer = limits.total.checked_sub(max_new_tokens).filter(|&length| length > 0);
            with_whole_answer.unwrap_or(Overflow::max_prompt_length(limits, max_new_tokens)).clamp(1, limits.input)
        };
        let num_removed = ids.len().saturating_sub(limit.get().unwrap_or_else(longest_that_fits));
        match self.truncation_side.unwrap_or(TruncationSide::Left) {
            TruncationSide::Left => drop(ids.drain(..num_removed)),
            TruncationSide::Right => ids.truncate(ids.len() - num_removed),
        }
        Ok(num_removed > 0)
    }
}
