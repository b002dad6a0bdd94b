//! Python's `json.dumps`, byte for byte, which is also the `tojson` filter of transformers.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

pub fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let flag = |name| options.get(name).map(|flag: Option<bool>| flag.unwrap_or(false));
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width),
        None => indent.to_string(),
    });
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("`separators` must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let style = Style { indent, comma, colon, ensure_ascii: flag("ensure_ascii")? };

    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if flag("sort_keys")? {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    Ok(style.value(&json, 0))
}

/// With Python's default separators, and text left as it is.
pub fn dumps(json: &Json) -> String {
    Style { indent: None, comma: ", ".into(), colon: ": ".into(), ensure_ascii: false }.value(json, 0)
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

struct Style {
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
}

impl Style {
    fn value(&self, json: &Json, depth: usize) -> String {
        match json {
            Json::String(text) => self.string(text),
            Json::Number(number) if number.is_f64() => float(number.as_f64().unwrap_or_default()),
            Json::Array(items) if !items.is_empty() => {
                let items = items.iter().map(|item| self.value(item, depth + 1));
                format!("[{}]", self.lay_out(items.collect(), depth))
            }
            Json::Object(fields) if !fields.is_empty() => {
                let fields =
                    fields.iter().map(|(key, item)| self.string(key) + &self.colon + &self.value(item, depth + 1));
                format!("{{{}}}", self.lay_out(fields.collect(), depth))
            }
            plain => plain.to_string(),
        }
    }

    fn lay_out(&self, items: Vec<String>, depth: usize) -> String {
        let line = |depth| self.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth)));
        let (inner, outer) = (line(depth + 1).unwrap_or_default(), line(depth).unwrap_or_default());
        format!("{inner}{}{outer}", items.join(&format!("{}{inner}", self.comma)))
    }

    fn string(&self, text: &str) -> String {
        let quoted = Json::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit| match u8::try_from(unit) {
            Ok(byte @ ..=b'~') => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}

/// Rust and Python switch to an exponent at the same sizes, but Python signs and pads it.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts = text.split_once('e');
    match parts.and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
