"""The saved settings beside what runs: which value holds, and what it takes to bring a launch up to date."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sparkgap.config import loading
from sparkgap.config.editing import saved_tables
from sparkgap.config.request import PREFIX, Request, is_secret_setting
from sparkgap.config.settings import parse_setting, resolve_settings
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.beside import with_shared_access
from sparkgap.deploy.history import orphaned_plan, with_key_floor
from sparkgap.deploy.secrets import Scrubber, is_secret
from sparkgap.plan.gateway_only import needs_no_boot
from sparkgap.plan.launch import Plan
from sparkgap.recipes.common import common_settings
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Scalar, Setting
from sparkgap.state import key_floor
from sparkgap.state.deployment import Deployment

HIDDEN = "(hidden)"
OF_LAUNCH = " of the running launch"


@dataclass(frozen=True)
class Entry:
    """A setting that is not at its default."""

    name: str
    value: Scalar
    source: str  # `saved`, a variable's name, or that or `--set` with OF_LAUNCH
    recipe: str | None  # None: every recipe
    saved: Scalar | None = None  # what config.toml says, where that is overridden
    deployment: str | None = None  # whose launch it comes from


@dataclass(frozen=True)
class Pending:
    """What `config apply` would change in a deployment."""

    deployment: str
    settings: list[str]
    restart: bool
    command: str


def shown(name: str, value: Scalar) -> Scalar:
    if name != "api_key" and value != "" and (is_secret_setting(name) or is_secret(name, value)):
        return HIDDEN
    return Scrubber([]).text(value) if isinstance(value, str) else value


def launches() -> dict[Deployment, Plan]:
    """The deployments that are not stopped, with what each was last told to run. The default one is first."""
    found = {}
    for each in Deployment().all():
        with contextlib.suppress(SparkgapError):  # A damaged state must not keep a setting from being mended.
            if each.state().phase not in ("stopped", "stopping") and (plan := each.last_plan()):
                found[each] = plan
    return found


def known_recipes() -> list[RecipeFile]:
    """The catalog, and the recipes that were started here lately."""
    known = {name: loading.load(name) for name in loading.catalog_names()}
    for each in Deployment().all():
        with contextlib.suppress(SparkgapError):
            for plan in filter(None, (*reversed(each.plans_that_worked()), each.last_plan())):
                known[plan.name] = recipe_of(plan)
    return list(known.values())


def recipe_of(plan: Plan) -> RecipeFile:
    """The launch's recipe as its file is now. One that was built for a model, or whose file is gone, is as it was."""
    if not loading.model_named(plan.request.recipe):
        with contextlib.suppress(SparkgapError):
            return loading.load(plan.request.recipe)
    return RecipeFile.remembered(plan.name, plan.recipe)


def entries(known: Sequence[RecipeFile], only: RecipeFile | None = None) -> list[Entry]:
    """Lists what differs from the defaults, for every recipe or only for one. Secrets are hidden."""
    tables, running = saved_tables(), launches()
    if only:
        found = list(_of_recipe(only, running))
    else:
        found = [entry for each in known for entry in _of_recipe(each, running)]
        # A recipe file that has not run here is known only by its table.
        for recipe in sorted(filter(None, tables.keys() - {each.name for each in known})):
            found += [Entry(name, value, "saved", recipe) for name, value in tables[recipe].items()]
        found = _merged(found, tables)
    return [
        replace(each, value=shown(each.name, each.value), saved=each.saved and shown(each.name, each.saved))
        for each in sorted(found, key=lambda each: (each.recipe or "", each.name))
    ]


