//! The request fields that only `/v1/completions` has.

use std::slice;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use utoipa::ToSchema;

use crate::api::common::error::{ApiError, check_range};
use crate::api::common::request::body::Body;
use crate::api::common::request::lenient::Lenient;
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::request::prompt_edits::PromptEdits;
use crate::api::common::server::Server;
use crate::api::openai::parameters::max_choices_per_prompt;
use crate::limits::RequestLimits;
use crate::text::infill_prompt;

// The prompts of a completion request, and the options that chat does not have.
#[derive(Deserialize, ToSchema)]
pub struct CompletionInput {
    prompt: Prompts,
    /// Puts the prompt before the answer. With `logprobs`, its tokens are scored too.
    echo: Option<bool>,
    /// How many alternatives to list for each token.
    #[schema(value_type = Option<u32>)]
    #[serde(default, deserialize_with = "count_or_switch")]
    pub logprobs: Option<u32>,
    /// The text that is to follow the answer, for a model with fill-in-the-middle tokens.
    suffix: Option<String>,
    /// How many answers to make, of which the `n` likeliest are given.
    best_of: Option<usize>,
    pub response_format: Option<OutputFormat>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    One(Prompt),
    Many(Vec<Prompt>),
}

// One prompt, as text or as token ids.
#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Prompt {
    Text(String),
    #[serde(deserialize_with = "token_ids")]
    Ids(Vec<u32>),
}

/// Reads token ids that may be written as `7.0`. Strings are left for a list of prompts.
fn token_ids<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u32>, D::Error> {
    let to_id = |number: f64| Some(number as u32).filter(|&id| f64::from(id) == number);
    let ids: Option<_> = Vec::deserialize(deserializer)?.into_iter().map(to_id).collect();
    ids.ok_or_else(|| D::Error::custom("expected token ids"))
}

/// Reads `logprobs` as a count, or as the switch that it is in chat. True is 1, as in vLLM.
fn count_or_switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Bool(is_on) => Ok(is_on.then_some(1)),
        count => Option::deserialize(Lenient(&count)).map_err(|_| D::Error::custom("expected a count, true or false")),
    }
}

/// A prompt's text, unless it came as ids or was truncated, and its tokens.
type EncodedPrompt<'a> = (Option<&'a str>, Vec<u32>);

impl Prompt {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Ids(_) => None,
        }
    }
}

impl CompletionInput {
    pub fn parse(body: &Body, request_limits: &RequestLimits) -> Result<Self, ApiError> {
        let input: Self = body.parse()?;
        request_limits.check_batch_size("prompt", input.prompts().len())?;
        check_range("logprobs", input.logprobs, 0..=request_limits.max_top_n_tokens)?;
        Ok(input)
    }

    /// The request's prompts. There is at least one, since `[]` is read as one prompt with no ids.
    pub fn prompts(&self) -> &[Prompt] {
        match &self.prompt {
            Prompts::One(prompt) => slice::from_ref(prompt),
            Prompts::Many(prompts) => prompts,
        }
    }

    pub fn echoes(&self) -> bool {
        self.echo.unwrap_or(false)
    }

    /// The number of generations for each prompt: `best_of` if it is given, and otherwise `n`.
    pub fn num_candidates(
        &self,
        num_choices: usize,
        is_streaming: bool,
        request_limits: &RequestLimits,
    ) -> Result<usize, ApiError> {
        // Clients send the default `best_of` of 1 whatever `n` is.
        let Some(best_of) = self.best_of.filter(|&best_of| best_of != 1 && best_of != num_choices) else {
            return Ok(num_choices);
        };
        if is_streaming {
            return Err(ApiError::invalid("best_of", "is not supported when streaming"));
        }
        let max_best_of = request_limits.max_best_of.min(max_choices_per_prompt(self.prompts().len()));
        check_range("best_of", Some(best_of), num_choices..=max_best_of.max(num_choices))?;
        Ok(best_of)
    }

    /// Tokenises the prompts, and stops after the first that is too long, since the request will be refused.
    pub fn encode(
        &self,
        server: &Server,
        edits: &PromptEdits,
        max_new_tokens: Option<usize>,
    ) -> Result<Vec<EncodedPrompt<'_>>, ApiError> {
        let mut encoded = Vec::new();
        for prompt in self.prompts() {
            let mut ids = self.encode_prompt(server, edits, prompt)?;
            let is_truncated = edits.truncate(server, &mut ids, max_new_tokens)?;
            let is_too_long = ids.len() > server.info.max_input_tokens;
            encoded.push((prompt.text().filter(|_| !is_truncated), ids));
            if is_too_long {
                break;
            }
        }
        Ok(encoded)
    }

    /// Tokenises one prompt. Token ids are taken as they are, with no BOS added.
    fn encode_prompt(&self, server: &Server, edits: &PromptEdits, prompt: &Prompt) -> Result<Vec<u32>, ApiError> {
        let tokenizer = server.generator.tokenizer();
        let encode_text = |text: &str| {
            edits.check_length(server, text)?;
            edits.encode_raw(server, text)
        };
        let suffix_error = |rule| ApiError::invalid("suffix", rule).with_type("suffix not supported");
        let suffix = self.suffix.as_deref().filter(|suffix| !suffix.is_empty());
        match (prompt, suffix) {
            (Prompt::Text(text), Some(suffix)) if !self.echoes() => match infill_prompt(tokenizer, text, suffix) {
                Some(text) => encode_text(&text),
                None => Err(suffix_error("is not supported: this model has no fill-in-the-middle tokens")),
            },
            (_, Some(_)) => Err(suffix_error("is not supported with `echo` or token ids")),
            (Prompt::Text(text), None) if !text.is_empty() => encode_text(text),
            (Prompt::Ids(ids), None) if !ids.is_empty() => Ok(ids.clone()),
            _ => Err(ApiError::invalid("prompt", "cannot be empty")),
        }
    }
}
