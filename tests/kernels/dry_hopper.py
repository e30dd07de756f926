"""A rank on a Hopper GPU that is not there. Its tensors are on the meta device, and its kernels are only listed.

All that a real step runs on the host runs here too, so a wrong shape or a read of a device value fails. It patches
torch and Triton for good, so it belongs in a process of its own, which imports it before `dsa_runtime`.
"""

from contextlib import nullcontext

import torch
from triton.runtime import driver
from triton.runtime.jit import JITFunction

# Without their fakes, our ops run their launchers on the meta device too.
_register_fake = torch.library.register_fake
torch.library.register_fake = lambda op, *rest, **options: (
    None if str(op).startswith("dsa_runtime::") else _register_fake(op, *rest, **options)
)

from dsa_runtime.config.compose import compose, parse  # noqa: E402
from dsa_runtime.engine.preflight import configure_rank  # noqa: E402
from dsa_runtime.graphs import region  # noqa: E402
from dsa_runtime.kernels import kda, launch  # noqa: E402
from dsa_runtime.kernels.hopper.nvrtc import Kernel  # noqa: E402
from dsa_runtime.parallel.groups import Groups  # noqa: E402
from dsa_runtime.runner import mixed_launcher, model_runner, prompt_scores  # noqa: E402
from dsa_runtime.runner.memory_plan import plan_memory  # noqa: E402
from dsa_runtime.speculation.dspark import drafter  # noqa: E402
from dsa_runtime.weights.loader import Weights  # noqa: E402
from tests.kernels.compile_for_hopper import Hopper  # noqa: E402


def list_instead_of_compiling():
    """Returns the set of all variants of kernels that are launched from now on."""
    variants = set()
    driver.set_active(Hopper())
    launch.has_dependent_launch = lambda device: True
    JITFunction._do_compile = lambda kernel, key, *_: variants.add((kernel.__name__, key))
    Kernel.__call__ = lambda kernel, *_, **__: variants.add((kernel.name, str(kernel.constants)))

    # Launchers take the branches of a GPU. What needs a real one is replaced by its result's shape.
    region._fill = lambda buffer, values: None
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)
    torch.version.cuda = "13.0"
    torch._scaled_mm = lambda x, weight, *_, out_dtype: x.new_empty(len(x), weight.shape[1], dtype=out_dtype)
    kda.chunked_readings = lambda vectors, *_: vectors[0]
    model_runner.ModelRunner._launching = lambda runner: nullcontext()
    Weights.load = lambda *_: None
    for module in (model_runner, mixed_launcher, prompt_scores, drafter):
        module.download = lambda tensor: tensor
    return variants


def dry_runner(overrides):
    settings = parse(compose(["gpu=h200", "graphs.max_streams=1", "model.weights=random", *overrides]), planning=True)
    config = configure_rank(settings, rank=0)
    return model_runner.ModelRunner(config, plan_memory(config).capacity, Groups.skipped(config.layout))
