//! vLLM's fields for structured output: `structured_outputs`, and the `guided_` fields that it replaced.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::api::common::error::ApiError;
use crate::api::common::request::body::{Body, UnsupportedFields};
use crate::grammar::{Constraint, StructuredOutput};

const UNSUPPORTED: UnsupportedFields = &[
    ("structured_outputs.structural_tag", |_| false),
    ("structured_outputs.whitespace_pattern", |_| false),
    ("guided_whitespace_pattern", |_| false),
];

// The fields in which vLLM takes a constraint. A request may have one constraint in all.
#[derive(Deserialize, ToSchema)]
pub struct VllmConstraints {
    structured_outputs: Option<StructuredOutputs>,
    /// The older name of `structured_outputs.json`.
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
}

/// One constraint on the answer, as vLLM spells it.
#[derive(Default, Deserialize, ToSchema)]
struct StructuredOutputs {
    /// A JSON schema, or its JSON text.
    json: Option<Value>,
    regex: Option<String>,
    /// The answer is exactly one of these texts.
    choice: Option<Vec<String>>,
    /// A context-free grammar, in Lark or GBNF.
    grammar: Option<String>,
    /// The answer is any JSON object.
    json_object: Option<bool>,
}

/// A field's constraint, or else the rest of a sentence that says what is wrong with the field.
type Converted = Result<Constraint, String>;

impl VllmConstraints {
    /// Returns the request's one constraint, from these fields or else `standard`, which is the route's own field's.
    pub fn resolve(body: &Body, standard: Option<StructuredOutput>) -> Result<Option<StructuredOutput>, ApiError> {
        body.refuse_unsupported(UNSUPPORTED)?;
        let given: Self = body.parse()?;
        let nested = given.structured_outputs.unwrap_or_default();
        let any_object = nested.json_object.filter(|&is_on| is_on).map(|_| json!({"type": "object"}));
        let fields = [
            ("structured_outputs.json", nested.json.map(schema)),
            ("structured_outputs.regex", nested.regex.map(regex)),
            ("structured_outputs.choice", nested.choice.map(choice)),
            ("structured_outputs.grammar", nested.grammar.map(grammar)),
            ("structured_outputs.json_object", any_object.map(schema)),
            ("guided_json", given.guided_json.map(schema)),
            ("guided_regex", given.guided_regex.map(regex)),
            ("guided_choice", given.guided_choice.map(choice)),
            ("guided_grammar", given.guided_grammar.map(grammar)),
        ];
        let mut chosen = standard;
        for (parameter, converted) in fields {
            let Some(converted) = converted else { continue };
            let constraint = converted.map_err(|rule| ApiError::invalid(parameter, rule))?;
            // As in vLLM, a schema that cannot be enforced is refused.
            let output = StructuredOutput { parameter, constraint, is_strict: true };
            chosen = Some(match chosen {
                Some(earlier) => reconcile(earlier, output)?,
                None => output,
            });
        }
        Ok(chosen)
    }
}

/// Accepts two constraints if the later implies the earlier. Clients that serve several servers, or several versions of
/// vLLM, send one constraint under each name, or send JSON mode beside a schema.
fn reconcile(earlier: StructuredOutput, later: StructuredOutput) -> Result<StructuredOutput, ApiError> {
    use Constraint::*;
    let is_implied = match (&earlier.constraint, &later.constraint) {
        (JsonSchema(first), JsonSchema(second)) => first == second || json!(first) == json!({"type": "object"}),
        (Regex(first), Regex(second)) | (Grammar(first), Grammar(second)) => first == second,
        (Choice(first), Choice(second)) => first == second,
        _ => false,
    };
    if !is_implied {
        return Err(ApiError::invalid(later.parameter, format_args!("cannot be set with `{}`", earlier.parameter)));
    }
    Ok(later)
}

fn schema(given: Value) -> Converted {
    let schema = match given {
        Value::String(text) => serde_json::from_str(&text).map_err(|error| format!("is not JSON: {error}"))?,
        schema => schema,
    };
    match schema {
        Value::Object(schema) => Ok(Constraint::JsonSchema(schema)),
        _ => Err("must be a JSON schema object, or its JSON text".into()),
    }
}

fn regex(regex: String) -> Converted {
    unless_empty(regex.is_empty(), Constraint::Regex(regex))
}

fn choice(texts: Vec<String>) -> Converted {
    unless_empty(texts.is_empty(), Constraint::Choice(texts))
}

fn grammar(grammar: String) -> Converted {
    unless_empty(grammar.trim().is_empty(), Constraint::Grammar(grammar))
}

fn unless_empty(is_empty: bool, constraint: Constraint) -> Converted {
    if is_empty { Err("cannot be empty".into()) } else { Ok(constraint) }
}
