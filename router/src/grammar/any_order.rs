//! The rules for an object's members in any order, each at most once.
//!
//! A grammar that fixed the order would lose keys: a model that starts with the second optional key could never go back
//! to the first. llguidance's parametric rules carry 64 bits, which record the members that have been written.

use std::fmt;

use super::lark::Lark;

const STATE_BITS: u32 = 64;
/// The most unlisted members that may come while a required one is missing. A model that had forgotten that one could
/// otherwise invent keys for ever. Any more may follow it.
const MAX_EARLY_UNLISTED: usize = 15;
const NEVER: &str = "not(true)";

/// The order of an object's required members among themselves. No order loses any, since all must be written.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum RequiredOrder {
    /// The model chooses, which suits a tool's arguments.
    #[default]
    Any,
    /// The schema's order, which OpenAI promises for an answer. Authors rely on it to put reasons before a verdict.
    AsListed,
}

/// The members of one object, as Lark expressions.
#[derive(Default)]
pub struct Members {
    pub required: Vec<String>,
    pub required_order: RequiredOrder,
    pub optional: Vec<String>,
    /// Members whose keys the schema does not list. Each expression may be used many times.
    pub unlisted: Vec<String>,
    /// The bounds on the number of members that are not required. Some number within them must be possible.
    pub min_others: u32,
    pub max_others: Option<u32>,
}

/// A range of the state's bits.
#[derive(Clone, Copy)]
struct Bits {
    start: u32,
    len: u32,
}

impl Bits {
    /// The bits below `end` that can count up to `max`.
    fn counter(end: u32, max: usize) -> Self {
        let len = usize::BITS - max.leading_zeros();
        Self { start: end - len, len }
    }

    fn if_any(self, condition: impl FnOnce(Self) -> String) -> Option<String> {
        (self.len > 0).then(|| condition(self))
    }
}

impl fmt::Display for Bits {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "[{}:{}]", self.start, self.start + self.len)
    }
}

/// The use of the state's bits. In an object too wide for them, the last required members keep their order among
/// themselves, and the last optional ones may be repeated. Neither loses a key.
struct State {
    /// A bit for each of the first required members.
    required: Bits,
    /// A bit for each of the first optional members.
    optional: Bits,
    /// The number of the remaining required members that have been written.
    num_ordered: Bits,
    /// The number of members written that are not required, if that is bounded. It saturates.
    num_others: Bits,
    /// The number of unlisted members written, if some member is required. It saturates.
    num_unlisted: Bits,
}

impl State {
    fn for_members(members: &Members) -> Self {
        let num_others = Bits::counter(STATE_BITS, members.max_others.unwrap_or(members.min_others) as usize);
        let may_stall = !members.required.is_empty() && !members.unlisted.is_empty();
        let num_unlisted = Bits::counter(num_others.start, if may_stall { MAX_EARLY_UNLISTED } else { 0 });
        let num_free = if members.required_order == RequiredOrder::Any { members.required.len() } else { 0 };
        let required_fit = num_free == members.required.len() && num_free <= num_unlisted.start as usize;
        let num_ordered = Bits::counter(num_unlisted.start, if required_fit { 0 } else { members.required.len() });
        let flags =
            |start: u32, count: usize| Bits { start, len: count.min((num_ordered.start - start) as usize) as u32 };
        let required = flags(0, num_free);
        Self { required, optional: flags(required.len, members.optional.len()), num_ordered, num_others, num_unlisted }
    }
}

