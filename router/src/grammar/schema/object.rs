//! Merges what several nodes say of an object, and decides which keys it may have.

use std::collections::HashSet;

use super::branches::Branch;
use super::builder::Builder;
use super::document::NOTHING;
use super::graph::{Object, Property, UnlistedProperties};
use super::node::{Count, Node, NodeId};
use super::{Refusal, pattern};

/// The most patterns for which a name may match several. Each combination needs a terminal.
const MAX_COMBINED_PATTERNS: usize = 4;
/// The most options of an `anyOf` that share their properties. Each option is compared with every other.
const MAX_SHARING_OPTIONS: usize = 16;
/// The steps that a byte of a pattern costs when it is parsed.
const PARSE_STEPS_PER_BYTE: usize = 20;

impl<'d, 'a> Builder<'d, 'a> {
    /// Returns `None` if the object cannot have a number of properties that is allowed.
    pub fn object(&mut self, branch: &Branch<'d>, nodes: &[&'d Node<'a>]) -> Result<Option<Object<'a>>, Refusal> {
        self.solver.budget.spend_steps(nodes.iter().map(|node| node.names.len() + node.required.len()).sum())?;
        let required: HashSet<_> = nodes.iter().flat_map(|node| &node.required).collect();
        let count = Count::intersection(nodes.iter().map(|node| node.num_properties));
        if count.is_empty() || count.max.is_some_and(|max| required.len() > max as usize) {
            return Ok(None);
        }
        let is_open = !branch.undecided.is_empty() || is_open(nodes, count);
        let own_names = nodes.iter().flat_map(|node| &node.names).chain(nodes.iter().flat_map(|node| &node.required));
        let shared = if is_open { Vec::new() } else { self.properties_of_other_options(branch)? };

        let mut object = Object { count, ..Object::default() };
        let mut seen = HashSet::new();
        for (name, shared_node) in own_names.map(|&name| (name, None)).chain(shared) {
            if seen.insert(name) {
                let mut ids = self.solver.property_nodes(nodes, name)?;
                ids.extend(shared_node);
                object.properties.push(Property {
                    name,
                    is_required: required.contains(&name),
                    value: self.set_of(ids),
                });
                object.listed_names.push(name);
            }
        }
        object.unlisted = self.unlisted_properties(nodes, &seen, is_open)?;
        Ok(Some(object))
    }

    /// The properties of the `anyOf` options that a value of `branch` may fit too, as in "a name, an id, or both".
    fn properties_of_other_options(&mut self, branch: &Branch<'d>) -> Result<Vec<(&'a str, Option<NodeId>)>, Refusal> {
        let mut properties = Vec::new();
        let sharing =
            branch.choices.iter().filter(|(union, _)| union.is_any_of && union.options.len() <= MAX_SHARING_OPTIONS);
        for &(union, chosen) in sharing {
            for (index, &other) in union.options.iter().enumerate() {
                if index != chosen && !self.solver.excludes(branch, other)? {
                    let option = self.solver.extend(&Branch::default(), &[other])?;
                    for node in self.solver.nodes(&option) {
                        self.solver.budget.spend_steps(node.names.len())?;
                        properties.extend(node.names.iter().map(|&name| (name, Some(node.properties[name]))));
                    }
                }
            }
        }
        Ok(properties)
    }

    /// Divides the unlisted names by the patterns that they match.
    fn unlisted_properties(
        &mut self,
        nodes: &[&Node],
        listed: &HashSet<&str>,
        is_open: bool,
    ) -> Result<Vec<UnlistedProperties>, Refusal> {
        let mut patterns: Vec<_> =
            nodes.iter().flat_map(|node| &node.pattern_properties).map(|pattern| &pattern.terminal).collect();
        let pattern_bytes: usize = patterns.iter().map(|pattern| pattern.len()).sum();
        self.solver.budget.spend_steps(pattern_bytes * PARSE_STEPS_PER_BYTE)?;
        patterns.sort();
        patterns.dedup();
        // A pattern that matches only listed names would allow a comma that no key can follow.
        let are_listed = |names: Vec<String>| names.iter().all(|name| listed.contains(name.as_str()));
        patterns.retain(|terminal| !pattern::few_matches(terminal).is_some_and(are_listed));
        let mut combinations = Vec::from_iter(is_open.then(Vec::new));
        if patterns.len() <= MAX_COMBINED_PATTERNS {
            let members = |bits: usize| {
                (0..patterns.len()).filter(|index| bits >> index & 1 == 1).map(|index| patterns[index]).collect()
            };
            combinations.extend((1..1 << patterns.len()).map(members));
        } else {
            combinations.extend(patterns.iter().map(|&pattern| vec![pattern]));
        }
        let mut unlisted = Vec::new();
        for matched in combinations {
            self.solver.budget.spend_steps(nodes.len() + pattern_bytes)?;
            let mut ids = Vec::new();
            for node in nodes {
                let num_before = ids.len();
                let matching = node.pattern_properties.iter().filter(|pattern| matched.contains(&&pattern.terminal));
                ids.extend(matching.map(|pattern| pattern.value));
                if ids.len() == num_before {
                    ids.extend(node.additional_properties);
                }
            }
            let condition =
                |pattern: &&String| format!("{}{pattern}", if matched.contains(pattern) { "" } else { "~" });
            unlisted.push(UnlistedProperties {
                conditions: patterns.iter().map(condition).collect(),
                value: self.set_of(ids),
            });
        }
        Ok(unlisted)
    }
}

/// Whether an object may have keys that it neither lists nor matches with a pattern.
///
/// JSON Schema allows them by default. But an author who lists properties means those, and a model that is free to
/// invent keys misspells arguments or never ends. So it takes some sign that the list is not complete.
fn is_open(nodes: &[&Node], count: Count) -> bool {
    if nodes.iter().any(|node| node.additional_properties == Some(NOTHING)) {
        return false;
    }
    let mut listing = nodes.iter().filter(|node| !node.names.is_empty());
    let (Some(listed), None) = (listing.next(), listing.next()) else {
        return true;
    };
    let needs_others = |node: &&Node| {
        node.may_name_others
            || node.additional_properties.is_some()
            || node.required.iter().any(|name| !listed.properties.contains_key(name))
    };
    listed.names.len() < count.min as usize || nodes.iter().any(needs_others)
}
