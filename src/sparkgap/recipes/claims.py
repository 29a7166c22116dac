"""The names by which a recipe says what it can do. `verify` and `bench` test these claims."""

# For `features`.
FEATURES = "accuracy anthropic images json_schema long_context prefix_cache responses thinking tools".split()  # noqa: SIM905
# For `known_limits`: the checks of `verify`.
CHECKS = """
    answers answers-streamed usage stop thinking-off thinking-on thinking-efforts thinking-history control-tokens
    context-error top-k json-schema tools-auto tools-streamed tools-required tools-named tools-none tools-parallel
    tools-second-turn tools-prose tools-forced-thinking tools-cut-off tools-long-context images anthropic
    anthropic-tools claude-code codex concurrency prefix-reuse prefix-reuse-image agent-openai agent-anthropic tasks
    needles stall cancel
""".split()  # noqa: SIM905
# For the `kind` of a published speed.
SPEED_KINDS = ("prose", "code", "structured", "json", "rewrite", "prefill")
