"""Tool grammars. What they allow must parse back into arguments that the jsonschema library accepts."""

import random
import re

import numpy as np
import pytest
from jsonschema import Draft202012Validator, FormatChecker

from dsa_runtime import DsaError, SamplingParams
from dsa_runtime.text.chat.constrained_reply import ConstrainedReplyParser
from dsa_runtime.text.chat.lark import text_without
from dsa_runtime.text.chat.markup import DSML_MARKUP, GLM_MARKUP
from dsa_runtime.text.chat.reasoning import ReplyPhase
from dsa_runtime.text.chat.tool_grammar import CallDemand, tool_grammar
from dsa_runtime.text.grammar import GrammarCompiler
from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.weights.files import DEMO
from tests.chat.replies import D, dsml_calls, glm_calls, pairs_of
from tests.chat.tool_schemas import PARAMETERS, STRING, closed, tool
from tests.marks import slow
from tests.sampling.schemas import varied_schemas

EOS = 0
GLM_TAGS = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
# What a walk likes to write wherever it may: tags, ends of values, and text that looks like another type.
TEMPTATIONS = [
    *GLM_TAGS,
    *["</arg_value></tool_call>", "</arg_value><arg_key>a</arg_key><arg_value>", "<arg_key>a</arg_key><arg_value>"],
    *[f"</{D}parameter>", f"</{D}parameter>\n</{D}invoke>", f"<{D}parameter name=", f"<{D}function_calls>"],
    *["</arg_key><arg_value>", '" string="true">', '" string="false">', f"\n</{D}invoke>", f"\n</{D}function_calls>"],
    *["<think>", "</think>", "null", "true", "12345", "1e999", "<", " ", "\n", '"', '\\"', "\\\\", "[", "]", "{", "}"],
    *["ab", "$z", '":', ","],
]


class Family:
    """Tries grammars in one family's markup, with the embedded tokenizer and GLM's tags as single tokens."""

    def __init__(self, markup, write):
        self.markup = markup
        self.write = write
        self.tokenizer = Tokenizer(DEMO)
        self.tokenizer.backend.add_tokens([*GLM_TAGS, D])
        self.compiler = GrammarCompiler(self.tokenizer, self.tokenizer.backend.get_vocab_size(), [EOS])
        self.temptations = [[EOS], *map(self.encode, TEMPTATIONS)]

    def encode(self, text):
        return self.tokenizer.encode(text, special_tokens=False)

    def grammar(self, demand):
        return tool_grammar(demand, self.markup, False, self.compiler.compile)

    def matcher(self, demand):
        grammar = self.grammar(demand)
        return self.compiler.compile(SamplingParams(grammar=grammar.lark)).new_matcher()

    def allows(self, demand, text):
        matcher = self.matcher(demand)
        tokens = self.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def walk(self, demand, chance):
        """A random reply that the masks allow."""
        matcher = self.matcher(demand)
        tokens = []
        while True:
            liked = chance.sample(self.temptations, chance.choice([0, 20]))
            step = next((each for each in liked if matcher.validate_tokens(each) == len(each)), None)
            if step is None:
                mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
                step = [int(chance.choice(np.flatnonzero(mask)))]
            if step == [EOS]:
                return self.tokenizer.backend.decode(tokens)
            assert matcher.consume_tokens(step), (matcher.get_error(), self.tokenizer.backend.decode(tokens))
            tokens += step

    def parse(self, demand, parts, was_cut=False):
        schemas = {each["function"]["name"]: each["function"]["parameters"] for each in demand.tools}
        phase = ReplyPhase.START if demand.allows_free_text else ReplyPhase.CONTENT
        grammar = self.grammar(demand)
        return pairs_of(ConstrainedReplyParser(self.markup, schemas, phase, grammar), parts, was_cut)


@pytest.fixture(scope="module", params=["glm", "dsml"])
def family(request):
    return Family(GLM_MARKUP, glm_calls) if request.param == "glm" else Family(DSML_MARKUP, dsml_calls)


def forced(*tools, allows_parallel_calls=True):
    return CallDemand(tools, is_forced=True, allows_parallel_calls=allows_parallel_calls)


