//! DSML, the tool-call syntax of DeepSeek-V3.2 and V4. Each argument is an XML-like element, which holds a string as it
//! is and any other value as JSON.

mod grammar;
mod reader;
mod tags;

use std::slice;

use serde_json::Value;

use self::reader::ParameterReader;
use self::tags::{AS_JSON, AS_STRING, INVOKE, INVOKE_END, PARAMETER, PARAMETER_END, TAG_END};
use super::arguments::JsonArguments;
use super::cursor::{Cursor, ScanError};
use super::syntax::{CallContext, CallHeader, ToolSignature, ToolSyntax, arguments_object};
use crate::chat::tojson::dumps;
use crate::grammar::Lark;

/// The syntax of DeepSeek-V3.2.
pub static DSML_V3_2: DsmlSyntax = DsmlSyntax {
    start_marker: "<｜DSML｜function_calls>",
    end_markers: [INVOKE_END, "</｜DSML｜function_calls>"],
    no_arguments: "\n",
};
/// The syntax of DeepSeek-V4.
pub static DSML_V4: DsmlSyntax = DsmlSyntax {
    start_marker: "<｜DSML｜tool_calls>",
    end_markers: [INVOKE_END, "</｜DSML｜tool_calls>"],
    no_arguments: "",
};

/// One version of DSML.
pub struct DsmlSyntax {
    start_marker: &'static str,
    /// The closing tag of one call, then that of the enclosing element.
    end_markers: [&'static str; 2],
    /// What a call with no arguments has in place of them.
    no_arguments: &'static str,
}

impl DsmlSyntax {
    fn enclosing_end_tag(&self) -> &'static str {
        let [_, tag] = self.end_markers;
        tag
    }

    fn write_call(&self, name: &str, json: &str) -> String {
        let parameter = |(key, value): (String, Value)| match value {
            Value::String(text) => format!("{PARAMETER}{key}{AS_STRING}{TAG_END}{text}{PARAMETER_END}\n"),
            other => format!("{PARAMETER}{key}{AS_JSON}{TAG_END}{}{PARAMETER_END}\n", dumps(&other)),
        };
        let parameters: String = arguments_object(json).into_iter().map(parameter).collect();
        let body = if parameters.is_empty() { self.no_arguments } else { &parameters };
        format!("{INVOKE}{name}{TAG_END}\n{body}{INVOKE_END}\n")
    }
}

impl ToolSyntax for DsmlSyntax {
    fn start_marker(&self) -> &'static str {
        self.start_marker
    }

    fn gap_after_text(&self) -> &'static str {
        "\n\n"
    }

    fn markers(&self) -> &[&'static str] {
        slice::from_ref(&self.start_marker)
    }

    fn follows_blank_line(&self) -> bool {
        true
    }

    fn read_header(&self, cursor: &mut Cursor, _: CallContext) -> Result<CallHeader, ScanError> {
        cursor.accept(self.start_marker)?;
        cursor.expect(INVOKE)?;
        let name = cursor.name()?.into();
        cursor.expect(TAG_END)?;
        match cursor.peek()? {
            '{' => Ok(CallHeader { name, has_marker: true, arguments: JsonArguments::at_depth(0) }),
            '<' => Ok(CallHeader { name, has_marker: true, arguments: Box::<ParameterReader>::default() }),
            _ => Err(ScanError::Mismatch),
        }
    }

    fn end_markers(&self) -> &[&'static str] {
        &self.end_markers
    }

    fn write(&self, calls: &[(&str, &str)]) -> String {
        let calls: String = calls.iter().map(|(name, json)| self.write_call(name, json)).collect();
        format!("{}\n{calls}{}", self.start_marker, self.enclosing_end_tag())
    }

    fn rule(&self, lark: &mut Lark, tools: &[ToolSignature], allows_parallel: bool) -> String {
        let calls: Vec<_> = tools.iter().map(|tool| grammar::call_rule(lark, tool)).collect();
        let call = lark.rule(&calls.join(" | "));
        let repeat = if allows_parallel { "+" } else { "" };
        let open = lark.markup(INVOKE);
        let close = lark.markup(&format!("{INVOKE_END}\n"));
        format!("{} ({open} {call} {close}){repeat} {}", Lark::text("\n"), lark.markup(self.enclosing_end_tag()))
    }
}
