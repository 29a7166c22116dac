"""What the handlers of jobs share."""

import asyncio

from sparkgap.cluster.copy_pool import CopyPool
from sparkgap.cluster.node import Node
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.core.ui import Ui
from sparkgap.deploy.assess import Assessment
from sparkgap.deploy.prepare.copies import CopySource, copy_file
from sparkgap.node.partial import ModelFile


class JobContext:
    def __init__(self, found: Assessment, ui: Ui) -> None:
        self.survey, self.plan, self.nodes, self.ui = found.survey, found.plan, found.nodes, ui
        self.pools = [CopyPool(node, self._paths_to(node.rank)) for node in self.nodes]
        self.sources = {
            name: CopySource(files.folder, [*files.missing, *files.unverified])
            for name, files in self.survey.nodes[0].sources.items()
        }
        # By node and source, the files that turned out not to be the hub's.
        self.wrong_files: dict[tuple[int, str], list[ModelFile]] = {}
        # A step may take gigabytes of memory, so a node runs one at a time.
        self.step_locks = [asyncio.Lock() for _ in self.nodes]

    def _paths_to(self, rank: int) -> list[list[tuple[str, str]]]:
        paths = self.survey.fabric.paths_to(rank)
        return [[(self.nodes[hop].host, address) for hop, address in path] for path in paths]

    def own_connection(self, rank: int) -> Node:
        """Returns a new connection for a long call, since a node answers one call at a time on each."""
        return Node(rank, self.nodes[rank].host)

    async def send_files(self, what: str, source: CopySource, files: list[ModelFile], rank: int, folder: str) -> None:
        """Copies files from the head into a worker's folder, the largest first."""
        with self.ui.step(f"Copy {what} to {self.nodes[rank].name}", sum(file.size for file in files)) as task:
            largest_first = sorted(files, key=lambda file: -file.size)
            await gather_or_cancel(copy_file(source, file, self.pools[rank], folder, task) for file in largest_first)

    async def aclose(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self.pools))
