"""`transformers serve`: slow, but it runs on any machine that runs PyTorch."""

from sparkgap.engines.base import Engine, RankContext


class Transformers(Engine, name="transformers"):
    entrypoint = ["transformers", "serve"]

    def env(self, context: RankContext) -> dict[str, str]:
        return {"HF_HUB_DISABLE_UPDATE_CHECK": "1"} | context.env

    def model_id(self, context: RankContext) -> str:
        return context.model_folder  # Its `/v1/models` lists the whole cache.
