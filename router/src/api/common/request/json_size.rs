//! Validates and measures JSON without building it. As a `Value`, `[[[0]]]` takes a hundred times its own size.

use std::fmt;
use std::ops::Add;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// The number of nodes in a JSON document. Deserialising it fails wherever deserialising a `Value` would.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct JsonSize {
    /// The number of values of every type, objects' keys included.
    pub values: usize,
    /// The number of lists and objects.
    pub containers: usize,
}

impl JsonSize {
    const SCALAR: Self = Self { values: 1, containers: 0 };
    const CONTAINER: Self = Self { values: 1, containers: 1 };
}

impl Add for JsonSize {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { values: self.values + other.values, containers: self.containers + other.containers }
    }
}

impl<'de> Deserialize<'de> for JsonSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SizeVisitor)
    }
}

struct SizeVisitor;

macro_rules! scalars {
    ($($method:ident($($type:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $type)?) -> Result<JsonSize, E> {
            Ok(JsonSize::SCALAR)
        }
    )*};
}

impl<'de> Visitor<'de> for SizeVisitor {
    type Value = JsonSize;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any JSON")
    }

    scalars!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<JsonSize, A::Error> {
        let mut size = JsonSize::CONTAINER;
        while let Some(item) = items.next_element()? {
            size = size + item;
        }
        Ok(size)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<JsonSize, A::Error> {
        let mut size = JsonSize::CONTAINER;
        while let Some((key, value)) = fields.next_entry()? {
            size = size + key + value;
        }
        Ok(size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_keys_values_and_containers() {
        let size: JsonSize = serde_json::from_str(r#"{"a": [1, -2, 0.5, null, true, "\n"], "b": {}}"#).unwrap();
        assert_eq!(size, JsonSize { values: 11, containers: 3 });
    }
}
