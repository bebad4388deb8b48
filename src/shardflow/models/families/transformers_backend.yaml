# vLLM runs transformers' code for these, and takes the plan for cutting them from the config's class. A class
# of the repository's own has none, so with --trust-remote-code vLLM would expect whole tensors, and only warn.
layouts:
  vllm:
    config: {auto_map: null}
