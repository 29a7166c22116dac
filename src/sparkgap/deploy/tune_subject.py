"""The digest that tells whether the trials of an unfinished search still count."""

import hashlib
import json
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from sparkgap.measure.results import Workload
from sparkgap.measure.verify.catalog import Check
from sparkgap.recipes.common import CommonSettings, common_settings
from sparkgap.recipes.preparation import Input, Step
from sparkgap.recipes.recipe import PublishedSpeed, Recipe
from sparkgap.recipes.setting import Scalar, Setting

# Stored digests cover these keys even at their defaults. Any other key counts only when it is set, so never add one.
ALWAYS_HASHED: Mapping[type[BaseModel], str] = {
    Recipe: """format engine name description run_on source model model_revision model_files worker_shards inputs steps
        plugin docker_image shm_size image_gb image_labels keep_entrypoint container_options requirements required_nodes
        tensor_parallel_size pipeline_parallel_size distributed_backend entrypoint args env settings reasoning_efforts
        features known_limits expect_log published""",
    Setting: "type default help choices min max tune args env args_if_off",
    Input: "hub revision files url sha256 local",
    Step: "title where start_from run env makes size_gb",
    PublishedSpeed: "kind tok_s streams tokens source",
    Workload: "kinds streams reply_tokens prefill_sizes repeats enough_s",
    CommonSettings: """workers host port api_key served_name container_runtime min_avail_gib memguard_gib
        memguard_hold_s memguard_hard_gib admission prompt_kib start_timeout_s stall_s prefill_tok_s max_restarts
        keepalive_s hold_s drain_s image dockerfile pack overlay share fabric max_rails waive""",
}
# What stands in the digest for the quick checks, however many there are.
QUICK_CHECKS = 10


def subject_digest(
    recipe: Recipe,
    revision: str,
    settings: Mapping[str, Scalar],
    space: Mapping[str, Sequence[str]],
    workload: Workload,
    checks: Sequence[Check],
) -> str:
    """Hashes all that must be the same for earlier trials to count. `space` has the values to try, by setting."""
    later = common_settings().keys() - ALWAYS_HASHED[CommonSettings].split() - recipe.own_settings.keys()
    unset = {name for name in later & settings.keys() if settings[name] == common_settings()[name].default}
    fixed = {name: value for name, value in settings.items() if name not in space and name not in unset}
    recipe = recipe.model_copy(update={"fallbacks": []})  # They are no part of a launch.
    subject = [recipe, revision, fixed, space, workload, QUICK_CHECKS + sum(not check.quick for check in checks)]
    return hashlib.sha256(json.dumps(subject, default=_hashed_keys).encode()).hexdigest()


def _hashed_keys(value: BaseModel) -> dict[str, object]:
    always = [name for kind, names in ALWAYS_HASHED.items() if isinstance(value, kind) for name in names.split()]
    return {
        name: getattr(value, name)
        for name, field in type(value).model_fields.items()
        if name in always or getattr(value, name) != field.get_default(call_default_factory=True)
    }
