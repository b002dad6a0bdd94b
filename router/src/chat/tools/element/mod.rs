//! The tool-call syntaxes in which each argument is an XML-like element, and only the tool's schema gives its type.

mod families;
mod grammar;
mod reader;
mod value;

use serde_json::Value;

pub use self::families::{GLM_4_5, GLM_4_7, MINICPM, QWEN3_CODER};
use self::reader::ElementReader;
use super::arguments::JsonArguments;
use super::cursor::{Cursor, ScanError};
use super::json_object::read_object;
use super::syntax::{CallContext, CallHeader, ToolSignature, ToolSyntax, arguments_object};
use crate::grammar::Lark;

const CDATA: &str = "<![CDATA[";
const CDATA_END: &str = "]]>";

/// A tool-call syntax in which each call has this form, and `line_break` joins the end markers and the calls:
///
/// ```text
/// markers[0] before_name NAME after_name (before_key KEY after_key VALUE after_value)* end_markers
/// ```
///
/// The parser takes any white space between tags.
#[derive(Clone, Copy)]
pub struct ElementMarkup {
    gap_after_text: &'static str,
    /// The start marker, and then `before_name` if a call may begin with that.
    markers: &'static [&'static str],
    before_name: &'static str,
    after_name: &'static str,
    before_key: &'static str,
    after_key: &'static str,
    after_value: &'static str,
    end_markers: &'static [&'static str],
    line_break: &'static str,
    /// Whether a string with `<`, `&` or a newline goes in a CDATA section.
    has_cdata: bool,
    /// Writes a value that is not a string.
    write_value: fn(&Value) -> String,
}

impl ElementMarkup {
    /// The tag that closes a value.
    fn value_end(&self) -> &'static str {
        self.after_value.trim()
    }

    /// The texts that may end a value, of which the first is the one that the syntax writes.
    fn closers(&self, is_cdata: bool) -> Vec<String> {
        if is_cdata {
            return vec![format!("{CDATA_END}{}", self.value_end())];
        }
        vec![self.after_value.trim_end().into(), self.value_end().into()]
    }

    /// The tags that may come after a value's closing tag.
    fn tags_after_value(&self) -> impl Iterator<Item = &'static str> {
        [self.before_key].into_iter().chain(self.end_markers.iter().copied())
    }

    /// Whether `text` starts with one of `tags_after_value`.
    fn follows_value(&self, text: &str) -> Result<bool, ScanError> {
        Cursor { rest: text }.accept_any(&Vec::from_iter(self.tags_after_value()))
    }

    fn call_end(&self) -> String {
        self.end_markers.join(self.line_break)
    }

    fn write_call(&self, name: &str, json: &str) -> String {
        let write = |(key, value): (String, Value)| {
            let value = match value {
                Value::String(text) if self.has_cdata && text.contains(['<', '&', '\n']) => {
                    format!("{CDATA}{text}{CDATA_END}")
                }
                Value::String(text) => text,
                other => (self.write_value)(&other),
            };
            [self.before_key, &key, self.after_key, &value, self.after_value].concat()
        };
        let parameters: String = arguments_object(json).into_iter().map(write).collect();
        [self.start_marker(), self.before_name, name, self.after_name, &parameters, &self.call_end()].concat()
    }
}

impl ToolSyntax for ElementMarkup {
    fn start_marker(&self) -> &'static str {
        self.markers[0]
    }

    fn markers(&self) -> &[&'static str] {
        self.markers
    }

    fn distinctive_marker(&self) -> &'static str {
        self.before_key
    }

    fn gap_after_text(&self) -> &'static str {
        self.gap_after_text
    }

    fn read_header(&self, cursor: &mut Cursor, context: CallContext) -> Result<CallHeader, ScanError> {
        let has_marker = cursor.accept(self.start_marker())?;
        // These models have also learned Hermes' syntax, and sometimes fall back to it.
        if has_marker && cursor.peek()? == '{' {
            return read_object(cursor, true);
        }
        if !has_marker && self.before_name.is_empty() {
            return Err(ScanError::Mismatch);
        }
        cursor.expect(self.before_name.trim())?;
        let name_end = self.after_name.trim();
        let name = if name_end.is_empty() { cursor.name() } else { cursor.name_before(&[name_end]) }?.to_owned();
        cursor.expect(name_end)?;
        if cursor.peek()? == '{' {
            return Ok(CallHeader { name, has_marker, arguments: JsonArguments::at_depth(0) });
        }
        if !self.follows_value(cursor.rest)? {
            return Err(ScanError::Mismatch);
        }
        let arguments = Box::new(ElementReader::new(*self, context.tools.clone(), &name));
        Ok(CallHeader { name, has_marker, arguments })
    }

    fn end_markers(&self) -> &[&'static str] {
        self.end_markers
    }

    fn write(&self, calls: &[(&str, &str)]) -> String {
        Vec::from_iter(calls.iter().map(|(name, json)| self.write_call(name, json))).join(self.line_break)
    }

    fn rule(&self, lark: &mut Lark, tools: &[ToolSignature], allows_parallel: bool) -> String {
        format!("{} {}", lark.markup(self.before_name), grammar::calls_rule(self, lark, tools, allows_parallel))
    }

    fn text_or_calls_rule(&self, lark: &mut Lark, tools: &[ToolSignature], allows_parallel: bool) -> String {
        grammar::text_or_calls_rule(self, lark, tools, allows_parallel)
    }
}
