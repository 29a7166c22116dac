"""Calls that reach a node after the head has given up on them, as TCP delivers them once a cut link is back."""

import asyncio
import contextlib
import functools

import pytest

from sparkgap.cluster.node import HEAD, Node
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import NodeError, Unreachable
from sparkgap.deploy.survey import survey_nodes
from sparkgap.node import runs
from sparkgap.plan.planner import make_plan
from sparkgap.state.deployment import Deployment
from sparkgap.supervisor.ranks import RankGroup, stop_ranks


class CutLink(Node):
    """A STAND-IN for a link that is cut as one call is sent. On a real one, TCP's timers decide its fate."""

    def __init__(self, cut_at):
        super().__init__(0, HEAD)
        self.cut_at = cut_at

    async def run(self, function, /, *args):
        if function is not self.cut_at:
            return await super().run(function, *args)
        self.held = functools.partial(super().run, function, *args)
        raise Unreachable("The link is cut.")

    async def come_back(self):
        with contextlib.suppress(NodeError):  # Nobody is left to hear the answer.
            await self.held()


@pytest.fixture
def play(head, monkeypatch):
    """Runs a scene, which gets a way to start a real rank on this machine and a way to stop it."""
    monkeypatch.setenv("SPARKGAP_HOME", head.env["SPARKGAP_HOME"])
    spec, deployment = LaunchSpec.of(Request.of(head.standin_recipe(), [])), Deployment()

    async def play(scene, cut_at):
        async with Node(0, HEAD) as sound, CutLink(cut_at) as cut:
            plan = make_plan(await survey_nodes(spec, deployment, [sound], dry=False))

            async def start(node=sound):
                await (group := RankGroup(deployment, deployment.new_launch(plan), plan, [node])).start()
                return group

            async def stop(node=sound):
                return await stop_ranks(deployment, [node], "")

            try:
                await scene(start, stop, cut)
            finally:
                await stop()

    return lambda scene, cut_at: asyncio.run(play(scene, cut_at))


@pytest.mark.parametrize("late", [runs.reserve, runs.start])
def test_a_late_start_leaves_no_rank_after_down(play, late):
    async def scene(start, stop, link):
        with pytest.raises(Unreachable):
            await start(link)
        assert await stop() == {}
        await link.come_back()
        assert not runs.active(Deployment().owner)

    play(scene, late)


@pytest.mark.parametrize("late", [runs.stop, runs.forget])
def test_a_late_stop_spares_the_next_launch(play, late):
    async def scene(start, stop, link):
        await start()
        assert list(await stop(link)) == [HEAD]
        assert await stop() == {}
        group = await start()
        await link.come_back()
        await group.raise_if_ended()
        assert runs.active(Deployment().owner)

    play(scene, late)
