//! The fields that chat and completions share. Any of them may be null.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::body::Body;
use crate::api::error::{ApiError, check_range};
use crate::generation::{Options, SamplingOptions};
use crate::limits::{MAX_CHOICES, MAX_MODEL_BYTES};
use crate::protocol::Logprobs;

/// Whether a field's value asks for nothing.
type IsNeutral = fn(&Value) -> bool;

/// Fields that change the answer elsewhere and are not built here: ignoring one would mislead.
const UNSUPPORTED: &[(&str, IsNeutral)] = &[
    ("tools", |tools| *tools == json!([])),
    ("tool_choice", |choice| choice == "none" || choice == "auto"),
    ("tool_prompt", |prompt| prompt == ""),
    ("functions", |functions| *functions == json!([])),
    ("function_call", |choice| choice == "none" || choice == "auto"),
    ("response_format", |format| format["type"] == "text"),
    ("modalities", |modalities| *modalities == json!(["text"])),
    ("best_of", |count| count == 1),
    ("min_tokens", |count| count == 0),
    ("verbosity", |verbosity| verbosity == "medium"),
    ("audio", |_| false),
    ("web_search_options", |_| false),
    ("reasoning_effort", |_| false),
    ("thinking", |_| false),
    ("chat_template", |_| false),
    ("structured_outputs", |_| false),
    ("guided_json", |_| false),
    ("guided_regex", |_| false),
    ("guided_choice", |_| false),
    ("guided_grammar", |_| false),
];

#[derive(Deserialize)]
pub struct Parameters {
    pub model: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    n: Option<usize>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    stop: Option<Stop>,
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,
    include_stop_str_in_output: Option<bool>,
    skip_special_tokens: Option<bool>,
    logit_bias: Option<LogitBias>,
    repetition_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    presence_penalty: Option<f64>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    typical_p: Option<f64>,
    min_p: Option<f64>,
    /// Wide enough for both the signed and the unsigned seeds that clients send.
    seed: Option<i128>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a map from token id to bias")]
enum LogitBias {
    ById(HashMap<String, f64>),
    /// TGI's schema has a list here, which TGI accepts and ignores.
    List(#[expect(dead_code)] Vec<f64>),
}

impl Parameters {
    pub fn parse(body: &Body) -> Result<Self, ApiError> {
        for (field, is_neutral) in UNSUPPORTED {
            if body.get(field).is_some_and(|value| !is_neutral(value)) {
                return Err(ApiError::unsupported(field));
            }
        }
        let parameters: Self = body.parse()?;
        // It is repeated in every chunk.
        if parameters.model.as_ref().is_some_and(|model| model.len() > MAX_MODEL_BYTES) {
            return Err(ApiError::invalid("model", format_args!("must be at most {MAX_MODEL_BYTES} bytes long")));
        }
        Ok(parameters)
    }

    pub fn streams(&self) -> bool {
        self.stream.unwrap_or(false)
    }

    pub fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    /// `top_logprobs` is set if log-probabilities are wanted, even with no alternatives.
    pub fn options(&self, prompts: usize, top_logprobs: Option<u32>) -> Result<Options, ApiError> {
        check_range("n", self.n, 1..=MAX_CHOICES / prompts)?;
        if self.top_k.is_some_and(|k| k < -1) {
            return Err(ApiError::invalid("top_k", "must be positive, or 0 or -1 for no limit"));
        }
        Ok(Options {
            choices: self.n.unwrap_or(1),
            max_new_tokens: self.max_completion_tokens.or(self.max_tokens),
            stop: match &self.stop {
                Some(Stop::One(stop)) => [stop.clone()].into(),
                Some(Stop::Many(stops)) => stops.as_slice().into(),
                None => [].into(),
            },
            stop_token_ids: self.stop_token_ids.clone().unwrap_or_default(),
            ignore_eos: self.ignore_eos.unwrap_or(false),
            keep_stop: self.include_stop_str_in_output.unwrap_or(false),
            keep_special: !self.skip_special_tokens.unwrap_or(true),
            score_prompt: false,
            sampling: SamplingOptions {
                logit_bias: self.logit_bias()?,
                repetition_penalty: self.repetition_penalty,
                relative_frequency_penalty: None,
                frequency_penalty: self.frequency_penalty,
                presence_penalty: self.presence_penalty,
                temperature: self.temperature.unwrap_or(1.0),
                top_k: self.top_k.and_then(|k| k.try_into().ok()),
                top_p: self.top_p,
                typical_p: self.typical_p,
                min_p: self.min_p,
                seed: self.seed.map(|seed| seed as u64),
                logprobs: if top_logprobs.is_some() { Logprobs::Raw } else { Logprobs::None },
                top_logprobs: top_logprobs.unwrap_or(0),
            },
        })
    }

    fn logit_bias(&self) -> Result<HashMap<u32, f64>, ApiError> {
        let Some(LogitBias::ById(biases)) = &self.logit_bias else {
            return Ok(HashMap::new());
        };
        let parsed: Option<_> = biases.iter().map(|(id, &bias)| Some((id.parse().ok()?, bias))).collect();
        parsed.ok_or_else(|| ApiError::invalid("logit_bias", "must have token ids as its keys"))
    }
}
