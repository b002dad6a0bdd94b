//! Refuses a setting that would change the answer on another route or server, but that this route does not read.
//!
//! Ignoring `max_new_tokens` on a route that reads `max_tokens`, for example, would silently give the wrong answer.
//! Other unknown fields are ignored, since clients add many that mean nothing here.

use std::iter;

use serde_json::{Value, json};

use super::body::Body;
use super::lenient::Lenient;
use crate::api::common::error::ApiError;
use crate::generation::SamplingDefaults;

/// The names that one setting has in OpenAI's, Anthropic's and Google's APIs, TGI, vLLM, SGLang, llama.cpp, Ollama and
/// transformers, and a test of whether a value is neutral: one that asks for nothing.
///
/// Where `SamplingDefaults` has the setting, its name there comes first.
type Setting = (&'static [&'static str], fn(&Value) -> bool);

const TOKEN_LIMITS: &[&str] = &[
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
    "max_tokens_to_sample",
    "maxOutputTokens",
    "maxTokens",
];

const SETTINGS: &[Setting] = &[
    // Lengths and stops.
    (TOKEN_LIMITS, is_negative),
    (&["max_length"], never_neutral),
    (&["min_tokens", "min_new_tokens", "min_length"], is_zero),
    (&["stop", "stop_sequences", "stop_strings", "stopping_strings", "stopSequences"], is_empty),
    (&["stop_token_ids", "eos_token_id"], is_empty),
    (&["stop_regex", "repetition_detection"], is_empty),
    (&["ignore_eos", "ban_eos_token"], is_false),
    (&["include_stop_str_in_output", "no_stop_trim"], is_false),
    (&["skip_special_tokens"], is_true),
    (&["max_time", "t_max_predict_ms"], is_zero_or_negative),
    // Sampling.
    (&["temperature", "temp"], is_one),
    (&["top_k", "topK"], is_zero_or_negative),
    (&["top_p", "topP"], is_one),
    (&["typical_p", "typical", "typ_p"], is_one),
    (&["min_p"], is_zero),
    (&["seed", "random_seed", "sampling_seed", "sampler_seed"], is_negative),
    (&["repetition_penalty", "repeat_penalty", "rep_pen"], is_one),
    (&["frequency_penalty"], is_zero),
    (&["presence_penalty"], is_zero),
    (&["logit_bias", "sequence_bias"], is_empty),
    (&["bad_words", "banned_strings"], is_empty),
    (&["bad_words_ids", "suppress_tokens", "logits_processors", "vllm_xargs"], is_empty),
    (&["allowed_token_ids"], never_neutral),
    (&["custom_logit_processor"], never_neutral),
    (&["top_a", "epsilon_cutoff", "eta_cutoff", "smoothing_factor", "penalty_alpha"], is_zero),
    (&["mirostat", "mirostat_mode", "dynatemp_range", "xtc_probability", "dry_multiplier"], is_zero),
    (&["no_repeat_ngram_size", "top_n_sigma"], is_zero_or_negative),
    (&["tfs", "tfs_z", "length_penalty", "guidance_scale", "num_beams"], is_one),
    (&["use_beam_search", "watermark", "watermarking"], is_false),
    // What is returned.
    (&["n", "num_return_sequences", "candidateCount"], is_one),
    (&["best_of"], is_one),
    (&["echo", "return_full_text"], is_false),
    (&["logprobs", "return_logprob"], is_false),
    (&["top_logprobs", "top_n_tokens", "n_probs"], is_zero),
    (&["prompt_logprobs"], never_neutral),
    (&["logprob_token_ids"], is_empty),
    (&["return_token_ids"], is_false),
    (&["return_tokens_as_token_ids"], is_false),
    (&["include_reasoning"], is_true),
    // Structured output.
    (&["response_format", "grammar", "output_format", "format"], is_plain_text),
    (&["structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"], never_neutral),
    (&["json_schema", "regex", "ebnf", "structural_tag"], never_neutral),
    // The prompt.
    (&["system", "instructions", "system_prompt"], is_empty),
    (&["suffix", "input_suffix"], is_empty),
    (&["truncate", "truncate_prompt_tokens"], never_neutral),
    (&["chat_template"], never_neutral),
    (&["chat_template_kwargs", "chat_template_args", "documents"], is_empty),
    (&["continue_final_message"], is_false),
    (&["add_generation_prompt"], is_true),
    (&["images", "image_data", "prompt_embeds"], is_empty),
    (&["tools", "functions"], is_empty),
    (&["tool_choice", "function_call"], |choice| choice == "none" || choice == "auto"),
    (&["thinking", "reasoning", "reasoning_effort", "enable_thinking", "think"], is_empty),
    (&["thinking_token_budget", "thinking_budget", "reasoning_budget"], is_negative),
    // The model, and who shares its cache.
    (&["adapter_id", "lora", "lora_path", "lora_request", "lora_name", "adapters"], is_empty),
    (&["cache_salt"], never_neutral),
];

/// Objects in which other servers take their settings. `extra_body` is sent by clients that fail to unpack it.
const NESTED_OBJECTS: [&str; 7] =
    ["parameters", "options", "sampling_params", "generation_config", "generationConfig", "extra_body", "nvext"];

/// Fails if the body has a setting that the route does not read, and that would change the answer.
///
/// Call it once the route has parsed all that it reads. `defaults` are the values that the route uses where the request
/// gives none.
pub fn refuse_unsupported_settings(body: &Body, defaults: &SamplingDefaults) -> Result<(), ApiError> {
    let checker = Checker::new(body, defaults);
    for setting in SETTINGS {
        checker.check_setting(setting)?;
    }
    checker.check_do_sample()
}

