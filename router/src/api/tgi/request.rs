//! The body of `/generate` and its kin. Any parameter may be null.

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::api::error::{ApiError, check_range};
use crate::generation::{Options, SamplingOptions};
use crate::limits::MAX_TOP_TOKENS;
use crate::protocol::Logprobs;

#[derive(Deserialize)]
pub struct GenerateRequest {
    pub inputs: String,
    pub parameters: Option<Parameters>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
pub struct Parameters {
    do_sample: Option<bool>,
    temperature: Option<f64>,
    top_k: Option<u64>,
    top_p: Option<f64>,
    typical_p: Option<f64>,
    repetition_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    seed: Option<u64>,
    max_new_tokens: Option<usize>,
    stop: Option<Vec<String>>,
    pub truncate: Option<usize>,
    pub return_full_text: Option<bool>,
    details: Option<bool>,
    decoder_input_details: Option<bool>,
    top_n_tokens: Option<u32>,
    best_of: Option<u64>,
    watermark: Option<bool>,
    grammar: Option<IgnoredAny>,
    adapter_id: Option<IgnoredAny>,
}

impl Parameters {
    /// TGI samples when `parameters` is left out, though not when it is empty.
    pub fn absent() -> Self {
        Self { do_sample: Some(true), ..Self::default() }
    }

    pub fn wants_details(&self) -> bool {
        self.details == Some(true) || self.decoder_input_details == Some(true)
    }

    pub fn options(&self, streams: bool) -> Result<Options, ApiError> {
        self.check(streams)?;
        let reports_tokens = streams || self.wants_details();
        Ok(Options {
            choices: 1,
            max_new_tokens: self.max_new_tokens,
            stop: self.stop.as_deref().unwrap_or_default().into(),
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            keep_stop: true,
            keep_special: false,
            score_prompt: self.decoder_input_details.unwrap_or(false),
            sampling: SamplingOptions {
                repetition_penalty: self.repetition_penalty,
                relative_frequency_penalty: self.frequency_penalty,
                temperature: if self.samples() { self.temperature.unwrap_or(1.0) } else { 0.0 },
                top_k: self.top_k,
                top_p: self.top_p,
                typical_p: self.typical_p,
                seed: self.seed,
                logprobs: if reports_tokens { Logprobs::Processed } else { Logprobs::None },
                top_logprobs: self.top_n_tokens.filter(|_| reports_tokens).unwrap_or(0),
                ..Default::default()
            },
        })
    }

    /// Any setting that reshapes the distribution turns sampling on, whatever `do_sample` says.
    fn samples(&self) -> bool {
        let reshapes =
            [self.temperature, self.top_p, self.typical_p].iter().any(|value| value.is_some_and(|value| value != 1.0));
        reshapes || self.top_k.is_some() || self.do_sample == Some(true)
    }

    /// The rules of this dialect alone. The generator checks those that all dialects share.
    fn check(&self, streams: bool) -> Result<(), ApiError> {
        let first_set =
            |cases: &[(&'static str, bool)]| cases.iter().find_map(|&(parameter, is_set)| is_set.then_some(parameter));
        if let Some(parameter) = first_set(&[
            ("best_of", self.best_of.is_some_and(|count| count > 1)),
            ("grammar", self.grammar.is_some()),
            ("watermark", self.watermark == Some(true)),
            ("adapter_id", self.adapter_id.is_some()),
        ]) {
            return Err(ApiError::unsupported(parameter));
        }
        if let Some(parameter) = first_set(&[
            ("best_of", self.best_of == Some(0)),
            ("max_new_tokens", self.max_new_tokens == Some(0)),
            ("top_k", self.top_k == Some(0)),
            ("top_p", self.top_p.is_some_and(|mass| mass <= 0.0)),
            ("typical_p", self.typical_p.is_some_and(|mass| mass <= 0.0)),
        ]) {
            return Err(ApiError::invalid(parameter, "must be strictly positive"));
        }
        check_range("top_n_tokens", self.top_n_tokens, 0..=MAX_TOP_TOKENS)?;
        if streams && self.decoder_input_details == Some(true) {
            return Err(ApiError::invalid("decoder_input_details", "is not supported when streaming"));
        }
        Ok(())
    }
}
