"""Under `thunder.jit`: the warnings about Python that no trace can follow, the advice in errors, and the guards' cost.

The programs that have to match eager are in `tests/cases/python_state.py`.
"""

import collections
import contextvars
import copy
import gc
import inspect
import itertools
import operator
import random
import time
import warnings
import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import thunder
import torch
from thunder.core.transform_common import Transform
from torch import nn

from tests.frontend.support import jit, randn
from thunder_fuser import fusions
from thunder_fuser.frontends.thunder import advice

pytestmark = pytest.mark.usefixtures("eager_for_inductor")

BACKEND = 'torch.compile(fn, backend="thunder_fuser")'
COUNT = itertools.count(1)
GENERATOR = np.random.default_rng(0)
VARIABLE = contextvars.ContextVar("variable", default=1)


@contextmanager
def our_warnings():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [warning for warning in caught if "thunder_fuser" in str(warning.message)]


def marked_line(fn):
    lines, first = inspect.getsourcelines(fn)
    return first + next(number for number, line in enumerate(lines) if "# Here." in line)


# Warnings.


def python_random(x):
    return x, random.choice([1, 2])  # Here.


def numpy_random(x):
    return x, GENERATOR.uniform()  # Here.


def clock(x):
    return x, time.time()  # Here.


def own_generator(x):
    generator = torch.Generator(x.device)  # Here.
    return x + torch.rand(2, generator=generator.manual_seed(1), device=x.device)


def seed(x):
    torch.manual_seed(0)  # Here.
    return x


def iterator(x):
    return x, next(COUNT)  # Here.


def variable_is_left_set(x):
    VARIABLE.set(VARIABLE.get() + 1)  # Here.
    return x


def strides_of_an_intermediate(x):
    return x, x.t().is_contiguous()  # Here.


def address(x):
    return x, x.data_ptr() == 0  # Here.


def branch_on_item(x):
    return x if x.sum().item() > 3 else None  # Here.


def maximum_of_item(x):
    return x, max(x.sum().item(), 3.0) is None  # Here.


def data_is_assigned(x):
    x.data = x  # Here.
    return x


def error_is_caught(x):
    try:
        return None if x.sum() > 0 else x  # Here.
    except Exception:
        return x


def hooks_for_saved_tensors(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone):  # Here.
        return x


def attribute_that_proxies_lack(x):
    return x, getattr(x, "retains_grad", None)  # Here.


def hook_if_it_requires_grad(x):
    y = x.view(-1)
    if y.requires_grad:
        y.register_hook(torch.neg)  # Here.
    return y


@pytest.mark.parametrize(
    "fn",
    [
        python_random,
        numpy_random,
        clock,
        seed,
        own_generator,
        iterator,
        variable_is_left_set,
        strides_of_an_intermediate,
        address,
        branch_on_item,
        maximum_of_item,
        data_is_assigned,
        error_is_caught,
        hooks_for_saved_tensors,
        attribute_that_proxies_lack,
        hook_if_it_requires_grad,
    ],
)
def test_one_warning_names_the_line_and_the_way_in(fn, device):
    jitted = jit(fn)
    with our_warnings() as found:
        for rows in (2, 2, 3):
            jitted(randn(device, rows, 2, grad=fn is hook_if_it_requires_grad))
    (warning,) = found
    assert (warning.filename, warning.lineno) == (__file__, marked_line(fn))
    assert f"{__file__}:{warning.lineno}" in str(warning.message) and BACKEND in str(warning.message)


@pytest.mark.parametrize(
    "register", ["register_full_backward_hook", pytest.param("register_full_backward_pre_hook", marks=pytest.mark.slow)]
)
def test_a_backward_hook_is_named_even_if_it_is_added_later(register, device):
    def hook(module, *gradients):  # Here.
        return None

    model = nn.Identity()
    jitted, x = jit(lambda x: model(x.view(-1))), randn(device, 2, 2)
    with our_warnings() as found:
        jitted(x)
        getattr(model, register)(hook)
        with torch.no_grad():
            jitted(x)
    assert found == []
    with our_warnings() as found:
        jitted(x), jitted(x)
    assert [warning.lineno for warning in found] == [marked_line(hook)]


