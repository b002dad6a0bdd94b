//! MiniJinja, set up to behave as the Jinja environment that transformers renders in.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use crate::chat::tojson::tojson;

pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    environment.set_unknown_method_callback(python_method);
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    // MiniJinja's own versions of these two tests differ from Python's on `none`, strings and mappings.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Map | Seq | String | Undefined)
    });
    environment
}

/// Rewrites the syntax that transformers' Jinja accepts and MiniJinja does not.
pub fn adapt_source(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    // `generation` blocks mark text for training, and render as their body.
    let parts = source.split("{%").map(|part| {
        let tag = part.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => part.replacen("generation", "with", 1),
            "endgeneration" => part.replacen("endgeneration", "endwith", 1),
            _ => part.to_owned(),
        }
    });
    parts.collect::<Vec<_>>().join("{%")
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, "invalid time format"))?;
    Ok(text)
}

/// Calls a Python method on a value: one of `pycompat`'s, or a string method that it lacks.
fn python_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let argument = || from_args(args).map(|(text,): (&str,)| text);
    Ok(match (value.as_str(), method) {
        (Some(text), "removeprefix") => text.strip_prefix(argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(argument()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let separator = argument()?;
            let parts = text.split_once(separator).map(|(head, tail)| [head, separator, tail]);
            Value::from_iter(parts.unwrap_or([text, "", ""]))
        }
        (Some(text), "rpartition") => {
            let separator = argument()?;
            let parts = text.rsplit_once(separator).map(|(head, tail)| [head, separator, tail]);
            Value::from_iter(parts.unwrap_or(["", "", text]))
        }
        (Some(text), "rsplit") => {
            let (separator, limit): (&str, Option<i64>) = from_args(args)?;
            // As in Python, a negative limit means no limit.
            let max_splits = limit.and_then(|limit| usize::try_from(limit).ok());
            let max_parts = max_splits.map_or(usize::MAX, |max_splits| max_splits + 1);
            let parts: Vec<_> = text.rsplitn(max_parts, separator).collect();
            Value::from_iter(parts.into_iter().rev())
        }
        _ => return pycompat::unknown_method_callback(state, value, method, args),
    })
}
