"""Counts what an H100 would run, on any machine: `python -m benchmarks.gpu_plan [-v] [CASE ...]`.

JAX can compile for a GPU that it has only a description of. This reads the optimised program, and
counts its kernel launches, its waits for the host and its memory traffic, in reads of A. These are
counts, not timings. It needs `pip install "jax[cuda13]==0.11.2"`.

A loop of unknown length counts as one trip, a branch as its cheaper side, and a library call as one
launch.
"""

import argparse
import math
import re
from dataclasses import dataclass, field
from unittest import mock

import jax
from jax.experimental import topologies

import sketchjax as sj
from benchmarks import peers
from benchmarks.suites import squares

H100 = """platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 7 } runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84929347584 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}"""
FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "opt-barrier",
}
BRANCHES = re.compile(r"branch_computations=\{.*?\}|(?:true|false)_computation=\S+")
LINE = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*?)\)(?:, (.*))?$")


@dataclass
class Op:
    size: int
    kind: str
    operands: list[str]
    attributes: str

    def named(self, attribute: str) -> str:
        return re.search(attribute + r"=%([^\s,]+)", self.attributes)[1]


@dataclass
class Part:
    """A program, a loop's body or a branch. The counts are for one trip, inner parts included."""

    label: str
    trips: int | None = 1
    launches: int = 0
    waits: int = 0
    traffic: int = 0
    parts: list["Part"] = field(default_factory=list)
    kernels: list[tuple[int, str]] = field(default_factory=list)

    def step(self) -> "Part":
        """The loop of unknown length that moves the most memory: a solver's main loop."""
        inner = [part if part.trips is None else part.step() for part in self.parts]
        return max(inner, key=lambda part: part.traffic, default=Part("no loop"))

    def lines(self, unit: int, depth: int = 0) -> list[str]:
        counts = f"{self.launches} launches, {self.waits} waits, {self.traffic / unit:.2f} reads"
        largest = sorted(self.kernels)[::-1][:3]
        heavy = [f"{size / unit:.2f} {name}" for size, name in largest if size > unit / 20]
        own = [
            "  " * depth + f"{self.label}: {counts}" + (f"  [{'; '.join(heavy)}]" if heavy else "")
        ]
        return own + [line for part in self.parts for line in part.lines(unit, depth + 1)]


def plan(function, *shapes: tuple[int, ...]) -> tuple[Part, int]:
    """The program for float32 arguments of these shapes, and its bytes of scratch memory."""
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    there = jax.sharding.SingleDeviceSharding(topology.devices[0])
    arguments = [jax.ShapeDtypeStruct(shape, "float32", sharding=there) for shape in shapes]
    with mock.patch("jax.default_backend", lambda: "gpu"):
        compiled = jax.jit(function).lower(*arguments).compile()
    text = compiled.as_text()
    whole = _count(_parse(text), re.search(r"^ENTRY %(\S+)", text, re.M)[1], "program")
    return whole, compiled.memory_analysis().temp_size_in_bytes


def _parse(text: str) -> dict[str, dict[str, Op]]:
    computations: dict[str, dict[str, Op]] = {}
    for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
        if head := re.match(r"(?:ENTRY )?%(\S+) \(.*\{$", line):
            ops = computations[head[1]] = {}
        elif found := LINE.match(line):
            arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", found[2])
            size = sum(
                int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(","))))
                for bits, dims in arrays
            )
            operands = (
                [found[4]] if found[3] == "parameter" else re.findall(r"%([^\s,]+)", found[4])
            )
            ops[found[1]] = Op(size, found[3], operands, found[5] or "")
    return computations


def _touched(ops: dict[str, Op], name: str) -> int:
    """How much of a fused value is read. Slices read their part, and updates in place none."""

    def by(user: str, op: Op) -> int:
        if op.kind in ("dynamic-update-slice", "scatter") and op.operands[0] == name:
            return 0
        if op.kind in ("dynamic-slice", "slice", "gather") and op.operands[0] == name:
            return op.size
        return _touched(ops, user) if op.kind == "bitcast" else ops[name].size

    users = [by(user, op) for user, op in ops.items() if name in op.operands]
    return min(sum(users), ops[name].size) if users else ops[name].size


