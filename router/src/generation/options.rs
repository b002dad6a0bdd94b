//! A request's generation options, independent of any API dialect, and the checks that make them safe for a shard.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::error::Error;
use super::token_filter::TokenFilter;
use crate::grammar::Grammar;
use crate::limits::{MAX_GRAMMAR_BYTES, MAX_LOGIT_BIASES, MAX_STOP_BYTES, MAX_STOP_TOKEN_IDS, RequestLimits};
use crate::protocol::{Logprobs, SamplingParams};

/// Logits are never scaled by more than this or less than its inverse, so they stay finite.
const MAX_SCALE: f64 = 1e6;
/// The smallest `top_p` or `typical_p` that is sent. The likeliest token always has more probability than this.
const MIN_MASS: f64 = 1e-6;
const PENALTY_RANGE: RangeInclusive<f64> = -2.0..=2.0;

/// Finds a generation's stop strings for a route in which only a part of the text counts.
pub trait StopDetector: Send {
    /// Takes the next token's text, and returns the index of the stop string at which the generation ends, if it does.
    fn push(&mut self, token_text: &str, is_last: bool) -> Option<usize>;

    /// Creates a detector that has seen no token.
    fn for_new_choice(&self) -> Box<dyn StopDetector>;
}

/// The options of a generation request. Each API dialect translates its own parameters into these.
pub struct Options {
    /// The number of independent outputs for each prompt: OpenAI's `n`.
    pub choices: usize,
    /// True to count each choice as a concurrent request, as TGI does for `best_of`.
    pub slot_for_each_choice: bool,
    /// If this is unset, the output may run to the end of the context.
    pub max_new_tokens: Option<usize>,
    /// No stop token or stop string ends an output before it has this many tokens.
    pub min_tokens: u32,
    pub stop: Arc<[String]>,
    /// If this is set, it finds the stop strings, and the text is passed on uncut. Otherwise they match anywhere.
    pub stop_detector: Option<Box<dyn StopDetector>>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    /// True to keep the stop string or stop token in the text.
    pub keep_stop: bool,
    /// True to keep special tokens in the text.
    pub keep_special: bool,
    /// The special tokens that stay in the text in any case, because a reasoning or tool-call parser needs them.
    pub markers: Vec<u32>,
    /// True to report the log-probability of every prompt token but the first.
    pub score_prompt: bool,
    pub grammar: Option<Grammar>,
    pub filter: TokenFilter,
    pub sampling: SamplingOptions,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            choices: 1,
            slot_for_each_choice: false,
            max_new_tokens: None,
            min_tokens: 0,
            stop: Arc::default(),
            stop_detector: None,
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            keep_stop: false,
            keep_special: false,
            markers: Vec::new(),
            score_prompt: false,
            grammar: None,
            filter: TokenFilter::default(),
            sampling: SamplingOptions::default(),
        }
    }
}

impl Options {
    pub(super) fn validate(&self, vocab_size: u32, limits: &RequestLimits) -> Result<(), Error> {
        self.check_grammar(limits)?;
        check_count("stop", self.stop.len(), limits.max_stop_sequences)?;
        if self.stop.iter().any(|stop| stop.is_empty() || stop.len() > MAX_STOP_BYTES) {
            let rule = format!("strings must be 1 to {MAX_STOP_BYTES} bytes long");
            return Err(Error::invalid("stop", rule));
        }
        check_count("stop_token_ids", self.stop_token_ids.len(), MAX_STOP_TOKEN_IDS)?;
        check_token_ids("stop_token_ids", &self.stop_token_ids, vocab_size)
    }

    fn check_grammar(&self, limits: &RequestLimits) -> Result<(), Error> {
        let Some(Grammar { parameter, lark, .. }) = &self.grammar else {
            return Ok(());
        };
        if limits.disable_grammar_support {
            return Err(Error::invalid(parameter, "needs a grammar, and grammar support is disabled on this server"));
        }
        if lark.len() > MAX_GRAMMAR_BYTES {
            let rule = format!("may make a grammar of up to {MAX_GRAMMAR_BYTES} bytes. Given: {}", lark.len());
            return Err(Error::invalid(parameter, rule));
        }
        if self.ignore_eos {
            return Err(Error::invalid("ignore_eos", format!("cannot be set with `{parameter}`, which must end")));
        }
        Ok(())
    }
}

/// A request's sampling parameters, before validation. Those that are unset are off.
///
/// `SamplingParams` in `proto/shard.proto` defines each of them.
#[derive(Debug, Default)]
pub struct SamplingOptions {
    pub logit_bias: HashMap<u32, f64>,
    pub repetition_penalty: Option<f64>,
    pub relative_frequency_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    /// Zero means greedy decoding.
    pub temperature: f64,
    pub top_k: Option<u64>,
    pub top_p: Option<f64>,
    pub typical_p: Option<f64>,
    pub min_p: Option<f64>,
    /// If this is unset, each generation gets a random seed.
    pub seed: Option<u64>,
    pub logprobs: Logprobs,
    pub top_logprobs: u32,
}

