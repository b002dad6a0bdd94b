//! The constraints that a request can put on its answer's text.

use serde_json::{Map, Value};

/// A JSON schema, or one node of it.
pub type Schema = Map<String, Value>;

/// What the text of an answer must match.
#[derive(Clone, Debug)]
pub enum Constraint {
    JsonSchema(Schema),
    Regex(String),
    /// Exactly one of these texts. There is at least one.
    Choice(Vec<String>),
    /// A context-free grammar, in Lark or in GBNF.
    Grammar(String),
}
