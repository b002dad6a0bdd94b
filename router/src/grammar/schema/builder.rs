//! Builds a schema's `ValueGraph`, with one set for each list of nodes that apply to a value together.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::branches::{Branch, Solver};
use super::budget::estimated_bytes;
use super::document::{self, Document};
use super::graph::{ANY, Array, FORBIDDEN, Form, Object, ROOT, SetId, UnlistedProperties, ValueGraph};
use super::node::{Count, Node, NodeId, Types};
use super::scalars::{Numbers, Strings};
use super::{Budget, Enforcement, Refusal};
use crate::grammar::Schema;

static NULL: Value = Value::Null;
static BOOLEANS: [Value; 2] = [Value::Bool(true), Value::Bool(false)];

/// The longest chain of bare `$ref`s that is skipped, so that all uses of a definition share its set.
const MAX_ALIASES: usize = 8;

impl<'a> ValueGraph<'a> {
    /// Finds the values of `root_types` that `schema` allows. Only `Enforcement::Strict` can fail.
    pub fn build(
        schema: &'a Schema,
        root_types: Types,
        enforcement: Enforcement,
        budget: &mut Budget,
    ) -> Result<Self, Refusal> {
        let document = Document::read(schema, root_types, enforcement);
        let is_strict = enforcement == Enforcement::Strict;
        let solver = Solver { document: &document, budget };
        let root = vec![document::ROOT_TYPES, document::ROOT];
        let mut builder = Builder { solver, is_strict, found: vec![Vec::new(), Vec::new(), root], ids: HashMap::new() };
        let mut graph = Self { sets: vec![unconstrained(Types::ALL), Vec::new()] };
        // The search is breadth first, so a budget that runs out costs the most deeply nested values their constraints.
        while let Some(ids) = builder.found.get(graph.sets.len()).cloned() {
            let forms = if enforcement == Enforcement::Type { None } else { Some(builder.forms(&ids)) };
            graph.sets.push(match forms {
                Some(Ok(forms)) => forms,
                Some(Err(refusal)) if is_strict => return Err(refusal),
                _ => unconstrained(stated_types(&document, &ids).unwrap_or(if graph.sets.len() == ROOT {
                    root_types
                } else {
                    Types::ALL
                })),
            });
        }
        if !is_strict {
            graph.relax_contradictions();
        }
        graph.prune();
        if graph.sets[ROOT].is_empty() {
            if is_strict {
                return Err(Refusal("no value fits the schema".into()));
            }
            graph.sets[ROOT] = unconstrained(stated_types(&document, &builder.found[ROOT]).unwrap_or(root_types));
        }
        Ok(graph)
    }
}

pub(super) struct Builder<'d, 'a> {
    pub solver: Solver<'d, 'a>,
    is_strict: bool,
    /// The nodes of each set.
    found: Vec<Vec<NodeId>>,
    ids: HashMap<Vec<NodeId>, SetId>,
}

impl<'d, 'a> Builder<'d, 'a> {
    /// The set of the values that fit all of `ids`. Its forms are found later.
    pub fn set_of(&mut self, mut ids: Vec<NodeId>) -> SetId {
        let document = self.solver.document;
        for id in &mut ids {
            for _ in 0..MAX_ALIASES {
                match &document[*id] {
                    Node { has_own_constraints: false, all_of, .. } if all_of.len() == 1 => *id = all_of[0],
                    _ => break,
                }
            }
        }
        ids.retain(|&id| document[id].has_own_constraints || !document[id].all_of.is_empty());
        ids.sort_unstable();
        ids.dedup();
        if ids.is_empty() {
            return ANY;
        }
        if ids.iter().any(|&id| document[id].types == Types::NONE) {
            return FORBIDDEN;
        }
        *self.ids.entry(ids).or_insert_with_key(|ids| {
            self.found.push(ids.clone());
            self.found.len() - 1
        })
    }

