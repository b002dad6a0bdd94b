//! Size-limited readers of text and JSON files: a model's, and those that flags name.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use jiter::JsonValue;
use serde_json::{Map, Value};

/// The size limit of any file but a tokenizer's. The largest published configs have about 2 MB.
pub const MAX_CONFIG_BYTES: u64 = 16_000_000;

/// A JSON object, with its keys in the order of the file.
pub type JsonObject = Map<String, Value>;

/// Reads a file's text without its byte-order mark. Returns `None` if there is no such file.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<Option<String>> {
    let name = path.display();
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file.with_context(|| format!("cannot read {name}"))?,
    };
    let mut bytes = Vec::new();
    file.take(max_bytes + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= max_bytes, "{name} is over {} MB, the limit for such a file", max_bytes / 1_000_000);
    // `decode` switches encoding at a byte-order mark, such as that of the UTF-16 that Windows PowerShell saves.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{name} is not UTF-8 or UTF-16 text");
    Ok(Some(text.into_owned()))
}

/// Reads the file that `flag` names, which must exist.
pub fn read_flag_file(flag: &str, path: &Path) -> Result<String> {
    let text = read_text(path, MAX_CONFIG_BYTES).with_context(|| format!("{flag} cannot be used"))?;
    text.with_context(|| format!("{flag} is {}, which does not exist", path.display()))
}

/// Reads a JSON object as Python writes it. A missing file reads as an empty object.
///
/// Python writes `NaN`, `Infinity` and `-Infinity`, which standard JSON does not allow. They read as `null`.
pub fn read_json_object(path: &Path) -> Result<JsonObject> {
    let Some(text) = read_text(path, MAX_CONFIG_BYTES)? else {
        return Ok(JsonObject::new());
    };
    parse_json_object(text.as_bytes()).with_context(|| format!("{} is not a valid JSON object", path.display()))
}

fn parse_json_object(json: &[u8]) -> Result<JsonObject> {
    let allow_inf_nan = true;
    let parsed = JsonValue::parse(json, allow_inf_nan).map_err(|error| anyhow!(error.description(json)))?;
    Ok(serde_json::from_value(to_serde_value(&parsed)?)?)
}

/// Converts jiter's value to serde_json's. The recursion is bounded, because jiter refuses deeply nested input.
///
/// jiter's own serde support does not fit: it turns a NaN into the string "NaN", and cannot put 10^30 in a `Value`.
fn to_serde_value(value: &JsonValue) -> Result<Value> {
    Ok(match value {
        JsonValue::Null => Value::Null,
        JsonValue::Bool(boolean) => Value::from(*boolean),
        JsonValue::Int(integer) => Value::from(*integer),
        // serde_json reads the digits as a `u64` if they fit, and else as the nearest float.
        JsonValue::BigInt(integer) => Value::Number(integer.to_string().parse()?),
        // A float that is not finite becomes `null`.
        JsonValue::Float(float) => Value::from(*float),
        JsonValue::Str(string) => Value::from(string.as_ref()),
        JsonValue::Array(items) => Value::Array(items.iter().map(to_serde_value).collect::<Result<_>>()?),
        JsonValue::Object(entries) => {
            let mut object = JsonObject::new();
            for (key, value) in entries.iter() {
                object.insert(key.to_string(), to_serde_value(value)?);
            }
            Value::Object(object)
        }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(json: &str) -> Result<Value> {
        parse_json_object(json.as_bytes()).map(Value::Object)
    }

    #[test]
    fn non_finite_numbers_read_as_null_except_in_strings() {
        let parsed = parse(r#"{"numbers": [NaN, Infinity, -Infinity], "NaN": "Infinity"}"#).unwrap();
        assert_eq!(parsed, json!({"numbers": [null, null, null], "NaN": "Infinity"}));
    }

    #[test]
    fn standard_json_reads_as_serde_json_reads_it() {
        let json = r#"{
            "repeated": 1,
            "integers": [0, -7, -9223372036854775808, 18446744073709551615, 1000000000000000019884624838656],
            "floats": [1.0, 0.1, 1e-05, 1e30, 0.30000000000000004],
            "nested": {"z": [true, false, null], "a": "\u6d77\ud83c\udf0a\n"},
            "repeated": 2
        }"#;
        let expected: Value = serde_json::from_str(json).unwrap();
        // Comparing the text also compares the order of the keys.
        assert_eq!(parse(json).unwrap().to_string(), expected.to_string());
    }

    #[test]
    fn other_departures_from_json_are_refused() {
        for json in ["", "[]", "NaN", "{} {}", "{a: 1}", "{} // note", r#"{"a": 1,}"#, r#"{"a": nan}"#] {
            assert!(parse(json).is_err(), "{json}");
        }
    }

    #[test]
    fn a_syntax_error_gives_its_line() {
        let error = parse("{\n\n?}").unwrap_err().to_string();
        assert!(error.contains("line 3"), "{error}");
    }

    #[test]
    fn deep_nesting_is_an_error_and_not_a_stack_overflow() {
        let nested = |depth| format!(r#"{{"a": {}{}}}"#, "[".repeat(depth), "]".repeat(depth));
        assert!(parse(&nested(150)).is_ok());
        let error = parse(&nested(100_000)).unwrap_err().to_string();
        assert!(error.contains("recursion limit exceeded"), "{error}");
    }
}
