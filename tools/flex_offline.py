"""Compiles attention's flex route for named GPUs on a machine without one, and checks its shared memory.

    python tools/flex_offline.py                                  # heads of 64, a window and a sink
    python tools/flex_offline.py --gpus 89 --dtypes float32 --widths 128 --all-options

The call is traced on the CPU, its graphs are relabelled as CUDA graphs, inductor writes their kernels against
stand-ins for the device queries, and Triton compiles them. Nothing is run. It leans on private parts of
torch 2.16 and Triton 3.9.
"""

import argparse
import contextlib
import itertools
import os
import runpy
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, debug, decomposition, graph, scheduler, virtualized
from torch._inductor.runtime import triton_heuristics
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import flex_attention
from torch.utils import _pytree, _triton
from triton.backends.compiler import GPUTarget

from blocksparse import BlockPattern2d, FallbackWarning, attention
from blocksparse._attention import flex

# The most shared memory that a block may ask for, in KiB, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
LENGTH = 2048


def trace(capability, dtype, width, block, all_options):
    """The forward and the backward graph of one call."""
    graphs = []

    def collect(module, _):
        graphs.append(module)
        (results,) = module.graph.output_node().args
        return lambda *_: _pytree.tree_map_only(
            torch.fx.Node, lambda node: like(node.meta["val"], "cpu"), results
        )

    backend = aot_autograd(fw_compiler=collect, decompositions=decomposition.select_decomp_table())
    q, k, v = (torch.zeros(1, 8, LENGTH, width, dtype=dtype, requires_grad=True) for _ in range(3))
    pattern = BlockPattern2d.window(block, before=7) | BlockPattern2d.columns(block, [0])
    ids = torch.arange(LENGTH)[None] // 500
    options = {"document_ids": ids, "key_mask": ids < 4, "window": 300, "alibi": torch.ones(8), "softcap": 30}
    torch._dynamo.reset()
    with (
        mock.patch.multiple(
            flex, DEVICES=("cpu",), _compile=lambda f: torch.compile(f, backend=backend, fullgraph=True)
        ),
        mock.patch.object(flex, "_has_little_shared_memory", lambda _: SHARED_KIB[capability] < 128),
        mock.patch.object(flex_attention, "_validate_device", lambda *_: None),
    ):
        attention(q, k, v, pattern, causal=True, **(options if all_options else {}))
    return dict(zip(("forward", "backward"), graphs, strict=True))


def like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


@contextlib.contextmanager
def pretending(capability):
    """Answers what inductor asks about the device."""
    shared, (major, minor) = 1024 * SHARED_KIB[capability], divmod(capability, 10)
    properties = SimpleNamespace(
        name="offline",
        gcnArchName="offline",
        major=major,
        minor=minor,
        warp_size=32,
        multi_processor_count=100,
        total_memory=16 << 30,
        L2_cache_size=4 << 20,
        regs_per_multiprocessor=64 << 10,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared + 1024,
    )
    answers = {
        torch.cuda: {
            "current_device": 0,
            "get_device_capability": (major, minor),
            "get_device_properties": properties,
        },
        CudaInterface: {
            "get_compute_capability": capability,
            "get_device_properties": properties,
            "is_triton_capable": True,
            "raise_if_triton_unavailable": None,
        },
        CudaInterface.Worker: {"get_device_properties": properties},
        scheduler: {"has_triton": True},
        _triton: {"has_triton": True},
    }
    triton.runtime.driver.set_active(
        mock.MagicMock(get_current_target=lambda: GPUTarget("cuda", capability, 32))
    )
    with contextlib.ExitStack() as patches:
        for owner, values in answers.items():
            for name, value in values.items():
                patches.enter_context(mock.patch.object(owner, name, return_value=value, create=True))
        yield


def inductor_source(module, capability):
    mode, device = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), torch.device("cuda", 0)
    for part in module.modules():
        for node in part.graph.nodes:
            with mode:
                node.meta["val"] = _pytree.tree_map_only(
                    torch.Tensor, lambda x: like(x, device), node.meta.get("val")
                )
            if "device" in node.kwargs:
                node.update_kwarg("device", device)
        part.recompile()
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    state = virtualized.V
    with (
        pretending(capability),
        state.set_fake_mode(mode),
        state.set_debug_handler(debug.DebugContext()),
        torch.no_grad(),
    ):
        lowering = graph.GraphLowering(module, example_inputs=inputs, shape_env=mode.shape_env)
        with state.set_graph_handler(lowering), state.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            return lowering.codegen()[0].value


def compile_attention_kernel(source, capability, folder):
    """Takes the one templated kernel out of inductor's module, and compiles it as its decorator would."""
    marker = "\nimport triton\n"
    definitions = source.partition("async_compile.wait(")[0].split(marker)
    (definition,) = (each for each in definitions if "triton_heuristics.template" in each)
    path = Path(tempfile.mkdtemp(dir=folder), "kernel.py")  # Triton reads a kernel's source from its file.
    path.write_text("import torch" + marker + definition.partition("''', device_str")[0])
    with mock.patch.object(triton_heuristics, "template") as decorator:
        runpy.run_path(str(path))
    settings, (kernel,) = decorator.call_args.kwargs, decorator.return_value.call_args.args
    meta = settings["triton_meta"]
    return triton.compile(
        triton.compiler.ASTSource(kernel, meta["signature"], meta["constants"], meta["configs"][0]),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": settings["num_warps"], "num_stages": settings["num_stages"]},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpus", nargs="+", type=int, choices=SHARED_KIB, default=[80, 89, 90])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--widths", nargs="+", type=int, default=[64])
    parser.add_argument("--blocks", nargs="+", type=int, default=[64])
    parser.add_argument(
        "--all-options", action="store_true", help="add documents, a key mask, a window, ALiBi and softcap"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", FallbackWarning)
    config.compile_threads = 1
    all_fit = True
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = (
            folder  # No kernel of a pretended GPU may reach the real cache.
        )
        for capability, dtype, width, block in itertools.product(
            options.gpus, options.dtypes, options.widths, options.blocks
        ):
            for name, module in trace(
                capability, getattr(torch, dtype), width, block, options.all_options
            ).items():
                kernel = compile_attention_kernel(inductor_source(module, capability), capability, folder)
                needed, most = kernel.metadata.shared, 1024 * SHARED_KIB[capability]
                all_fit &= needed <= most
                case = f"sm_{capability} {dtype} width {width} block {block} {name}"
                print(
                    f"{case:<46}{needed:>8,} of {most:,} bytes{'' if needed <= most else '  TOO MUCH'}",
                    flush=True,
                )
    return 0 if all_fit else 1


if __name__ == "__main__":
    raise SystemExit(main())
