//! Grammars for structured output and tool calls, in llguidance's Lark syntax. The shards compile and enforce them.

mod constraint;
mod keywords;
mod lark;
mod property;
mod schema;

pub use self::constraint::{Constraint, Schema};

pub use self::lark::{Lark, MAX_DEFINED_BYTES};
pub use self::property::{AllowedValues, Property, StringConstraint};
pub use self::schema::without_annotations;
use crate::text::Tokenizer;

/// A finished grammar, which a request's whole output must match.
#[derive(Debug)]
pub struct Grammar {
    /// The request field that an error names if the grammar is refused.
    pub parameter: &'static str,
    pub lark: String,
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
        let mut lark = Lark::new(tokenizer);
        let answer = lark.structured_output(self);
        Grammar { parameter: self.parameter, lark: lark.finish(&answer) }
    }
}