def test_a_counter_is_right_and_its_cost_is_named(device):
    class Counting(nn.Module):
        calls, is_ready = 0, False

        def forward(self, x):
            self.is_ready = True
            self.calls += 1  # Here.
            return x, self.calls

    model = Counting()
    jitted = jit(model)
    with our_warnings() as found:
        assert [jitted(randn(device, 2))[1] for _ in range(3)] == [1, 2, 3]
    assert model.calls == 3 and [warning.lineno for warning in found] == [marked_line(Counting.forward)]


def test_what_is_harmless_gets_no_warning(device):
    def fn(x):
        token = VARIABLE.set(3)
        y = x.t().contiguous()
        VARIABLE.reset(token)
        counter = iter(range(3))
        return y, y.is_contiguous(), x.is_contiguous(), next(counter), random.Random(0).random()

    with our_warnings() as found:
        assert jit(fn)(x := randn(device, 2, 3, grad=False))[1:] == fn(x)[1:]
    assert found == []


# Errors.


def branch_on_data(x):
    return x if x.sum() > 0 else -x  # Here.


def hook(x):
    x.register_hook(torch.neg)  # Here.
    return x


def retained_gradient(x):
    y = x * 2
    y.retain_grad()  # Here.
    return y


def container_that_thunder_lacks(x):
    [x].count(x)  # Here.


@pytest.mark.parametrize("fn", [branch_on_data, hook, retained_gradient, container_that_thunder_lacks])
def test_an_error_keeps_its_type_and_names_the_line_and_the_way_in(fn, device):
    with mock.patch.object(advice, "advise"), pytest.raises(Exception) as plain:
        jit(fn)(randn(device, 2))
    with pytest.raises(plain.type) as ours:
        jit(fn)(randn(device, 2))
    assert BACKEND not in str(plain.value)
    assert str(ours.value).count(BACKEND) == 1 and f"at {__file__}:{marked_line(fn)} " in str(ours.value)


@pytest.mark.parametrize("stage", ["differentiating", "choosing executors", "running"])
def test_an_error_after_tracing_has_the_advice(stage, device):
    executor = thunder.extend.OperatorExecutor("failing")

    def meta(x):
        return thunder.TensorProxy(like=x)

    def fail(*_):
        raise KeyError("no rule")  # Here.

    symbol = thunder.core.symbol.Symbol("orphan", meta, "orphan", is_prim=True)
    if stage != "choosing executors":
        operator = executor.register_operator("failing", meta=meta, fn=fail)
        executor.register_implementation(symbol, operator, checker=lambda x: True, grad_transform=fail)

    def fn(x):
        return symbol(x)  # Here.

    jitted = thunder.jit(fn, executors=[executor, "thunder_fuser"])
    with pytest.raises(RuntimeError if stage == "choosing executors" else KeyError) as error:
        jitted(randn(device, 2, grad=stage == "differentiating"))
    line = marked_line(fn if stage == "choosing executors" else fail)
    assert "torch.compile(fn" in str(error.value) and f"{__file__}:{line} " in str(error.value)


def test_the_users_own_error_keeps_its_text_and_leaves_no_proxy_behind(device):
    log = []

    def fn(x):
        log.append(x)
        if x.dtype == torch.float32:
            raise ValueError("not for float32")

    with pytest.raises(ValueError) as error:
        jit(fn)(randn(device, 2))
    assert str(error.value) == "not for float32" and log == []


# What the guards cost.


def test_a_function_of_tensors_alone_has_no_check_of_ours(device):
    jitted = jit(lambda x, y, scale: torch.nn.functional.relu(x.to(y.dtype)).to(torch.float32) * scale)
    thunder.compile_data(jitted).get_computation_and_inputs(randn(device, 2), randn(device, 2), 2.0)
    assert "check_python_state" not in str(thunder.last_prologue_traces(jitted)[-1])


def test_equal_objects_and_unread_items_share_a_trace(device):
    Config = collections.namedtuple("Config", "dtype axes")
    log = []

    def fn(batch, config, act):
        log.append(batch["x"])
        return act(batch["x"]).to(config.dtype).permute(config.axes), batch["names"]

    jitted = jit(fn)
    for step in range(3):
        batch = {"x": randn(device, 2, 3, grad=False), "names": [object()] * step}
        assert jitted(batch, Config(torch.float32, [1, 0]), lambda x: x.t())[1] is batch["names"]
    assert thunder.cache_misses(jitted) == 1 and len(log) == 3


