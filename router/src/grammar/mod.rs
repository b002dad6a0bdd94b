//! Writes what an answer must match, in llguidance's Lark syntax. The shards compile and enforce it.

mod keywords;
mod lark;
mod property;
mod schema;

use serde_json::{Map, Value};

pub use self::lark::{Lark, MAX_DEFINED_BYTES};
pub use self::property::{Property, StringConstraint};
pub use self::schema::without_annotations;
use crate::text::Tokenizer;

pub type Schema = Map<String, Value>;

#[derive(Debug)]
pub struct Grammar {
    /// The field to blame if it is refused.
    pub parameter: &'static str,
    pub lark: String,
}

/// A form that a client wants the answer's text to have.
#[derive(Clone, Debug)]
pub struct StructuredOutput {
    pub parameter: &'static str,
    pub constraint: Constraint,
}

#[derive(Clone, Debug)]
pub enum Constraint {
    JsonSchema(Schema),
    Regex(String),
}

impl StructuredOutput {
    /// For an answer that is nothing else.
    pub fn grammar(&self, tokenizer: &Tokenizer) -> Grammar {
        let mut lark = Lark::new(tokenizer);
        let answer = lark.constraint(&self.constraint);
        Grammar { parameter: self.parameter, lark: lark.finish(&answer) }
    }
}
