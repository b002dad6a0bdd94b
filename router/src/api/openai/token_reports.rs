//! vLLM's fields that add token ids and the prompt's log-probabilities to a chat completion or a completion.

use std::iter;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

use crate::api::common::error::{ApiError, check_range};
use crate::api::common::server::Server;
use crate::generation::{Options, Output};
use crate::limits::MAX_ECHOED_TOKENS;
use crate::protocol::{Logprobs, Token};
use crate::text::Vocabulary;

// What a request asks to have reported about its tokens.
#[derive(Clone, Copy, Deserialize, ToSchema)]
pub struct TokenReportRequest {
    /// Scores the prompt's tokens, with this many alternatives for each. It cannot be used with streaming.
    prompt_logprobs: Option<u32>,
    /// Adds `prompt_token_ids` and `token_ids`.
    return_token_ids: Option<bool>,
    /// Writes each token in `logprobs` as `token_id:7`.
    return_tokens_as_token_ids: Option<bool>,
}

impl TokenReportRequest {
    /// Validates the fields, and makes `options` compute what they need.
    pub fn apply(&self, server: &Server, is_streaming: bool, options: &mut Options) -> Result<(), ApiError> {
        check_range("prompt_logprobs", self.prompt_logprobs, 0..=server.request_limits.max_top_n_tokens)?;
        let Some(num_top) = self.prompt_logprobs else { return Ok(()) };
        if is_streaming {
            return Err(ApiError::invalid("prompt_logprobs", "is not supported when streaming"));
        }
        options.score_prompt = true;
        options.sampling.logprobs = Logprobs::Raw;
        // The shards list as many alternatives for the prompt as for the answer, so each writer drops its surplus.
        options.sampling.top_logprobs = options.sampling.top_logprobs.max(num_top);
        Ok(())
    }

    /// Bounds the reports on prompts of `num_tokens` in all, each of which the response repeats `num_copies` times.
    pub fn check_size(&self, num_tokens: usize, num_copies: usize) -> Result<(), ApiError> {
        let (parameter, per_token) = match self.prompt_logprobs {
            Some(num_top) => ("prompt_logprobs", num_top as usize + 1),
            None if self.returns_token_ids() && num_copies > 1 => ("return_token_ids", 1),
            None => return Ok(()),
        };
        let num_entries = num_tokens * num_copies * per_token;
        if num_entries > MAX_ECHOED_TOKENS {
            let rule = format!("may list up to {MAX_ECHOED_TOKENS} tokens for the prompts. Given: {num_entries}");
            return Err(ApiError::invalid(parameter, rule));
        }
        Ok(())
    }

    fn returns_token_ids(&self) -> bool {
        self.return_token_ids == Some(true)
    }

    /// Creates the reporter for one prompt.
    pub fn reporter(self, server: &Server, prompt_ids: &[u32]) -> TokenReporter {
        TokenReporter {
            request: self,
            vocabulary: server.generator.tokenizer().vocabulary().clone(),
            prompt_ids: self.returns_token_ids().then(|| prompt_ids.into()),
            prompt_text: None,
        }
    }
}

/// The fields about a prompt. A chat completion has them at its top, and a completion in each choice.
#[derive(Default, Serialize, ToSchema)]
pub struct PromptReport {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    /// For each token but the first, an object from token id to score.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Option<HashMap<String, PromptLogprob>>>>)]
    prompt_logprobs: Option<Vec<Option<PromptPosition>>>,
    /// The rendered conversation.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_text: Option<String>,
}

/// A JSON object from token id to score, with the prompt's own token first.
struct PromptPosition(Vec<(u32, PromptLogprob)>);

impl Serialize for PromptPosition {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(id, score)| (id, score)))
    }
}

#[derive(Serialize, ToSchema)]
struct PromptLogprob {
    logprob: f32,
    /// It counts from 1, and is null for a token that is not among the likeliest that were computed.
    rank: Option<usize>,
    decoded_token: String,
}

/// A writer of the reports on one choice.
#[derive(Clone)]
pub struct TokenReporter {
    request: TokenReportRequest,
    pub vocabulary: Arc<Vocabulary>,
    /// `None` if they were not asked for, or have been written.
    prompt_ids: Option<Arc<[u32]>>,
    prompt_text: Option<String>,
}

impl TokenReporter {
    /// Adds the rendered conversation to the report on the prompt, if there is one to add.
    pub fn with_prompt_text(self, prompt_text: Option<String>) -> Self {
        Self { prompt_text, ..self }
    }

    /// The report on the prompt, for a choice's first output. For a later one it is empty.
    pub fn prompt_report(&mut self, output: &Output) -> PromptReport {
        let prompt_logprobs = self.request.prompt_logprobs.map(|num_top| {
            let scored = output.prompt_logprobs.iter().map(|token| Some(self.position(token, num_top as usize)));
            // Nothing predicts the first token.
            iter::once(None).chain(scored).collect()
        });
        let prompt_token_ids = self.prompt_ids.take().map(|ids| ids.to_vec());
        PromptReport { prompt_token_ids, prompt_logprobs, prompt_text: self.prompt_text.take() }
    }

    /// The ids of an output's tokens, if they were asked for.
    pub fn token_ids(&self, output: &Output) -> Option<Vec<u32>> {
        self.request.returns_token_ids().then(|| output.tokens.iter().map(|generated| generated.token.id).collect())
    }

    /// The name that stands for a token's text in `logprobs`, if the request asked for such names.
    pub fn token_name(&self, id: u32) -> Option<String> {
        (self.request.return_tokens_as_token_ids == Some(true)).then(|| format!("token_id:{id}"))
    }

    fn position(&self, token: &Token, num_top: usize) -> PromptPosition {
        let entry = |id, logprob| {
            let rank = token.top.iter().position(|top| top.id == id).map(|index| index + 1);
            (id, PromptLogprob { logprob, rank, decoded_token: self.vocabulary.text(id).into_owned() })
        };
        let others = token.top.iter().take(num_top).filter(|top| top.id != token.id);
        let others = others.map(|top| entry(top.id, top.logprob));
        PromptPosition(iter::once(entry(token.id, token.logprob)).chain(others).collect())
    }
}
