"""The official clients, through the gateway, against real vLLM. These small models must be made to call and think."""

import base64
import itertools
import json
import re

import pytest

from sparkgap.measure.verify.images import solid_png
from tests.bed import engines
from tests.bed.head import eventually

pytestmark = pytest.mark.engine

FRANCE = {"model": "m", "max_tokens": 40, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
CITY = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Paris"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'


def forced(text):
    return {"structured_outputs": {"choice": [text]}}


def clients(head):
    import anthropic
    import openai

    return openai.OpenAI(base_url=f"{head.url}/v1", api_key="x"), anthropic.Anthropic(base_url=head.url, api_key="x")


def metric(head, name):
    return float(re.search(rf"^vllm:{name}\{{.*\}} (\S+)", head.http("/metrics")[2], re.M)[1])


class TestText:
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tmp_path_factory):
        flags = [*engines.TOOL_ARGS, "--structured-outputs-config.enable_in_reasoning", "true"]
        flags.append("--enable-prompt-tokens-details")
        with engines.serving_vllm(tmp_path_factory.mktemp("text"), engines.TEXT_MODEL, *flags) as head:
            yield head

    def test_streams(self, served):
        gpt, claude = clients(served)
        chunks = list(gpt.chat.completions.create(**FRANCE, temperature=0, stream=True))
        deltas = [chunk.choices[0].delta for chunk in chunks]
        assert "Paris" in "".join(d.content or getattr(d, "reasoning", "") or "" for d in deltas)
        with claude.messages.stream(**FRANCE, extra_body={"temperature": 0}) as stream:
            assert "Paris" in stream.get_final_message().to_json()

    def test_the_logs_counts_equal_the_engines_own(self, served):
        counters = {"prompt": "prompt_tokens", "cached": "prefix_cache_hits", "completion": "generation_tokens"}
        text = "Count on. " + " ".join(map(str, range(60)))  # longer than a block of the cache
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 3}
        asks = {"/v1/chat/completions": chat, "/v1/messages": chat}
        asks["/v1/completions"] = {"prompt": text, "max_tokens": 3}
        asks["/v1/responses"] = {"input": text, "max_output_tokens": 3}
        key = {"x-api-key": served.run("key", "add", "counted").stdout.strip()}

        def totals():
            return [metric(served, f"{name}_total") for name in counters.values()]

        wanted = []
        for (route, ask), stream in itertools.product(asks.items(), (True, False)):
            before = totals()
            status, _, reply = served.http(route, {"model": "m", "stream": stream, **ask}, key)
            assert status == 200, reply
            assert not (stream and "completions" in route and '"usage":{' in reply)
            wanted.append([route, *(after - earlier for after, earlier in zip(totals(), before, strict=True))])
        logged = served.json("requests", "--key", "counted")["requests"]
        assert [[each["route"], *(each[f"{name}_tokens"] for name in counters)] for each in logged] == wanted
        assert logged[1]["cached_tokens"] > 0
        assert [each["first_token_s"] is not None for each in logged] == [True, False] * len(asks)

    def test_thinking(self, served):
        gpt, claude = clients(served)
        thought = forced("<think>add them</think>4")
        message = gpt.chat.completions.create(**FRANCE, extra_body=thought).choices[0].message
        assert (message.reasoning, message.reasoning_content, message.content) == ("add them", "add them", "4")
        deltas = [c.choices[0].delta for c in gpt.chat.completions.create(**FRANCE, extra_body=thought, stream=True)]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "add them"
        # This parser takes all that comes before `</think>` for thinking.
        with claude.messages.stream(**FRANCE) as stream:
            assert stream.get_final_message().content[0].type == "thinking"

    @pytest.mark.parametrize("api", ["openai", "anthropic"])
    def test_a_cancel_frees_the_engine(self, served, api):
        gpt, claude = clients(served)
        story = {"model": "m", "max_tokens": 1500, "messages": [{"role": "user", "content": "Tell a very long story."}]}
        create = gpt.chat.completions.create if api == "openai" else claude.messages.create
        before = metric(served, "generation_tokens_total")
        with create(**story, stream=True, extra_body={"temperature": 0, "ignore_eos": True}):
            eventually(lambda: metric(served, "num_requests_running") == 1)
        eventually(lambda: metric(served, "num_requests_running") == 0)
        assert metric(served, "generation_tokens_total") - before < 100

    def test_the_engines_refusal_keeps_its_status(self, served):
        import openai

        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            long = [{"role": "user", "content": "word " * 3000}]
            clients(served)[0].chat.completions.create(model="m", messages=long, stream=True)


class TestImagesAndTools:
    """Tools are here because the other server's reasoning parser takes a streamed call for thinking."""

    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tmp_path_factory):
        flags = ["--limit-mm-per-prompt", '{"image":1}']
        flags += ["--mm-processor-kwargs", '{"size":{"longest_edge":512}}']
        flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
        with engines.serving_vllm(tmp_path_factory.mktemp("vision"), engines.VISION_MODEL, *flags) as head:
            yield head

    def test_an_image(self, served):
        gpt, claude = clients(served)
        red, blue = (base64.b64encode(solid_png(colour)).decode() for colour in ("red", "blue"))

        def about(image):
            messages = [{"role": "user", "content": [image, {"type": "text", "text": "What color is this image?"}]}]
            return {"model": "m", "max_tokens": 16, "messages": messages, "extra_body": {"temperature": 0}}

        by_url = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{red}"}}
        assert "red" in gpt.chat.completions.create(**about(by_url)).choices[0].message.content.lower()
        by_source = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": blue}}
        assert "blue" in claude.messages.create(**about(by_source)).content[0].text.lower()

    def test_an_openai_tool_call(self, served):
        tools = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
        ask = {**FRANCE, "max_tokens": 80, "tools": tools, "extra_body": forced(CALL)}
        with clients(served)[0].chat.completions.create(**ask, stream=True) as stream:
            calls = [call.function for chunk in stream for call in chunk.choices[0].delta.tool_calls or []]
        assert calls[0].name == "get_weather"
        assert json.loads("".join(call.arguments or "" for call in calls)) == {"city": "Paris"}

    def test_an_anthropic_tool_call(self, served):
        tools = [{"name": "get_weather", "input_schema": CITY, "strict": True}]
        choice = {"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True}
        ask = {**FRANCE, "max_tokens": 100, "extra_body": {"temperature": 0}}
        with clients(served)[1].messages.stream(**ask, tools=tools, tool_choice=choice) as stream:
            calls = [block for block in stream.get_final_message().content if block.type == "tool_use"]
        assert (calls[0].name, calls[0].input) == ("get_weather", {"city": "Paris"})