struct Checker<'a> {
    body: &'a Body<'a>,
    /// The path prefixes under which to look: `""` for the body itself, and one for each nested object that it has.
    prefixes: Vec<String>,
    /// The paths that the route reads.
    read_paths: Vec<String>,
    /// The route's `SamplingDefaults`, as a JSON object.
    defaults: Value,
}

/// The field from which the route itself reads a setting.
struct SupportedField<'a> {
    /// `None` if the route does not have the setting under any name.
    path: Option<&'a str>,
    /// The value that the request gives there.
    value: Option<&'a Value>,
}

impl<'a> Checker<'a> {
    fn new(body: &'a Body<'a>, defaults: &SamplingDefaults) -> Self {
        let nested = NESTED_OBJECTS.into_iter().filter(|name| body.raw(name).is_some());
        let prefixes = iter::once(String::new()).chain(nested.map(|name| format!("{name}."))).collect();
        Self { body, prefixes, read_paths: body.read_paths(), defaults: json!(defaults) }
    }

    fn check_setting(&self, &(names, is_neutral): &Setting) -> Result<(), ApiError> {
        let supported = self.supported_field(names)?;
        let default = self.defaults.get(names[0]).filter(|default| !default.is_null());
        let value_in_use = supported.value.or(default);
        // A neutral value does ask for something if it would override a default that is not neutral.
        let accepts_neutral = supported.value.is_some() || default.is_none_or(is_neutral);
        let changes_nothing = |value: &Value| {
            // Some clients send a setting under every name that they know.
            let is_repeat = value_in_use.is_some_and(|in_use| is_same(in_use, value));
            is_repeat || (accepts_neutral && is_neutral(value))
        };
        let Some(path) = self.find_unsupported(names, changes_nothing)? else {
            return Ok(());
        };
        Err(match supported.path {
            Some(supported) => ApiError::invalid(&path, format_args!("is not supported here: use `{supported}`")),
            None => ApiError::invalid(&path, "is not supported"),
        })
    }

    /// `do_sample` has no neutral value: it must agree with the route's own `do_sample`, or else with its temperature.
    fn check_do_sample(&self) -> Result<(), ApiError> {
        let supported = self.supported_field(&["do_sample"])?;
        let temperature = self.supported_field(&["temperature"])?.value;
        let is_greedy = is_zero(temperature.unwrap_or(&self.defaults["temperature"]));
        let changes_nothing = |do_sample: &Value| match supported.path {
            Some(_) => supported.value.unwrap_or(&json!(false)) == do_sample,
            None => is_false(do_sample) == is_greedy || (is_true(do_sample) && temperature.is_some()),
        };
        let Some(path) = self.find_unsupported(&["do_sample"], changes_nothing)? else {
            return Ok(());
        };
        let hint = match supported.path {
            Some(supported) => format!("use `{supported}`"),
            None => "a `temperature` of 0 is greedy".into(),
        };
        Err(ApiError::invalid(&path, format_args!("is not supported here: {hint}")))
    }

    /// Finds the setting among the paths that the route reads. Of several paths, the one whose name is first wins.
    fn supported_field(&self, names: &[&str]) -> Result<SupportedField<'_>, ApiError> {
        let mut field = SupportedField { path: None, value: None };
        for &name in names {
            if let Some(path) = self.read_paths.iter().find(|path| path.rsplit('.').next() == Some(name)) {
                field.path = field.path.or(Some(path));
                field.value = field.value.or(self.body.get(path)?);
            }
        }
        Ok(field)
    }

    /// The first path at which the body gives the setting a value that matters, and that the route does not read.
    fn find_unsupported(
        &self,
        names: &[&str],
        changes_nothing: impl Fn(&Value) -> bool,
    ) -> Result<Option<String>, ApiError> {
        for prefix in &self.prefixes {
            for name in names {
                let path = format!("{prefix}{name}");
                if !self.read_paths.contains(&path)
                    && self.body.get(&path)?.is_some_and(|value| !changes_nothing(value))
                {
                    return Ok(Some(path));
                }
            }
        }
        Ok(None)
    }
}

/// Compares two values, counting `1`, `1.0` and `"1"` as the same number.
fn is_same(one: &Value, other: &Value) -> bool {
    one == other || number(one).is_some_and(|one| number(other) == Some(one))
}

fn number(value: &Value) -> Option<f64> {
    Lenient(value).number()?.as_f64()
}

fn never_neutral(_: &Value) -> bool {
    false
}

fn is_true(value: &Value) -> bool {
    Lenient(value).boolean() == Some(true)
}

pub fn is_false(value: &Value) -> bool {
    Lenient(value).boolean() == Some(false)
}

pub fn is_zero(value: &Value) -> bool {
    number(value) == Some(0.0) || value == false
}

fn is_one(value: &Value) -> bool {
    number(value) == Some(1.0)
}

fn is_negative(value: &Value) -> bool {
    number(value).is_some_and(|number| number < 0.0)
}

fn is_zero_or_negative(value: &Value) -> bool {
    is_zero(value) || is_negative(value)
}

pub fn is_empty(value: &Value) -> bool {
    [json!(""), json!([]), json!({})].contains(value)
}

fn is_plain_text(format: &Value) -> bool {
    format == "" || format == "text" || format["type"] == "text"
}
