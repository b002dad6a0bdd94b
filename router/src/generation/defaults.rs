//! The sampling settings that a model's authors recommend in `generation_config.json`.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::SamplingOptions;
use crate::model_config::Object;

const FILE: &str = "generation_config.json";
const FLAG: &str = "--override-generation-config";

/// They fill what a request leaves out. `max_new_tokens` is not among them, since it would cut answers short.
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
    /// `overrides` is a JSON object. A null in it removes the file's value.
    pub fn resolve(file: &Object, overrides: Option<&str>) -> Result<Self> {
        let overrides: Object = serde_json::from_str(overrides.unwrap_or("{}"))
            .with_context(|| format!(r#"{FLAG} must be a JSON object, such as {{"temperature": 1}}"#))?;
        let mut settings = Self::default().fields();
        if let Some(name) = overrides.keys().find(|&name| !settings.contains_key(name)) {
            let names: Vec<_> = settings.keys().map(String::as_str).collect();
            bail!("{FLAG} cannot set `{name:.40}`: it takes {}", names.join(", "));
        }
        let is_greedy = file.get("do_sample") == Some(&json!(false));
        for (name, value) in &mut settings {
            let (source, given) = match overrides.get(name) {
                Some(given) => (FLAG, given.clone()),
                None if name == "temperature" && is_greedy => (FILE, json!(0)),
                None => (FILE, file.get(name).cloned().unwrap_or_default()),
            };
            Self::check(name, &given).with_context(|| match source {
                FILE => format!("{FILE} has an unusable {name}, which {FLAG} can replace"),
                _ => format!("{FLAG} has an unusable {name}"),
            })?;
            *value = given;
        }
        Ok(serde_json::from_value(settings.into())?)
    }

    fn check(name: &str, value: &Value) -> Result<()> {
        let alone: Self = serde_json::from_value(json!({name: value})).map_err(|_| anyhow!("it is {value:.40}"))?;
        alone.fill(Self::default()).resolve(u32::MAX)?;
        Ok(())
    }

    /// `given` has what a request says. A `top_k` below 1 is off.
    pub fn fill(&self, given: Self) -> SamplingOptions {
        SamplingOptions {
            temperature: given.temperature.or(self.temperature).unwrap_or(1.0),
            top_k: given.top_k.or(self.top_k).and_then(|k| k.try_into().ok()),
            top_p: given.top_p.or(self.top_p),
            typical_p: given.typical_p.or(self.typical_p),
            min_p: given.min_p.or(self.min_p),
            repetition_penalty: given.repetition_penalty.or(self.repetition_penalty),
            frequency_penalty: given.frequency_penalty.or(self.frequency_penalty),
            presence_penalty: given.presence_penalty.or(self.presence_penalty),
            ..Default::default()
        }
    }

    fn fields(&self) -> Object {
        serde_json::from_value(json!(self)).expect("a struct is written as an object")
    }
}

impl fmt::Display for SamplingDefaults {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let fields = Self { temperature: self.temperature.or(Some(1.0)), ..*self }.fields();
        let set = fields.iter().filter(|(_, value)| !value.is_null());
        formatter.write_str(&Vec::from_iter(set.map(|(name, value)| format!("{name} {value}"))).join(", "))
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
