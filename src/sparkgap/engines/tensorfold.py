"""TensorFold's DeepSeek engine: two different programs that hang in silence unless their settings agree.

The recipe describes rank 0. Rank 1's command line is worked out from that, so no value is written twice.
"""

from collections.abc import Iterator

from sparkgap.core.errors import SparkgapError
from sparkgap.engines.base import Objection, Seat, flag_values, need_model, owned_flags, private_address
from sparkgap.recipes.recipe import Recipe

SERVER = ["tensorfold-native", "serve"]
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


class TensorFold:
    def objections(self, recipe: Recipe) -> Iterator[Objection]:
        yield from need_model(recipe)
        if recipe.nodes != 2 or recipe.tensor_ranks != 2:
            yield "required_nodes", "the tensorfold engine runs on two nodes.", "set `required_nodes = 2`."
        if absent := [name for name in FOLDERS if name not in recipe.env]:
            yield "env", f"both ranks need {', '.join(absent)}.", "set them as the recipe deepseek-v4.1-flash does."
        if "TF_DS_STREAMS" in recipe.env:
            yield "env", "TF_DS_STREAMS could disagree with --parallel.", "remove it; sparkgap sets it."

    def program(self, recipe: Recipe) -> str:
        return (recipe.entrypoint or SERVER)[0]

    def argv(self, recipe: Recipe, seat: Seat) -> list[str]:
        if seat.rank:
            return _follower(seat)
        named = seat.args[:1] if seat.args and not seat.args[0].startswith("-") else []
        owned = private_address(seat) | {("--name",): (seat.served_name, "the `served_name` setting")}
        flags = [*owned_flags(seat.args, owned), *seat.args[len(named) :]]
        return [*(recipe.entrypoint or SERVER), *(named or [seat.model_folder]), *flags]

    def env(self, seat: Seat) -> dict[str, str]:
        own = {"NCCL_SOCKET_IFNAME": seat.interface, "TF_DS_STREAMS": _once(seat, "--parallel")}
        if seat.gid_index is not None:
            own["TF_RDMA_GID_INDEX"] = str(seat.gid_index)
        if seat.rank:
            return own | {name: value for name, value in _variables(seat).items() if name not in HEAD_ONLY}
        meeting = {"TF_TP_WORLD": "2", "TF_TP_MASTER": seat.head_address, "TF_TP_PORT": str(seat.rendezvous_port)}
        return own | _variables(seat) | meeting

    def model_id(self, seat: Seat) -> str:
        return seat.served_name


def _variables(seat: Seat) -> dict[str, str]:
    """The recipe's, with switches as TensorFold spells them, and none of its own left empty."""
    return {
        name: SWITCH_WORDS.get(value, value) if name.startswith("TF_") else value
        for name, value in seat.env.items()
        if value or not name.startswith("TF_")
    }


def _once(seat: Seat, flag: str) -> str:
    if len(values := set(flag_values(seat.args, flag))) != 1:
        raise SparkgapError(
            f"The recipe's args must give {flag} one value, which both ranks get.", fix=f"write {flag} exactly once."
        )
    return values.pop()


def _follower(seat: Seat) -> list[str]:
    env = _variables(seat)
    argv = [FOLLOWER, seat.model_folder, env.get("TF_DS_RANK_CACHE", ""), "1", "2"]
    argv += [seat.head_address, str(seat.rendezvous_port), env.get("TF_DS_KIT", "")]
    argv += ["--pool", env.get("TF_DS_POOL") or _once(seat, "--context"), "--streams", _once(seat, "--parallel")]
    argv += ["--drafts", "0" if "--no-drafts" in seat.args else "1"]
    return argv + [word for name, flag in PAIRED.items() if name in env for word in (flag, env[name])]
