"""Random JSON schemas, which use few names and small numbers so that their keywords often meet and contradict."""

NAMES = ["a", "b", "ab", "c"]
VALUES = [None, True, 0, 1, 2.5, "", "a", "ab", [1], {"a": 1}]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
# Keywords that cannot be enforced, or that are malformed.
ODD_KEYWORDS = [
    {"uniqueItems": True},
    {"not": {"type": "null"}},
    {"if": {"required": ["a"]}, "then": {"required": ["b"]}},
    {"dependencies": {"a": ["b"]}},
    {"propertyNames": {"maxLength": 1}},
    {"format": "url"},
    {"pattern": "^(?!a)"},
    {"pattern": r"(a)\1"},
    {"pattern": r"\p{Nonsense}"},
    {"pattern": "^a$", "minLength": 2},
    {"patternProperties": {"(?<=a)b": {}}},
    {"type": "dict"},
    {"type": []},
    {"required": True},
    {"required": "a"},
    {"$ref": "#/nowhere"},
    {"$ref": "other.json"},
    {"$ref": "#"},
    {"minimum": 1, "exclusiveMinimum": True},
    {"minimum": 1e300},
    {"maximum": "9"},
    {"multipleOf": 1e-300},
    {"multipleOf": 7, "minimum": 1, "maximum": 2},
    {"maxItems": 10**30, "maxLength": 10**30, "maxProperties": 10**30},
    {"minItems": -1},
    {"properties": {"a": "string"}},
    {"items": "string"},
    {"enum": "a"},
    {"anyOf": []},
    {"x-guidance": 1},
]


def random_schema(generator, is_odd=False):
    """Returns a valid schema of draft 2020-12, or one that also has `ODD_KEYWORDS`."""

    def some(items, least=0):
        return generator.sample(items, generator.randint(least, 3))

    def node(depth, may_refer=True):
        def child():
            return generator.choice([True, False]) if generator.random() < 0.1 else node(depth - 1)

        def options():
            # A reference that is reached before any property or item would send a validator round in circles.
            return [node(depth - 1, may_refer) for _ in range(generator.randint(1, 3))]

        makers = [
            lambda: {"type": generator.choice(TYPES)},
            lambda: {"type": some(TYPES, 1)},
            lambda: {"enum": some(VALUES, 1)},
            lambda: {generator.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): small()},
            lambda: {generator.choice(["min", "max"]) + generator.choice(["Length", "Items", "Properties"]): small()},
            lambda: {"pattern": generator.choice(["^a", "b$", "^[ab]*$"])},
            lambda: {"required": some(NAMES)},
            lambda: {"$ref": "#/$defs/shared"} if may_refer else {},
        ]
        nesting = [
            lambda: {"type": "object", "properties": {name: child() for name in some(NAMES)}},
            lambda: {"properties": {name: child() for name in some(NAMES)}, "required": some(NAMES)[:1]},
            lambda: {"additionalProperties": child()},
            lambda: {"patternProperties": {pattern: child() for pattern in some(["^a", "b", "c$"])}},
            lambda: {"type": "array", "items": child()},
            lambda: {"prefixItems": [child(), child()]},
            lambda: {generator.choice(["anyOf", "oneOf", "allOf"]): options()},
        ]
        schema = {}
        for make in generator.sample(makers + (2 * nesting if depth else []), generator.randint(1, 3)):
            schema |= make()
        return schema | (generator.choice(ODD_KEYWORDS) if is_odd and generator.random() < 0.4 else {})

    def small():
        return generator.randint(0, 3)

    return node(2) | {"$defs": {"shared": node(1, may_refer=False) | {"items": {"$ref": "#/$defs/shared"}}}}
