"""An OpenAI-compatible endpoint over one engine."""
