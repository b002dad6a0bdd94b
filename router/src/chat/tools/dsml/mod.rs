//! The syntax of DeepSeek V3.2 and V4. Each argument is an element, which holds a string as it is and all else as JSON.

mod grammar;
mod reader;

use serde_json::{Map, Value};

use self::reader::Parameters;
use super::arguments::JsonArguments;
use super::{Cursor, Head, Miss, Signature, ToolSyntax};
use crate::chat::tojson::dumps;
use crate::grammar::Lark;

/// How every closing tag begins, and so where a string ends.
const CLOSING: &str = "</｜DSML｜";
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

pub static DSML_V3_2: Dsml =
    Dsml { opener: "<｜DSML｜function_calls>", closers: [INVOKE_END, "</｜DSML｜function_calls>"] };
pub static DSML_V4: Dsml = Dsml { opener: "<｜DSML｜tool_calls>", closers: [INVOKE_END, "</｜DSML｜tool_calls>"] };

pub struct Dsml {
    opener: &'static str,
    /// A call's, and that of them all.
    closers: [&'static str; 2],
}

impl ToolSyntax for Dsml {
    fn opener(&self) -> &'static str {
        self.opener
    }

    fn starts_a_paragraph(&self) -> bool {
        true
    }

    fn head(&self, cursor: &mut Cursor) -> Result<Head, Miss> {
        cursor.accept(self.opener)?;
        cursor.expect(INVOKE)?;
        let name = cursor.name()?.into();
        cursor.expect(TAG_END)?;
        match cursor.peek()? {
            '{' => Ok(Head { name, is_marked: true, arguments: JsonArguments::within(0) }),
            '<' => Ok(Head { name, is_marked: true, arguments: Box::<Parameters>::default() }),
            _ => Err(Miss::Mismatch),
        }
    }

    fn closers(&self) -> &[&'static str] {
        &self.closers
    }

    fn write(&self, calls: &[(&str, &str)]) -> String {
        let calls: String = calls.iter().map(|(name, json)| invoke(name, json)).collect();
        format!("{}\n{calls}{}", self.opener, self.closers[1])
    }

    fn rule(&self, lark: &mut Lark, tools: &[Signature], allows_several: bool) -> String {
        let calls: Vec<_> = tools.iter().map(|tool| grammar::call(lark, tool)).collect();
        let (call, repeat) = (lark.rule(&calls.join(" | ")), if allows_several { "+" } else { "" });
        let [open, close] = [INVOKE, &format!("{INVOKE_END}\n")].map(|tag| lark.markup(tag));
        format!("{} ({open} {call} {close}){repeat} {}", Lark::text("\n"), lark.markup(self.closers[1]))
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
