"""What the tests of the chat protocols share: a template that shows all it gets, and a scripted reply."""

import json

from dsa_runtime.scheduler.output import Sample
from dsa_runtime.scheduler.request import Request
from tests.chat.replies import glm_call

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{{ reasoning_effort }}"
    "{% for m in messages %}[{{ m.role }}:{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}]{% endfor %}"
    "{% if add_generation_prompt %}{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
REASONING = "Why.</think>"
TWO_CALLS = REASONING + "Look.\n" + glm_call("f", a="北京 10115") + glm_call("f", a="12")
ARGUMENTS = [{"a": "北京 10115"}, {"a": "12"}]
# The second prompt of a round trip, in any protocol.
AFTER_RESULTS = (
    'f;[system:Be brief.][user:hi][assistant:(Why.)Look.f{"a": "北京 10115"}f{"a": "12"}][tool:one][tool:two]<think>'
)
UNFINISHED_CALL = glm_call("f", a="rm -r /tmp/x").partition("/x")[0]


def count(served, text):
    return len(served.core.inputs.tokenizer.encode(text, special_tokens=False))


def events_of(answer):
    """A stream's events, each of which must be named for its type."""
    events = []
    for text in answer.text.removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def fail_after(served, monkeypatch, tokens):
    """Make every request fail after so many tokens, as it does when the logits are not finite."""

    def add_request(given):
        request = Request(given)
        for logprob in [-1.0] * tokens + [float("nan")]:
            request.append(Sample(70, logprob, {}))
        served._send([request.take_update()])

    monkeypatch.setattr(served.core, "add_request", add_request)
