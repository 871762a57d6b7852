import gc
import os
import tempfile

import jax
import pytest
from hypothesis import settings

# Several test processes share one accelerator.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# JAX 0.10 compiles these tests three times as fast with its older code generator. Later versions
# have only the new one, and ignore this.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
)
jax.config.update("jax_enable_x64", True)

# Recording every operation's Python stack takes a tenth of the time to compile.
jax.config.update("jax_traceback_in_locations_limit", 1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Modules and workers share what they compile, in a cache that lasts for one run."""
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["SKETCHJAX_TEST_CACHE"] = cache.name
    jax.config.update("jax_compilation_cache_dir", os.environ["SKETCHJAX_TEST_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def pytest_collection_finish():
    """Python's collector would otherwise scan the imported libraries again and again."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def spare_threads_for_scripts():
    """A CPU device blocks a thread for each exchange, so scripts with several need spare ones."""
    jax.devices()  # This process keeps the threads that a user's would have.
    os.environ["PJRT_NPROC"] = "16"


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
