//! Compiles a JSON schema to Lark rules.
//!
//! llguidance's own compiler fixes the order of an object's keys, and refuses a whole schema for one keyword. So
//! objects, arrays, unions and references are compiled here, and llguidance gets only the schemas of strings and
//! numbers.
//!
//! `document` reads each node's keywords, `branches` multiplies out the unions, `builder` merges the nodes that apply
//! to each value into a `ValueGraph`, and `json` or `elements` writes that as rules.

mod branches;
mod budget;
mod builder;
mod document;
mod elements;
mod graph;
mod json;
mod node;
mod object;
mod pattern;
mod references;
mod scalars;
mod support;

pub use self::budget::Budget;
pub use self::elements::{Element, ElementSyntax, Unquoted};
pub use self::graph::ValueGraph;
pub use self::node::Types;

/// How much of a schema is enforced.
#[derive(Clone, Copy, PartialEq)]
pub enum Enforcement {
    /// Everything, or else the schema is refused.
    Strict,
    /// Every keyword that can be enforced.
    Lenient,
    /// Types, keys and listed values, but no pattern, format or bound. Those are what llguidance may refuse.
    Structure,
    /// Only the type of the whole value.
    Type,
}

/// The reason why a strict schema cannot be enforced.
#[derive(Clone, Debug)]
pub struct Refusal(pub String);
