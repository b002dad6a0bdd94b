//! The fields that only `/v1/completions` has.

use std::slice;

use serde::Deserialize;
use utoipa::ToSchema;

use crate::api::common::error::{ApiError, check_range};
use crate::api::common::request::body::{Body, UnsupportedFields};
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::server::Server;
use crate::api::openai::parameters::max_choices_per_prompt;
use crate::limits::RequestLimits;
use crate::text::infill_prompt;

const UNSUPPORTED: UnsupportedFields = &[("add_special_tokens", |adds| adds == true)];

#[derive(Deserialize, ToSchema)]
pub struct CompletionInput {
    prompt: Prompts,
    /// Puts the prompt before the answer. With `logprobs`, its tokens are scored too.
    echo: Option<bool>,
    /// How many alternatives to list for each token.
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

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

impl Prompt {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Ids(_) => None,
        }
    }
}

impl CompletionInput {
    pub fn parse(body: &Body, caps: &RequestLimits) -> Result<Self, ApiError> {
        body.refuse_unsupported(UNSUPPORTED)?;
        let input: Self = body.parse()?;
        caps.check_batch_size("prompt", input.prompts().len())?;
        check_range("logprobs", input.logprobs, 0..=caps.max_top_n_tokens)?;
        Ok(input)
    }

    /// Never empty, since `[]` is read as one prompt of no ids.
    pub fn prompts(&self) -> &[Prompt] {
        match &self.prompt {
            Prompts::One(prompt) => slice::from_ref(prompt),
            Prompts::Many(prompts) => prompts,
        }
    }

    pub fn echoes(&self) -> bool {
        self.echo.unwrap_or(false)
    }

    /// How many generations each prompt needs for its choices.
    pub fn num_candidates(&self, choices: usize, is_streaming: bool, caps: &RequestLimits) -> Result<usize, ApiError> {
        // Clients send 1, the default, whatever `n` is.
        let Some(best_of) = self.best_of.filter(|&best_of| best_of != 1 && best_of != choices) else {
            return Ok(choices);
        };
        if is_streaming {
            return Err(ApiError::invalid("best_of", "is not supported when streaming"));
        }
        let most = caps.max_best_of.min(max_choices_per_prompt(self.prompts().len()));
        check_range("best_of", Some(best_of), choices..=most.max(choices))?;
        Ok(best_of)
    }

    /// Ids are taken as they are, with no BOS added. The list ends at the first prompt that will be refused as too long.
    pub fn encode(&self, server: &Server) -> Result<Vec<Vec<u32>>, ApiError> {
        let tokenizer = server.generator.tokenizer();
        let encode_text = |text: &str| {
            server.check_prompt_length(text)?;
            Ok(tokenizer.encode_prompt(text, None)?)
        };
        let refusal = |rule| ApiError::invalid("suffix", rule).with_type("suffix not supported");
        let suffix = self.suffix.as_deref().filter(|suffix| !suffix.is_empty());
        let encode = |prompt: &Prompt| match (prompt, suffix) {
            (Prompt::Text(text), Some(suffix)) if !self.echoes() => {
                let text = infill_prompt(tokenizer, text, suffix);
                let text =
                    text.ok_or_else(|| refusal("is not supported: this model has no fill-in-the-middle tokens"))?;
                encode_text(&text)
            }
            (_, Some(_)) => Err(refusal("is not supported with `echo` or token ids")),
            (Prompt::Text(text), None) if !text.is_empty() => encode_text(text),
            (Prompt::Ids(ids), None) if !ids.is_empty() => Ok(ids.clone()),
            _ => Err(ApiError::invalid("prompt", "cannot be empty")),
        };
        let mut encoded: Vec<Vec<u32>> = Vec::new();
        for prompt in self.prompts() {
            if encoded.last().is_some_and(|last| last.len() > server.info.max_input_tokens) {
                break;
            }
            encoded.push(encode(prompt)?);
        }
        Ok(encoded)
    }
}
