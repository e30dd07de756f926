import random

import pytest
import transformers

from dsa_runtime import DsaError, Engine
from dsa_runtime.text.detokenizer import Detokenizer
from dsa_runtime.text.stop_strings import StopStrings
from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.weights.files import DEMO, SMALL_FILES, download

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "naïve = '日本語 🙂'  # ünïcode\nprint(naïve)\n"


@pytest.fixture(scope="module")
def hub_folder():
    try:
        return download(HUB_ID, SMALL_FILES, None)
    except DsaError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module", params=["demo", "hub"])
def folder(request):
    return DEMO if request.param == "demo" else request.getfixturevalue("hub_folder")


def stream(tokenizer, tokens, stops=()):
    text, pieces = Detokenizer(tokenizer, stops), []
    for token in tokens:
        pieces.append(text.push(token))
        if text.stopped:
            break
    return [*pieces, text.finish()]


def test_text_and_chats_encode_as_in_transformers(folder):
    ours, theirs = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "system", "content": "{{ 1 + 1 }}"}, {"role": "user", "content": TEXT}]
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    assert (
        ours.encode(ours.render_chat(messages).text, special_tokens=False)
        == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )


def test_streaming_never_splits_a_character(folder):
    tokenizer = Tokenizer(folder)
    pieces = stream(tokenizer, tokenizer.encode(TEXT))
    assert "".join(pieces) == TEXT
    assert "" in pieces[:-1]  # some character did span tokens


def test_any_tokens_stream_to_what_they_decode_to(folder):
    tokenizer, chance = Tokenizer(folder), random.Random(0)
    pool = tokenizer.encode(TEXT) + list(range(300))
    for _ in range(300):
        tokens = chance.choices(pool, k=chance.randrange(1, 12))
        assert "".join(stream(tokenizer, tokens)) == tokenizer.backend.decode(tokens)


def test_a_stop_string_cuts_wherever_it_lies(folder):
    tokenizer = Tokenizer(folder)
    for start in range(len(TEXT)):
        for stop in (TEXT[start : start + 1], TEXT[start : start + 4]):
            assert "".join(stream(tokenizer, tokenizer.encode(TEXT), [stop, "nab"])) == TEXT[: TEXT.index(stop)]


def test_stop_strings_that_overlap_cut_where_a_search_of_the_whole_text_does():
    chance = random.Random(0)
    for _ in range(2000):
        stops = ["".join(chance.choices("ab\n", k=chance.randrange(2, 6))) for _ in range(3)]
        matcher, text, passed = StopStrings(stops), "", ""
        while not matcher.found and len(text) < 30:
            piece = "".join(chance.choices("abc\n", k=chance.randrange(4)))
            text += piece
            passed += matcher.push(piece)
            starts = [text.index(stop) for stop in stops if stop in text]
            open_ends = [at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in stops)]
            assert (matcher.found, passed) == (bool(starts), text[: min(starts or open_ends)])


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("{}", "Done."), (".{}M", "Done"), ("{}Less", "Done.More"), (".More", "Done"), ("|>", "Done.More")],
)
def test_a_special_token_stops_the_text_only_where_a_stop_string_spells_it(folder, stop, expected):
    tokenizer = Tokenizer(folder)
    special = tokenizer.backend.decode([0], skip_special_tokens=False)
    tokens = [*tokenizer.encode("Done."), 0, *tokenizer.encode("More")]
    assert "".join(stream(tokenizer, tokens, [stop.format(special)])) == expected


def test_long_runs_of_broken_characters_stream_to_what_they_decode_to_in_linear_work(folder):
    tokenizer, chance = Tokenizer(folder), random.Random(0)
    partial = [token for token in range(2000) if tokenizer.backend.decode([token]).endswith("\ufffd")]
    rarely_whole = tokenizer.encode("\ufffd") * 40 + partial + tokenizer.encode(TEXT)[:4]
    for _ in range(200):
        tokens = chance.choices(rarely_whole, k=120)
        assert "".join(stream(tokenizer, tokens, ["never"])) == tokenizer.backend.decode(tokens)

    pieces = stream(tokenizer, tokenizer.encode("\ufffd" * 500))
    assert "".join(pieces) == "\ufffd" * 500
    assert max(map(len, pieces)) <= 33  # so nothing long was held, and decoded again for each token


def test_a_hub_id_is_downloaded_and_its_config_judged(hub_folder):
    with pytest.raises(DsaError, match="model_type llama is not supported"):
        Engine.from_overrides([f"model.path={HUB_ID}"])
