# In the format of eugr's spark-vllm-docker, written for these tests.
recipe_version: "1"
name: Imported
description: Two ranks and a draft model
model: org/model
container: registry.example/engine:1
cluster_only: true
defaults:
  port: 8000
  host: 0.0.0.0
  tensor_parallel: 2
  gpu_memory_utilization: 0.8
  max_model_len: 32768
  drafts: 2
env:
  VLLM_LOGGING_LEVEL: DEBUG
command: |
  vllm serve org/model \
    --host {host} --port {port} \
    --tensor-parallel-size {tensor_parallel} \
    --gpu-memory-utilization {gpu_memory_utilization} \
    --max-model-len {max_model_len} \
    --speculative-config '{{"model":"org/draft","num_speculative_tokens":{drafts}}}'
