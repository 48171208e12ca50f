"""The emulator agrees with a GPU on right kernels (these run on one where there is one), and reports wrong ones."""

import math
import re

import pytest
import torch

from thunder_fuser.codegen.kernel_plan import Constant
from thunder_fuser.runtime import emulator, prelude
from thunder_fuser.runtime.cuda import nvrtc
from thunder_fuser.runtime.errors import FusionError

from .support import HELPERS, kernel, launch

START = "const int t = threadIdx.x, i = blockIdx.x * 64 + t; float* tile = (float*)shared_memory();\n"
CLUSTER = "__cluster_dims__(4, 1, 1)"


def source_of(bodies, attributes=""):
    return HELPERS + "".join(kernel(name, START + body, attributes=attributes) for name, body in bodies.items())


RIGHT = source_of(
    {
        "mirror": "tile[t] = get(in0 + i); sync_block(); put(out0 + i, tile[63 - t]);",
        "mirror_half": """if (t >= 32) return;
            tile[t] = get(in0 + i); sync_block(); put(out0 + blockIdx.x * 32 + t, tile[31 - t]);""",
        "warp_sum": """float sum = get(in0 + i);
            for (int mask = 16; mask; mask /= 2) sum += float_from_bits(shuffle_xor(bits_of(sum), mask));
            put(out0 + i, sum);""",
        "third_lane": "put(out0 + i, float_from_bits(shuffle_from(bits_of(get(in0 + i)), 3)));",
        "staged": """copy_async<4>(tile + t, in0 + i); commit_copies(); copy_async<4>(tile + 64 + t, in0 + i);
            commit_copies(); wait_for_copies<1>(); float a = tile[t]; wait_for_copies<0>();
            put(out0 + i, a + tile[64 + t]);""",
        "names": """int y0 = gridDim.x, y1 = 1, j0 = 2, index = 3, gamma = 4;
            put(out0 + i, y0 + y1 + j0 + index + gamma);""",
    }
)
OPEN = "unsigned* box = (unsigned*)tile; if (t == 0) open_mailbox(box);"
MEET = "cluster_arrive(); cluster_wait();"
SEND = "send_to_peer((blockIdx.x + 3) % 4, box, box + 2 + t, bits_of(get(in0 + i)));"
RECEIVE = "wait_for_mail(box, 256); put(out0 + i, tile[2 + t]);"
RIGHT_CLUSTER = source_of({"rotate": OPEN + MEET + SEND + RECEIVE}, CLUSTER)


@pytest.fixture(params=[False, True], ids=["forward", "reverse"])
def either_order(request):
    with emulator.configured(reverse=request.param):
        yield


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mirror", lambda x: x.flip(1)),
        ("mirror_half", lambda x: x[:, :32].flip(1)),
        ("warp_sum", lambda x: x.view(-1, 32).sum(1, keepdim=True).expand(-1, 32).reshape(x.shape)),
        ("third_lane", lambda x: x.view(-1, 32)[:, 3:4].expand(-1, 32).reshape(x.shape)),
        ("staged", lambda x: 2 * x),
        ("names", lambda x: torch.full_like(x, 13)),
    ],
)
def test_threads_cooperate(name, expected, device, either_order):
    x = torch.randint(100, (3, 64), device=device).float()
    assert torch.equal(launch(RIGHT, name, x, grid=3, shared=512, shape=expected(x).shape), expected(x))


def test_blocks_of_a_cluster_read_each_other(device, either_order):
    if device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")
    x = torch.randn(2, 4, 64, device=device)
    assert torch.equal(launch(RIGHT_CLUSTER, "rotate", x, grid=8, shared=272, cluster=4), x.roll(-1, 1))


def test_the_same_sources_compile_for_a_gpu():
    assert set(nvrtc.compile_source(RIGHT_CLUSTER, 90).kernels) == {"rotate"}
    assert nvrtc.compile_source(RIGHT, 80).kernels["mirror"].registers > 0


def test_the_twin_defines_every_name_of_the_hardware_header():
    twin = (prelude.FOLDER.parent.parent / "runtime/emulator/hardware.cuh").read_text()
    # What only newer cards have comes with a portable form, which the emulator runs.
    common = re.sub(r"#if [^\n]*\n#define HAS_.*?#endif", "", prelude.headers()["hardware.cuh"], flags=re.DOTALL)
    names = set(re.findall(r"DEVICE [^(\n]*?(\w+)\(", common))
    assert len(names) > 20
    assert {name for name in names if not re.search(rf"\b{name}\(", twin)} == set()


