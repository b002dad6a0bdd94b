//! The request body of `/generate`, `/generate_stream` and `POST /`. Any parameter may be null.

use serde::Deserialize;
use utoipa::ToSchema;

use crate::api::common::error::{ApiError, check_positive, check_range};
use crate::api::common::request::numbers::Limit;
use crate::api::common::request::output_format::OutputFormat;
use crate::generation::{Options, SamplingOptions};
use crate::limits::RequestLimits;
use crate::protocol::Logprobs;

// A raw prompt and its parameters.
#[derive(Deserialize, ToSchema)]
pub struct GenerateRequest {
    pub inputs: String,
    pub parameters: Option<GenerateParameters>,
}

// TGI's generation parameters.
#[derive(Default, Deserialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct GenerateParameters {
    /// Any setting that reshapes the distribution turns sampling on too.
    pub do_sample: Option<bool>,
    #[schema(minimum = 0)]
    temperature: Option<f64>,
    top_k: Option<Limit>,
    #[schema(exclusive_minimum = 0, maximum = 1)]
    top_p: Option<f64>,
    #[schema(exclusive_minimum = 0, maximum = 1)]
    typical_p: Option<f64>,
    repetition_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    frequency_penalty: Option<f64>,
    /// The seed may be signed or unsigned.
    #[schema(value_type = Option<i64>)]
    seed: Option<i128>,
    /// The default is the rest of the context.
    max_new_tokens: Option<Limit>,
    stop: Option<Vec<String>>,
    /// Keeps this many tokens of the prompt: BOS, and the last ones.
    truncate: Option<Limit>,
    pub return_full_text: Option<bool>,
    details: Option<bool>,
    /// Adds details with the prompt's scored tokens, under --enable-prefill-logprobs.
    decoder_input_details: Option<bool>,
    top_n_tokens: Option<u32>,
    /// How many answers to sample, of which the likeliest is given.
    #[schema(minimum = 1)]
    best_of: Option<usize>,
    pub grammar: Option<OutputFormat>,
}

impl GenerateParameters {
    pub fn wants_details(&self) -> bool {
        self.details == Some(true) || self.decoder_input_details == Some(true)
    }

    pub fn truncate(&self) -> Option<usize> {
        self.truncate.and_then(Limit::get)
    }

    fn top_k(&self) -> Option<u64> {
        self.top_k.and_then(Limit::get).map(|count| count as u64)
    }

    /// Validates the parameters, and converts them to the generator's options.
    pub fn options(&self, is_streaming: bool, request_limits: &RequestLimits) -> Result<Options, ApiError> {
        self.check(is_streaming, request_limits)?;
        let choices = self.best_of.unwrap_or(1);
        let reports_tokens = is_streaming || self.wants_details();
        Ok(Options {
            choices,
            slot_for_each_choice: true,
            max_new_tokens: self.max_new_tokens.and_then(Limit::get),
            stop: self.stop.as_deref().unwrap_or_default().into(),
            keep_stop: true,
            score_prompt: self.decoder_input_details.unwrap_or(false),
            sampling: SamplingOptions {
                repetition_penalty: self.repetition_penalty,
                relative_frequency_penalty: self.frequency_penalty,
                temperature: if self.is_sampling() { self.temperature.unwrap_or(1.0) } else { 0.0 },
                top_k: self.top_k(),
                top_p: self.top_p,
                typical_p: self.typical_p,
                seed: self.seed.map(|seed| seed as u64),
                logprobs: if reports_tokens || choices > 1 { Logprobs::Processed } else { Logprobs::None },
                top_logprobs: self.top_n_tokens.filter(|_| reports_tokens).unwrap_or(0),
                ..Default::default()
            },
            ..Default::default()
        })
    }

    /// True unless decoding is greedy. Any setting that reshapes the distribution turns sampling on, whatever
    /// `do_sample` says.
    fn is_sampling(&self) -> bool {
        let reshapes =
            [self.temperature, self.top_p, self.typical_p].iter().any(|value| value.is_some_and(|value| value != 1.0));
        reshapes || self.top_k().is_some() || self.do_sample == Some(true)
    }

    /// Checks the rules that only this dialect has. The generator checks those that all dialects share.
    fn check(&self, is_streaming: bool, request_limits: &RequestLimits) -> Result<(), ApiError> {
        check_positive("max_new_tokens", self.max_new_tokens.and_then(Limit::get))?;
        check_positive("top_k", self.top_k())?;
        check_positive("top_p", self.top_p)?;
        check_positive("typical_p", self.typical_p)?;
        check_range("top_n_tokens", self.top_n_tokens, 0..=request_limits.max_top_n_tokens)?;
        check_range("best_of", self.best_of, 1..=request_limits.max_best_of.max(1))?;
        if is_streaming && self.decoder_input_details == Some(true) {
            return Err(ApiError::invalid("decoder_input_details", "is not supported when streaming"));
        }
        if self.best_of.is_some_and(|best_of| best_of > 1) {
            if is_streaming {
                return Err(ApiError::invalid("best_of", "!= 1 is not supported when streaming tokens"));
            }
            if !self.is_sampling() || self.temperature == Some(0.0) {
                return Err(ApiError::invalid("best_of", "> 1 needs sampling"));
            }
            if self.seed.is_some() {
                return Err(ApiError::invalid("seed", "must not be set when `best_of` > 1"));
            }
        }
        Ok(())
    }
}
