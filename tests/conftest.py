"""Options and settings that hold for every test directory."""

import itertools
import os

import torch


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help="run the conformance suite on this backend; repeatable "
        "(default: every backend that this machine can run)",
    )
    parser.addoption(
        "--device",
        action="append",
        default=[],
        choices=["cpu", "cuda"],
        help="for tests/linear and tests/distributed; repeatable (default: every device)",
    )
    parser.addoption(
        "--sample-compiles",
        action="store_true",
        help="compile only every fifth kernel of each covering set",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("sample_compiles"):
        return
    compiles = [item for item in items if item.originalname == "test_machine_code"]
    left_out = [
        item
        for _, covering_set in itertools.groupby(compiles, lambda item: item.path)
        for number, item in enumerate(covering_set)
        if number % 5  # odd, so that forwards and backwards alternate
    ]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_configure(config):
    config.addinivalue_line("markers", "memcheck: a small case to run under compute-sanitizer")
    config.addinivalue_line("markers", "needs(trait): generated only for backends with the trait")
    config.addinivalue_line("markers", "cuda_only: in tests/linear, generated only for a GPU")
    # Inductor's pool of compilers takes longer to start than our few graphs take to compile.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    if hasattr(config, "workerinput"):  # xdist already runs a process per core
        torch.set_num_threads(1)
