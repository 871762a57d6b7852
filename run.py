"""Sets up `.venv` with what a task needs, then runs the task. Only Python and pip are required.

python run.py quickstart           fit a real data set
python run.py test [PYTEST ARGS]   run the tests; `-m slow` runs the long ones instead
python run.py bench [SUITE ...]    run the benchmarks
python run.py lint                 run ruff and mypy

With --here first, the task runs in the current environment, such as one with JAX for a GPU.
"""

import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
#: The extra that each task installs, and the arguments of Python for each of its steps.
TASKS = {
    "quickstart": ("data", ["examples/quickstart.py"]),
    "test": ("test", ["-m pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'not slow'"]),
    "bench": ("bench", ["-m benchmarks"]),
    "lint": ("lint", ["-m ruff check .", "-m ruff format --check .", "-m mypy"]),
}


def call(*command):
    if code := subprocess.call(command, cwd=ROOT):
        sys.exit(code)


def prepared_python(extra):
    folder = ROOT / ".venv"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    print(f"Installing into {folder} ...", file=sys.stderr, flush=True)
    call(python, "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
    return python


def main(arguments):
    here = arguments[:1] == ["--here"]
    task, *rest = arguments[here:] or [None]
    if task not in TASKS:
        sys.exit(__doc__)
    extra, steps = TASKS[task]
    python = sys.executable if here else prepared_python(extra)
    for step in steps:
        call(python, *shlex.split(step), *rest)


if __name__ == "__main__":
    main(sys.argv[1:])
