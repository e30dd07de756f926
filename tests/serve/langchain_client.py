"""Asks a server for structured output by each of LangChain's methods, and prints those that worked.

It runs in an environment of its own, since LangChain is no dependency of ours.
"""

import sys
from typing import Annotated, Literal

from langchain_openai import ChatOpenAI
from pydantic import BaseModel, ConfigDict, Field


class Pet(BaseModel):
    """A pet."""

    model_config = ConfigDict(extra="forbid")

    kind: Literal["cat", "dog"]
    age: Annotated[int, Field(ge=1, le=20)]


def main(url):
    model = ChatOpenAI(model="demo", base_url=f"{url}/v1", api_key="unused", seed=0, max_tokens=400, max_retries=0)
    for method, strict in [("json_schema", None), ("function_calling", None), ("function_calling", True)]:
        assert isinstance(model.with_structured_output(Pet, method=method, strict=strict).invoke("pet ="), Pet)
        print(method)

    # JSON mode sends no schema, and the embedded model follows no instructions, so any object will do.
    assert isinstance(model.with_structured_output(method="json_mode").invoke("options ="), dict)
    print("json_mode")


if __name__ == "__main__":
    main(sys.argv[1])
