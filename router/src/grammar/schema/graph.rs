//! `ValueGraph`, the values that a schema allows, in a form that maps directly to rules.

use serde_json::Value;

use super::node::Count;
use super::scalars::Strings;

/// A set's index in its `ValueGraph`.
pub type SetId = usize;

/// The set of all JSON values.
pub const ANY: SetId = 0;
/// The set that a schema such as `false` leaves empty on purpose.
pub const FORBIDDEN: SetId = 1;
pub const ROOT: SetId = 2;

/// Sets of values, which refer to one another and may form cycles.
pub struct ValueGraph<'a> {
    /// Each set is the union of its forms. After `prune`, every form has a value, and refers to no empty set.
    pub(super) sets: Vec<Vec<Form<'a>>>,
}

pub enum Form<'a> {
    Listed(Vec<&'a Value>),
    String(Strings<'a>),
    /// A schema of numbers, or of listed numbers and strings, which llguidance compiles.
    Delegated(Value),
    Array(Array),
    Object(Object<'a>),
}

pub struct Array {
    pub prefix: Vec<SetId>,
    /// The set of the items after `prefix`, if there may be any.
    pub rest: Option<SetId>,
    pub count: Count,
}

#[derive(Default)]
pub struct Object<'a> {
    pub properties: Vec<Property<'a>>,
    /// The names that `unlisted` does not cover. They include those of the properties that may not be written.
    pub listed_names: Vec<&'a str>,
    pub unlisted: Vec<UnlistedProperties>,
    pub count: Count,
}

pub struct Property<'a> {
    pub name: &'a str,
    pub is_required: bool,
    pub value: SetId,
}

/// The unlisted properties whose names match the same patterns.
pub struct UnlistedProperties {
    /// Lark terminals that the names all match. Some are negations.
    pub conditions: Vec<String>,
    pub value: SetId,
}

impl Object<'_> {
    pub fn num_required(&self) -> usize {
        self.properties.iter().filter(|property| property.is_required).count()
    }
}

impl Form<'_> {
    /// The sets that must each have a value for the form to have one.
    fn needed_sets(&self) -> Vec<SetId> {
        match self {
            Form::Array(Array { prefix, rest, count }) => {
                prefix.iter().copied().chain([rest.unwrap_or(FORBIDDEN)]).take(count.min as usize).collect()
            }
            Form::Object(object) => object
                .properties
                .iter()
                .filter(|property| property.is_required)
                .map(|property| property.value)
                .collect(),
            _ => Vec::new(),
        }
    }

    /// Removes the optional parts that have no value, and returns whether the form has one.
    fn prune(&mut self, has_value: &[bool]) -> bool {
        if !self.needed_sets().into_iter().all(|set| has_value[set]) {
            return false;
        }
        match self {
            Form::Array(array) => {
                let num_possible = array.prefix.iter().take_while(|&&set| has_value[set]).count();
                array.rest = array.rest.filter(|&set| has_value[set] && num_possible == array.prefix.len());
                array.prefix.truncate(num_possible);
                true
            }
            Form::Object(object) => {
                object.properties.retain(|property| has_value[property.value]);
                object.unlisted.retain(|unlisted| has_value[unlisted.value]);
                !object.unlisted.is_empty() || object.properties.len() >= object.count.min as usize
            }
            _ => true,
        }
    }
}

impl ValueGraph<'_> {
    /// Removes all that no finite value fits. A grammar that kept it could lead the model into a dead end.
    pub(super) fn prune(&mut self) {
        // An object that loses too many properties for its `minProperties` may leave its set empty.
        loop {
            let has_value = self.sets_with_values();
            self.sets.iter_mut().for_each(|forms| forms.retain_mut(|form| form.prune(&has_value)));
            if self.sets.iter().zip(has_value).all(|(forms, has_value)| forms.is_empty() != has_value) {
                return;
            }
        }
    }

    /// Lets a property or item whose schema contradicts itself have any value, so that the model can still write it.
    /// Within a union of objects or of arrays, a contradiction is left to rule out its option.
    pub(super) fn relax_contradictions(&mut self) {
        // The innermost contradictions go first, since relaxing them gives values to the sets around them.
        self.relax(&Vec::from_iter(self.sets.iter().map(|forms| !forms.is_empty())));
        self.relax(&self.sets_with_values());
    }

    fn relax(&mut self, has_value: &[bool]) {
        let relax = |set: &mut SetId, is_needed: bool| {
            if !has_value[*set] && (is_needed || *set != FORBIDDEN) {
                *set = ANY;
            }
        };
        for forms in &mut self.sets {
            let num_arrays = forms.iter().filter(|form| matches!(form, Form::Array(_))).count();
            let num_objects = forms.iter().filter(|form| matches!(form, Form::Object(_))).count();
            for form in forms {
                match form {
                    Form::Array(Array { prefix, rest, count }) if num_arrays == 1 => {
                        for (index, set) in prefix.iter_mut().chain(rest).enumerate() {
                            relax(set, index < count.min as usize);
                        }
                    }
                    Form::Object(object) if num_objects == 1 => {
                        object
                            .properties
                            .iter_mut()
                            .for_each(|property| relax(&mut property.value, property.is_required));
                        object.unlisted.iter_mut().for_each(|unlisted| relax(&mut unlisted.value, false));
                    }
                    _ => {}
                }
            }
        }
    }

    /// Finds the sets that have a finite value, in time linear in the graph's size.
    fn sets_with_values(&self) -> Vec<bool> {
        // For each form, its set and the number of its needs that are not yet met.
        let mut forms = Vec::new();
        let mut needed_by = vec![Vec::new(); self.sets.len()];
        for (set, form) in
            self.sets.iter().enumerate().flat_map(|(set, forms)| forms.iter().map(move |form| (set, form)))
        {
            let needed = form.needed_sets();
            needed.iter().for_each(|&other| needed_by[other].push(forms.len()));
            forms.push((set, needed.len()));
        }
        let mut has_value = vec![false; self.sets.len()];
        let mut found: Vec<_> = forms.iter().filter(|(_, num_unmet)| *num_unmet == 0).map(|(set, _)| *set).collect();
        while let Some(set) = found.pop() {
            if !std::mem::replace(&mut has_value[set], true) {
                for &form in &needed_by[set] {
                    let (owner, num_unmet) = &mut forms[form];
                    *num_unmet -= 1;
                    found.extend((*num_unmet == 0).then_some(*owner));
                }
            }
        }
        has_value
    }
}
