# Every setting and its default. docs/settings.md explains them.
defaults:
  - _self_
  - model: demo
  - spec: auto
  - ab: standard
  - thresholds: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

model:
  path: null
  revision: null
  weights: checkpoint
  layers: null
  dtype: auto

lora:
  path: null

device: auto
kernels: auto
compile: false
deterministic: false

indexer:
  fused: null # true, unless SGLANG_DISABLE_DSA_INDEXER_FUSION is set
  shortcut: true
  quant: auto
  hadamard: false
  scratch_mb: 256

cache:
  dtype: auto
  tokens: null
  host_tokens: 0
  prefix: true
  checkpoints: null
  checkpoint_dtype: auto
  window_tokens: null

scheduler:
  chunk_tokens: 4096
  chunk_tokens_while_decoding: null
  max_requests: 64

spec:
  steps: null
  branching: null
  rows: null
  path: null
  revision: null
  windows: auto
  calibration_s: null

graphs:
  enabled: true
  max_streams: 2

sampling:
  max_tokens: 128
  temperature: 0.0
  top_p: 1.0
  top_k: 0
  min_p: 0.0
  seed: null
  stop: []
  stop_token_ids: []
  top_logprobs: 0
  ignore_eos: false
  logprobs: false
  prompt_logprobs: false
  logit_bias: null
  repetition_penalty: 1.0
  frequency_penalty: 0.0
  presence_penalty: 0.0
  min_tokens: 0
  json_schema: null
  regex: null
  grammar: null

parallel:
  tp: 1
  cp: 1
  dp: 1
  layer_split: false
  experts: auto
  all_reduce: auto
  alone: false
  timeout_s: 1800

serve:
  host: 127.0.0.1
  port: 8000
  name: null
  chat_template: null
  max_body_mb: 16
  max_queue: 1024
  drain_s: 60
  role: both
  prefill_peers: []
  handoff_s: 30

gpu: null
plan:
  context: null
  requests: null

profile:
  phase: decode
  batch: 1
  context: null
  steps: null

# The command leaves no files behind.
hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
