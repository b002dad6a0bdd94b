//! Refuses a setting that would change the answer on another route or server, and that this route does not read.
//!
//! Other unknown fields are ignored, since clients add many that mean nothing here.

use std::iter;

use serde_json::{Value, json};

use super::body::Body;
use crate::api::common::error::ApiError;
use crate::generation::SamplingDefaults;

/// The names that one setting has in OpenAI's, Anthropic's and Google's APIs, TGI, vLLM, SGLang, llama.cpp, Ollama
/// and transformers. With them goes a test of whether a value asks for nothing.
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
    (&["stop_regex"], is_empty),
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
    (&["bad_words", "bad_words_ids", "banned_strings", "suppress_tokens", "logits_processors"], is_empty),
    (&["allowed_token_ids", "custom_logit_processor"], never_neutral),
    (&["top_a", "epsilon_cutoff", "eta_cutoff", "smoothing_factor", "penalty_alpha"], is_zero),
    (&["mirostat", "mirostat_mode", "dynatemp_range", "xtc_probability", "dry_multiplier"], is_zero),
    (&["no_repeat_ngram_size", "top_n_sigma"], is_zero_or_negative),
    (&["tfs", "tfs_z", "length_penalty", "guidance_scale", "num_beams"], is_one),
    (&["use_beam_search", "watermark"], is_false),
    // What is returned.
    (&["n", "num_return_sequences", "candidateCount"], is_one),
    (&["best_of"], is_one),
    (&["echo", "return_full_text"], is_false),
    (&["logprobs", "return_logprob"], is_false),
    (&["top_logprobs", "top_n_tokens", "n_probs"], is_zero),
    (&["prompt_logprobs"], never_neutral),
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

/// Call it once the route has parsed all that it reads. `defaults` fill what the request leaves out.
pub fn refuse_unsupported_settings(body: &Body, defaults: &SamplingDefaults) -> Result<(), ApiError> {
    let nests = NESTED_OBJECTS.into_iter().filter(|nest| body.raw(nest).is_some()).map(|nest| format!("{nest}."));
    let prefixes = iter::once(String::new()).chain(nests).collect();
    let (check, defaults) = (Check { body, prefixes, known: body.read_paths() }, json!(defaults));
    for &(names, asks_nothing) in SETTINGS {
        let (own_name, own_value) = check.own(names)?;
        // A neutral value does ask for something if the model's default is another.
        let default = Some(&defaults[names[0]]).filter(|default| !default.is_null());
        let is_neutral_kept = own_value.is_some() || default.is_none_or(asks_nothing);
        // Some clients send a setting under every name that they know.
        let changes_nothing = |value: &Value| {
            own_value.or(default).is_some_and(|used| is_same(used, value)) || (is_neutral_kept && asks_nothing(value))
        };
        let hint = || own_name.map(|name| format!(" here: use `{name}`")).unwrap_or_default();
        check.refuse_unless(names, changes_nothing, hint)?;
    }
    let (own_name, own_value) = check.own(&["do_sample"])?;
    let (_, temperature) = check.own(&["temperature"])?;
    let is_greedy = is_zero(temperature.unwrap_or(&defaults["temperature"]));
    let changes_nothing = |samples: &Value| match own_name {
        Some(_) => own_value.unwrap_or(&json!(false)) == samples,
        None => is_false(samples) == is_greedy || (is_true(samples) && temperature.is_some()),
    };
    let hint = own_name.map_or("a `temperature` of 0 is greedy".into(), |name| format!("use `{name}`"));
    check.refuse_unless(&["do_sample"], changes_nothing, || format!(" here: {hint}"))
}

struct Check<'a> {
    body: &'a Body<'a>,
    /// Of the body itself, and of the nests that it has.
    prefixes: Vec<String>,
    /// The paths that the route reads.
    known: Vec<String>,
}

impl Check<'_> {
    /// The route's own path for a setting, if it has one, and the value that the request gives there.
    fn own(&self, names: &[&str]) -> Result<(Option<&str>, Option<&Value>), ApiError> {
        let has_name = |path: &str, name: &str| path.rsplit('.').next() == Some(name);
        let paths = Vec::from_iter(names.iter().filter_map(|name| self.known.iter().find(|path| has_name(path, name))));
        let values: Vec<_> = paths.iter().map(|path| self.body.get(path)).collect::<Result<_, _>>()?;
        Ok((paths.first().map(|path| path.as_str()), values.into_iter().flatten().next()))
    }

    fn refuse_unless(
        &self,
        names: &[&str],
        changes_nothing: impl Fn(&Value) -> bool,
        hint: impl Fn() -> String,
    ) -> Result<(), ApiError> {
        for path in self.prefixes.iter().flat_map(|prefix| names.iter().map(move |name| format!("{prefix}{name}"))) {
            if !self.known.contains(&path) && self.body.get(&path)?.is_some_and(|value| !changes_nothing(value)) {
                return Err(ApiError::invalid(&path, format_args!("is not supported{}", hint())));
            }
        }
        Ok(())
    }
}

/// JSON's 1 and 1.0 are the same number.
fn is_same(one: &Value, other: &Value) -> bool {
    one == other || one.as_f64().is_some_and(|number| other == number)
}

fn never_neutral(_: &Value) -> bool {
    false
}

fn is_true(value: &Value) -> bool {
    value == true
}

fn is_false(value: &Value) -> bool {
    value == false
}

fn is_zero(value: &Value) -> bool {
    value == 0.0 || value == false
}

fn is_one(value: &Value) -> bool {
    value == 1.0
}

fn is_negative(value: &Value) -> bool {
    value.as_f64().is_some_and(|number| number < 0.0)
}

fn is_zero_or_negative(value: &Value) -> bool {
    is_zero(value) || is_negative(value)
}

fn is_empty(value: &Value) -> bool {
    [json!(""), json!([]), json!({})].contains(value)
}

fn is_plain_text(format: &Value) -> bool {
    format == "" || format == "text" || format["type"] == "text"
}