FAULTS = {
    "read_past": ("get(in0 + i + 1);", "read out of bounds: 4 bytes at byte 256 of in0, which has 256"),
    "write_before": ("put(out0 + i - 1, 0);", "write out of bounds: 4 bytes at byte -4 of out0"),
    "write_input": ("put((float*)in0 + i, 0);", "write to in0, which is read-only"),
    "straddle": ("read_global<16>(in0 + 1);", "misaligned read of 16 bytes at byte 4 of in0"),
    "shared_past": ("put(out0 + i, tile[t + 1]);", "out of bounds at byte 256 of 256 bytes of shared memory"),
    "shared_before": ("tile[t - 1] = 0;", "wrote out of bounds at byte -4"),
    "shared_askew": ("*(Chunk<16>*)(tile + 1) = Chunk<16>{};", "misaligned access"),
    "copy_past": ("copy_async<16>(tile + 64, in0);", "out of bounds at byte 256"),
    "two_barriers": ("if (t < 32) sync_block();\nelse sync_block();", "divergence: thread .* waits at a barrier"),
    "barrier_or_shuffle": ("if (t % 2) sync_block(); else shuffle_xor(0, 1);", "deadlock"),
    "absent_lane": ("if (t % 32 < 16) shuffle_xor(0, 16);", r"shuffles .* with lane \d+, which is not running"),
    "bad_index": ("if (t == 7) report_index_out_of_range();", r"index out of range.*\(thread 7 of block 0\)"),
    "by_zero": ("put(out0 + i, 5 / t);", "integer division by zero"),
    "overflow": ("put(out0 + i, (t + 2) * 2000000000);", "signed integer overflow"),
    "registers_past": ("float held[4] = {}; put(out0 + i, held[t]);", "array index out of bounds"),
}
WRONG = source_of(
    {name: body for name, (body, _) in FAULTS.items()}
    | {
        "race": "tile[t] = get(in0 + i); put(out0 + i, tile[t / 32 * 32]);",
        "early": """tile[t] = 1; copy_async<4>(tile + t, in0 + i); commit_copies();
            wait_for_copies<1>(); put(out0 + i, tile[t]);""",
        "idle": "",
    }
)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_and_the_next_launch_works(name, either_order):
    x = torch.randn(1, 64)
    with pytest.raises(FusionError, match=FAULTS[name][1]):
        launch(WRONG, name, x, shared=256)
    assert torch.equal(launch(RIGHT, "mirror", x, shared=256), x.flip(1))


def test_a_race_shows_in_one_of_the_two_orders():
    x = torch.randn(64)
    assert torch.equal(launch(WRONG, "race", x, shared=256), x[[0] * 32 + [32] * 32])
    with emulator.configured(reverse=True):
        assert launch(WRONG, "race", x, shared=256).isnan().sum() == 62


@pytest.mark.parametrize("name", ["early", "idle"])
def test_what_was_never_written_is_nan(name):
    assert launch(WRONG, name, torch.ones(64), shared=256).isnan().all()


CLUSTER_FAULTS = {
    "leaves_early": (OPEN + MEET + SEND, "which has finished"),
    "unopened": (OPEN + SEND + RECEIVE, "not known to be open|which has finished"),
    "too_much": (OPEN + MEET + SEND + SEND + RECEIVE, "more bytes than it expects"),
    "too_little": (OPEN + MEET + RECEIVE, "deadlock"),
    "no_arrival": ("cluster_wait();", "no arrival"),
    "no_such_rank": (OPEN + MEET + "send_to_peer(4, box, box + 2, 0);", "rank 4 of a cluster of 4"),
    "stuck": ("if (t) { cluster_arrive(); cluster_wait(); } else sync_block();", "deadlock"),
}


@pytest.mark.parametrize("name", CLUSTER_FAULTS)
def test_a_fault_in_a_cluster_is_reported(name, either_order):
    source = source_of({name: body for name, (body, _) in CLUSTER_FAULTS.items()}, CLUSTER)
    with pytest.raises(FusionError, match=CLUSTER_FAULTS[name][1]):
        launch(source, name, torch.ones(4, 64), grid=4, shared=272, cluster=4)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"constants": [Constant(1, torch.int32)]}, "takes the parameters 'QQ' but is given 'QQi'"),
        ({"grid": 2, "cluster": 2}, "does not state the cluster size 2"),
        ({"grid": 3, "cluster": 2}, "no multiple"),
        ({"grid": 2**31}, "asks for 2147483648 blocks"),
        ({"block": 2048}, "2048 threads"),
        ({"constants": [Constant(1, torch.int64)] * 4094}, "32768 bytes of parameters"),
        ({"shared": 10**6}, "bytes of shared memory"),
    ],
)
def test_a_launch_that_no_gpu_would_make_is_refused(wrong, message):
    with pytest.raises(FusionError, match=message):
        launch(RIGHT, "mirror", torch.ones(64), **wrong)


