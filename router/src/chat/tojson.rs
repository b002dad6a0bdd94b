//! Python's `json.dumps`, byte for byte, which is also the `tojson` filter of transformers.

use std::io::{self, Write};

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

use super::output_limit::{BoundedText, MAX_GROWTH};

/// The `tojson` filter, with the keyword arguments that transformers gives it.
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
    let mut text = BoundedText::for_input(json.to_string().len());
    let written = style.write(&mut text, &json, 0).ok().and_then(|()| text.finish());
    written.ok_or_else(|| {
        invalid(format!("the JSON is nested so deeply that indenting makes it {MAX_GROWTH} times as long"))
    })
}

/// `json.dumps(json, ensure_ascii=False)`, which puts a space after each comma and colon.
pub fn dumps(json: &Json) -> String {
    let style = Style { indent: None, comma: ", ".into(), colon: ": ".into(), ensure_ascii: false };
    let mut text = Vec::new();
    style.write(&mut text, json, 0).expect("a vector takes any amount");
    String::from_utf8(text).expect("only whole strings are written")
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// The formatting arguments of `json.dumps`.
struct Style {
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
}

impl Style {
    fn write(&self, out: &mut impl Write, json: &Json, depth: usize) -> io::Result<()> {
        match json {
            Json::String(text) => write!(out, "{}", self.quote(text)),
            Json::Number(number) if number.is_f64() => {
                write!(out, "{}", python_float(number.as_f64().unwrap_or_default()))
            }
            Json::Array(items) if !items.is_empty() => {
                self.write_items(out, ["[", "]"], items.iter().map(|item| (None, item)), depth)
            }
            Json::Object(fields) if !fields.is_empty() => {
                self.write_items(out, ["{", "}"], fields.iter().map(|(key, item)| (Some(key), item)), depth)
            }
            plain => write!(out, "{plain}"),
        }
    }

    fn write_items<'a>(
        &self,
        out: &mut impl Write,
        [open, close]: [&str; 2],
        items: impl Iterator<Item = (Option<&'a String>, &'a Json)>,
        depth: usize,
    ) -> io::Result<()> {
        let line_break =
            |depth| self.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default();
        let item_break = line_break(depth + 1);
        for (index, (key, item)) in items.enumerate() {
            write!(out, "{}{item_break}", if index == 0 { open } else { &self.comma })?;
            if let Some(key) = key {
                write!(out, "{}{}", self.quote(key), self.colon)?;
            }
            self.write(out, item, depth + 1)?;
        }
        write!(out, "{}{close}", line_break(depth))
    }

    fn quote(&self, text: &str) -> String {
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

/// Formats a float as Python does. Rust switches to an exponent at the same sizes, but Python signs and pads it.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts = text.split_once('e');
    match parts.and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
