"""OpenAI's Responses API, without stored state: /v1/responses."""
