//! Multiplies out `$ref`, `allOf`, `anyOf` and `oneOf`, so that what remains of a schema is a choice between lists of
//! plain nodes.

use std::collections::HashSet;

use serde_json::Value;

use super::document::Document;
use super::node::{Count, Node, NodeId, Types, Union};
use super::scalars::{self, Numbers, Strings};
use super::{Budget, Refusal, pattern};

/// How many more branches a value may have than nodes. Only unions that multiply one another exceed this.
const MAX_EXTRA_BRANCHES: usize = 256;
/// How many levels of objects are searched for the property that tells two options apart.
const MAX_TAG_DEPTH: usize = 3;
/// The steps that a byte of text costs when it is matched against a pattern.
const MATCH_STEPS_PER_BYTE: usize = 20;
/// The steps that compiling a pattern costs.
const MATCHER_STEPS: usize = 500;
/// The bytes of listed values that one step compares.
const BYTES_PER_STEP: usize = 4;

/// One way to satisfy some nodes, with one option chosen from each union.
#[derive(Clone, Default)]
pub struct Branch<'d> {
    /// The nodes whose own keywords all apply.
    pub parts: Vec<NodeId>,
    pub types: Types,
    /// The unions that have been decided, each with the index of its option.
    pub choices: Vec<(&'d Union, usize)>,
    /// The unions that have yet to be decided.
    pub undecided: Vec<&'d Union>,
    seen: HashSet<NodeId>,
}

/// A step of the walk that puts a branch's parts in the schema's order.
enum Visit {
    Enter(NodeId),
    AddPart(NodeId),
}

/// The questions about a document that need its unions multiplied out. All are paid for from one budget.
pub struct Solver<'d, 'a> {
    pub document: &'d Document<'a>,
    pub budget: &'d mut Budget,
}

impl<'d, 'a> Solver<'d, 'a> {
    pub fn nodes(&self, branch: &Branch) -> Vec<&'d Node<'a>> {
        branch.parts.iter().map(|&id| &self.document[id]).collect()
    }

