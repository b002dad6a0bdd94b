//! What a request asks for, in no dialect's terms, and the checks that keep it safe for a shard.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::Error;
use crate::grammar::Grammar;
use crate::limits::RequestLimits;
use crate::limits::{MAX_GRAMMAR_BYTES, MAX_LOGIT_BIASES, MAX_STOP_BYTES, MAX_STOP_TOKEN_IDS};
use crate::protocol::{Logprobs, SamplingParams};

/// Logits are never scaled by more than this or less than its inverse, so they stay finite.
const MAX_SCALE: f64 = 1e6;
/// The likeliest token always has more probability than this.
const MIN_MASS: f64 = 1e-6;

#[derive(Debug)]
pub struct Options {
    /// How many independent answers each prompt gets.
    pub choices: usize,
    /// Count each choice as a concurrent request, as TGI does for `best_of`.
    pub slot_for_each_choice: bool,
    /// Unset, the answer may run to the end of the context.
    pub max_new_tokens: Option<usize>,
    /// No token or string stops an answer that is shorter.
    pub min_tokens: u32,
    pub stop: Arc<[String]>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    /// Leave the string or token that stopped the answer in its text.
    pub keep_stop: bool,
    /// Leave special tokens in the text.
    pub keep_special: bool,
    /// Special tokens to leave in the text in any case, as a parser waits for them.
    pub markers: Vec<u32>,
    pub score_prompt: bool,
    pub grammar: Option<Grammar>,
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
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            keep_stop: false,
            keep_special: false,
            markers: Vec::new(),
            score_prompt: false,
            grammar: None,
            sampling: SamplingOptions::default(),
        }
    }
}

impl Options {
    pub(super) fn check(&self, vocab_size: u32, caps: &RequestLimits) -> Result<(), Error> {
        self.check_grammar(caps)?;
        check_count("stop", self.stop.len(), caps.max_stop_sequences)?;
        if self.stop.iter().any(|stop| stop.is_empty() || stop.len() > MAX_STOP_BYTES) {
            let rule = format!("strings must be 1 to {MAX_STOP_BYTES} bytes long");
            return Err(Error::invalid("stop", rule));
        }
        check_count("stop_token_ids", self.stop_token_ids.len(), MAX_STOP_TOKEN_IDS)?;
        check_ids("stop_token_ids", &self.stop_token_ids, vocab_size)
    }

    fn check_grammar(&self, caps: &RequestLimits) -> Result<(), Error> {
        let Some(Grammar { parameter, lark }) = &self.grammar else {
            return Ok(());
        };
        if caps.disable_grammar_support {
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

/// `SamplingParams` in `proto/shard.proto` says what each does. Those left unset are off.
#[derive(Debug, Default)]
pub struct SamplingOptions {
    pub logit_bias: HashMap<u32, f64>,
    pub repetition_penalty: Option<f64>,
    pub relative_frequency_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    /// Zero is greedy.
    pub temperature: f64,
    pub top_k: Option<u64>,
    pub top_p: Option<f64>,
    pub typical_p: Option<f64>,
    pub min_p: Option<f64>,
    /// Unset, each generation draws its own.
    pub seed: Option<u64>,
    pub logprobs: Logprobs,
    pub top_logprobs: u32,
}

impl SamplingOptions {
    /// The checked settings, but for the seed, which differs between a request's generations.
    pub(super) fn resolve(&self, vocab_size: u32) -> Result<SamplingParams, Error> {
        let penalty = |name, value| within(name, value, -2.0..=2.0).map(or_off);
        let share = |name, value| within(name, value, 0.0..=1.0);
        // On the wire, zero means off: a tiny mass must not round to it.
        let mass = |name, value| {
            let mass = share(name, value)?.filter(|&mass| mass < 1.0);
            Ok(or_off(mass.map(|mass| mass.max(MIN_MASS))))
        };
        let temperature = within("temperature", Some(self.temperature), 0.0..=MAX_SCALE)?;
        let repetition = within("repetition_penalty", self.repetition_penalty, 1.0 / MAX_SCALE..=MAX_SCALE)?;

        check_count("logit_bias", self.logit_bias.len(), MAX_LOGIT_BIASES)?;
        check_ids("logit_bias", self.logit_bias.keys(), vocab_size)?;
        let logit_bias = self
            .logit_bias
            .iter()
            .map(|(&id, &bias)| Ok((id, or_off(within("logit_bias", Some(bias), -100.0..=100.0)?))));

        Ok(SamplingParams {
            logit_bias: logit_bias.collect::<Result<_, _>>()?,
            repetition_penalty: or_off(repetition.filter(|&penalty| penalty != 1.0)),
            relative_frequency_penalty: penalty("frequency_penalty", self.relative_frequency_penalty)?,
            frequency_penalty: penalty("frequency_penalty", self.frequency_penalty)?,
            presence_penalty: penalty("presence_penalty", self.presence_penalty)?,
            temperature: or_off(temperature.filter(|&temperature| temperature >= 1.0 / MAX_SCALE)),
            top_k: self.top_k.filter(|&k| k < vocab_size.into()).unwrap_or(0) as u32,
            top_p: mass("top_p", self.top_p)?,
            typical_p: mass("typical_p", self.typical_p)?,
            min_p: or_off(share("min_p", self.min_p)?),
            seed: 0,
            logprobs: self.logprobs.into(),
            top_logprobs: self.top_logprobs.min(vocab_size),
            ..SamplingParams::default()
        })
    }
}

fn or_off(value: Option<f64>) -> f32 {
    value.unwrap_or(0.0) as f32
}

fn within(parameter: &'static str, value: Option<f64>, range: RangeInclusive<f64>) -> Result<Option<f64>, Error> {
    if value.is_some_and(|value| !range.contains(&value)) {
        let rule = format!("must be >= {} and <= {}", range.start(), range.end());
        return Err(Error::invalid(parameter, rule));
    }
    Ok(value)
}

fn check_count(parameter: &'static str, count: usize, cap: usize) -> Result<(), Error> {
    if count > cap {
        return Err(Error::invalid(parameter, format!("supports up to {cap} entries. Given: {count}")));
    }
    Ok(())
}

pub(super) fn check_ids<'a>(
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
        let sampling = options.resolve(100).unwrap();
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
        assert_eq!(options.resolve(100), Ok(SamplingParams::default()));
    }
}
