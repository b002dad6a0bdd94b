//! Translates a schema's `pattern`, which may match anywhere in a string, to a regex for the whole string.

use regex_lite::{Regex, RegexBuilder};
use regex_syntax::ParserBuilder;
use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{self, AssertionKind, Ast};
use regex_syntax::hir::literal::Extractor;

use crate::grammar::lark::regex_literal;

/// The limit on a compiled pattern, which bounds the time of a match too.
const MAX_MATCHER_BYTES: usize = 32 * 1024;
const ANY_TEXT: &str = "(?s:.*)";
const MISPLACED_ASSERTION: &str = "word boundaries, and anchors inside a pattern, are not supported";

/// What lies on one side of a part of a pattern.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    /// The pattern's edge, and then any text.
    Open,
    /// The string's edge.
    Anchored,
    /// More of the pattern.
    Inner,
}

/// Returns the Lark terminal for the strings in which `pattern` has a match, or the reason why llguidance has none.
pub fn terminal(pattern: &str) -> Result<String, String> {
    let pattern = with_ascii_classes(pattern);
    let ast = Parser::new().parse(&pattern).map_err(|error| error.kind().to_string())?;
    let regex = pad(&pattern, &ast, Side::Open, Side::Open).ok_or(MISPLACED_ASSERTION)?;
    Ok(regex_literal(&regex))
}

/// Compiles `pattern`, to test the names and values that a schema lists. The `regex` crate would not do, since it expands
/// Unicode classes before its size limit applies, at a cost in time and memory that nothing bounds.
pub fn matcher(pattern: &str) -> Result<Regex, String> {
    // In JavaScript, `[\w-.]` has a hyphen and no range.
    let pattern = pattern.replace(r"\w-", r"\w\-").replace(r"\d-", r"\d\-");
    RegexBuilder::new(&pattern).size_limit(MAX_MATCHER_BYTES).build().map_err(|error| error.to_string())
}

/// Returns all the texts that a result of `terminal` matches, if they are few.
pub fn few_matches(terminal: &str) -> Option<Vec<String>> {
    // A flag could turn Unicode on, whose classes are slow to expand.
    let regex = Some(terminal.trim_matches('/').replace("(?:", "(")).filter(|regex| !regex.contains("(?"))?;
    let hir = ParserBuilder::new().unicode(false).build().parse(&regex).ok()?;
    let texts = Some(Extractor::new().extract(&hir)).filter(|texts| texts.is_exact())?;
    texts.literals()?.iter().map(|text| String::from_utf8(text.as_bytes().to_vec()).ok()).collect()
}

/// Spells out `\d` and `\w`, which are ASCII in JSON Schema.
fn with_ascii_classes(pattern: &str) -> String {
    let mut result = String::new();
    let mut characters = pattern.chars();
    while let Some(next) = characters.next() {
        match if next == '\\' { characters.next() } else { None } {
            Some('d') => result += "[0-9]",
            Some('D') => result += "[^0-9]",
            Some('w') => result += "[0-9a-zA-Z_]",
            Some('W') => result += "[^0-9a-zA-Z_]",
            escaped => result.extend([next].into_iter().chain(escaped)),
        }
    }
    result
}

/// Writes `ast` without its anchors, and with any text on each open side that has none. The parser bounds the nesting.
fn pad(source: &str, ast: &Ast, before: Side, after: Side) -> Option<String> {
    let text = |span: &ast::Span| &source[span.start.offset..span.end.offset];
    match ast {
        Ast::Alternation(alternation) => {
            let options = alternation.asts.iter().map(|option| pad(source, option, before, after));
            Some(options.collect::<Option<Vec<_>>>()?.join("|"))
        }
        Ast::Group(group) => {
            let opening = &source[group.span.start.offset..group.ast.span().start.offset];
            Some(format!("{opening}{})", pad(source, &group.ast, before, after)?))
        }
        Ast::Concat(concat) => pad_sequence(source, &concat.asts, before, after),
        Ast::Assertion(_) if is_start(ast) || is_end(ast) => {
            pad_sequence(source, std::slice::from_ref(ast), before, after)
        }
        Ast::Assertion(_) => None,
        Ast::Repetition(repetition) => {
            pad(source, &repetition.ast, Side::Inner, Side::Inner)?;
            Some([padding(before), text(ast.span()), padding(after)].concat())
        }
        _ => Some([padding(before), text(ast.span()), padding(after)].concat()),
    }
}

fn pad_sequence(source: &str, mut items: &[Ast], mut before: Side, mut after: Side) -> Option<String> {
    let mut result = String::new();
    while let [first, rest @ ..] = items {
        match first {
            Ast::Flags(_) => result += &pad(source, first, Side::Inner, Side::Inner)?,
            _ if is_start(first) => before = anchor(before)?,
            _ => break,
        }
        items = rest;
    }
    while let [rest @ .., last] = items
        && is_end(last)
    {
        after = anchor(after)?;
        items = rest;
    }
    if items.is_empty() {
        return Some([&result, padding(before), padding(after)].concat());
    }
    for (index, item) in items.iter().enumerate() {
        let before = if index == 0 { before } else { Side::Inner };
        let after = if index + 1 == items.len() { after } else { Side::Inner };
        result += &pad(source, item, before, after)?;
    }
    Some(result)
}

fn anchor(side: Side) -> Option<Side> {
    (side != Side::Inner).then_some(Side::Anchored)
}

fn padding(side: Side) -> &'static str {
    if side == Side::Open { ANY_TEXT } else { "" }
}

fn is_start(ast: &Ast) -> bool {
    matches!(assertion(ast), Some(AssertionKind::StartLine | AssertionKind::StartText))
}

fn is_end(ast: &Ast) -> bool {
    matches!(assertion(ast), Some(AssertionKind::EndLine | AssertionKind::EndText))
}

fn assertion(ast: &Ast) -> Option<&AssertionKind> {
    if let Ast::Assertion(assertion) = ast { Some(&assertion.kind) } else { None }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn the_terminal_matches_the_strings_that_a_search_finds(
            pattern in r"(\^|\$|a|b|\||a\*|\(\^a\|b\$\)|\(a\|b\)\+|\(\?i\)){0,5}",
            text in "[abA]{0,3}",
        ) {
            if let Ok(terminal) = terminal(&pattern) {
                let whole = Regex::new(&format!("^(?:{})$", terminal.trim_matches('/'))).unwrap();
                prop_assert_eq!(whole.is_match(&text), Regex::new(&pattern).unwrap().is_match(&text));
            }
        }
    }
}
