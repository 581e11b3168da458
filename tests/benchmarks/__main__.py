"""`python -m tests.benchmarks [NAME...]` runs the named benchmarks, or all of them."""

import argparse
import platform

import torch

from tests.benchmarks import checks, culprits, devices, kernels, op_db, thresholds, tools, training

BENCHMARKS = {
    name: function
    for module in (checks, culprits, tools, op_db, training, kernels, devices, thresholds)
    for name, function in vars(module).items()
    if getattr(function, "__module__", None) == module.__name__ and not name.startswith("_")
}

parser = argparse.ArgumentParser(prog="python -m tests.benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
names = parser.parse_args().names or BENCHMARKS
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"unknown: {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}")
torch.set_num_threads(1)
print(f"torch {torch.__version__}, Python {platform.python_version()}, one thread")
for name in names:
    print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
    BENCHMARKS[name]()