def optional(*tools, allows_parallel_calls=True, content_schema=None):
    return CallDemand(tools, False, allows_parallel_calls, content_schema)


def as_parameters(schema):
    """Any schema as that of an argument. A key with a quotation mark cannot be written in DSML."""
    definitions = schema.get("$defs", {})
    return closed(value={key: value for key, value in schema.items() if key != "$defs"}) | {"$defs": definitions}


def validate(value, schema):
    Draft202012Validator(schema, format_checker=FormatChecker(["ipv4", "ipv6", "uuid"])).validate(value)


@pytest.mark.parametrize(("walks", "varied"), [(4, 12), slow(15, 120)])
def test_whatever_the_masks_allow_parses_into_valid_calls(family, walks, varied):
    chance = random.Random(0)
    for schema in PARAMETERS + [as_parameters(each) for each in varied_schemas(varied)]:
        schemas = {"f": schema, "f2": closed(x=STRING)}
        tools = [tool(name, parameters) for name, parameters in schemas.items()]
        for _ in range(walks):
            demand = chance.choice([forced(tools[0]), forced(*tools), forced(tools[0], allows_parallel_calls=False)])
            text = family.walk(demand, chance)
            calls = family.parse(demand, [text])
            assert calls == family.parse(demand, text), text
            assert len(calls) == 1 or (calls and demand.allows_parallel_calls), text
            for name, arguments in calls:
                assert name in schemas, text
                validate(arguments, schemas[name])


@pytest.mark.parametrize("strict", [True, False])
def test_free_text_may_come_before_at_most_one_call(family, strict):
    chance = random.Random(0)
    schema = closed(text=STRING)
    demand = optional(tool("f", schema, strict), allows_parallel_calls=False)
    shapes = set()
    for _ in range(150):
        reply = family.parse(demand, [family.walk(demand, chance)])
        shapes.add(" ".join(kind for kind, _ in reply))
        if strict and "f" in dict(reply):
            validate(dict(reply)["f"], schema)
    assert all(re.fullmatch("(reasoning)? ?(content)? ?f?", shape) for shape in shapes), shapes
    assert {"content", "content f"} <= shapes


def test_the_familys_own_spelling_is_allowed_and_read_back(family):
    schema = closed(code=STRING, rows={"type": "array"}, size={"type": ["string", "integer"]})
    quoted = family.write([("g", {"a": "b"})])
    calls = [("f", {"code": "if a < b:\n  <p>[1]</p>", "rows": [quoted, {"é": None}], "size": 12}), ("g", {})]
    calls.append(("f", {"code": "12", "rows": [], "size": "12 cm"}))
    tools = tool("f", schema), tool("g", {})
    for demand in (forced(*tools), optional(*tools), optional(*tools, content_schema={})):
        assert family.allows(demand, family.write(calls))
        assert family.parse(demand, family.write(calls)) == calls
        assert not family.allows(demand, family.write([("h", {})]))
        assert not family.allows(demand, family.write([("g", {"a": 1})]))

    reply = "<think>a" + quoted + "</think>1 < 2" + family.write(calls)
    assert family.allows(optional(*tools), reply)
    assert family.parse(optional(*tools), reply) == [("reasoning", "a" + quoted), ("content", "1 < 2"), *calls]
    assert not family.allows(forced(*tools), "") and family.allows(optional(*tools), "")


