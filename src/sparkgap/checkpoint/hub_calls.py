"""The calls that the hub's client answers, in a process of its own. Only that process imports `huggingface_hub`."""

from sparkgap.node.calls import call
from sparkgap.node.partial import ModelFile


@call(timeout_s=None)
def list_files(model: str, revision: str) -> tuple[str, list[ModelFile]]:
    """The revision's commit, and its files."""
    from sparkgap.checkpoint import hub_client

    with hub_client.explained(model, revision):
        return hub_client.list_files(model, revision)


@call(timeout_s=None)
def summarise(model: str, revision: str, sizes: dict[str, int]) -> dict[str, object]:
    """The fields of the model's Contents, read by range requests for its shards' headers."""
    from sparkgap.checkpoint import contents, hub_client

    with hub_client.explained(model, revision):
        return contents.summarise(sizes, *hub_client.ranged_reader(model, revision)).model_dump()


@call(timeout_s=None)
def download(model: str, revision: str, folder: str, files: list[ModelFile]) -> None:
    """Its progress is a pair: `bytes` and a count, `waiting` and why, or `began` or `whole` and a file's name."""
    from sparkgap.checkpoint import download, hub_client

    with hub_client.explained(model, revision):
        download.download(model, revision, folder, files)
