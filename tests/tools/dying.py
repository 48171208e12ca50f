"""Jobs that end badly, with no option set. The first argument names one, and the others are its own."""

import multiprocessing
import os
import resource
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from thunder_fuser.fusion import Fusion
from thunder_fuser.ir import GraphBuilder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPS = ("sin", "erf", "cos", "tanh", "exp")


def fusion(op, name=None):
    """A function of `x` and a number."""
    g = GraphBuilder()
    x, scale = g.input((4, 8), torch.float32), g.scalar(torch.float32)
    return Fusion(name or f"{op}_fusion", g.build(g.mul(g.apply(op, x), scale)), DEVICE)


def call(*ops, scale=2.0):
    for op in ops:
        fusion(op)(torch.full((4, 8), 0.123456789, device=DEVICE), scale)


def five_fusions(way):
    import thunder_fuser

    def model(x, w):
        x = x.sin() @ w
        x = x.erf() @ w
        x = x.cos() @ w
        x = x.tanh() @ w
        return x.exp()

    if way == "backend":
        compiled = torch.compile(model, backend="thunder_fuser")
    else:
        import thunder.dynamo

        compiled = {"jit": thunder.jit, "thunderfx": thunder.dynamo.thunderfx}[way](
            model, executors=[thunder_fuser.fuser_ex]
        )
    compiled(torch.randn(8, 8, device=DEVICE), torch.randn(8, 8, device=DEVICE)).sum().item()


def late_fault():
    """The fault is in the second of five fusions, and the card reports it once all are queued."""
    fusions, x = [fusion(op) for op in OPS], torch.ones(4, 8, device=DEVICE)
    for each in fusions:
        each._executable.plan_for((x, 1.0))
    torch.cuda._sleep(2 * 10**9)
    for each in fusions:
        each(x, 1.0)
    torch.cuda.synchronize()


def calls(*ops):
    call(*ops)


def signalled(name):
    call("sin")
    repeated, x = fusion("cos"), torch.ones(4, 16, device=DEVICE)[:, ::2]
    for scale in range(5000):  # More than the ring holds.
        repeated(x, scale + 0.5)
    os.abort() if name == "abort" else signal.raise_signal(signal.Signals[name])


def bad_index():
    g = GraphBuilder()
    graph = g.build(g.take(g.input((8,), torch.float32), g.input((2,), torch.int64), axis=0))
    call("sin")
    Fusion("lookup", graph, DEVICE)(torch.ones(8, device=DEVICE), torch.tensor([1, 987654], device=DEVICE))[0].tolist()


def handled_bad_index():
    try:
        bad_index()
    except Exception:
        sys.exit(1)


def pooled():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(call, ("erf",))


def resized():
    """The last call goes to the launcher of a range, with other sizes and strides than the call that is described."""
    compiled = torch.compile(
        lambda x, scale: x[:, 1:].sin() * scale + x.shape[0], backend="thunder_fuser", dynamic=True
    )
    for rows, columns in ((3, 25), (7, 37)):
        compiled(torch.ones(rows, 2 * columns, device=DEVICE)[:, :columns], columns)
    signal.raise_signal(signal.SIGKILL)


def hanging():
    call("sin", "cos")
    print("waiting", flush=True)
    sys.stdin.read()


def rank(number, folder):
    """Rank 1 dies in a fusion. Rank 0 makes a later call, and then fails in a collective."""
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=int(number), world_size=2)
    call("sin")
    torch.distributed.barrier()
    if number == "1":
        call("erf")
    try:
        torch.distributed.barrier()
    finally:
        call("cos")


def forking():
    """One child dies, and one exits. Both use a fusion that the parent has called."""
    inherited, x = fusion("sin", "inherited"), torch.ones(4, 8)
    inherited(x, 1.0)
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    for dies in (True, False):
        if not (child := os.fork()):
            inherited(x, 7.5)
            signal.raise_signal(signal.SIGKILL) if dies else sys.exit()
        os.waitpid(child, 0)
        if dies:
            print(child, flush=True)
    call("cos")
    signal.raise_signal(signal.SIGKILL)


def threads():
    fusions, x = [fusion(op) for op in OPS], torch.ones(4, 8, device=DEVICE)
    together = threading.Barrier(len(fusions))

    def work(each):
        together.wait()
        for _ in range(300):
            each(x, 1.0)

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(len(fusions)) as pool:
        list(pool.map(work, fusions))
    signal.raise_signal(signal.SIGKILL)


def unwritable(cause):
    """A limit on the size of files fails a write as a full disk does."""
    x, fusions = torch.ones(4, 8, device=DEVICE), [fusion(op) for op in OPS[:3]]
    if cause == "full":
        fusions[0](x, 1.0)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
    for each, op in zip(fusions, OPS, strict=False):
        torch.testing.assert_close(each(x, 1.0)[0], getattr(x, op)())
    print("right", flush=True)
    signal.raise_signal(signal.SIGKILL)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    globals()[sys.argv[1]](*sys.argv[2:])
