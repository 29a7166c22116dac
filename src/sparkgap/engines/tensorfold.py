"""TensorFold's DeepSeek engine: two different programs that hang in silence unless their settings agree.

The recipe describes rank 0. Rank 1's command line is worked out from that, so no value is written twice.
"""

from collections.abc import Iterator

from sparkgap.core.errors import SparkgapError
from sparkgap.engines.base import Engine, RankContext, RecipeFault, flag_values, owned_flags, private_address
from sparkgap.node import private
from sparkgap.recipes.recipe import REPAIRS, Recipe

FOLLOWER = "tf-dsv41-lanes"
FOLDERS = ("TF_DS_RANK_CACHE", "TF_DS_KIT", "TF_DS_ENGRAM", "TF_DS_TOKEN_MAP")
# Rank 0's variable, and the flag that tells rank 1 the same.
PAIRED = {
    "TF_DS_ENGRAM": "--engram",
    "TF_DS_TOKEN_MAP": "--token-map",
    "TF_DS_GRAPHS": "--graphs",
    "TF_DS_HC_SIDE": "--side",
    "TF_DS_L2_PREFETCH": "--prefetch",
    "TF_DS_ENGRAM_AIO": "--aio",
    "TF_RDMA_DEVICES": "--rdma",
    "TF_DS_ROUND_ROWS": "--round-rows",
}
HEAD_ONLY = {*FOLDERS, *PAIRED, "TENSORFOLD_CUDA_KERNELS"} - {"TF_DS_ROUND_ROWS"}
SWITCH_WORDS = {"true": "1", "false": "0"}
POOL_STEP = 4096


class TensorFold(Engine, name="tensorfold"):
    entrypoint = ["tensorfold-native", "serve"]
    spellings = {
        "context": "--context",
        "streams": "--parallel --streams TF_DS_STREAMS",
        "pool_tokens": "--pool TF_DS_POOL",
        "tensor_ranks": "TF_TP_WORLD",
        "temperature": "--temperature",
        "top_p": "--top-p",
    }
    private_flag, private_file = "--api-key-file", private.KEY
    multi_node = True
    refuses_bad_values = True
    repairs = REPAIRS  # Its one published image needs them all.

    def validate(self, recipe: Recipe) -> Iterator[RecipeFault]:
        yield from super().validate(recipe)
        if recipe.nodes != 2 or recipe.tensor_ranks != 2:
            yield "required_nodes", "the tensorfold engine runs on two nodes.", "set `required_nodes = 2`."
        if absent := [name for name in FOLDERS if name not in recipe.env]:
            yield "env", f"both ranks need {', '.join(absent)}.", "set them as the recipe deepseek-v4.1-flash does."
        if "TF_DS_STREAMS" in recipe.env:
            yield "env", "TF_DS_STREAMS could disagree with --parallel.", "remove it; sparkgap sets it."

    def argv(self, recipe: Recipe, context: RankContext) -> list[str]:
        _require_pool_with_kernels(context)
        if context.rank:
            return _follower(context)
        named = context.args[:1] if context.args and not context.args[0].startswith("-") else []
        owned = private_address(context) | {("--name",): (context.served_name, "the `served_name` setting")}
        flags = [*owned_flags(context.args, owned), *context.args[len(named) :]]
        return [*(recipe.entrypoint or self.entrypoint), *(named or [context.model_folder]), *flags]

    def env(self, context: RankContext) -> dict[str, str]:
        own = {"NCCL_SOCKET_IFNAME": context.interface, "TF_DS_STREAMS": _once(context, "--parallel")}
        if context.gid_index is not None:
            own["TF_RDMA_GID_INDEX"] = str(context.gid_index)
        if context.rank:
            return own | {name: value for name, value in _variables(context).items() if name not in HEAD_ONLY}
        meeting = {"TF_TP_WORLD": "2", "TF_TP_MASTER": context.head_address, "TF_TP_PORT": str(context.rendezvous_port)}
        return own | _variables(context) | meeting

    def model_id(self, context: RankContext) -> str:
        return context.served_name


def _variables(context: RankContext) -> dict[str, str]:
    """The recipe's, with switches as TensorFold spells them, and none of its own left empty."""
    return {
        name: SWITCH_WORDS.get(value, value) if name.startswith("TF_") else value
        for name, value in context.env.items()
        if value or not name.startswith("TF_")
    }


def _once(context: RankContext, flag: str) -> str:
    if len(values := set(flag_values(context.args, flag))) != 1:
        cause = f"The recipe's args must give {flag} one value, which both ranks get."
        raise SparkgapError(cause, fix=f"write {flag} exactly once.")
    return values.pop()


def _follower(context: RankContext) -> list[str]:
    env = _variables(context)
    argv = [FOLLOWER, context.model_folder, env.get("TF_DS_RANK_CACHE", ""), "1", "2"]
    argv += [context.head_address, str(context.rendezvous_port), env.get("TF_DS_KIT", "")]
    argv += ["--pool", _pool(context), "--streams", _once(context, "--parallel")]
    argv += ["--drafts", "0" if "--no-drafts" in context.args else "1"]
    return argv + [word for name, flag in PAIRED.items() if name in env for word in (flag, env[name])]


def _pool(context: RankContext) -> str:
    return context.env.get("TF_DS_POOL") or _once(context, "--context")


def _require_pool_with_kernels(context: RankContext) -> None:
    """The pool caps a graph's context, and the kit has kernels only for multiples of POOL_STEP."""
    pool = _pool(context)
    if _variables(context).get("TF_DS_GRAPHS") != "0" and pool.isdecimal() and int(pool) % POOL_STEP:
        name = "TF_DS_POOL" if context.env.get("TF_DS_POOL") else "`context`"
        raise SparkgapError(
            f"{name} is {pool}. With CUDA graphs, TensorFold fails on long prompts unless it is a multiple of 4096.",
            fix=f"make it {max(1, round(int(pool) / POOL_STEP)) * POOL_STEP}, or turn `graphs` off.",
        )
