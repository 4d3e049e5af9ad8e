"""The kernels and the pool beside side streams, threads, graphs, workers and the end of Python."""

import time
from collections import OrderedDict

import numpy as np
import pytest
import torch

from qnet.errors import DeviceError
from qnet.gpu import Kernel
from qnet.memory import MemoryPool, debug_mode, default_pool
from qnet.nn import QConv2d
from tests.helpers import exact_conv, run_python

pytestmark = pytest.mark.gpu
SOURCE = 'extern "C" __global__ void fill(int* x, int value) { x[threadIdx.x] = value; }'
FILL = Kernel(SOURCE, "fill", {"x": torch.int32, "value": np.int32})
LONG = 500_000_000  # cycles


def fill(x, value):
    FILL(x, value, blocks=1, threads=len(x))


def conv_and_input():
    return QConv2d(64, 64, 3, bias=False).cuda(), torch.randn(4, 64, 8, 8, device="cuda")


def test_after_warm_up_a_step_allocates_nothing_and_tags_name_the_layer():
    layer, x = conv_and_input()
    model = torch.nn.Sequential(OrderedDict(only=layer))
    model(x).sum().backward()
    before = default_pool().stats()
    model(x).sum().backward()
    after = default_pool().stats()
    assert after.requests > before.requests
    assert (after.allocations, after.live_bytes) == (before.allocations, before.live_bytes)
    assert default_pool().stats_by_tag()["only"].requests == 2 * (after.requests - before.requests)


def test_a_side_stream_and_its_backward_thread_give_the_same_numbers():
    layer, x = conv_and_input()
    layer, x = layer.double(), x.double().requires_grad_()
    expected = torch.autograd.grad(layer(x).sum(), (x, layer.weight))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG // 10)
        late = (x + 0).detach().requires_grad_()
        actual = torch.autograd.grad(layer(late).sum(), (late, layer.weight))
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("user", ["kernel", "torch"])
def test_a_block_waits_for_work_on_another_stream(user):
    pool = MemoryPool()
    x = pool.empty(32, torch.int32)
    fill(x.fill_(0), 0)
    address = x.data_ptr()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG)
        fill(x, 1) if user == "kernel" else pool.mark_used(x.fill_(1))
    del x
    other = pool.empty(32, torch.int32).fill_(2)
    torch.cuda.synchronize()
    assert other.unique().tolist() == [2]
    assert address in (other.data_ptr(), pool.empty(32, torch.int32).data_ptr())


def test_a_side_streams_block_waits_for_a_kernel_on_the_default_stream():
    pool, side = MemoryPool(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = pool.empty(32, torch.int32)
        fill(x.fill_(0), 0)
    torch.cuda.synchronize()
    torch.cuda._sleep(LONG)
    fill(x, 1)
    with torch.cuda.stream(side):
        address = x.data_ptr()
        del x
        other = pool.empty(32, torch.int32).fill_(2)
    torch.cuda.synchronize()
    assert other.data_ptr() != address
    assert other.unique().tolist() == [2]


def test_streams_and_graphs_share_no_workspace():
    pool, graph = MemoryPool(), torch.cuda.CUDAGraph()
    fill(kept := pool.workspace(32, torch.int32), 0)
    with torch.cuda.stream(torch.cuda.Stream()):
        beside = pool.workspace(32, torch.int32)
    with torch.cuda.graph(graph):
        fill(captured := pool.workspace(32, torch.int32), 1)
    assert len({kept.data_ptr(), beside.data_ptr(), captured.data_ptr()}) == 3


def test_a_graph_keeps_its_blocks_for_just_as_long_as_it_lives():
    pool, graph = MemoryPool(), torch.cuda.CUDAGraph()
    earlier = pool.empty(32, torch.int32)
    fill(earlier, 0)
    with torch.cuda.graph(graph):
        fill(earlier, 1)
        fill(pool.empty(32, torch.int32), 1)
    del earlier
    pool.trim()
    others = [pool.empty(32, torch.int32).fill_(2) for _ in range(3)]
    graph.replay()
    assert torch.cat(others).unique().tolist() == [2]
    assert pool.stats().reserved_bytes == 5 * 512

    del graph, others
    for _ in range(200):  # The driver reports the end of a graph from a thread of its own.
        pool.trim()
        time.sleep(0.05 if pool.stats().reserved_bytes else 0)
    assert pool.stats().reserved_bytes == 0


def test_a_captured_graph_replays_with_new_inputs_and_weights():
    (layer, x), graph = conv_and_input(), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph), torch.no_grad():
        y = layer(x)
    default_pool().trim()
    x.normal_()
    layer.weight.data.normal_()
    graph.replay()
    assert torch.equal(y.cpu().double(), exact_conv(layer, x))


def test_debug_mode_refuses_a_capture():
    x = torch.zeros(4, dtype=torch.int32, device="cuda")
    fill(x, 1)
    refusal = pytest.raises(DeviceError, match="graph capture")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), debug_mode(), refusal:
        fill(x.add_(1), 2)


def test_threads_forked_workers_and_a_clean_exit():
    result = run_python("""
        import gc, threading, torch, qnet
        def step(x):
            with torch.cuda.stream(torch.cuda.Stream()):
                qnet.nn.QLinear(64, 64).cuda()(x.cuda().requires_grad_()).sum().backward()
        thread = threading.Thread(target=step, args=[torch.randn(2, 64)])
        thread.start()
        thread.join()

        doomed = [qnet.memory.MemoryPool().empty(10)]
        def drop_in_the_worker(_):
            doomed.clear()
            gc.collect()
        loader = torch.utils.data.DataLoader(
            torch.randn(8, 64), 2, num_workers=2, worker_init_fn=drop_in_the_worker,
            multiprocessing_context="fork")
        for x in loader:
            step(x)

        layer, x, graph = qnet.nn.QLinear(64, 64).cuda(), x.cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), torch.no_grad():
            layer(x)
        graph.replay()
        print(doomed[0].fill_(1).sum().item())""")
    assert (result.returncode, result.stdout, result.stderr) == (0, "10.0\n", "")


@pytest.mark.parametrize("debug", ["0", "1"])
def test_a_fault_is_named_in_debug_mode_and_else_leads_there(debug):
    result = run_python(
        """
        import torch, qnet
        source = 'extern "C" __global__ void wild(int* x) { x[1ll << 40] = 1; }'
        class Wild(torch.nn.Module):
            def forward(self, x):
                qnet.gpu.Kernel(source, "wild", {"x": torch.int32})(x, blocks=1, threads=1)
                return x.sum().item()
        torch.nn.Sequential(Wild())(torch.zeros(2, 3, dtype=torch.int32, device="cuda"))""",
        QNET_DEBUG=debug,
    )
    assert result.returncode == 1, result.stderr
    named = "kernel wild in layer 0, launched from <string>:6\n  x: torch.int32 (2, 3)"
    assert (named if debug == "1" else "Run again with QNET_DEBUG=1") in result.stderr