    fn forms(&mut self, ids: &[NodeId]) -> Result<Vec<Form<'a>>, Refusal> {
        let start = self.solver.extend(&Branch::default(), ids)?;
        let branches = match self.solver.decide(start.clone())? {
            Some(branches) => branches,
            None if self.is_strict => return Err(Refusal("the unions of one value have too many combinations".into())),
            None => vec![start],
        };
        let (mut forms, mut bytes) = (Vec::new(), 0);
        for mut branch in branches {
            let nodes = self.solver.nodes(&branch);
            branch.types = intended_types(&nodes);
            let own_forms = self.branch_forms(&branch, &nodes)?;
            if self.is_strict && !own_forms.is_empty() {
                self.check_enforced(&branch, &nodes)?;
            }
            // Checking each branch bounds the memory of the forms too.
            bytes += own_forms.iter().map(estimated_bytes).sum::<usize>();
            self.solver.budget.check_bytes(bytes)?;
            forms.extend(own_forms);
        }
        self.solver.budget.spend_bytes(bytes)?;
        Ok(forms)
    }

    /// Checks that every value of the branch's forms fits the schema.
    fn check_enforced(&mut self, branch: &Branch<'d>, nodes: &[&Node]) -> Result<(), Refusal> {
        self.solver.budget.spend_steps(nodes.iter().map(|node| node.unsupported.len()).sum())?;
        let mut unsupported = nodes.iter().flat_map(|node| &node.unsupported);
        if let Some((_, reason)) = unsupported.find(|(types, _)| types.intersects(branch.types)) {
            return Err(Refusal(reason.clone()));
        }
        for &(union, chosen) in branch.choices.iter().filter(|(union, _)| union.is_exclusive) {
            for (index, &other) in union.options.iter().enumerate() {
                if index != chosen && !self.solver.excludes(branch, other)? {
                    return Err(Refusal(
                        "a value may fit several options of a `oneOf`. Use `anyOf` to allow that".into(),
                    ));
                }
            }
        }
        Ok(())
    }

    fn branch_forms(&mut self, branch: &Branch<'d>, nodes: &[&'d Node<'a>]) -> Result<Vec<Form<'a>>, Refusal> {
        let types = branch.types;
        let (strings, numbers) = (Strings::merge(nodes), Numbers::merge(nodes, types));
        self.solver.budget.spend_steps(strings.patterns.iter().map(|pattern| pattern.len()).sum())?;
        if let Some(values) = self.solver.listed_values(nodes, types)? {
            return Ok(listed_forms(values, &strings, &numbers));
        }
        let mut forms = scalar_forms(types, strings, &numbers);
        if types.intersects(Types::ARRAY) {
            forms.extend(self.array(nodes)?.map(Form::Array));
        }
        if types.intersects(Types::OBJECT) {
            forms.extend(self.object(branch, nodes)?.map(Form::Object));
        }
        Ok(forms)
    }

    fn array(&mut self, nodes: &[&Node]) -> Result<Option<Array>, Refusal> {
        let count = Count::intersection(nodes.iter().map(|node| node.num_items));
        if count.is_empty() {
            return Ok(None);
        }
        let longest_prefix = nodes.iter().map(|node| node.prefix_items.len()).max().unwrap_or(0);
        let max_items = count.max.map_or(usize::MAX, |max| max as usize);
        self.solver.budget.spend_steps(nodes.len() * longest_prefix)?;
        let mut set_at = |index: usize| {
            self.set_of(nodes.iter().filter_map(|node| node.prefix_items.get(index).copied().or(node.items)).collect())
        };
        let prefix = (0..longest_prefix.min(max_items)).map(&mut set_at).collect();
        let rest = (longest_prefix < max_items).then(|| set_at(longest_prefix));
        Ok(Some(Array { prefix, rest, count }))
    }
}

/// The types that `nodes` allow. A schema that has `properties` and states no type means an object.
fn intended_types(nodes: &[&Node]) -> Types {
    let types = nodes.iter().fold(Types::ALL, |types, node| types & node.types);
    let has_values = nodes.iter().any(|node| !node.enums.is_empty());
    let means_object = types == Types::ALL && !has_values && nodes.iter().any(|node| node.describes_object);
    if means_object { Types::OBJECT } else { types }
}

/// The types that some nodes state themselves, unless they contradict one another.
fn stated_types(document: &Document, ids: &[NodeId]) -> Option<Types> {
    Some(intended_types(&Vec::from_iter(ids.iter().map(|&id| &document[id])))).filter(|&types| types != Types::NONE)
}

/// The forms of an `enum`. llguidance checks the values against any pattern, format or `multipleOf`.
fn listed_forms<'a>(values: Vec<&'a Value>, strings: &Strings, numbers: &Numbers) -> Vec<Form<'a>> {
    let is_literal = |value: &&Value| match value {
        Value::String(_) => !strings.needs_regex(),
        Value::Number(number) => !number.is_f64() && !numbers.has_factors(),
        _ => true,
    };
    let (literals, others): (Vec<_>, Vec<_>) = values.into_iter().partition(is_literal);
    let mut forms = Vec::from_iter((!literals.is_empty()).then_some(Form::Listed(literals)));
    if !others.is_empty() {
        forms.push(Form::Delegated(json!({"enum": others, "anyOf": [strings.schema(), numbers.schema()]})));
    }
    forms
}

fn scalar_forms<'a>(types: Types, strings: Strings<'a>, numbers: &Numbers) -> Vec<Form<'a>> {
    let mut forms = Vec::new();
    if types.intersects(Types::NULL) {
        forms.push(Form::Listed(vec![&NULL]));
    }
    if types.intersects(Types::BOOLEAN) {
        forms.push(Form::Listed(BOOLEANS.iter().collect()));
    }
    if types.intersects(Types::NUMBER) && !numbers.is_empty() {
        forms.push(Form::Delegated(numbers.schema()));
    }
    if types.intersects(Types::STRING) && !strings.length.is_empty() {
        forms.push(Form::String(strings));
    }
    forms
}

/// The forms of all values of `types`.
fn unconstrained<'a>(types: Types) -> Vec<Form<'a>> {
    let mut forms = scalar_forms(types, Strings::default(), &Numbers::merge(&[], types));
    if types.intersects(Types::ARRAY) {
        forms.push(Form::Array(Array { prefix: Vec::new(), rest: Some(ANY), count: Count::default() }));
    }
    if types.intersects(Types::OBJECT) {
        let unlisted = vec![UnlistedProperties { conditions: Vec::new(), value: ANY }];
        forms.push(Form::Object(Object { unlisted, ..Object::default() }));
    }
    forms
}
