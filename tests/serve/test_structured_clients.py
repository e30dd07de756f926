"""Clients' own ways to ask for structured output, unmodified, against the embedded model as it samples."""

import json
import os
import subprocess
from pathlib import Path
from typing import Annotated, Literal

import anthropic
import openai
import pytest
from jsonschema import validate
from pydantic import Field

from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.weights.files import DEMO
from tests.chat.replies import D
from tests.chat.tool_schemas import Booking, tool
from tests.marks import slow
from tests.sampling.schemas import Chain, Closed, Owner
from tests.serve.test_api import client_of

# The embedded model's own template takes no tools. The comment chooses the markup of the calls.
TEMPLATE = "{# MARKUP #}{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{{ messages[-1].content }}\n"
MESSAGES = [{"role": "user", "content": "pet ="}]
LANGCHAIN_PYTHON = os.environ.get("LANGCHAIN_PYTHON")


class Collar(Closed):
    colour: Literal["red", "蓝色"]


class Pet(Closed):
    """A pet."""

    name: Annotated[str, Field(pattern="^[A-Z][a-z]{2,5}$")]
    age: Annotated[int, Field(ge=1, le=20)]
    collar: Collar | None


@pytest.fixture(scope="module", params=["glm", slow(D)], ids=["glm", "dsml"])
def url(request, serving, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE.replace("MARKUP", request.param))
    with serving(f"serve.chat_template='{template}'", "cache.tokens=2048", "spec=none") as (url, _):
        yield url


@pytest.fixture(scope="module")
def sampling():
    """Left to itself, the model would spend most of its time on indentation."""
    tokenizer = Tokenizer(DEMO)
    return {"seed": 0, "logit_bias": {token: -10 for token in range(2048) if tokenizer.bytes_of(token).isspace()}}


def test_openais_parse(url, sampling):
    client = client_of(url)
    request = {"model": "demo", "messages": MESSAGES, "response_format": Pet, "extra_body": sampling}
    [choice] = client.chat.completions.parse(**request).choices
    assert isinstance(choice.message.parsed, Pet)
    with client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == choice.message.parsed
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**request, max_tokens=3)

    response = client.responses.parse(model="demo", input=MESSAGES, text_format=Pet, extra_body=sampling)
    assert (response.output_parsed, response.text.format.name) == (choice.message.parsed, "Pet")


def test_openais_pydantic_function_tool(url, sampling):
    client = client_of(url)
    request = {"model": "demo", "tools": [openai.pydantic_function_tool(Pet)], "tool_choice": "required"}
    request |= {"parallel_tool_calls": False, "extra_body": sampling}
    [choice] = client.chat.completions.parse(**request, messages=MESSAGES).choices
    [call] = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Pet) and choice.finish_reason == "tool_calls"

    with client.responses.stream(**request, input=MESSAGES) as stream:
        [item] = stream.get_final_response().output
    assert item.parsed_arguments == call.function.parsed_arguments


def test_anthropics_parse_and_forced_tool(url, sampling):
    class Choice(Closed):  # the client moves patterns and bounds into descriptions, so they would not be enforced
        collar: Collar
        is_cat: bool

    messages = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0).messages
    request = {"model": "demo", "messages": MESSAGES, "max_tokens": 400, "extra_body": sampling}
    assert isinstance(messages.parse(**request, output_format=Choice).parsed_output, Choice)

    tools = [{"name": "pet", "input_schema": Pet.model_json_schema(), "strict": True}]
    with messages.stream(**request, tools=tools, tool_choice={"type": "tool", "name": "pet"}) as stream:
        reply = stream.get_final_message()
    assert reply.stop_reason == "tool_use"
    Pet.model_validate(reply.content[0].input)


@pytest.mark.parametrize("model", [Owner, slow(Booking), slow(Chain)])
def test_sampled_calls_are_valid(url, sampling, model):
    schema = model.model_json_schema()
    choice = {"type": "function", "function": {"name": "f"}}
    completion = client_of(url).chat.completions.create(
        model="demo", messages=MESSAGES, tools=[tool("f", schema)], tool_choice=choice, n=4, extra_body=sampling
    )
    for each in completion.choices:
        [call] = each.message.tool_calls
        validate(json.loads(call.function.arguments), schema)


@pytest.mark.skipif(not LANGCHAIN_PYTHON, reason="LANGCHAIN_PYTHON must name a Python that has langchain-openai")
def test_langchains_three_methods(url):
    program = Path(__file__).with_name("langchain_client.py")
    environment = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    result = subprocess.run([LANGCHAIN_PYTHON, "-I", program, url], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["json_schema", "function_calling", "function_calling", "json_mode"], result.stderr
