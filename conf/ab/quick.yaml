# @package _global_
ab:
  pairs: 6 # the fewest that can show a difference at the 5% level
  prompts: 4
  new_tokens: 6
  long_context: 192
  concurrency: 2
cache:
  tokens: 256
scheduler:
  max_requests: 4
