//! Finds the tool-call syntax of a model from its chat template.

use super::{HERMES, SYNTAXES, ToolSyntax};
use crate::text::Tokenizer;

// The call that a template is given to render at start-up.
pub const SAMPLE_NAME: &str = "benthic_function";
pub const SAMPLE_ARGUMENTS: &str = r#"{"benthic_key": 1}"#;

/// Chooses the syntax in which the template rendered the sample call. Failing that, it chooses one whose start marker
/// is in the template, then one whose start marker is in the tokenizer, and finally `HERMES`.
pub fn detect_syntax(sample: &str, source: &str, tokenizer: &Tokenizer) -> &'static dyn ToolSyntax {
    let without_whitespace = |text: &str| text.split_whitespace().collect::<String>();
    let sample = without_whitespace(sample);
    let matches_sample = |syntax: &&dyn ToolSyntax| {
        let call = without_whitespace(&syntax.write(&[(SAMPLE_NAME, SAMPLE_ARGUMENTS)]));
        call.split_once("benthic_key").is_some_and(|(head, _)| sample.contains(head))
    };
    let with_marker = || SYNTAXES.into_iter().filter(|syntax| !syntax.is_plain_json());
    let in_template = || with_marker().find(|syntax| source.contains(syntax.start_marker()));
    let in_tokenizer = || with_marker().find(|syntax| tokenizer.marker_id(syntax.start_marker()).is_some());
    SYNTAXES.into_iter().find(matches_sample).or_else(in_template).or_else(in_tokenizer).unwrap_or(&HERMES)
}
