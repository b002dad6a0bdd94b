//! The limits on the work of compiling a request's schemas, and on the size of the result.

use serde_json::{Value, json};

use super::graph::Form;
use super::{Enforcement, Refusal, scalars};
use crate::limits::MAX_GRAMMAR_BYTES;

/// A step is about one look-up in a hash map, so this is a fraction of a second.
const MAX_STEPS: usize = 2_000_000;
/// Estimates of the grammar's text for an object or array, and for each of its parts, beyond their names.
const CONTAINER_BYTES: usize = 150;
const PART_BYTES: usize = 70;

/// What some schemas may still use.
#[derive(Clone, Copy)]
pub struct Budget {
    steps: usize,
    /// An estimate of the grammar's text.
    bytes: usize,
}

impl Budget {
    /// The budget of all of a request's schemas that have this `enforcement`.
    pub fn new(enforcement: Enforcement) -> Self {
        // The estimate leaves out the rest of the grammar. If that proves too long, the next attempt aims much lower.
        let bytes = match enforcement {
            Enforcement::Strict => MAX_GRAMMAR_BYTES,
            Enforcement::Lenient => MAX_GRAMMAR_BYTES / 10 * 9,
            Enforcement::Structure | Enforcement::Type => MAX_GRAMMAR_BYTES / 3,
        };
        Self { steps: MAX_STEPS, bytes }
    }

    /// Lends half of the budget to `task`, so that one huge schema leaves something for those after it.
    pub fn with_half<T>(&mut self, task: impl FnOnce(&mut Self) -> T) -> T {
        let mut half = Self { steps: self.steps / 2, bytes: self.bytes / 2 };
        let kept = half;
        let result = task(&mut half);
        *self = Self { steps: kept.steps + half.steps, bytes: kept.bytes + half.bytes };
        result
    }

    pub(super) fn spend_steps(&mut self, steps: usize) -> Result<(), Refusal> {
        self.steps = self.steps.saturating_sub(steps);
        if self.steps == 0 {
            return Err(Refusal(
                "the schema is too complex: its unions and references have too many combinations".into(),
            ));
        }
        Ok(())
    }

    /// Spends nothing if `bytes` are too many, since something smaller may still fit.
    pub(super) fn spend_bytes(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.check_bytes(bytes)?;
        self.bytes -= bytes;
        Ok(())
    }

    pub(super) fn check_bytes(&self, bytes: usize) -> Result<(), Refusal> {
        if bytes > self.bytes {
            return Err(Refusal(format!("the schema needs a grammar of over {MAX_GRAMMAR_BYTES} bytes")));
        }
        Ok(())
    }
}

/// About the text that a form adds to a grammar. The rules for plain strings and numbers are shared, and count as none.
pub(super) fn estimated_bytes(form: &Form) -> usize {
    let schema_bytes = |schema: &Value| {
        if schema.as_object().is_some_and(|keywords| keywords.len() == 1) {
            0
        } else {
            PART_BYTES + scalars::size(schema)
        }
    };
    match form {
        Form::Listed(values) if scalars::are_many_strings(values) => json!(values).to_string().len(),
        Form::Listed(values) => values.iter().copied().map(scalars::size).sum(),
        Form::String(strings) => schema_bytes(&strings.schema()),
        Form::Delegated(schema) => schema_bytes(schema),
        Form::Array(array) => PART_BYTES * (1 + array.prefix.len()),
        Form::Object(object) => {
            let uses_of_name = if object.unlisted.is_empty() { 1 } else { 2 };
            let names = object.listed_names.iter().map(|name| PART_BYTES + uses_of_name * name.len());
            let conditions = object.unlisted.iter().flat_map(|unlisted| &unlisted.conditions).map(String::len);
            CONTAINER_BYTES + PART_BYTES * object.unlisted.len() + names.chain(conditions).sum::<usize>()
        }
    }
}
