//! Finds the tool-call syntax of a model from its chat template.

use super::inferred::infer_syntax;
use super::{HERMES, SYNTAXES, ToolSyntax};
use crate::text::Tokenizer;

// The call that a template is given to render at start-up.
pub const SAMPLE_NAME: &str = "benthic_function";
pub const SAMPLE_ARGUMENTS: &str = r#"{"benthic_key": 1}"#;
const SAMPLE_ID: &str = "call_123456789";
const SAMPLE_KEY: &str = "benthic_key";

/// Chooses the syntax in which the template rendered the sample call in `sample`. Failing that, it chooses one whose
/// markers are in the template, then one whose markers are in the tokenizer, and finally `HERMES`.
///
/// `text_sample` is the same prompt, with `SAMPLE_NAME` as the assistant's text in place of the call.
pub fn detect_syntax(sample: &str, text_sample: &str, source: &str, tokenizer: &Tokenizer) -> &'static dyn ToolSyntax {
    let marked = || SYNTAXES.into_iter().filter(|syntax| !syntax.is_bare());
    let bare = || SYNTAXES.into_iter().filter(|syntax| syntax.is_bare());
    let with_markers = |is_present: &dyn Fn(&str) -> bool| {
        marked().find(|syntax| is_present(syntax.start_marker()) && is_present(syntax.distinctive_marker()))
    };
    let wrote_roughly = |syntax: &&dyn ToolSyntax| wrote(*syntax, sample, |next| !next.is_whitespace());
    // Some syntaxes differ only in their white space, so an exact match comes first.
    (marked().find(|syntax| wrote(*syntax, sample, |_| true)))
        .or_else(|| marked().find(wrote_roughly))
        .or_else(|| infer_syntax(sample, text_sample).map(|syntax| syntax as &dyn ToolSyntax))
        .or_else(|| bare().find(wrote_roughly))
        .or_else(|| with_markers(&|marker| source.contains(marker)))
        .or_else(|| with_markers(&|marker| tokenizer.marker_id(marker).is_some()))
        .unwrap_or(&HERMES)
}

/// True if `sample` has the sample call as `syntax` writes it, up to its first key. Only the characters that pass
/// `counts` are compared, and no digits, which would be those of an id.
fn wrote(syntax: &dyn ToolSyntax, sample: &str, counts: fn(char) -> bool) -> bool {
    let reduce = |text: &str| String::from_iter(text.chars().filter(|&next| counts(next) && !next.is_ascii_digit()));
    let call = reduce(&syntax.write(&[(SAMPLE_NAME, SAMPLE_ARGUMENTS)]));
    let sample = reduce(&sample.replace(SAMPLE_ID, ""));
    call.split_once(SAMPLE_KEY).is_some_and(|(head, _)| sample.contains(head))
}