impl Members {
    /// Matches the members with `separator` between them, and then `end`. Either may be the empty expression.
    pub fn in_any_order(&self, lark: &mut Lark, separator: &str, end: &str) -> String {
        let may_be_empty = self.required.is_empty() && self.min_others == 0;
        let is_unbounded = self.min_others == 0 && self.max_others.is_none();
        if self.required.is_empty() && !self.allows_others() {
            return format!(r#""" {end}"#);
        }
        if self.required.is_empty() && self.optional.is_empty() && is_unbounded {
            let member = lark.rule(&self.unlisted.join(" | "));
            return format!("({member} ({separator} {member})*)? {end}");
        }
        let name = lark.recursive_rules(|name| self.rules(name, separator, end));
        if may_be_empty { format!(r#"({name} | "" {end})"#) } else { name }
    }

    /// Defines `name` as one or more members and then `end`.
    fn rules(&self, name: &str, separator: &str, end: &str) -> String {
        let state = State::for_members(self);
        let [next, other, rest] = ["next", "other", "rest"].map(|suffix| format!("{name}_{suffix}"));
        // Only `name` sets the state to zero. llguidance panics if a recursive object does that from within its rules.
        let mut rules = format!("{name}: {next}::0\n");

        let mut options = self.required_options(&state, &rest);
        let mut may_add_other = Some(NEVER.to_owned());
        if self.allows_others() {
            let has_unflagged = !self.unlisted.is_empty() || self.optional.len() > state.optional.len as usize;
            let has_unused = (!has_unflagged).then(|| format!("not(is_ones({}))", state.optional));
            let has_room = self.max_others.map(|max| format!("lt({}, {max})", state.num_others));
            may_add_other = all([has_unused, has_room]);
            let other_options = self.other_options(&state, &rest);
            if state.num_others.len == 0 {
                options.extend(other_options);
            } else {
                // Without a condition, llguidance would inline the rule and lose the increment.
                let condition = may_add_other.clone().unwrap_or_else(|| format!("ge({}, 0)", state.num_others));
                options.push(format!("{other}::incr({}) %if {condition}", state.num_others));
                rules += &format!("{other}::_ : {}\n", other_options.join(" | "));
            }
        }
        rules += &format!("{next}::_ : {}\n", options.join(" | "));

        // A separator with no member left to follow it would be a dead end.
        let may_go_on = match self.has_all_required(&state) {
            Some(has_all) => may_add_other.map(|may_add| format!("or(not({has_all}), {may_add})")),
            None => may_add_other,
        };
        let has_enough = (self.min_others > 0).then(|| format!("ge({}, {})", state.num_others, self.min_others));
        let may_end = all([self.has_all_required(&state), has_enough]);
        rules + &format!("{rest}::_ : {separator} {next}::_{} | \"\" {end}{}\n", guard(may_go_on), guard(may_end))
    }

    fn allows_others(&self) -> bool {
        self.max_others != Some(0) && !(self.optional.is_empty() && self.unlisted.is_empty())
    }

    fn has_all_required(&self, state: &State) -> Option<String> {
        let num_ordered = self.required.len() - state.required.len as usize;
        all([
            state.required.if_any(|bits| format!("is_ones({bits})")),
            state.num_ordered.if_any(|bits| format!("eq({bits}, {num_ordered})")),
        ])
    }

    /// The alternatives that match a required member and then the rule `rest`.
    fn required_options(&self, state: &State, rest: &str) -> Vec<String> {
        let (flagged, ordered) = self.required.split_at(state.required.len as usize);
        let in_order = |(index, member)| format!("{member} {rest}::incr({0}) %if eq({0}, {index})", state.num_ordered);
        once_each(flagged, state.required, rest).chain(ordered.iter().enumerate().map(in_order)).collect()
    }

    /// The alternatives that match any other member and then the rule `rest`.
    fn other_options(&self, state: &State, rest: &str) -> Vec<String> {
        let (flagged, unflagged) = self.optional.split_at(state.optional.len as usize);
        let mut options: Vec<_> = once_each(flagged, state.optional, rest).collect();
        if !unflagged.is_empty() {
            options.push(format!("({}) {rest}::_", unflagged.join(" | ")));
        }
        if !self.unlisted.is_empty() {
            let (members, count) = (self.unlisted.join(" | "), state.num_unlisted);
            options.push(match self.has_all_required(state) {
                Some(has_all) => format!("({members}) {rest}::incr({count}) %if or({has_all}, not(is_ones({count})))"),
                None => format!("({members}) {rest}::_"),
            });
        }
        options
    }
}

/// An alternative for each member, which sets that member's bit of `flags`.
fn once_each(members: &[String], flags: Bits, rest: &str) -> impl Iterator<Item = String> {
    (flags.start..)
        .zip(members)
        .map(move |(bit, member)| format!("{member} {rest}::set_bit({bit}) %if bit_clear({bit})"))
}

/// The conjunction of some conditions, in which `None` always holds.
fn all<const N: usize>(conditions: [Option<String>; N]) -> Option<String> {
    conditions.into_iter().flatten().reduce(|left, right| format!("and({left}, {right})"))
}

/// The suffix that allows an alternative only under `condition`.
fn guard(condition: Option<String>) -> String {
    condition.map(|condition| format!(" %if {condition}")).unwrap_or_default()
}
