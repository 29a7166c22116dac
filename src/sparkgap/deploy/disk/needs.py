"""The keys of all that a launch needs, as `node/things.py` defines them, and the record of that on each node."""

import re
import socket
import time
from dataclasses import replace

from sparkgap.config.spec import LaunchSpec
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.deploy.assess import Assessment
from sparkgap.node import uses
from sparkgap.node.runs import CONTAINER_CACHE, KV_FOLDER
from sparkgap.node.things import image_key, mentioned, repository_key
from sparkgap.node.uses import Use
from sparkgap.plan.derived import digest
from sparkgap.plan.jobs import Copy, Download
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey, image_alias
from sparkgap.recipes.preparation import OVERLAID, PLUGIN
from sparkgap.state.deployment import Deployment

HUB_ID = re.compile(r"(?<![\w./-])\w[\w.-]*/\w[\w.-]*(?![\w./-])")


def of_survey(survey: Survey) -> set[str]:
    """Its sources' files and its derived folders, with those that only go into others, so nothing is made again."""
    ranks = range(len(survey.nodes))
    folders = [survey.folder(name, r, node) for r in ranks for name in survey.derived_folders[r] for node in (0, r)]
    keys = of_images(survey)
    for source in survey.sources.values():
        if source.on_hub:
            name = repository_key(source.model)
            keys |= {f"{name}/snapshots/{source.revision}/{file.name}" for file in source.files}
            keys |= {f"{name}/blobs/{file.blob}" for file in source.files if file.blob}
        else:  # The user's folder may lie in a cache, or link into one.
            folders += [source.model, source.copy_folder(""), *source.linked_folders]
    return keys | mentioned(folders)


def of_images(spec: LaunchSpec) -> set[str]:
    names = [spec.recipe.docker_image, spec.image_name, image_alias(spec.image_name)]
    return set(map(image_key, names)) if spec.recipe.docker_image else set()


def with_plan(keys: set[str], plan: Plan) -> set[str]:
    """Adds what the ranks' commands name. Of a hub repository that is all, unless `keys` has its very files."""
    texts = [text for rank in plan.ranks for text in (*rank.command, *rank.env.values(), rank.environment or "")]
    texts += [folder for folders in plan.evict.values() for folder in folders]
    # An engine may be given a second model by its id, and find it in the hub cache.
    words = "\n".join(word for rank in plan.ranks for word in rank.argv)
    named = mentioned(texts) | {f"{repository_key(model)}/*" for model in HUB_ID.findall(words)}
    named = {key for key in named if not (key.endswith("*") and any(each.startswith(key[:-1]) for each in keys))}
    return keys | named | {image_key(rank.local_image) for rank in plan.ranks if rank.local_image}


def at_most(spec: LaunchSpec) -> set[str]:
    """All that a launch might need, for when its files cannot be listed."""
    recipe, overlay = spec.recipe, spec.common.overlay
    models = [recipe.model, overlay.partition("@")[0], *(each.hub for each in recipe.inputs.values())]
    keys = {"models/*" if model.startswith("/") else f"{repository_key(model)}/*" for model in models if model}
    names = [*recipe.steps, *recipe.inputs]
    names += [PLUGIN] if recipe.plugin else []
    names += [OVERLAID] if overlay else []
    keys |= {f"derived/{name}-*" for name in names} | ({"environments/*"} if recipe.requirements else set())
    keys |= {CONTAINER_CACHE} if recipe.docker_image else set()
    keys |= {KV_FOLDER} if any("{kv_folder}" in text for text in recipe.templates) else set()
    return keys | of_images(spec) | mentioned([recipe.model, overlay])


def of_launch(survey: Survey, plan: Plan) -> set[str]:
    return with_plan(of_survey(survey), plan)


def _use(found: Assessment) -> Use:
    home, plan, keys = Deployment(), found.plan, sorted(of_launch(found.survey, found.plan))
    name = digest(home.owner, plan.request.recipe, keys, length=16)
    where = f"{socket.gethostname()}:{home.home}"
    return Use(name, home.owner, where, plan.name, plan.request.recipe, plan.hosts, time.time(), keys)


async def record(found: Assessment) -> None:
    """Tells each node what the launch uses, before any of it is fetched."""
    use, survey = _use(found), found.survey
    if survey.model and survey.model.model.startswith(f"{survey.nodes[0].facts.cache_folder}/rehearsal/"):
        return  # Nothing of a rehearsal's small model is worth keeping.

    def to_fetch(rank: int) -> list[str]:
        names = [job.source for job in found.jobs if isinstance(job, Download | Copy) and job.node == rank and job.size]
        return [repository_key(survey.sources[name].model) for name in names if survey.sources[name].on_hub]

    await gather_or_cancel(node.run(uses.record, use, to_fetch(node.rank)) for node in found.nodes)


def record_served(found: Assessment) -> None:
    """From now on the history decides how long the launch's files are kept."""
    uses.record(replace(_use(found), served=True), [])
