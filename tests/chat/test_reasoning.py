import re

from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_runtime.text.chat.reasoning import ReplyPhase, StopStringsAfterReasoning

LETTERS = st.sampled_from(["<think>", "</think>", "</thi", "<", " ", "\n", "a", "b"])
TEXTS = st.lists(LETTERS, max_size=10).map("".join)
STOPS = st.lists(LETTERS, min_size=1, max_size=2).map("".join)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(TEXTS, STOPS, st.sampled_from(ReplyPhase), st.integers(1, 12))
def test_a_stop_string_cuts_where_a_search_of_the_content_alone_does(text, stop, phase, size):
    reasons = phase is ReplyPhase.REASONING or (phase is ReplyPhase.START and re.match(r"\s*<think>", text))
    content = text.partition("</think>")[2] if reasons else text
    expected = text[: len(text) - len(content)] + content.partition(stop)[0]

    stops = StopStringsAfterReasoning([stop], phase)
    passed = ""
    for start in range(0, len(text), size):
        if not stops.found:
            passed += stops.push(text[start : start + size])
    passed += stops.finish()
    assert (passed, stops.found) == (expected, stop in content)