impl SamplingOptions {
    /// Validates the parameters and converts them to their wire form, in which zero means off.
    ///
    /// The seed is left out, since it differs between a request's generations.
    pub(super) fn to_params(&self, vocab_size: u32) -> Result<SamplingParams, Error> {
        check_range("temperature", self.temperature, 0.0..=MAX_SCALE)?;
        let temperature = if self.temperature < 1.0 / MAX_SCALE { 0.0 } else { self.temperature };

        let repetition_penalty = self.repetition_penalty.unwrap_or(1.0);
        check_range("repetition_penalty", repetition_penalty, 1.0 / MAX_SCALE..=MAX_SCALE)?;
        let repetition_penalty = if repetition_penalty == 1.0 { 0.0 } else { repetition_penalty };

        check_count("logit_bias", self.logit_bias.len(), MAX_LOGIT_BIASES)?;
        check_token_ids("logit_bias", self.logit_bias.keys(), vocab_size)?;
        for &bias in self.logit_bias.values() {
            check_range("logit_bias", bias, -100.0..=100.0)?;
        }

        Ok(SamplingParams {
            logit_bias: self.logit_bias.iter().map(|(&id, &bias)| (id, bias as f32)).collect(),
            repetition_penalty: repetition_penalty as f32,
            relative_frequency_penalty: encode("frequency_penalty", self.relative_frequency_penalty, PENALTY_RANGE)?,
            frequency_penalty: encode("frequency_penalty", self.frequency_penalty, PENALTY_RANGE)?,
            presence_penalty: encode("presence_penalty", self.presence_penalty, PENALTY_RANGE)?,
            temperature: temperature as f32,
            top_k: self.top_k.filter(|&k| k < vocab_size.into()).unwrap_or(0) as u32,
            top_p: encode_mass("top_p", self.top_p)?,
            typical_p: encode_mass("typical_p", self.typical_p)?,
            min_p: encode("min_p", self.min_p, 0.0..=1.0)?,
            logprobs: self.logprobs.into(),
            top_logprobs: self.top_logprobs.min(vocab_size),
            ..SamplingParams::default()
        })
    }
}

/// Validates a parameter for which zero means off, and returns its wire value.
fn encode(parameter: &'static str, value: Option<f64>, range: RangeInclusive<f64>) -> Result<f32, Error> {
    let value = value.unwrap_or(0.0);
    check_range(parameter, value, range)?;
    Ok(value as f32)
}

/// Validates a probability mass, for which one means off, and returns its wire value.
fn encode_mass(parameter: &'static str, mass: Option<f64>) -> Result<f32, Error> {
    let mass = mass.unwrap_or(1.0);
    check_range(parameter, mass, 0.0..=1.0)?;
    // On the wire zero means off, so a tiny mass must not round to it.
    Ok(if mass == 1.0 { 0.0 } else { mass.max(MIN_MASS) as f32 })
}

fn check_range(parameter: &'static str, value: f64, range: RangeInclusive<f64>) -> Result<(), Error> {
    if !range.contains(&value) {
        let rule = format!("must be >= {} and <= {}", range.start(), range.end());
        return Err(Error::invalid(parameter, rule));
    }
    Ok(())
}

pub(super) fn check_count(parameter: &'static str, count: usize, max_count: usize) -> Result<(), Error> {
    if count > max_count {
        return Err(Error::invalid(parameter, format!("supports up to {max_count} entries. Given: {count}")));
    }
    Ok(())
}

pub(super) fn check_token_ids<'a>(
    parameter: &'static str,
    ids: impl IntoIterator<Item = &'a u32>,
    vocab_size: u32,
) -> Result<(), Error> {
    if let Some(id) = ids.into_iter().find(|&&id| id >= vocab_size) {
        let rule = format!("has the token id {id}, but the model's ids are below {vocab_size}");
        return Err(Error::invalid(parameter, rule));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiny_values_keep_their_meaning_in_32_bits() {
        let options =
            SamplingOptions { temperature: 1e-40, top_p: Some(0.0), typical_p: Some(1e-300), ..Default::default() };
        let sampling = options.to_params(100).unwrap();
        assert_eq!(sampling.temperature, 0.0);
        assert!(sampling.top_p > 0.0 && sampling.typical_p > 0.0);
    }

    #[test]
    fn neutral_values_reach_the_shard_as_off() {
        let options = SamplingOptions {
            repetition_penalty: Some(1.0),
            top_k: Some(u64::MAX),
            top_p: Some(1.0),
            typical_p: Some(1.0),
            ..Default::default()
        };
        assert_eq!(options.to_params(100), Ok(SamplingParams::default()));
    }
}
