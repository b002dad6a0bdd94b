//! What the router needs from a model folder's configuration files.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use crate::files::{MAX_CONFIG_BYTES, read_text};
use crate::limits::MAX_STOP_TOKEN_IDS;

/// The name of the usual template, among several.
const DEFAULT: &str = "default";

#[derive(Debug, Default)]
pub struct ModelConfig {
    pub model_type: Option<String>,
    /// The rows of the embedding.
    pub vocab_size: Option<u64>,
    /// The text of each named special token, by a name such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    pub add_bos_token: Option<bool>,
    /// Ids that end an answer, besides the tokenizer's `eos_token`.
    pub eos_token_ids: Vec<u32>,
    pub model_max_length: Option<usize>,
    /// All of `generation_config.json`.
    pub generation: Object,
    pub chat_template: Option<TemplateSource>,
    /// Some models have another for conversations with tools.
    pub tool_template: Option<TemplateSource>,
}

#[derive(Debug)]
pub struct TemplateSource {
    pub file: String,
    pub text: String,
}

impl ModelConfig {
    /// Any of the folder's files may be missing, but none may be broken.
    pub fn load(folder: &Path, tokenizer_config: Option<&Path>) -> Result<Self> {
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        if let Some(path) = tokenizer_config {
            ensure!(path.is_file(), "--tokenizer-config-path is {}, which is not a file", path.display());
        }
        let read = |name| read_json(&folder.join(name));
        let own_config = folder.join("tokenizer_config.json");
        let tokenizer = read_json(tokenizer_config.unwrap_or(&own_config))?;
        let template = |name| match tokenizer_config {
            Some(path) if tokenizer.contains_key("chat_template") => Ok(listed_template(path, &tokenizer, name)),
            _ => find_template(folder, name),
        };
        let (generation, model) = (read("generation_config.json")?, read("config.json")?);
        let eos_token_ids = [&generation, &model].into_iter().map(end_ids).find(|ids| !ids.is_empty());
        let eos_token_ids = eos_token_ids.unwrap_or_default();
        ensure!(
            eos_token_ids.len() <= MAX_STOP_TOKEN_IDS,
            "eos_token_id lists over {MAX_STOP_TOKEN_IDS} ids, in generation_config.json or config.json of {}",
            folder.display()
        );
        // "No limit" is written as 1e30, which the cast saturates.
        let max_length = tokenizer.get("model_max_length").and_then(Value::as_f64);
        Ok(Self {
            model_type: model.get("model_type").and_then(Value::as_str).map(String::from),
            vocab_size: model.get("vocab_size").and_then(Value::as_u64),
            special_tokens: special_tokens(&tokenizer, &read("special_tokens_map.json")?),
            add_bos_token: tokenizer.get("add_bos_token").and_then(Value::as_bool),
            eos_token_ids,
            generation,
            model_max_length: max_length.filter(|&max| max > 1.0).map(|max| max as usize),
            chat_template: template(DEFAULT)?,
            tool_template: template("tool_use")?,
        })
    }
}

pub type Object = Map<String, Value>;

fn end_ids(config: &Object) -> Vec<u32> {
    let ids = match config.get("eos_token_id") {
        Some(Value::Array(ids)) => ids.iter().collect(),
        id => Vec::from_iter(id),
    };
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

fn special_tokens(tokenizer: &Object, legacy: &Object) -> BTreeMap<String, String> {
    // As in transformers, the legacy file wins unless the config is of the newer, complete kind.
    let (weaker, stronger) =
        if tokenizer.contains_key("added_tokens_decoder") { (legacy, tokenizer) } else { (tokenizer, legacy) };
    weaker
        .iter()
        .chain(stronger)
        .filter(|(name, _)| name.ends_with("_token"))
        .filter_map(|(name, token)| {
            let text = token.get("content").unwrap_or(token).as_str()?;
            Some((name.clone(), text.to_owned()))
        })
        .collect()
}

fn find_template(folder: &Path, name: &str) -> Result<Option<TemplateSource>> {
    // As in transformers, once the default has a file, the templates in JSON count for nothing.
    let default_file = folder.join("chat_template.jinja");
    if default_file.exists() {
        let path =
            if name == DEFAULT { default_file } else { folder.join(format!("additional_chat_templates/{name}.jinja")) };
        let text = read_text(&path, MAX_CONFIG_BYTES)?;
        return Ok(text.map(|text| TemplateSource { file: path.display().to_string(), text }));
    }
    for file in ["tokenizer_config.json", "chat_template.json"] {
        let path = folder.join(file);
        if let Some(source) = listed_template(&path, &read_json(&path)?, name) {
            return Ok(Some(source));
        }
    }
    Ok(None)
}

/// The template of that name in a JSON file. A lone one is the default.
fn listed_template(path: &Path, config: &Object, name: &str) -> Option<TemplateSource> {
    let template = match config.get("chat_template")? {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == name)?["template"],
        Value::Object(named) => named.get(name)?,
        template => (name == DEFAULT).then_some(template)?,
    };
    Some(TemplateSource { file: path.display().to_string(), text: template.as_str()?.into() })
}

