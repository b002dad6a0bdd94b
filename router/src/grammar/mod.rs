//! Grammars for structured output and tool calls, in llguidance's Lark syntax. The shards compile and enforce them.

mod any_order;
mod constraint;
mod lark;
mod schema;

use std::convert::Infallible;

pub use self::constraint::{Constraint, Schema};
pub use self::lark::Lark;
use self::schema::Enforcement;
pub use self::schema::{Element, ElementSyntax, Unquoted};
use crate::limits::MAX_GRAMMAR_BYTES;
use crate::text::Tokenizer;

/// A finished grammar, which a request's whole output must match.
#[derive(Debug)]
pub struct Grammar {
    /// The request field that an error names if the grammar is refused.
    pub parameter: &'static str,
    pub lark: String,
    /// What to try in turn if the shards refuse `lark`. Each enforces less of the schemas that are not strict.
    pub fallbacks: Vec<String>,
    /// The reason why a strict schema cannot be enforced. If it is set, `lark` is empty.
    pub refusal: Option<String>,
}

/// The start of a grammar.
pub struct StartRule {
    /// The request field that made the grammar necessary.
    pub parameter: &'static str,
    pub expression: String,
}

impl Grammar {
    /// Builds a grammar and its fallbacks, with one call of `write` for each. `write` may find that none is needed.
    pub fn build<E>(
        tokenizer: &Tokenizer,
        write: impl Fn(&mut Lark) -> Result<Option<StartRule>, E>,
    ) -> Result<Option<Self>, E> {
        let mut parameter = "";
        let mut versions = Vec::new();
        for leniency in [Enforcement::Lenient, Enforcement::Structure, Enforcement::Type] {
            let mut lark = Lark::new(tokenizer, leniency);
            let Some(start) = write(&mut lark)? else {
                return Ok(None);
            };
            parameter = start.parameter;
            let may_weaken = lark.has_lenient_schema() && leniency != Enforcement::Type;
            match lark.finish(&start.expression) {
                Ok(text) if text.len() > MAX_GRAMMAR_BYTES && may_weaken => {}
                Ok(text) => versions.push(text),
                Err(refusal) => {
                    return Ok(Some(Self {
                        parameter,
                        lark: String::new(),
                        fallbacks: Vec::new(),
                        refusal: Some(refusal.0),
                    }));
                }
            }
            if !may_weaken {
                break;
            }
        }
        versions.dedup();
        Ok(Some(Self { parameter, lark: versions.remove(0), fallbacks: versions, refusal: None }))
    }
}

/// A request for structured output.
#[derive(Clone, Debug)]
pub struct StructuredOutput {
    /// The request field that asked for it.
    pub parameter: &'static str,
    pub constraint: Constraint,
    /// Whether a schema that cannot be enforced in full is refused. Any other constraint always is.
    pub is_strict: bool,
}

impl StructuredOutput {
    /// The grammar of an answer that has no reasoning or tool calls beside its constrained text.
    pub fn grammar(&self, tokenizer: &Tokenizer) -> Grammar {
        let start = |lark: &mut Lark| StartRule { parameter: self.parameter, expression: lark.structured_output(self) };
        let Ok(grammar) = Grammar::build(tokenizer, |lark| Ok::<_, Infallible>(Some(start(lark))));
        grammar.expect("the start rule is always given")
    }
}