def test_json_content_is_never_taken_for_markup(family):
    demand = optional(tool("f", {}, strict=False), content_schema={"type": "array"})
    text = f'["<think>", "<tool_call>f</tool_call>", "<{D}invoke name=", "></{D}invoke> "]'
    assert family.allows(demand, text) and not family.allows(demand, "Hello")
    assert family.parse(demand, text) == [("content", text)]


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date", ["2024-02-29", "2000-02-29", "0001-12-31"], ["2023-02-29", "1900-02-29", "2024-04-31", "0000-01-01"]),
        ("time", ["23:59:59.25+05:30"], ["24:00:00Z", "10:00:00"]),
        ("date-time", ["2026-01-31T08:00:00Z"], ["2026-01-31"]),
        ("duration", ["P1Y2M3DT4H5M6S", "PT30M", "P2W"], ["P", "P1H"]),
        ("email", ["a.b+c@example.org"], ["a..b@example.org", "a"]),
        ("hostname", ["a-1.example.org"], ["-a", "a..b"]),
        ("ipv4", ["192.0.2.255"], ["192.0.2.256", "01.2.3.4"]),
        ("ipv6", ["::1", "2001:db8::", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3:4::5:6:7:8"]),
        ("uri", ["https://example.org/a?b=%20#c"], ["example", "a:b c"]),
        ("uuid", ["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
    ],
)
def test_formats_hold_for_bare_strings(family, name, valid, invalid):
    demand = forced(tool("f", closed(a=STRING | {"format": name})))
    assert [text for text in valid + invalid if family.allows(demand, family.write([("f", {"a": text})]))] == valid


@pytest.mark.parametrize("types", ["string", ["string", "null"], ["string", "number", "array"]])
@pytest.mark.parametrize("bounds", [{"maxLength": 500}, {"minLength": 10, "maxLength": 50_000}])
def test_long_bounds_on_a_bare_string_leave_its_masks_computable(family, types, bounds):
    matcher = family.matcher(forced(tool("f", closed(a={"type": types} | bounds))))
    for token in family.encode(family.write([("f", {"a": "nullif a < b then </arg or <d"})])):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()
    assert matcher.is_accepting()


def test_text_without_a_tag_is_all_such_text(family):
    chance = random.Random(0)
    tag = family.markup.value_end
    pieces = [tag[:length] for length in range(1, len(tag) + 1)] + [*tag, "\n", "é"]
    compiled = family.compiler.compile(SamplingParams(grammar=f"start: TEXT\nTEXT: {text_without(tag)}"))
    for _ in range(500):
        text = "".join(chance.choices(pieces, k=4))
        tokens = family.encode(text)
        matcher = compiled.new_matcher()
        assert (matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()) == (tag not in text), text


CHAIN = {"$defs": {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(3000)} | {"3000": STRING}}
LOOP = {"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}, STRING]}}}


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        (closed(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (closed(a=STRING | {"not": {"const": "x"}}), "not"),
        (closed(a=STRING | {"format": "isbn"}), "isbn"),
        (closed(a=STRING | {"pattern": "^(?!x)"}), "look-around"),
        (closed(a=STRING | {"pattern": "(^a|b)"}), r"\^|anchor|look"),
        (closed(a=STRING | {"minLength": 3, "maxLength": 2}), "argument a: no value can satisfy it"),
        (closed(a=STRING | {"maxLength": "2"}), "maxLength"),
        (closed(a={"oneOf": [STRING, {"maxLength": 2}]}), "oneOf"),
        (closed(a={"$ref": "https://example.invalid/a"}), "no pointer"),
        (closed(a={"$ref": "#/$defs/a"}) | LOOP, "levels|ircular"),
        (closed(**{'<"': STRING}), "a key has"),
        ({"anyOf": [closed(a=STRING), closed(b=STRING)]}, "anyOf is not supported at the top"),
        (closed(**{f"a{number}": STRING for number in range(257)}), "256 arguments"),
        (closed(a={"enum": ["x" * 300_000]}), "262,144 bytes"),
        (closed(a={"type": "array", "items": {"$ref": "#/$defs/0"}}) | CHAIN, "1,000 definitions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_a_strict_tool_is_refused_for_its_schema(family, parameters, words):
    with pytest.raises(DsaError, match=f"^The strict tool f cannot be enforced: .*({words})"):
        family.matcher(forced(tool("g", {}), tool("f", parameters)))
    assert not family.matcher(forced(tool("f", parameters, strict=False))).is_error()


def test_a_forced_tool_that_is_not_strict_keeps_what_can_be_enforced(family):
    schema = closed(a={"type": "array", "uniqueItems": True}, b=STRING | {"format": "isbn"})
    demand = forced(tool("f", schema, strict=False), tool("g", {"anyOf": [schema]}, strict=False))
    assert family.allows(demand, family.write([("f", {"a": [1, 1], "b": "x"}), ("g", {"any": 1})]))
    assert not family.allows(demand, family.write([("f", {"a": 1, "b": "x"})]))
    assert family.allows(optional(*demand.tools), family.write([("f", {"b": 1, "c": "x"})]))
