import asyncio

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from sparkgap.gateway.upstream import Upstream


def test_a_model_with_no_chat_template_is_ready_though_its_engine_drops_the_connection_after_the_error():
    failed = set()

    async def like_transformers(request):
        """A STAND-IN, so that the drop always comes after the next request was sent."""
        await request.read()
        if request.transport in failed:
            request.transport.abort()
        if request.path == "/v1/completions":
            return web.json_response({"choices": [{"text": "word"}]})
        failed.add(request.transport)
        return web.Response(status=500)

    async def probe():
        async with RawTestServer(like_transformers) as server:
            upstream = Upstream(str(server.make_url("")), "m", "", "m", ())
            async with upstream.session:
                return await upstream.generate()

    assert asyncio.run(probe()) == ""
