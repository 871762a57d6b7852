import subprocess
import sys

import numpy as np
import pytest

import sketchjax as sj
from examples import many_processes


@pytest.mark.slow
def test_two_processes_give_the_answer_of_one(key):
    output = subprocess.check_output([sys.executable, many_processes.__file__], text=True)
    printed = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line}
    A, b = map(np.concatenate, zip(*map(many_processes.load_rows, range(2)), strict=True))
    fit = sj.regress(key, A, b, intercept=True)
    np.testing.assert_allclose(np.float64(printed["coef"]), fit.coef, atol=1e-9)
    np.testing.assert_allclose(np.float64(printed["stderr"]), sj.summarize(fit, A, b).stderr, 1e-7)
    singular = np.linalg.svd(A, compute_uv=False)[:2]
    np.testing.assert_allclose(np.float64(printed["singular"]), singular, rtol=1e-3)