def _written(ops: dict[str, Op], op: Op) -> int:
    if op.kind in ("tuple", "bitcast"):
        return sum(_written(ops, ops[name]) for name in op.operands)
    return ops[op.operands[1]].size if op.kind == "dynamic-update-slice" else op.size


def _count(computations: dict[str, dict[str, Op]], name: str, label: str) -> Part:
    part, ops = Part(label), computations[name]

    def include(inner: Part, times: int = 1) -> None:
        part.launches += times * inner.launches
        part.waits += times * inner.waits
        part.traffic += times * inner.traffic

    for op in ops.values():
        source = "/".join(
            (re.findall(r'op_name="(.*?)"', op.attributes) or [op.kind])[0].split("/")[-2:]
        )
        if op.kind == "while":
            fixed = re.search(r'"known_trip_count":\{"n":"(\d+)"', op.attributes)
            loop = _count(
                computations, op.named("body"), f"loop x{fixed[1]}" if fixed else "loop, each trip"
            )
            loop.trips = int(fixed[1]) if fixed else None
            if not fixed:
                loop.launches += _count(computations, op.named("condition"), "").launches
                loop.waits += 1
            part.parts.append(loop)
            include(loop, loop.trips or 1)
        elif op.kind == "conditional":
            names = re.findall(r"%([^\s,}]+)", " ".join(BRANCHES.findall(op.attributes)))
            sides = sorted(
                (_count(computations, n, "branch, if taken") for n in names),
                key=lambda s: s.launches,
            )
            part.parts += sides[1:]
            part.waits += 1
            include(sides[0])
        elif op.kind == "call":
            inner = _count(computations, op.named("to_apply"), "call")
            part.parts += inner.parts
            include(inner)
        elif op.kind not in FREE and not op.kind.endswith("-done"):
            moved = op.size + sum(ops[operand].size for operand in op.operands)
            if op.kind == "fusion":
                fused = computations[op.named("calls")]
                moved = sum(
                    _touched(fused, n) for n, inner in fused.items() if inner.kind == "parameter"
                )
                moved += _written(fused, list(fused.values())[-1])
            part.launches += 1
            part.traffic += moved
            part.kernels.append((moved, source))
    return part


def _fit(**options):
    return lambda A, b: sj.regress(jax.random.key(0), A, b, **options).coef


TALL, BATCH, HEAD = (2**24, 64), (100_000, 256, 8), (16, 100, 64)
#: Each program, the shapes of its arguments, and whether its main loop is counted or all of it.
CASES = {
    "irls": (
        lambda A, b, steps: peers.jax_irls(A, b, steps.astype(int)),
        (TALL, TALL[:1], ()),
        True,
    ),
    "tall": (_fit(scale=1.0), (TALL, TALL[:1]), True),
    "tall-estimated": (_fit(), (TALL, TALL[:1]), True),
    "batch": (_fit(scale=1.0), (BATCH, BATCH[:2]), True),
    "head": (lambda X, Y: squares.fitted_head(X, Y, 1.0), (HEAD, (*HEAD[:2], 10)), False),
    "head-gradient": (
        squares.training_step(squares.fitted_head),
        (HEAD, HEAD, (), (*HEAD[:2], 10)),
        False,
    ),
    "svd": (lambda A: sj.svd(jax.random.key(0), A, 20).s, ((10**6, 1000),), True),
    "svd-prime": (lambda A: sj.svd(jax.random.key(0), A, 20).s, ((1_000_003, 1000),), True),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_plan")
    parser.add_argument("cases", nargs="*", help=f"some of {list(CASES)}")
    parser.add_argument("-v", action="store_true", help="print every loop and branch")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}\n\n| case | part | launches | waits | reads | scratch |")
    print("|---" * 6 + "|")
    for name in options.cases or CASES:
        function, shapes, by_step = CASES[name]
        (whole, scratch), read = plan(function, *shapes), 4 * math.prod(shapes[0])
        part = whole.step() if by_step else whole
        counts = [part.launches, part.waits, f"{part.traffic / read:.1f}", f"{scratch / read:.1f}"]
        print("|", " | ".join(map(str, [name, "a step" if by_step else "all", *counts])), "|")
        if options.v:
            print(*whole.lines(read), sep="\n")


if __name__ == "__main__":
    main()
