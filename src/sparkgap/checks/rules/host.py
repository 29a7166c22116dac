"""Rules about the machines."""

import re
import shlex
from collections.abc import Iterator, Sequence

from sparkgap.checks.rules import preflight
from sparkgap.checks.rules.host_state import Host, lacks_model_files, read_host
from sparkgap.checks.rules.registry import RuleSet
from sparkgap.cluster.node import Node
from sparkgap.core.finding import Finding
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.core.value import gib
from sparkgap.engines import ENGINES
from sparkgap.engines.base import flag_values
from sparkgap.node.host import HostState
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey

NETWORK_FILESYSTEMS = re.compile(r"nfs4?|cifs|smb3|ceph|lustre|9p|beegfs|fuse\.(sshfs|glusterfs|rclone|s3fs|ceph.*)")
ENGINE_NAMES = re.compile(r"vllm|sglang|tensorfold", re.IGNORECASE)
# A pattern for `KERNEL BOOT-OPTIONS / DRIVER`, and what Spark owners report of it.
REPORTED_BAD = [
    ("bad-kernel", r"6\.17\.0-1008\b.*", "kernel panics", "update to 6.17.0-1029 or a later 6.17."),
    ("bad-kernel", r"6\.17\.0-1032\b.*kho=off.*", "sends capped at 13 Gb/s", "remove kho=off from the boot options."),
    ("bad-kernel", r"6\.11\.0-1016\b.*/ 580\.95\.05", "GPU time-outs (Xid 119)", "update to a 6.17 kernel."),
    ("bad-driver", r".*/ 590\..*", "a memory leak and CUDA graph deadlocks", "go back to a 580 driver."),
]
# Healthy Sparks are up to 7% apart under load; a cap of 2,200 MHz is 9% under the idle clock.
CLOCK_SPREAD, STUCK_MHZ = 1.08, 1500
MUCH_MEMORY = 16 * 2**30

host_rule = RuleSet[[Host]]()
cluster_rule = RuleSet[[Sequence[Host]]]()  # These compare the hosts with each other.


async def findings(survey: Survey, plan: Plan, nodes: Sequence[Node]) -> list[Finding]:
    """With no nodes, only what the survey already holds is checked."""
    hosts = await gather_or_cancel(read_host(survey, plan, node) for node in nodes)
    hosts = hosts or [Host(survey, rank, HostState()) for rank in plan.ranks]
    return [*preflight.findings(survey), *check_hosts(hosts)]


def check_hosts(hosts: Sequence[Host]) -> list[Finding]:
    engine = hosts[0].survey.recipe.engine
    return [*(finding for host in hosts for finding in host_rule.run(engine, host)), *cluster_rule.run(engine, hosts)]


@host_rule("nvidia-runtime")
def _gpu_toolkit(host: Host) -> Iterator[Finding]:
    if host.node.facts.runtime and host.node.facts.gpus and not host.state.gpu_toolkit:
        podman = host.node.facts.runtime == "podman"
        then = "sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml" if podman else "restart Docker."
        cause = f"{host.node.facts.runtime} seems to have no way to give a container the GPU."
        yield host.finding("nvidia-runtime", "warning", cause, fix=f"install nvidia-container-toolkit, then {then}")


@host_rule("memory-fraction", "page-cache")
def _memory_fraction(host: Host) -> Iterator[Finding]:
    facts, given = host.node.facts, flag_values(host.rank.argv, "--gpu-memory-utilization")
    if not (host.is_spark and given and re.fullmatch(r"0?\.[0-9]+", given[-1])) or facts.has_ranks:
        return
    wanted, free = float(given[-1]) * facts.total_bytes, host.state.meminfo.get("MemFree")
    if facts.available_bytes < wanted:
        yield host.finding(
            "memory-fraction",
            "warning",  # vLLM 0.35 can start all the same, with a KV cache that grows.
            f"--gpu-memory-utilization {given[-1]} asks for {gib(wanted)}; {gib(facts.available_bytes)} is available.",
            evidence=f"Held by: {', '.join(facts.largest_processes)}." if facts.largest_processes else "",
            fix="stop what holds the memory; only then lower the fraction.",
        )
    elif free is not None and free < wanted:
        yield host.finding(
            "page-cache",
            "info",
            f"{gib(facts.available_bytes)} is available but only {gib(free)} free, and older engines go by the latter.",
            fix="if the engine refuses to start, run `sync; sudo sysctl vm.drop_caches=3` there.",
        )


