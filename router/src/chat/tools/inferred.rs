//! Infers a syntax from a template that writes calls as JSON objects inside markup of its own.
//!
//! Many models differ from Hermes only in that markup, such as GigaChat3 with `<|function_call|>{…}`.

use serde_json::{Deserializer, Map, Value};

use super::call_id::CallId;
use super::cursor::{Cursor, ScanError};
use super::delimited::DelimitedSyntax;
use super::detect::SAMPLE_NAME;
use super::json_object::read_object;
use super::syntax::{CallContext, CallHeader};
use crate::chat::reasoning;

const BEFORE_NAME: &str = "{\"name\": ";

/// The sample call as a template wrote it.
struct WrittenCall<'a> {
    /// The text between the start of the assistant's turn and the object.
    opening: &'a str,
    object: Map<String, Value>,
    /// The text between the object and the end of the turn.
    closing: &'a str,
}

impl<'a> WrittenCall<'a> {
    /// Finds the call in `with_call`, by comparing it with the same prompt that has `SAMPLE_NAME` as text in its place.
    fn find(with_call: &'a str, with_text: &str) -> Option<Self> {
        let (before_text, after_text) = with_text.split_once(SAMPLE_NAME)?;
        let turn = with_call.strip_prefix(before_text.trim_end())?;
        let (opening, from_object) = turn.split_at(turn.find('{')?);
        let opening = opening.rsplit(reasoning::CLOSE).next()?;
        let mut objects = Deserializer::from_str(from_object).into_iter::<Map<String, Value>>();
        let object =
            objects.next()?.ok().filter(|object| object.get("name").is_some_and(|name| name == SAMPLE_NAME))?;
        let rest = &from_object[objects.byte_offset()..];
        // A turn with calls may end in a token of its own, which then cannot be told from the closing markup.
        let closing = rest.strip_suffix(after_text.trim_start()).unwrap_or_else(|| closing_tags(rest));
        Some(Self { opening: opening.trim_start(), object, closing: closing.trim_end() })
    }
}

/// The start of `text` that closes a list or an XML element.
fn closing_tags(text: &str) -> &str {
    let rest = text.trim_start_matches(|next: char| next == ']' || next.is_whitespace());
    let tag_length = if rest.starts_with("</") { rest.find('>').map_or(0, |end| end + 1) } else { 0 };
    &text[..text.len() - rest.len() + tag_length]
}

/// Returns the syntax of the call in `with_call`, or `None` unless that is a JSON object after some marker.
///
/// The result lives as long as the process, since a template is loaded once.
pub fn infer_syntax(with_call: &str, with_text: &str) -> Option<&'static DelimitedSyntax> {
    let WrittenCall { opening, object, closing } = WrittenCall::find(with_call, with_text)?;
    let key = ["arguments", "parameters"].into_iter().find(|&key| object.contains_key(key))?;
    let before_list = opening.trim_end().strip_suffix('[').map(str::trim_end);
    let start_marker = match before_list {
        Some(tag) if tag.is_empty() || tag.ends_with(['>', ']']) => tag,
        // A plain word, such as FireFunction's `functools`, is a marker only with its bracket.
        _ => opening.trim_end(),
    };
    if start_marker.is_empty() {
        return None;
    }
    let between_calls = match before_list {
        Some(_) => format!("}}, {BEFORE_NAME}"),
        None => format!("}}{closing}{opening}{BEFORE_NAME}"),
    };
    let closing_tag = closing.trim_start().trim_start_matches(']').trim_start();
    let end_markers = [",", "]", closing_tag].into_iter().filter(|marker| !marker.is_empty());
    let leak = |text: &str| -> &'static str { String::from(text).leak() };
    Some(Box::leak(Box::new(DelimitedSyntax {
        gap_after_text: "",
        start_marker: leak(start_marker),
        before_first_name: vec![leak(&format!("{}{BEFORE_NAME}", &opening[start_marker.len()..]))].leak(),
        before_arguments: vec![leak(&format!(", \"{key}\": "))].leak(),
        between_calls: leak(&between_calls),
        after_last_call: leak(&format!("}}{closing}")),
        quote: "\"",
        id: if object.contains_key("id") { CallId::AfterArguments } else { CallId::Absent },
        read_header,
        end_markers: Vec::from_iter(end_markers.map(leak)).leak(),
    })))
}

/// An inferred marker may be ordinary text, such as a code fence, so only a tool on offer counts as called.
fn read_header(syntax: &DelimitedSyntax, cursor: &mut Cursor, _: CallContext) -> Result<CallHeader, ScanError> {
    let has_marker = cursor.accept(syntax.start_marker)?;
    Ok(CallHeader { has_marker: false, ..read_object(cursor, has_marker)? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::tools::{SAMPLE_ARGUMENTS, ToolSyntax};

    #[test]
    fn the_markup_around_a_call_is_inferred() {
        let object = format!(r#"{{"name": "{SAMPLE_NAME}", "arguments": {SAMPLE_ARGUMENTS}}}"#);
        let with_text = format!("<user>?<bot>\n{SAMPLE_NAME}<end><bot>\n");
        // @ stands for a call's object.
        for (turn, expected) in [
            ("<a>\n[\n@\n]\n</a><end>", Some(("<a>", "<a>\n[\n@, @\n]\n</a>"))),
            ("<think></think>\n<a>@</a><other end>", Some(("<a>", "<a>@</a><a>@</a>"))),
            (" functools[@]<end>", Some(("functools[", "functools[@, @]"))),
            ("[@]<end>", None),
            ("@<end>", None),
        ] {
            let syntax = infer_syntax(&format!("<user>?<bot>\n{}<bot>\n", turn.replace('@', &object)), &with_text);
            let found = syntax.map(|syntax| {
                (syntax.start_marker, syntax.write(&[(SAMPLE_NAME, SAMPLE_ARGUMENTS); 2]).replace(&object, "@"))
            });
            assert_eq!(found, expected.map(|(marker, calls)| (marker, calls.to_owned())), "{turn}");
        }
    }
}
