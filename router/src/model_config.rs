//! The model config: the settings and chat templates that the router reads from a checkpoint's folder.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::files::{JsonObject, MAX_CONFIG_BYTES, read_flag_file, read_json_object, read_text};
use crate::limits::MAX_STOP_TOKEN_IDS;

// The names that transformers gives to a model's chat templates.
const DEFAULT_TEMPLATE: &str = "default";
const TOOL_TEMPLATE: &str = "tool_use";

/// The router's view of a model, from `config.json`, `generation_config.json` and the tokenizer's config files.
#[derive(Debug, Default)]
pub struct ModelConfig {
    pub model_type: Option<String>,
    /// True if the config describes a DSpark draft head, which tells V4-Flash-0731 from the first V4 models.
    pub has_dspark_head: bool,
    /// The number of rows in the model's embedding.
    pub vocab_size: Option<u64>,
    /// The text of each named special token, by a name such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    pub add_bos_token: Option<bool>,
    /// The ids that end an output, besides the tokenizer's `eos_token`.
    pub eos_token_ids: Vec<u32>,
    pub tokenizer_class: Option<String>,
    /// The tokens that `added_tokens_decoder` lists, by id. Only a model with no `tokenizer.json` needs them.
    pub listed_tokens: BTreeMap<u32, ListedToken>,
    /// All of `generation_config.json`.
    pub generation_config: JsonObject,
    pub chat_template: Option<TemplateSource>,
    /// The template for conversations with tools, if the model has a separate one.
    pub tool_template: Option<TemplateSource>,
}

/// A chat template's Jinja source, with the file that it came from, for error messages.
#[derive(Debug)]
pub struct TemplateSource {
    pub file: String,
    pub text: String,
}

/// An entry of `added_tokens_decoder` in `tokenizer_config.json`.
#[derive(Debug)]
pub struct ListedToken {
    pub text: String,
    pub special: bool,
}

/// The files that flags give in place of a model's own.
#[derive(Clone, Copy, Default)]
pub struct Replacements<'a> {
    /// Replaces `tokenizer_config.json`. If it has a chat template, that one beats the folder's.
    pub tokenizer_config: Option<&'a Path>,
    /// Replaces every chat template.
    pub chat_template: Option<&'a Path>,
}

impl ModelConfig {
    /// Loads the config. Any of the folder's files may be missing, but none may be broken.
    pub fn load(folder: &Path, replacements: Replacements) -> Result<Self> {
        let tokenizer_config_path = replacements.tokenizer_config;
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        if let Some(path) = tokenizer_config_path {
            ensure!(path.is_file(), "--tokenizer-config-path is {}, which is not a file", path.display());
        }
        let tokenizer_config = match tokenizer_config_path {
            Some(path) => read_json_object(path)?,
            None => read_json_object(&folder.join("tokenizer_config.json"))?,
        };
        let generation_config = read_json_object(&folder.join("generation_config.json"))?;
        let config = read_json_object(&folder.join("config.json"))?;

        let mut eos_token_ids = parse_eos_token_ids(&generation_config);
        if eos_token_ids.is_empty() {
            eos_token_ids = parse_eos_token_ids(&config);
        }
        ensure!(
            eos_token_ids.len() <= MAX_STOP_TOKEN_IDS,
            "eos_token_id lists over {MAX_STOP_TOKEN_IDS} ids, in generation_config.json or config.json of {}",
            folder.display()
        );
        let special_tokens_map = read_json_object(&folder.join("special_tokens_map.json"))?;
        let load_template = |name| match tokenizer_config_path {
            Some(path) if tokenizer_config.contains_key("chat_template") => {
                Ok(template_in_json(path, &tokenizer_config, name))
            }
            _ => template_in_folder(folder, name),
        };
        let (chat_template, tool_template) = match replacements.chat_template {
            Some(path) => (Some(template_from_flag(path)?), None),
            None => (load_template(DEFAULT_TEMPLATE)?, load_template(TOOL_TEMPLATE)?),
        };
        Ok(Self {
            model_type: config.get("model_type").and_then(Value::as_str).map(String::from),
            has_dspark_head: config.keys().any(|key| key.starts_with("dspark_")),
            vocab_size: config.get("vocab_size").and_then(Value::as_u64),
            special_tokens: merge_special_tokens(&tokenizer_config, &special_tokens_map),
            add_bos_token: tokenizer_config.get("add_bos_token").and_then(Value::as_bool),
            eos_token_ids,
            tokenizer_class: tokenizer_config.get("tokenizer_class").and_then(Value::as_str).map(String::from),
            listed_tokens: parse_listed_tokens(&tokenizer_config),
            generation_config,
            chat_template,
            tool_template,
        })
    }
}

/// Reads `eos_token_id`, which may be one id or a list.
fn parse_eos_token_ids(config: &JsonObject) -> Vec<u32> {
    let values = match config.get("eos_token_id") {
        Some(Value::Array(values)) => values.as_slice(),
        Some(value) => std::slice::from_ref(value),
        None => &[],
    };
    values.iter().filter_map(|value| value.as_u64()?.try_into().ok()).collect()
}

fn merge_special_tokens(tokenizer_config: &JsonObject, special_tokens_map: &JsonObject) -> BTreeMap<String, String> {
    // As in transformers, the legacy `special_tokens_map.json` wins unless the config is of the newer, complete kind.
    let (base, overrides) = if tokenizer_config.contains_key("added_tokens_decoder") {
        (special_tokens_map, tokenizer_config)
    } else {
        (tokenizer_config, special_tokens_map)
    };
    base.iter()
        .chain(overrides)
        .filter(|(name, _)| name.ends_with("_token"))
        .filter_map(|(name, token)| {
            // A token is its text, or an object with the text under "content".
            let text = token.get("content").unwrap_or(token).as_str()?;
            Some((name.clone(), text.to_owned()))
        })
        .collect()
}

