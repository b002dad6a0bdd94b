//! The default sampling parameters, which a model's authors recommend in `generation_config.json`.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::options::SamplingOptions;
use crate::files::JsonObject;

const FILE: &str = "generation_config.json";
const FLAG: &str = "--override-generation-config";

/// The defaults for the sampling parameters that a request leaves out.
///
/// The file's `max_new_tokens` is not among them, since it would cut outputs short.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct SamplingDefaults {
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub typical_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
}

impl SamplingDefaults {
    /// Merges the file with the operator's `overrides`, a JSON object in which a null removes the file's value.
    pub fn resolve(file: &JsonObject, overrides: Option<&str>) -> Result<Self> {
        let overrides: JsonObject = serde_json::from_str(overrides.unwrap_or("{}"))
            .with_context(|| format!(r#"{FLAG} must be a JSON object, such as {{"temperature": 1}}"#))?;
        let mut settings = Self::default().to_json();
        if let Some(name) = overrides.keys().find(|&name| !settings.contains_key(name)) {
            let names: Vec<_> = settings.keys().map(String::as_str).collect();
            bail!("{FLAG} cannot set `{name:.40}`: it takes {}", names.join(", "));
        }
        let is_greedy = file.get("do_sample") == Some(&json!(false));
        for (name, value) in &mut settings {
            let (source, chosen) = match overrides.get(name) {
                Some(overridden) => (FLAG, overridden.clone()),
                None if name == "temperature" && is_greedy => (FILE, json!(0)),
                None => (FILE, file.get(name).cloned().unwrap_or_default()),
            };
            Self::check(name, &chosen).with_context(|| match source {
                FILE => format!("{FILE} has an unusable {name}, which {FLAG} can replace"),
                _ => format!("{FLAG} has an unusable {name}"),
            })?;
            *value = chosen;
        }
        Ok(serde_json::from_value(settings.into())?)
    }

    /// Validates one value by itself, so that an error can name it and its source.
    fn check(name: &str, value: &Value) -> Result<()> {
        let alone: Self = serde_json::from_value(json!({name: value})).map_err(|_| anyhow!("it is {value:.40}"))?;
        alone.fill(Self::default()).to_params(u32::MAX)?;
        Ok(())
    }

    /// Fills the gaps in a request's own parameters with these defaults. A `top_k` below 1 is off.
    pub fn fill(&self, requested: Self) -> SamplingOptions {
        SamplingOptions {
            temperature: requested.temperature.or(self.temperature).unwrap_or(1.0),
            top_k: requested.top_k.or(self.top_k).and_then(|k| k.try_into().ok()),
            top_p: requested.top_p.or(self.top_p),
            typical_p: requested.typical_p.or(self.typical_p),
            min_p: requested.min_p.or(self.min_p),
            repetition_penalty: requested.repetition_penalty.or(self.repetition_penalty),
            frequency_penalty: requested.frequency_penalty.or(self.frequency_penalty),
            presence_penalty: requested.presence_penalty.or(self.presence_penalty),
            ..Default::default()
        }
    }

    fn to_json(self) -> JsonObject {
        serde_json::from_value(json!(self)).expect("a struct is written as an object")
    }
}

impl fmt::Display for SamplingDefaults {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let fields = Self { temperature: self.temperature.or(Some(1.0)), ..*self }.to_json();
        let settings: Vec<_> = fields
            .iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| format!("{name} {value}"))
            .collect();
        formatter.write_str(&settings.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(file: Value, overrides: Option<&str>) -> String {
        match SamplingDefaults::resolve(file.as_object().unwrap(), overrides) {
            Ok(defaults) => defaults.to_string(),
            Err(error) => format!("{error:#}"),
        }
    }

    #[test]
    fn the_flag_replaces_or_removes_what_the_file_says() {
        let file = || json!({"do_sample": true, "temperature": 0.3, "top_p": 0.95, "max_new_tokens": 5});
        assert_eq!(resolve(file(), None), "temperature 0.3, top_p 0.95");
        assert_eq!(resolve(file(), Some(r#"{"top_p": null, "top_k": 7}"#)), "temperature 0.3, top_k 7");
        assert_eq!(resolve(json!({}), None), "temperature 1.0");
    }

    #[test]
    fn a_file_that_turns_sampling_off_is_greedy() {
        let file = || json!({"do_sample": false, "temperature": 0.7});
        assert_eq!(resolve(file(), None), "temperature 0.0");
        assert_eq!(resolve(file(), Some(r#"{"temperature": 0.5}"#)), "temperature 0.5");
    }

    #[test]
    fn an_unusable_value_is_named_with_its_source_unless_it_is_replaced() {
        assert!(resolve(json!({"top_p": 95}), None).starts_with("generation_config.json has an unusable top_p"));
        assert!(resolve(json!({"top_k": "x"}), None).ends_with(r#"it is "x""#));
        assert_eq!(resolve(json!({"top_p": 95}), Some(r#"{"top_p": null}"#)), "temperature 1.0");
        assert!(resolve(json!({}), Some(r#"{"min_p": 2}"#)).starts_with("--override-generation-config has an"));
        assert!(resolve(json!({}), Some(r#"{"temp": 2}"#)).contains("cannot set `temp`"));
    }
}
