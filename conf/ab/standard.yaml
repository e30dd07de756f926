pairs: 10
prompts: 16
new_tokens: 128
long_context: 32768
concurrency: 16