@host_rule("gpu-in-use", "memory-kept-by-driver")
def _gpu_memory_held(host: Host) -> Iterator[Finding]:
    facts, memory = host.node.facts, host.state.meminfo
    if facts.has_ranks or facts.beside or not (host.is_spark and memory):
        return
    if users := [user for user in host.state.gpu_users if user.mib is None or user.mib >= 1024]:
        sizes = [f", {gib(user.mib * 2**20)}" if user.mib else "" for user in users]
        named = ", ".join(f"{user.name} (pid {user.pid}{size})" for user, size in zip(users, sizes, strict=True))
        fix = "stop them, or their containers; an engine's workers can outlive it."
        yield host.finding("gpu-in-use", "warning", "other programs use the GPU.", evidence=f"{named}.", fix=fix)
        return
    # What the GPU holds lowers MemAvailable, and shows under no other heading.
    explained = sum(memory.get(name, 0) for name in ("AnonPages", "Shmem", "SUnreclaim", "Hugetlb"))
    if (lost := facts.total_bytes - facts.available_bytes - explained) > MUCH_MEMORY:
        cause = f"{gib(lost)} is in use by no program; the GPU driver has probably kept it."
        yield host.finding("memory-kept-by-driver", "warning", cause, fix="wait a minute; if it stays, reboot.")


@host_rule("stale-rank")
def _stale_ranks(host: Host) -> Iterator[Finding]:
    owners = {host.survey.owner, *(each.owner for each in host.survey.neighbours)}
    ours = tuple(f"sparkgap-{owner}-" for owner in owners)
    names = [
        name
        for name, image in host.state.containers.items()
        if not name.startswith(ours) and (name.startswith("sparkgap-") or ENGINE_NAMES.search(f"{name} {image}"))
    ]
    if names:
        cause = f"an engine that is not this deployment's runs in {', '.join(names)}."
        fix = f"if it is left over, run `{shlex.join([host.node.facts.runtime, 'stop', *names])}` there."
        yield host.finding("stale-rank", "warning", cause, fix=fix)
    elif set(host.state.other_owners) - owners:
        fix = "run `sparkgap down` on the head that started it."
        yield host.finding("stale-rank", "warning", "a rank of another sparkgap deployment still runs.", fix=fix)


@host_rule("earlyoom")
def _earlyoom(host: Host) -> Iterator[Finding]:
    if host.state.earlyoom and host.is_spark:
        cause = "earlyoom runs, and kills a healthy engine that leaves only a few GiB."
        fix = "sudo systemctl disable --now earlyoom; sparkgap's own guard protects the machine."
        yield host.finding("earlyoom", "warning", cause, fix=fix)


@host_rule("rdma-kernel-regression")
def _rdma_kernel(host: Host) -> Iterator[Finding]:
    state = host.state
    if not (host.in_cluster and host.is_spark) or "kho=off" in state.boot_options:
        return
    shows = state.meminfo.get("CmaFree", 0) > state.meminfo.get("CmaTotal", 0)
    if shows or re.match(r"7\.0\.0-(1019|31)\b", state.kernel):
        over_rdma = any(end.rdma for end in host.node.facts.interfaces) and host.rank.env.get("NCCL_IB_DISABLE") != "1"
        yield host.finding(
            "rdma-kernel-regression",
            "error" if shows and over_rdma else "warning",
            f"under kernel {state.kernel}, RDMA cannot register memory and NCCL fails to start.",
            evidence="/proc/meminfo has CmaFree above CmaTotal, the sign of this fault." if shows else "",
            fix="boot a 6.17 kernel, or add kho=off to this one's boot options.",
        )