def test_a_trace_keeps_no_argument_alive(device):
    class Holder:
        pass

    holder, jitted = Holder(), jit(lambda holder, act: act(holder.x))
    holder.x = x = randn(device, 2, 3, grad=False)
    references = weakref.ref(holder), weakref.ref(x)
    jitted(holder, lambda y, shape=(3, 2): y.view(shape))
    del holder, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


# Modules.


def test_a_stored_loss_keeps_its_gradient(device):
    losses = []

    def fn(x):
        losses.append(x.square().sum())
        return x * 2

    jitted = jit(fn)
    for _ in range(2):
        result = jitted(x := randn(device, 2))
        torch.testing.assert_close(torch.autograd.grad(result.sum() + losses.pop(), x)[0], 2 + 2 * x)
    assert fusions(jitted) and thunder.cache_misses(jitted) == 1


def test_the_wrapper_and_its_model_stay_one(device):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(2, device=device))

        def forward(self, x):
            if self.training:
                self.scale = x
            return self.scale

    model, x = Scaled(), torch.full((2,), 3.0, device=device)
    jitted = jit(model)
    assert jitted.eval()(x).tolist() == [1, 1]
    assert jitted.double()(x).dtype == torch.float64
    model.train()
    assert jitted(x).tolist() == model.scale.tolist() == jitted.state_dict()["scale"].tolist() == [3, 3]
    jitted.load_state_dict({"scale": x * 2}, assign=True)
    assert jitted.eval()(x).tolist() == [6, 6]


@pytest.mark.slow
def test_a_transforms_parameter_hides_the_models(device):
    class Doubling(Transform):
        def transform_module(self, wrapper):
            vars(wrapper)["_overrides_parameters"]["weight"] = nn.Parameter(wrapper.get_parameter("weight") * 2)

    model, x = nn.Linear(2, 2, bias=False, device=device), randn(device, 3, 2)
    torch.testing.assert_close(jit(model, transforms=[Doubling()])(x), model(x) * 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "bert", "vit", "resnet"])
def test_a_hugging_face_model_gets_no_warning_and_one_trace(name, device):
    from tests.frontend.test_models import hugging_face

    model, batch = hugging_face(name, large=False)
    batch = {key: x.to(device) for key, x in batch.items() if key != "labels"}
    jitted = jit(model.to(device).eval())
    with our_warnings() as found, torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(2):
            torch.testing.assert_close(jitted(**batch).logits, model(**batch).logits)
    assert found == [] and thunder.cache_misses(jitted) == 1 and fusions(jitted)


# Identity.


@pytest.mark.parametrize("is_same", [lambda a, b: id(a) == id(b), operator.is_], ids=["id", "is_"])
def test_identity_by_other_spellings(is_same, device):
    def fn(a, b):
        return a * 2 if is_same(a, b) else b + 9

    jitted, x, y = jit(fn), randn(device, 3), randn(device, 3)
    for args in ((x, y), (x, x), (y, x), (y, y)):
        torch.testing.assert_close(jitted(*args), fn(*args))


def test_each_call_draws_from_the_generator_that_it_is_given(device):
    def fn(x, generator):
        return x * 2 + torch.randn(6, generator=generator, device=device)

    def draws(function):
        first, second = (torch.Generator(device).manual_seed(seed) for seed in (1, 2))
        return [function(x, generator) for generator in (first, second, first, second)]

    x = randn(device, 6, grad=False)
    torch.testing.assert_close(draws(jit(fn)), draws(fn))


@pytest.mark.parametrize("grad", [False, True])
def test_a_draw_that_nothing_reads_still_advances_its_generator(grad, device):
    def fn(x, generator):
        _, second, _ = [torch.rand(6, generator=generator, device=device) for _ in range(3)]
        return x * second

    def draws(function):
        generator = torch.Generator(device).manual_seed(1)
        return [function(x, generator) for _ in range(4)]

    x = randn(device, 6, grad=grad)
    torch.testing.assert_close(draws(compiled := jit(fn)), draws(fn))
    assert fusions(compiled)


def test_copying_a_jitted_module_names_the_remedy():
    with pytest.raises(TypeError, match="Copy the original module"):
        copy.deepcopy(jit(torch.nn.Linear(2, 2)))
