"""The benchmark command. Each suite is a module whose `CASES` yield `Comparison`s."""

import argparse
import importlib
import pkgutil
import sys

import jax

from benchmarks import harness, suites


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("select", nargs="*", help=f"SUITE or SUITE.CASE; suites: {names}")
    selected = parser.parse_args().select or names
    jax.config.update("jax_enable_x64", True)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n\n{harness.HEADER}")
    accurate = True
    for choice in selected:
        suite, _, wanted = choice.partition(".")
        if suite not in names:
            parser.error(f"unknown suite {suite!r}; choose from {names}")
        cases = importlib.import_module(f"benchmarks.suites.{suite}").CASES
        chosen = [case for case in cases if wanted in ("", case.__name__)]
        if wanted and not chosen:
            parser.error(f"unknown case {wanted!r}; choose from {[c.__name__ for c in cases]}")
        for case in chosen:
            for comparison in case():
                accurate &= harness.run(comparison)
    sys.exit(0 if accurate else "An answer missed its tolerance.")


main()