@host_rule("bad-kernel", "bad-driver")
def _reported_versions(host: Host) -> Iterator[Finding]:
    state = host.state
    for id, pattern, trouble, fix in REPORTED_BAD if host.is_spark else []:
        if re.fullmatch(pattern, " ".join([state.kernel, *state.boot_options, "/", state.driver])):
            cause = f"owners report {trouble} with this {id.removeprefix('bad-')}."
            yield host.finding(id, "warning", cause, evidence=f"Kernel {state.kernel}, driver {state.driver}.", fix=fix)


@host_rule("gpu-clock-stuck")
def _stuck_clock(host: Host) -> Iterator[Finding]:
    for gpu in host.state.gpus if host.is_spark else []:
        if (gpu.busy_percent or 0) >= 50 and gpu.clock_mhz and gpu.clock_mhz < STUCK_MHZ:
            cause = f"the GPU is busy at only {gpu.clock_mhz} MHz, and every rank waits for it."
            yield host.finding("gpu-clock-stuck", "warning", cause, fix="shut it down and unplug it for a minute.")


@cluster_rule("gpu-clocks-differ")
def _unequal_clocks(hosts: Sequence[Host]) -> Iterator[Finding]:
    gpus = {host.name: host.state.gpus[0] for host in hosts if host.is_spark and host.state.gpus}
    # No field is known to show a cap from `nvidia-smi -lgc`, so the clocks of GPUs that are awake are compared too.
    awake = {name: gpu.clock_mhz for name, gpu in gpus.items() if gpu.clock_mhz and gpu.clock_mhz >= STUCK_MHZ}
    ceilings = {name: gpu.ceiling_mhz for name, gpu in gpus.items() if gpu.ceiling_mhz}
    for clocks, spread in ((ceilings, 1.0), (awake, CLOCK_SPREAD)):
        if clocks and max(clocks.values()) > min(clocks.values()) * spread:
            yield Finding(
                id="gpu-clocks-differ",
                severity="warning",
                message="The GPUs' clocks differ, and the slowest sets the pace.",
                evidence=", ".join(f"{name}: {mhz} MHz" for name, mhz in clocks.items()) + ".",
                fix="give every node the same cap with `sudo nvidia-smi -lgc 0,2200`, or none with `-rgc`.",
            )
            return


@host_rule("data-on-network", "cache-on-network")
def _network_filesystems(host: Host) -> Iterator[Finding]:
    for folder, kind in host.state.filesystems.items():
        if not NETWORK_FILESYSTEMS.fullmatch(kind):
            continue
        if folder in host.rank.local_folders:
            cause = f"{folder} is on {kind}, but the engine reads it at random while it serves."
            fix = "put it on that node's own disk; HF_HOME and XDG_CACHE_HOME there decide where it is."
            yield host.finding("data-on-network", "error", cause, fix=fix)
        else:
            cause = f"kernels are compiled into {folder}, which is on {kind}. Ranks that share it spoil it."
            yield host.finding("cache-on-network", "warning", cause, fix="set XDG_CACHE_HOME there to a local disk.")


@host_rule("cache-not-writable")
def _unwritable_cache(host: Host) -> Iterator[Finding]:
    if folders := host.state.unwritable:
        yield host.finding(
            "cache-not-writable",
            "error" if lacks_model_files(host.node) else "info",
            f"you may not write to {', '.join(folders)}, so nothing can be fetched into it.",
            evidence="A container that ran as root often leaves such folders.",
            fix=f"if that folder is meant to be yours, run `sudo chown -R $USER: {shlex.join(folders)}` there.",
        )


@host_rule("interface-missing")
def _named_interfaces(host: Host) -> Iterator[Finding]:
    """Gloo takes whole names only; NCCL also takes prefixes and exclusions, and is left to itself."""
    named, present = host.rank.env.get("GLOO_SOCKET_IFNAME", ""), host.state.interface_names
    absent = [name for name in named.split(",") if name and name not in present]
    if absent and present and host.in_cluster:
        yield host.finding(
            "interface-missing",
            "error" if ENGINES[host.survey.recipe.engine].splits_weights else "warning",
            f"GLOO_SOCKET_IFNAME names {absent[0]}, which is not an interface there.",
            evidence=f"It has: {', '.join(present)}.",
            fix="remove interface names from the recipe's [env]; sparkgap finds them on each node.",
        )
