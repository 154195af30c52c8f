"""Options and settings that hold for every test directory."""

import itertools
import os
import random

import pytest
import torch

from . import machine_code

collect_ignore = ["peers"]  # they need large packages, and run only when named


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
    parser.addoption("--only-compiles", action="store_true", help="run only the compile checks")
    parser.addoption(
        "--sample-compiles",
        action="store_true",
        help="compile only a sample of each covering set of kernels, and at least one of each",
    )
    parser.addoption(
        "--sample-stride",
        type=int,
        default=7,
        metavar="N",
        help="sample every Nth kernel; if N is odd, forwards and backwards alternate (default: 7)",
    )
    parser.addoption("--sample-seed", default="", metavar="TEXT", help="chooses the sample")
    parser.addoption(
        "--dsl-cuda",
        type=int,
        metavar="MAJOR",
        help="stop unless the DSL loads its build for this release of CUDA",
    )


def pytest_collection_modifyitems(config, items):
    compiles = [item for item in items if item.originalname == "test_machine_code"]
    left_out = set(items) - set(compiles) if config.getoption("only_compiles") else set()
    if config.getoption("sample_compiles"):
        left_out |= set(compiles) - set(_sample(config, compiles))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _sample(config, compiles):
    """It depends only on the options, so xdist's workers agree on it."""
    stride, seed = config.getoption("sample_stride"), config.getoption("sample_seed")
    for path, group in itertools.groupby(compiles, lambda item: item.path):
        covering_set = list(group)
        choice = random.Random(f"{seed} {path.parent.name} {path.name}")
        yield from covering_set[choice.randrange(min(stride, len(covering_set))) :: stride]
    if config.getoption("dsl_cuda") == 12:
        # Its ptxas is known to miscompile these, unless they avoid one instruction.
        at_risk = [x for x in compiles if _is_hopper_decode(x.callspec.params["kernel"])]
        assert at_risk, "a sample under CUDA 12 must include a KV-cache kernel of sm90"
        yield at_risk[0]


def _is_hopper_decode(kernel):
    return type(kernel.variant).__module__.startswith("fa_sm90._toolkit.decode.")


@pytest.fixture(autouse=True)
def _spills_are_free_under_cuda_12(request):
    """The limits on spills guard speed, and are tuned to CUDA 13's ptxas. CUDA 12's spills more."""
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("dsl_cuda") == 12:
            patch.setattr(machine_code.Function, "stack_bytes", 0)
        yield


def _require_dsl_build(major):
    import cutlass

    if cutlass.CUDA_VERSION.major != major:
        raise pytest.UsageError(f"the DSL is built for {cutlass.CUDA_VERSION}, not CUDA {major}")


def pytest_configure(config):
    config.addinivalue_line("markers", "memcheck: a small case to run under compute-sanitizer")
    config.addinivalue_line("markers", "slow: `check` leaves it to the session of its suite")
    config.addinivalue_line("markers", "needs(trait): generated only for backends with the trait")
    config.addinivalue_line("markers", "cuda_only: in tests/linear, generated only for a GPU")
    if major := config.getoption("dsl_cuda"):
        _require_dsl_build(major)
    # Inductor's pool of compilers takes longer to start than our few graphs take to compile.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Another process would compile a kernel without what a test has patched into it.
    os.environ["FA_COMPILE_AHEAD"] = "0"
    if hasattr(config, "workerinput"):  # xdist already runs a process per core
        torch.set_num_threads(1)