def test_constants_of_every_type_arrive(device):
    body = "put(out0, a); put(out0 + 1, b >> 40); put(out0 + 2, c); put(out0 + 3, d * 1e-300);"
    source = HELPERS + kernel("k", body, "const float* in0, float* out0, int a, long long b, float c, double d")
    values = [(-3, torch.int32), (5 << 40, torch.int64), (0.5, torch.float32), (7e300, torch.float64)]
    result = launch(source, "k", torch.ones(4, device=device), block=1, constants=[Constant(*v) for v in values])
    assert result.tolist() == [-3, 5, 0.5, 7]


def test_parameters_up_to_the_limit(device):
    count = (32764 - 16) // 4
    declared = "const float* in0, float* out0" + "".join(f", int n{position}" for position in range(count))
    source = HELPERS + kernel("k", f"put(out0, n1 + n{count - 1});", declared)
    constants = [Constant(position, torch.int32) for position in range(count)]
    assert launch(source, "k", torch.ones(1, device=device), block=1, constants=constants).item() == count
    assert "k" in nvrtc.compile_source(source, 80).kernels
    with pytest.raises(FusionError, match="parameter space"):
        nvrtc.compile_source(source.replace(declared, declared + ", int extra"), 80)


EACH = "const int i = blockIdx.x * 64 + threadIdx.x;"
CONVERSIONS = HELPERS + "".join(
    kernel(name, f"{EACH} const float x = get(in0 + i); put(out0 + i, {value});")
    for name, value in {
        "via_bf16": "float_from_bits(pack_bf16(0, x))",
        "via_f16": "unpack_f16(pack_f16(x, 0))",
        "above_zero": "maximum(x, 0.0f)",
        "below_zero": "minimum(x, -0.0f)",
    }.items()
)


@pytest.mark.parametrize(("name", "dtype"), [("via_bf16", torch.bfloat16), ("via_f16", torch.float16)])
def test_rounding_to_16_bits_at_and_around_every_tie(name, dtype, device):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).double()
    ties = ((values + values.roll(1)) / 2).float()
    limit = torch.tensor([65519.996, 65520, 3.3961773e38, 3.3961775e38] * 16)
    x = torch.cat([values.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), limit]).to(device)
    result, expected = launch(CONVERSIONS, name, x, grid=len(x) // 64), x.to(dtype).float()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(result.signbit()[~x.isnan()], expected.signbit()[~x.isnan()])


def test_maximum_and_minimum_keep_nan_and_order_zeros(device):
    x = torch.tensor([math.nan, -0.0, 0.0, 2, -2], device=device)
    assert str(launch(CONVERSIONS, "above_zero", x, block=5).tolist()) == "[nan, 0.0, 0.0, 2.0, 0.0]"
    assert str(launch(CONVERSIONS, "below_zero", x, block=5).tolist()) == "[nan, -0.0, -0.0, -0.0, -2.0]"


SPECIAL = {
    "erfinv": torch.erfinv,
    "erfcinv": lambda y: torch.special.ndtri(y / 2) / -math.sqrt(2),
    "normcdfinv": torch.special.ndtri,
    "rsqrt": torch.rsqrt,
    "cospi": lambda x: torch.sin(math.pi * (0.5 - x.abs())),
}
MATH = HELPERS + "".join(
    kernel(f"of_{name}", f"{EACH} out0[i] = {name}(in0[i]);", "const double* in0, double* out0") for name in SPECIAL
)


@pytest.mark.parametrize("name", SPECIAL)
def test_functions_that_libm_lacks(name, device):
    tiny = torch.logspace(-300, -1, 120, dtype=torch.float64)
    near_one = 1 - torch.logspace(-15, -1, 64, dtype=torch.float64)
    edges = torch.tensor([0, 1, -1, 0.5, -0.5, 1.25, math.nan, 0.25], dtype=torch.float64)
    x = torch.cat([tiny, near_one, edges, torch.rand(320, dtype=torch.float64) * 2 - 1])
    result = launch(MATH, f"of_{name}", x.to(device), grid=len(x) // 64).cpu()
    torch.testing.assert_close(result, SPECIAL[name](x), rtol=1e-13, atol=0, equal_nan=True)
