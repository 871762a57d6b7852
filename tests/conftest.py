import gc
import os

import jax
import pytest
from hypothesis import settings

# Several test processes share one accelerator.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_enable_x64", True)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def x64_off():
    with jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most tests are small, so compiling them well takes longer than running them badly."""
    optimised = request.node.get_closest_marker("optimised") is not None
    jax.config.update("jax_disable_most_optimizations", not optimised)


@pytest.fixture(autouse=True)
def strict_promotion(request):
    """As some users set it. Mark a test `lenient` if its own code mixes dtypes or ranks."""
    if request.node.get_closest_marker("lenient"):
        yield
        return
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """The library releases its own programs, but not those of the tests' own `jit`."""
    yield
    jax.clear_caches()
    gc.collect()