    /// Adds some nodes to a copy of `base`, with all that they refer to. Their unions are left undecided.
    pub fn extend(&mut self, base: &Branch<'d>, ids: &[NodeId]) -> Result<Branch<'d>, Refusal> {
        self.budget.spend_steps(1 + base.seen.len() + base.undecided.len())?;
        let mut branch = base.clone();
        let mut pending: Vec<_> = ids.iter().rev().copied().map(Visit::Enter).collect();
        while let Some(visit) = pending.pop() {
            match visit {
                Visit::Enter(id) if branch.seen.insert(id) => {
                    let node = &self.document[id];
                    self.budget.spend_steps(1 + node.all_of.len())?;
                    branch.types = branch.types & node.types;
                    branch.undecided.extend(&node.unions);
                    let (before, after) = node.all_of.split_at(node.num_inherited);
                    pending.extend(after.iter().rev().copied().map(Visit::Enter));
                    pending.extend(node.has_own_constraints.then_some(Visit::AddPart(id)));
                    pending.extend(before.iter().rev().copied().map(Visit::Enter));
                }
                Visit::Enter(_) => {}
                Visit::AddPart(id) => branch.parts.push(id),
            }
        }
        Ok(branch)
    }

    /// Decides the unions of `start` in every way that leaves some type. Returns `None` if there are too many ways.
    pub fn decide(&mut self, start: Branch<'d>) -> Result<Option<Vec<Branch<'d>>>, Refusal> {
        let mut decided = Vec::new();
        let mut options_seen: HashSet<NodeId> = HashSet::new();
        let mut pending = vec![start];
        while let Some(mut branch) = pending.pop() {
            if branch.types == Types::NONE {
                continue;
            }
            let Some(union) = branch.undecided.pop() else {
                decided.push(branch);
                continue;
            };
            options_seen.extend(&union.options);
            for (index, &option) in union.options.iter().enumerate().rev() {
                let mut chosen = self.extend(&branch, &[option])?;
                chosen.choices.push((union, index));
                pending.push(chosen);
            }
            if decided.len() + pending.len() > options_seen.len() + MAX_EXTRA_BRANCHES {
                return Ok(None);
            }
        }
        Ok(Some(decided))
    }

    /// True if it is certain that no value fits both `branch` and the node `other`.
    pub fn excludes(&mut self, branch: &Branch<'d>, other: NodeId) -> Result<bool, Refusal> {
        let both = self.extend(branch, &[other])?;
        self.is_unsatisfiable(both, MAX_TAG_DEPTH)
    }

    fn is_unsatisfiable(&mut self, start: Branch<'d>, depth: usize) -> Result<bool, Refusal> {
        let Some(branches) = self.decide(start)? else {
            return Ok(false);
        };
        for branch in branches {
            if self.may_have_value(&branch, depth)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn may_have_value(&mut self, branch: &Branch<'d>, depth: usize) -> Result<bool, Refusal> {
        let (nodes, types) = (self.nodes(branch), branch.types);
        if let Some(values) = self.listed_values(&nodes, types)? {
            return Ok(!values.is_empty());
        }
        if types.intersects(Types::NULL | Types::BOOLEAN)
            || (types.intersects(Types::ARRAY)
                && !Count::intersection(nodes.iter().map(|node| node.num_items)).is_empty())
            || (types.intersects(Types::NUMBER) && !Numbers::merge(&nodes, types).is_empty())
            || (types.intersects(Types::STRING) && !Strings::merge(&nodes).length.is_empty())
        {
            return Ok(true);
        }
        if !types.intersects(Types::OBJECT) {
            return Ok(false);
        }
        for name in nodes.iter().flat_map(|node| &node.required).take_while(|_| depth > 0) {
            let ids = self.property_nodes(&nodes, name)?;
            let value = self.extend(&Branch::default(), &ids)?;
            if self.is_unsatisfiable(value, depth - 1)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// As `scalars::listed_values`, and without the strings that a pattern certainly rules out.
    pub fn listed_values(&mut self, nodes: &[&Node<'a>], types: Types) -> Result<Option<Vec<&'a Value>>, Refusal> {
        for values in nodes.iter().flat_map(|node| &node.enums) {
            self.budget.spend_steps(values.iter().map(scalars::size).sum::<usize>() / BYTES_PER_STEP)?;
        }
        let Some(mut values) = scalars::listed_values(nodes, types) else {
            return Ok(None);
        };
        for text in nodes.iter().filter_map(|node| node.pattern) {
            let bytes: usize = values.iter().filter_map(|value| value.as_str()).map(|text| 1 + text.len()).sum();
            self.budget.spend_steps(MATCHER_STEPS + text.len() + bytes * MATCH_STEPS_PER_BYTE)?;
            if let Ok(matcher) = pattern::matcher(text) {
                values.retain(|value| value.as_str().is_none_or(|text| matcher.is_match(text)));
            }
        }
        Ok(Some(values))
    }

    /// The nodes that apply to the property `name` of an object that `nodes` describe.
    pub fn property_nodes(&mut self, nodes: &[&Node], name: &str) -> Result<Vec<NodeId>, Refusal> {
        let mut ids = Vec::new();
        for node in nodes {
            let match_steps = node.pattern_properties.len() * (1 + name.len()) * MATCH_STEPS_PER_BYTE;
            self.budget.spend_steps(1 + name.len() / 64 + match_steps)?;
            let mut own = Vec::from_iter(node.properties.get(name).copied());
            for pattern in &node.pattern_properties {
                let matcher = pattern.matcher.as_ref().map_err(|reason| Refusal(reason.clone()))?;
                own.extend(matcher.is_match(name).then_some(pattern.value));
            }
            if own.is_empty() {
                own.extend(node.additional_properties);
            }
            ids.extend(own);
        }
        Ok(ids)
    }
}
