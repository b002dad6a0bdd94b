//! The request fields that OpenAI's routes share. Any of them may be null.

use std::collections::HashMap;
use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::json;
use utoipa::ToSchema;

use crate::api::common::error::{ApiError, check_range};
use crate::api::common::request::body::{Body, UnsupportedFields};
use crate::api::common::request::content::TextOr;
use crate::api::common::request::numbers::Limit;
use crate::generation::{Options, SamplingDefaults, SamplingOptions, TokenFilter};
use crate::limits::MAX_CHOICES;
use crate::protocol::Logprobs;

const UNSUPPORTED: UnsupportedFields = &[
    ("modalities", |modalities| *modalities == json!(["text"])),
    ("audio", |_| false),
    ("moderation", |_| false),
    ("web_search_options", |_| false),
];

/// How tokens are chosen, and when an answer stops.
#[derive(Deserialize, ToSchema)]
pub struct DecodingParameters {
    /// Any name is accepted.
    pub model: Option<String>,
    stream: Option<bool>,
    /// Until the answer has this many tokens, no token or string stops it.
    min_tokens: Option<u32>,
    #[schema(value_type = Option<TextOr<String>>)]
    stop: Option<Stop>,
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,
    include_stop_str_in_output: Option<bool>,
    skip_special_tokens: Option<bool>,
    logit_bias: Option<LogitBias>,
    /// No other token is generated, not even the end-of-sequence token.
    allowed_token_ids: Option<Vec<u32>>,
    /// Words whose tokens are never generated in a row.
    bad_words: Option<Vec<String>>,
    repetition_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    frequency_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    presence_penalty: Option<f64>,
    /// 0 is greedy. The default is that of the model's generation_config.json, or 1.
    #[schema(minimum = 0)]
    temperature: Option<f64>,
    /// 0 also means no limit.
    top_k: Option<Limit>,
    #[schema(minimum = 0, maximum = 1)]
    top_p: Option<f64>,
    #[schema(minimum = 0, maximum = 1)]
    typical_p: Option<f64>,
    #[schema(minimum = 0, maximum = 1)]
    min_p: Option<f64>,
    /// The seed may be signed or unsigned.
    #[schema(value_type = Option<i64>)]
    seed: Option<i128>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(ToSchema)]
#[serde(untagged)]
enum LogitBias {
    /// From token id to a bias of -100 to 100.
    ById(HashMap<String, f64>),
    /// As in TGI's schema: a bias for each token id, from 0.
    List(Vec<f64>),
}

// This is not derived, because a derived untagged enum would refuse a bias such as `"5"`.
impl<'de> Deserialize<'de> for LogitBias {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct BiasVisitor;

        impl<'de> Visitor<'de> for BiasVisitor {
            type Value = LogitBias;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("an object with a bias for each token id")
            }

            fn visit_map<A: MapAccess<'de>>(self, biases: A) -> Result<LogitBias, A::Error> {
                HashMap::deserialize(MapAccessDeserializer::new(biases)).map(LogitBias::ById)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, biases: A) -> Result<LogitBias, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(biases)).map(LogitBias::List)
            }
        }

        deserializer.deserialize_any(BiasVisitor)
    }
}

impl DecodingParameters {
    pub fn parse(body: &Body) -> Result<Self, ApiError> {
        body.refuse_unsupported(UNSUPPORTED)?;
        body.parse()
    }

    pub fn is_streaming(&self) -> bool {
        self.stream.unwrap_or(false)
    }

    /// Converts the fields to the generator's options. `top_logprobs` is set if log-probabilities are wanted, even with
    /// no alternatives.
    pub fn options(
        &self,
        defaults: &SamplingDefaults,
        max_new_tokens: Option<usize>,
        top_logprobs: Option<u32>,
    ) -> Result<Options, ApiError> {
        let given = SamplingDefaults {
            temperature: self.temperature,
            top_k: self.top_k.map(Limit::as_top_k),
            top_p: self.top_p,
            typical_p: self.typical_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
        };
        Ok(Options {
            max_new_tokens,
            min_tokens: self.min_tokens.unwrap_or(0),
            stop: match &self.stop {
                Some(Stop::One(stop)) => [stop.clone()].into(),
                Some(Stop::Many(stops)) => stops.as_slice().into(),
                None => [].into(),
            },
            stop_token_ids: self.stop_token_ids.clone().unwrap_or_default(),
            ignore_eos: self.ignore_eos.unwrap_or(false),
            keep_stop: self.include_stop_str_in_output.unwrap_or(false),
            keep_special: !self.skip_special_tokens.unwrap_or(true),
            filter: TokenFilter {
                allowed_token_ids: self.allowed_token_ids.clone(),
                bad_words: self.bad_words.clone().unwrap_or_default(),
            },
            sampling: SamplingOptions {
                logit_bias: self.logit_bias()?,
                seed: self.seed.map(|seed| seed as u64),
                logprobs: if top_logprobs.is_some() { Logprobs::Raw } else { Logprobs::None },
                top_logprobs: top_logprobs.unwrap_or(0),
                ..defaults.fill(given)
            },
            ..Default::default()
        })
    }

    fn logit_bias(&self) -> Result<HashMap<u32, f64>, ApiError> {
        let parse_id =
            |id: &str| id.parse().map_err(|_| ApiError::invalid("logit_bias", "must have token ids as its keys"));
        match &self.logit_bias {
            None => Ok(HashMap::new()),
            Some(LogitBias::ById(biases)) => biases.iter().map(|(id, &bias)| Ok((parse_id(id)?, bias))).collect(),
            Some(LogitBias::List(biases)) => {
                let by_id = (0..).zip(biases.iter().copied());
                Ok(by_id.filter(|&(_, bias)| bias != 0.0).collect())
            }
        }
    }
}

/// How many choices chat and completions make, and how long.
#[derive(Deserialize, ToSchema)]
pub struct ChoiceParameters {
    /// The number of answers for each prompt.
    #[schema(minimum = 1, maximum = 128)]
    n: Option<usize>,
    /// The default is the rest of the context.
    max_completion_tokens: Option<Limit>,
    /// The older name of `max_completion_tokens`.
    max_tokens: Option<Limit>,
    stream_options: Option<StreamOptions>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
struct StreamOptions {
    /// Adds a last chunk with `usage` and no choices.
    include_usage: Option<bool>,
}

impl ChoiceParameters {
    /// Validates `n`, and returns the number of choices for each prompt.
    pub fn num_choices(&self, num_prompts: usize) -> Result<usize, ApiError> {
        check_range("n", self.n, 1..=max_choices_per_prompt(num_prompts))?;
        Ok(self.n.unwrap_or(1))
    }

    /// Returns the name of the field that limits the answer's length, and its value.
    pub fn max_tokens(&self) -> (&'static str, Option<usize>) {
        match self.max_completion_tokens {
            Some(count) => ("max_completion_tokens", count.get()),
            None => ("max_tokens", self.max_tokens.and_then(Limit::get)),
        }
    }

    pub fn include_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }
}

/// The largest `n` that keeps a request within `MAX_CHOICES`. One choice for each prompt is always allowed.
pub fn max_choices_per_prompt(num_prompts: usize) -> usize {
    (MAX_CHOICES / num_prompts).max(1)
}
