//! The syntax of DeepSeek V3.2 and V4. Each argument is an element, which holds a string as it is and all else as JSON.

mod grammar;
mod reader;

use serde_json::{Map, Value};

use self::reader::ParameterReader;
use super::arguments::JsonArguments;
use super::{CallHeader, Cursor, ScanError, ToolSignature, ToolSyntax};
use crate::chat::tojson::dumps;
use crate::grammar::Lark;

/// How every closing tag begins, and so where a string ends.
const CLOSING_TAG_START: &str = "</｜DSML｜";
const INVOKE: &str = "<｜DSML｜invoke name=\"";
const INVOKE_END: &str = "</｜DSML｜invoke>";
const PARAMETER: &str = "<｜DSML｜parameter name=\"";
const PARAMETER_END: &str = "</｜DSML｜parameter>";
/// These follow a parameter's name.
const AS_STRING: &str = "\" string=\"true";
const AS_JSON: &str = "\" string=\"false";
const TAG_END: &str = "\">";
/// After so much of a parameter's name, the text is taken for something else.
const MAX_KEY_BYTES: usize = 1024;

pub static DSML_V3_2: DsmlSyntax =
    DsmlSyntax { start_marker: "<｜DSML｜function_calls>", end_markers: [INVOKE_END, "</｜DSML｜function_calls>"] };
pub static DSML_V4: DsmlSyntax =
    DsmlSyntax { start_marker: "<｜DSML｜tool_calls>", end_markers: [INVOKE_END, "</｜DSML｜tool_calls>"] };

pub struct DsmlSyntax {
    start_marker: &'static str,
    /// A call's, and that of them all.
    end_markers: [&'static str; 2],
}

impl ToolSyntax for DsmlSyntax {
    fn start_marker(&self) -> &'static str {
        self.start_marker
    }

    fn follows_blank_line(&self) -> bool {
        true
    }

    fn read_header(&self, cursor: &mut Cursor) -> Result<CallHeader, ScanError> {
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
        let calls: String = calls.iter().map(|(name, json)| invoke(name, json)).collect();
        format!("{}\n{calls}{}", self.start_marker, self.end_markers[1])
    }

    fn rule(&self, lark: &mut Lark, tools: &[ToolSignature], allows_parallel: bool) -> String {
        let calls: Vec<_> = tools.iter().map(|tool| grammar::call(lark, tool)).collect();
        let (call, repeat) = (lark.rule(&calls.join(" | ")), if allows_parallel { "+" } else { "" });
        let [open, close] = [INVOKE, &format!("{INVOKE_END}\n")].map(|tag| lark.markup(tag));
        format!("{} ({open} {call} {close}){repeat} {}", Lark::text("\n"), lark.markup(self.end_markers[1]))
    }
}

fn invoke(name: &str, json: &str) -> String {
    // As V4's encoder keeps arguments that it cannot read.
    let arguments: Map<String, Value> =
        serde_json::from_str(json).unwrap_or_else(|_| Map::from_iter([("arguments".into(), json.into())]));
    let parameter = |(key, value): (String, Value)| match value {
        Value::String(text) => format!("{PARAMETER}{key}{AS_STRING}{TAG_END}{text}{PARAMETER_END}"),
        other => format!("{PARAMETER}{key}{AS_JSON}{TAG_END}{}{PARAMETER_END}", dumps(&other)),
    };
    let parameters: Vec<_> = arguments.into_iter().map(parameter).collect();
    format!("{INVOKE}{name}{TAG_END}\n{}\n{INVOKE_END}\n", parameters.join("\n"))
}
