import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from examples import parquet_stream, robust_head

# The number of CPU devices can be set only before JAX starts.
COMPRESSED = r"""
import math, re, jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
from examples.compressed_gradients import SIZE, problem, trainer

data, m = problem(), SIZE // 10
sketched = trainer(m, 600).lower(*data).compile()
whole, losses = trainer(None, 600)(*data), sketched(*data)
assert losses[-1] < losses[0] / 20 and losses[-1] < 1.5 * whole[-1], (losses[-1], whole[-1])

exchanges = re.findall(r"= (.*) all-(?:reduce|gather|to-all)[a-z-]*\(", sketched.as_text())
shapes = re.findall(r"\[([\d,]+)\]", " ".join(exchanges))
sizes = {math.prod(map(int, shape.split(","))) for shape in shapes}
# Only the sketch crosses between devices, and once at the end the 600 losses.
assert sizes == {m, 600}, sizes
"""


@pytest.mark.lenient
@pytest.mark.slow
def test_robust_head_beats_least_squares_and_compiles_once(x64_off):
    squares, huber = (robust_head.train(loss, 150)[1] for loss in robust_head.HEADS.values())
    assert huber[-20:].mean() < squares[-20:].mean() / 5
    assert huber[-20:].mean() < huber[0] / 3


def test_compressed_gradients_converge_across_devices():
    root = Path(__file__).parents[1]
    run = subprocess.run(
        [sys.executable, "-c", COMPRESSED], cwd=root, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]


@pytest.mark.slow
def test_a_parquet_file_is_streamed(capsys):
    parquet_stream.main()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    found = [float(row[1]) for row in rows if row and row[0] in parquet_stream.FEATURES]
    np.testing.assert_allclose(found, [1e-7, 1.5, 6], rtol=0.05)