def _of_recipe(recipe_file: RecipeFile, running: Mapping[Deployment, Plan]) -> Iterator[Entry]:
    declared, here = recipe_file.recipe.all_settings, Request.of(recipe_file.name, [])
    in_file = resolve_settings(recipe_file, Request(recipe=recipe_file.name))
    own: list[tuple[str | None, Request]]
    own = [(each.name, plan.request) for each, plan in running.items() if plan.name == recipe_file.name]
    for deployment, request in own or [(None, here)]:
        for name, setting in declared.items():
            saved = in_file[name].value if in_file[name].origin == "saved" else None
            variable = PREFIX + name.upper()
            layers = [
                (request.given, f"--set{OF_LAUNCH}", deployment),
                (here.environment, variable, None),
                (request.environment, variable + OF_LAUNCH, deployment),
            ]
            if top := next((layer for layer in layers if name in layer[0]), None):
                value = parse_setting(declared, name, top[0][name], top[1])
                if _differs(name, value, setting) or saved not in (None, value):
                    yield Entry(name, value, top[1], recipe_file.name, saved, top[2])
            elif saved is not None and _differs(name, saved, setting):
                yield Entry(name, saved, "saved", recipe_file.name)


def _differs(name: str, value: Scalar, setting: Setting) -> bool:
    return value != setting.default or name == "hold_s"  # Once set, it limits streams too.


def _merged(found: list[Entry], tables: Mapping[str | None, Mapping[str, Scalar]]) -> list[Entry]:
    """Makes one entry of a value that all recipes get, and leaves it out where a launch's entry tells of it."""
    of_launches = {(each.name, each.saved) for each in found if each.deployment}
    merged = []
    for each in found:
        if each.deployment or each.name in tables.get(each.recipe, {}):
            merged.append(each)
        elif each.source != "saved" or (each.name, each.value) not in of_launches:
            merged.append(replace(each, recipe=None))
    return list(dict.fromkeys(merged))


def next_spec(deployment: Deployment, plan: Plan, unset: Sequence[str], assignments: Sequence[str]) -> LaunchSpec:
    """The settings that `config apply` would give the launch, found with no node and no hub."""
    request = plan.request.amended(list(assignments)).without(list(unset))
    spec = LaunchSpec(request, recipe_of(plan), {})
    resolved = resolve_settings(spec.recipe_file, request)
    saved = tuple(name for name, each in resolved.items() if each.origin == "saved")
    spec = replace(spec, settings={name: each.value for name, each in resolved.items()}, saved=saved)
    return with_shared_access(spec if "api_key" in unset else with_key_floor(spec, deployment), deployment)


def pending(deployment: Deployment, plan: Plan, unset: Sequence[str] = (), assignments: Sequence[str] = ()) -> Pending:
    spec, declared = next_spec(deployment, plan, unset, assignments), plan.recipe.all_settings
    before = {name: each.default for name, each in declared.items()} | plan.settings | deployment.gateway_access()
    changed = [name for name, value in spec.settings.items() if value != before.get(name)]
    if deployment.is_named and sorted(spec.common.worker_list) == sorted(plan.common.worker_list):
        changed = [name for name in changed if name != "workers"]  # It has put them in an order of its own.
    if "hold_s" not in changed and ("hold_s" in plan.chosen) != ("hold_s" in _chosen(spec)):
        changed.append("hold_s")
    has_ranks = deployment.running_plan() or orphaned_plan(deployment)
    restart = not has_ranks or not needs_no_boot(spec.recipe, spec.settings, changed)
    words = ["sparkgap config apply", *(f"--unset {name}" for name in unset)]
    if deployment.is_named:
        words.append(f"--name {deployment.name}")
    return Pending(deployment.name, changed, restart, " ".join(words))


def _chosen(spec: LaunchSpec) -> set[str]:
    return {*spec.request.overrides, *spec.saved, *spec.recipe.settings}


def follow_key_setting(scopes: Collection[str | None]) -> None:
    """After the user has set or unset `api_key` in these tables, lets the next restart weaken it to that."""
    tables, home = saved_tables(), Deployment().home
    last = next(iter(launches().values()), None)
    with contextlib.suppress(SparkgapError):
        last = last or Deployment().last_plan()
    if last and "api_key" in last.request.overrides:
        return
    own = tables.get(last.name, {}) if last else {}
    if (last and last.name in scopes) or (None in scopes and "api_key" not in own):
        value = (tables[None] | own).get("api_key", "auto")
        key_floor.write(home, str(parse_setting(common_settings(), "api_key", value, "config.toml")))
