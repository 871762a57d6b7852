"""One robust regression across processes, each of which holds only its own rows.

python examples/many_processes.py            # starts two CPU processes on this machine
python examples/many_processes.py HOST:PORT COUNT RANK     # one process of a real job
"""

import os
import socket
import subprocess
import sys

import jax
import numpy as np

import sketchjax as sj

ROWS, COLUMNS = 50_000, 5


def load_rows(rank):
    """This process's share of the data. Every process must hold the same number of rows."""
    rng = np.random.default_rng(rank)
    A = rng.standard_normal((ROWS, COLUMNS)) + rank
    return A, A @ np.arange(COLUMNS) + rng.standard_cauchy(ROWS)


def work(coordinator, count, rank):
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(coordinator, count, rank, coordinator_bind_address=coordinator)
    by_rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
    A, b = (jax.make_array_from_process_local_data(by_rows, part) for part in load_rows(rank))

    fit = sj.regress(jax.random.key(0), A, b, intercept=True)
    summary = sj.summarize(fit, A, b)
    singular_values = sj.svd(jax.random.key(0), A, 2).s
    if rank == 0:
        print("coef", *np.asarray(fit.coef))
        print("stderr", *np.asarray(summary.stderr))
        print("singular", *np.asarray(singular_values))


def launch(count=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, coordinator, str(count)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    workers = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(count)]
    try:
        sys.exit(max(abs(worker.wait(timeout=240)) for worker in workers))
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        launch()
    else:
        work(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
