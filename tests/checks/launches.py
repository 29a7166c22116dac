"""Launches on stock Sparks, and small hand-made packages for the stack probe to read."""

import asyncio
import textwrap

import tomlkit

from sparkgap.checkpoint.contents import Contents, Group
from sparkgap.checks.rules import stack
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.deploy.survey import survey_stock_sparks
from sparkgap.plan.planner import make_plan
from sparkgap.state.deployment import Deployment

VISION = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "scoring_func": "sqrtsoftplus"}
VISION |= {"vision_n_layers": 32, "num_nextn_predict_layers": 3, "dspark_block_size": 5}
VISION_PARTS = ["layers", "embed", "mtp", "vision", "aligner"]


def dspark(length):
    return ["--speculative-config", f'{{"method":"dspark","num_speculative_tokens":{length}}}']


def lay(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
    return folder


def spec(folder, **keys):
    lay(folder, {"model/config.json": "{}"})
    recipe = {"engine": "vllm", "model": str(folder / "model"), "required_nodes": 2} | keys
    (folder / "recipe.toml").write_text(tomlkit.dumps(recipe))
    return LaunchSpec.of(Request.of(str(folder / "recipe.toml"), []))


def launch(folder, **keys):
    survey = asyncio.run(survey_stock_sparks(spec(folder, **keys), Deployment()))
    return survey, make_plan(survey)


def contents(config=None, parts=()):
    return Contents(config=config or {}, groups=[Group(f"{part}.weight", "BF16", (1,), 1) for part in parts])


def probe_folder(launched, site_packages, **checkpoint):
    return asyncio.run(stack.findings(*launched, [], contents(**checkpoint), site_packages=site_packages))


def severities(findings):
    return {finding.id: finding.severity for finding in findings}
