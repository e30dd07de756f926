"""Prefill and decode on separate servers: `serve.role`. docs/disaggregation.md describes the exchange."""