fn parse_listed_tokens(tokenizer_config: &JsonObject) -> BTreeMap<u32, ListedToken> {
    let entries = tokenizer_config.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
    let named_special = tokenizer_config.get("additional_special_tokens").and_then(Value::as_array);
    entries
        .filter_map(|(id, token)| {
            let content = &token["content"];
            let special = token["special"] == true || named_special.is_some_and(|named| named.contains(content));
            Some((id.parse().ok()?, ListedToken { text: content.as_str()?.into(), special }))
        })
        .collect()
}

/// Reads the file of `--chat-template`. Nearly any text is valid Jinja, so the wrong file would otherwise be served.
fn template_from_flag(path: &Path) -> Result<TemplateSource> {
    let file = path.display().to_string();
    let text = read_flag_file("--chat-template", path)?;
    ensure!(
        serde_json::from_str::<JsonObject>(&text).is_err(),
        "--chat-template is {file}, which holds JSON and not Jinja: give such a file as --tokenizer-config-path"
    );
    let has_tags = text.contains("{{") || text.contains("{%");
    ensure!(
        has_tags && text.contains("messages"),
        "--chat-template is {file}, which is not a Jinja template that reads `messages`"
    );
    Ok(TemplateSource { file, text })
}

/// Finds the chat template of this name among a folder's Jinja and JSON files.
fn template_in_folder(folder: &Path, name: &str) -> Result<Option<TemplateSource>> {
    let default_path = folder.join("chat_template.jinja");
    let path = match name {
        DEFAULT_TEMPLATE => default_path.clone(),
        _ => folder.join(format!("additional_chat_templates/{name}.jinja")),
    };
    if let Some(text) = read_text(&path, MAX_CONFIG_BYTES)? {
        return Ok(Some(TemplateSource { file: path.display().to_string(), text }));
    }
    // As in transformers, the templates in JSON files are ignored once the default one has a Jinja file.
    if default_path.exists() {
        return Ok(None);
    }
    for file in ["tokenizer_config.json", "chat_template.json"] {
        let path = folder.join(file);
        if let Some(source) = template_in_json(&path, &read_json_object(&path)?, name) {
            return Ok(Some(source));
        }
    }
    Ok(None)
}

/// Finds the chat template of this name in a JSON file. A lone, unnamed template is the default one.
fn template_in_json(path: &Path, config: &JsonObject, name: &str) -> Option<TemplateSource> {
    let template = match config.get("chat_template")? {
        Value::Array(entries) => entries.iter().find(|entry| entry["name"] == name)?.get("template")?,
        Value::Object(by_name) => by_name.get(name)?,
        template if name == DEFAULT_TEMPLATE => template,
        _ => return None,
    };
    Some(TemplateSource { file: path.display().to_string(), text: template.as_str()?.into() })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn load(files: &[(&str, &str)]) -> Result<ModelConfig> {
        let folder = tempfile::tempdir()?;
        for (name, text) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap())?;
            fs::write(path, text)?;
        }
        ModelConfig::load(folder.path(), Replacements::default())
    }

    #[test]
    fn reads_json_as_python_and_windows_write_it() {
        let text = "\u{feff}{\r\n\"chat_template\": \"\\\" NaN \\\\\", \"model_max_length\": Infinity}";
        let config = load(&[("tokenizer_config.json", text)]).unwrap();
        assert_eq!(config.chat_template.unwrap().text, "\" NaN \\");
    }

    #[test]
    fn reads_utf16_in_either_byte_order() {
        for bytes_of in [u16::to_le_bytes, u16::to_be_bytes] {
            let mut bytes: Vec<_> = "\u{feff}{\"eos_token\": \"海🌊\"}".encode_utf16().flat_map(bytes_of).collect();
            let folder = tempfile::tempdir().unwrap();
            let file = folder.path().join("tokenizer_config.json");
            fs::write(&file, &bytes).unwrap();
            assert_eq!(
                ModelConfig::load(folder.path(), Replacements::default()).unwrap().special_tokens["eos_token"],
                "海🌊"
            );

            bytes.pop();
            fs::write(&file, &bytes).unwrap();
            let error = ModelConfig::load(folder.path(), Replacements::default()).unwrap_err().to_string();
            assert!(error.contains("tokenizer_config.json is not UTF-8 or UTF-16"), "{error}");
        }
    }

    #[test]
    fn eos_ids_come_from_the_generation_config_or_else_the_model_config() {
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
    fn a_named_jinja_file_is_read_beside_a_default_template_in_json() {
        let default = ("tokenizer_config.json", r#"{"chat_template": "plain"}"#);
        let config = load(&[default, ("additional_chat_templates/tool_use.jinja", "tools")]).unwrap();
        assert_eq!(config.chat_template.unwrap().text, "plain");
        assert_eq!(config.tool_template.unwrap().text, "tools");
    }

    #[test]
    fn an_oversized_file_or_list_is_named_in_the_error() {
        let error = load(&[("config.json", &" ".repeat(MAX_CONFIG_BYTES as usize + 1))]).unwrap_err();
        assert!(error.to_string().contains("config.json is over 16 MB"), "{error}");
        let ids = serde_json::json!({"eos_token_id": vec![1; 2000]}).to_string();
        assert!(load(&[("config.json", &ids)]).unwrap_err().to_string().starts_with("eos_token_id lists over"));
    }

    #[test]
    fn a_truncated_file_is_named_in_the_error() {
        let error = load(&[("generation_config.json", r#"{"eos_"#)]).unwrap_err();
        assert!(error.to_string().contains("generation_config.json"), "{error}");
    }
}