/// A file's JSON object, which is empty if there is no such file.
fn read_json(path: &Path) -> Result<Object> {
    let Some(text) = read_text(path, MAX_CONFIG_BYTES)? else {
        return Ok(Object::new());
    };
    serde_json::from_str(&null_non_finite(&text))
        .with_context(|| format!("{} is not a valid JSON object", path.display()))
}

/// Replaces the `Infinity` and `NaN` that Python writes, and JSON does not allow, with `null`.
fn null_non_finite(json: &str) -> String {
    let mut strict = String::with_capacity(json.len());
    let (mut in_string, mut escaped) = (false, false);
    let mut rest = json;
    while let Some(next) = rest.chars().next() {
        let words = if in_string { &[][..] } else { &["-Infinity", "Infinity", "NaN"] };
        if let Some(after) = words.iter().find_map(|word| rest.strip_prefix(word)) {
            strict.push_str("null");
            rest = after;
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        strict.push(next);
        rest = &rest[next.len_utf8()..];
    }
    strict
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn load(files: &[(&str, &str)]) -> Result<ModelConfig> {
        let folder = tempfile::tempdir()?;
        for (name, text) in files {
            fs::write(folder.path().join(name), text)?;
        }
        ModelConfig::load(folder.path(), None)
    }

    #[test]
    fn reads_json_as_python_and_windows_write_it() {
        let text = "\u{feff}{\r\n\"chat_template\": \"\\\" NaN \\\\\", \"model_max_length\": Infinity}";
        let config = load(&[("tokenizer_config.json", text)]).unwrap();
        assert_eq!(config.model_max_length, None);
        assert_eq!(config.chat_template.unwrap().text, "\" NaN \\");
    }

    #[test]
    fn reads_utf16_in_either_byte_order() {
        for bytes_of in [u16::to_le_bytes, u16::to_be_bytes] {
            let mut bytes: Vec<_> = "\u{feff}{\"eos_token\": \"海🌊\"}".encode_utf16().flat_map(bytes_of).collect();
            let folder = tempfile::tempdir().unwrap();
            let file = folder.path().join("tokenizer_config.json");
            fs::write(&file, &bytes).unwrap();
            assert_eq!(ModelConfig::load(folder.path(), None).unwrap().special_tokens["eos_token"], "海🌊");

            bytes.pop();
            fs::write(&file, &bytes).unwrap();
            let error = ModelConfig::load(folder.path(), None).unwrap_err().to_string();
            assert!(error.contains("tokenizer_config.json is not UTF-8 or UTF-16"), "{error}");
        }
    }

    #[test]
    fn a_length_of_1e30_limits_nothing() {
        let text = r#"{"model_max_length": 1000000000000000019884624838656}"#;
        let config = load(&[("tokenizer_config.json", text)]).unwrap();
        assert_eq!(config.model_max_length, Some(usize::MAX));
    }

    #[test]
    fn end_ids_come_from_the_generation_config_or_else_the_model_config() {
        let model = ("config.json", r#"{"eos_token_id": 7}"#);
        let ids = |generation| load(&[model, ("generation_config.json", generation)]).unwrap();
        assert_eq!(ids(r#"{"eos_token_id": [1, 2]}"#).eos_token_ids, [1, 2]);
        assert_eq!(ids(r#"{"eos_token_id": null}"#).eos_token_ids, [7]);
    }

    #[test]
    fn special_tokens_may_be_objects_or_in_the_legacy_file() {
        let config = load(&[
            ("tokenizer_config.json", r#"{"bos_token": {"content": "<s>"}, "add_bos_token": true}"#),
            ("special_tokens_map.json", r#"{"eos_token": "</s>", "unk_token": null}"#),
        ]);
        let expected = [("bos_token", "<s>"), ("eos_token", "</s>")];
        let expected = expected.map(|(name, text)| (name.to_owned(), text.to_owned()));
        assert_eq!(config.unwrap().special_tokens, BTreeMap::from(expected));
    }

    #[test]
    fn the_jinja_file_beats_the_default_of_a_named_list() {
        let named = r#"{"chat_template": [
            {"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}
        ]}"#;
        let files = [("tokenizer_config.json", named), ("chat_template.jinja", "own file")];
        assert_eq!(load(&files[..1]).unwrap().chat_template.unwrap().text, "listed");
        assert_eq!(load(&files[..1]).unwrap().tool_template.unwrap().text, "tools");
        assert_eq!(load(&files).unwrap().chat_template.unwrap().text, "own file");
    }

    #[test]
    fn a_file_or_a_list_of_absurd_size_is_named() {
        let error = load(&[("config.json", &" ".repeat(MAX_CONFIG_BYTES as usize + 1))]).unwrap_err();
        assert!(error.to_string().contains("config.json is over 16 MB"), "{error}");
        let ids = serde_json::json!({"eos_token_id": vec![1; 2000]}).to_string();
        assert!(load(&[("config.json", &ids)]).unwrap_err().to_string().starts_with("eos_token_id lists over"));
    }

    #[test]
    fn a_cut_off_file_is_named() {
        let error = load(&[("generation_config.json", r#"{"eos_"#)]).unwrap_err();
        assert!(error.to_string().contains("generation_config.json"), "{error}");
    }
}
