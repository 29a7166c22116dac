"""`check --deep`: measures each disk, the links between the cluster's own nodes, and a collective in the engine."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from sparkgap.checks.rules.registry import RuleSet
from sparkgap.checks.rules.stack import search_paths
from sparkgap.cluster import link
from sparkgap.cluster.node import Node
from sparkgap.core.errors import SparkgapError
from sparkgap.core.finding import Finding
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.node import gauges
from sparkgap.node.facts import Facts
from sparkgap.node.gauges import Measurement
from sparkgap.node.network import Interface
from sparkgap.plan.launch import Plan, Rank
from sparkgap.plan.survey import Survey

SECONDS = 1.0
MEET_S = 90
# Between what owners report as healthy and as faulty: 90 and 940 us; 11 GB/s a rail and 3; 75 TFLOPS and a stuck clock.
SLOW_READ_US, SLOW_GBYTE_S, SLOW_TFLOPS = 500, 5, 50
DEVICE_OPTIONS = ("--network", "--gpus", "--device", "--cap-add", "--ulimit", "--shm-size", "--ipc")
LINK_VARIABLES = ("NCCL_", "GLOO_")

Outcome = Finding | str  # or what could not be measured

deep_rule = RuleSet[[Survey, Plan, Sequence[Node]]]()  # These are coroutines, and run one after another.


async def measure(survey: Survey, plan: Plan, nodes: Sequence[Node]) -> tuple[list[Finding], list[str]]:
    """Each figure is a finding, and a bad one is a warning. Also returns what could not be measured."""
    if not nodes:
        return [], ["the disks, links and collective: --deep needs the real nodes."]
    if any(surveyed.facts.has_ranks or surveyed.facts.beside for surveyed in survey.nodes):
        return [], ["the disks, links and collective: measuring could bring the running server down. Run `down` first."]
    found, unmeasured = [], []
    for rule in deep_rule.for_engine(survey.recipe.engine):
        for outcome in await rule.function(survey, plan, nodes):
            if isinstance(outcome, str):
                unmeasured.append(outcome)
            else:
                found.append(rule.checked(outcome))
    return found, unmeasured


def _figure(id: str, message: str, *, bad: bool = False, fix: str = "", evidence: str = "") -> Finding:
    return Finding(id=id, severity="warning" if bad else "info", message=message, fix=fix * bad, evidence=evidence)


@deep_rule("disk-reads")
async def _disks(survey: Survey, plan: Plan, nodes: Sequence[Node]) -> list[Outcome]:
    return await gather_or_cancel(_disk(node, plan.ranks[node.rank], survey) for node in nodes)


async def _disk(node: Node, rank: Rank, survey: Survey) -> Outcome:
    folder = next(iter(rank.local_folders), rank.model_folder or survey.nodes[node.rank].facts.cache_folder)
    found = await node.run(gauges.time_reads, folder, SECONDS)
    if found.why_not:
        return f"random reads of {folder} on the {node.name}: {found.why_not}."
    return _figure(
        "disk-reads",
        f"{node.name}: a random read of {folder} takes {found.median_us:.0f} us, "
        f"and one in a hundred over {found.slow_us:.0f}.",
        bad=bool(rank.local_folders) and found.median_us > SLOW_READ_US,
        fix="put that folder on the node's own NVMe disk; prefill waits for these reads.",
    )


@deep_rule("link-speed")
async def _link_speeds(survey: Survey, plan: Plan, nodes: Sequence[Node]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    cables = [(nodes[a], nodes[b]) for a, b in survey.fabric.links]
    for pair in cables if survey.fabric.is_switchless else pairwise(nodes):
        for ends in _links([survey.nodes[node.rank].facts for node in pair]):
            outcomes.append(await link_speed(pair, ends))
    return outcomes


def _links(pair: Sequence[Facts]) -> list[list[Interface]]:
    """Every RDMA rail between two nodes, or else the one link that they would use."""
    try:
        return link.with_rdma(pair) or [link.for_tcp(pair)]
    except SparkgapError:
        return []  # The rules about the fabric say so.


async def link_speed(pair: tuple[Node, Node], ends: Sequence[Interface]) -> Finding:
    addresses = [str(end.address.ip) for end in ends]
    way = f"{pair[0].name} and {pair[1].name}, over {ends[0].name}"
    rates = []
    for sender, receiver in ((0, 1), (1, 0)):
        source, address = addresses[sender], addresses[receiver]
        port = await pair[receiver].run(gauges.open_link, address)
        sending = pair[sender].run(gauges.send, source, address, port, SECONDS / 2)
        sent, received = await gather_or_cancel([sending, pair[receiver].run(gauges.receive, source)])
        if why_not := sent.why_not or received.why_not:
            fix = "check the cable, both ends' MTU, and that no firewall stands between those addresses."
            return _figure("link-speed", f"{way}: TCP from {source} to {address} failed: {why_not}.", bad=True, fix=fix)
        rates.append(received.gbit_s)
    return _figure("link-speed", f"{way}: TCP carries {rates[0]:.1f} Gb/s out and {rates[1]:.1f} back.")


@deep_rule("collective", "gpu-speed")
async def _collective(survey: Survey, plan: Plan, nodes: Sequence[Node]) -> list[Outcome]:
    if len(nodes) == 1 and not survey.nodes[0].facts.gpus:
        return []
    if not all(surveyed.facts.engine_present for surveyed in survey.nodes):
        return ["a collective: not every node has the engine yet; `sparkgap prepare` gives it to them."]
    answers = await all_reduce(survey, plan, nodes, plan.rendezvous_port)
    return list(collective_outcomes(survey, [node.name for node in nodes], answers))


async def all_reduce(survey: Survey, plan: Plan, nodes: Sequence[Node], port: int) -> list[Measurement]:
    ends = [end.interface for end in survey.fabric.ports_by_rank]
    group = {"world": len(nodes), "head": str(ends[0].address.ip), "port": port, "wait_s": MEET_S}
    return await gather_or_cancel(_take_part(node, plan.ranks[node.rank], ends[node.rank], group) for node in nodes)


async def _take_part(node: Node, rank: Rank, end: Interface, group: Mapping[str, object]) -> Measurement:
    env = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), end.name) | search_paths(rank)
    env |= {name: value for name, value in rank.env.items() if name.startswith(LINK_VARIABLES)}
    image = rank.local_image or ""
    options = rank.command[: rank.command.index(image)] if image in rank.command else []
    options = [word for pair in pairwise(options) if pair[0] in DEVICE_OPTIONS for word in pair]
    member = {**group, "rank": node.rank}
    return await node.run(gauges.collective, rank.runtime, image, options, rank.argv[0], env, member)


def collective_outcomes(survey: Survey, names: Sequence[str], answers: Sequence[Measurement]) -> Iterator[Outcome]:
    failed = [f"{name}: {each.why_not}" for name, each in zip(names, answers, strict=True) if each.why_not]
    if any("No module named 'torch'" in line for line in failed):
        yield "a collective: the engine's Python has no PyTorch."
    elif failed:
        fix = "set NCCL_DEBUG=INFO under [env], and give the log of a launch to `sparkgap explain`."
        yield _figure(
            "collective", "The engine's PyTorch failed a small test.", bad=True, fix=fix, evidence="\n".join(failed)
        )
    elif (first := answers[0]).gbyte_s:
        on_gpu = first.device == "cuda"
        yield _figure(
            "collective",
            f"An all-reduce over {'NCCL' if on_gpu else 'Gloo, on the CPU,'} takes {first.small_us:.0f} us when "
            f"small, and carries {first.gbyte_s:.2f} GB/s when large.",
            bad=survey.nodes[0].is_spark and first.gbyte_s < SLOW_GBYTE_S,
            fix="Sparks reach 11 GB/s a rail. Restart them with the cables in, and check that NCCL uses RDMA.",
        )
    for name, node, answer in zip(names, survey.nodes, answers, strict=True):
        if tflops := answer.tflops:
            slow = node.is_spark and tflops < SLOW_TFLOPS
            fix = "a healthy Spark gives 75 or more; shut it down and unplug it for a minute."
            yield _figure("gpu-speed", f"{name}: the GPU multiplies BF16 at {tflops:.0f} TFLOPS.", bad=slow, fix=fix)
