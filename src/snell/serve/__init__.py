"""The server: language models behind OpenAI's and Anthropic's APIs, and any graph behind KServe's.

`snell serve` is its interface, with `snell.serve.cluster:application` for Ray's own tools.
"""
