"""The plugin for vLLM. Importing its modules imports vLLM."""
