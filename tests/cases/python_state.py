"""Programs whose Python decides what is computed, or has effects of its own. Each case returns (fn, calls).

Where state changes between two calls, `calls` is a generator. It hands what a call has stored to the next one as an
argument, so that this is compared too.
"""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import math
import os
import threading
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

SETTINGS = {"activation": torch.tanh, "shift": None}
DTYPE = torch.float32
LAST = None


def _data(device, dtype=torch.float32):
    return torch.randn(4, 8, device=device).to(dtype)


def _leaf(device):
    return _data(device).requires_grad_()


def _for_dtypes(fn, device):
    return fn, [(_data(device, dtype),) for dtype in (torch.float32, torch.bfloat16)]


def _for_values(fn, device, *values):
    return fn, [(_data(device), value) for value in values]


def _after_each(fn, device, *changes, make=_data):
    def calls():
        yield (make(device),)
        for change in changes:
            change()
            yield (make(device),)

    return fn, calls()


def _no_change():
    pass


def _as_number(digits, base=2):
    return int("".join(map(str, map(int, digits))), base)


def module_with(forward, **members):
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        if type(member) is torch.Tensor:
            module.register_buffer(name, member)
        else:
            setattr(module, name, member)
    return module


# Questions about a tensor.


def case_dtype_is_compared_in_every_way(device):
    def fn(x):
        y = x + 1
        answers = [
            x.dtype == torch.float32,
            torch.float32 != y.dtype,
            y.dtype is torch.bfloat16,
            x.dtype in {torch.float16, torch.bfloat16},
            y.dtype not in [torch.float32],
            {torch.float32: True}.get(x.dtype, False),
            isinstance(x.dtype, torch.dtype),
            x.dtype.is_floating_point,
            x.dtype.itemsize == 2,
            str(x.dtype) == "torch.float32",
            x.dtype == torch.get_default_dtype(),
            (x > 0).dtype == torch.bool,
            getattr(x, "dtype", None) == y.dtype,
        ]
        return y.float() * _as_number(answers)

    return _for_dtypes(fn, device)


def case_dtype_is_matched_and_passed_on(device):
    def fn(x):
        match x.dtype:
            case torch.float32:
                scale = torch.finfo(x.dtype).eps
            case _:
                scale = torch.iinfo(x.long().dtype).bits
        return torch.ones(8, dtype=x.dtype, device=x.device) * scale + x.float().to(x.dtype).type(x.dtype)

    return _for_dtypes(fn, device)


def case_device_is_compared_in_every_way(device):
    here = torch.empty(0, device=device).device

    def fn(x):
        answers = [
            x.device == here,
            (x + 1).device == torch.device(str(here)),
            x.device != torch.device("meta"),
            x.device in (here,),
            isinstance(x.device, torch.device),
            str(x.device) == str(here),
            x.device.type == here.type,
            x.device.index == here.index,
            {here: True}.get(x.device, False),
            torch.device("cuda") == torch.device("cuda", 0),
        ]
        return x.to(torch.device(device)) * _as_number(answers)

    return fn, [(_data(device),)]


def case_dtype_of_a_parameter_is_checked(device):
    def forward(self, x):
        assert self.linear.weight.dtype == torch.float32
        if x.dtype != next(self.parameters()).dtype:
            x = x.float() * 2
        return self.linear(x).tanh()

    return _for_dtypes(module_with(forward, linear=nn.Linear(8, 3, device=device)), device)


def case_intermediates_require_grad(device):
    def fn(x):
        y = x.sin()
        with torch.no_grad():
            frozen = y * 2
        written = torch.zeros_like(x)
        written += y
        asked = x, y, frozen, y.detach(), y > 0, torch.ones_like(y), y + frozen, y.sum(), written, y.argmax()
        return y * _as_number([tensor.requires_grad for tensor in asked])

    return fn, [(_leaf(device),), (_data(device),)]


def case_grad_mode_is_asked_inside_blocks(device):
    def mode():
        return 1 + torch.is_grad_enabled() + 2 * torch.is_inference_mode_enabled()

    def fn(x):
        modes = [mode()]
        with torch.no_grad():
            modes.append(mode())
            with torch.enable_grad():
                modes.append(mode())
            modes.append(mode())
        with torch.set_grad_enabled(False):
            modes.append(mode())
        with torch.inference_mode():
            modes.append(mode())
        modes += [torch.no_grad()(mode)(), mode()]
        return x * _as_number(modes, 5)

    return fn, [(_leaf(device),)]


def case_callers_inference_mode_is_asked(device):
    def calls():
        for block in (torch.no_grad, torch.inference_mode):
            x = _data(device)
            with block():
                yield (x,)

    return (lambda x: x * (2 if torch.is_inference_mode_enabled() else 3)), calls()


def case_autocast_is_asked_inside_blocks(device):
    def state():
        return 1 + torch.is_autocast_enabled(device) * (1 + (torch.get_autocast_dtype(device) == torch.float16))

    def fn(x):
        with torch.autocast(device, torch.float16):
            inner = state()
            with torch.autocast(device, enabled=False):
                innermost = state()
        return x * (inner + 4 * innermost + 16 * state())

    return fn, [(_data(device),)]


def case_a_setting_of_torch_changes(device):
    def calls():
        yield (_data(device),)
        torch.set_float32_matmul_precision("high")
        try:
            yield (_data(device),)
        finally:
            torch.set_float32_matmul_precision("highest")

    return (lambda x: x * len(torch.get_float32_matmul_precision())), calls()


def case_branch_on_the_layout_of_an_input(device):
    def fn(x):
        is_last = x.is_contiguous(memory_format=torch.channels_last)
        return x * (1 + x.is_contiguous() + 2 * is_last + 4 * x.stride(1) + 100 * x.stride()[0] + x.storage_offset())

    x = torch.randn(3, 3, 2, 2, device=device)
    return fn, [(x[:2],), (x[1:],), (x[:2].contiguous(memory_format=torch.channels_last),), (x[:2].mT,)]


def case_two_arguments_are_one_tensor(device):
    x, y = _data(device), _data(device)
    return (lambda a, b: a * 2 if a is b else a + 3 * b), [(x, x), (x, y), (x, x.view(4, 8)), (y, y)]


def case_an_op_returns_its_operand(device):
    def fn(x):
        y = x * 2
        answers = x.float() is x, y.add_(1) is y, x.view(4, 8) is x, x.clone() is x, x.detach() is x, x.double() is x
        return y * _as_number(answers)

    return fn, [(_data(device),)]


def case_type_of_a_tensor(device):
    def fn(x):
        answers = [
            type(x) is torch.Tensor,
            (x + 1).__class__ is torch.Tensor,
            isinstance(x, nn.Parameter),
            isinstance(x, (torch.FloatTensor, torch.cuda.FloatTensor)),
            isinstance(x, torch.LongTensor),
            x.is_leaf,
            (x + 1).is_leaf,
        ]
        return x * _as_number(answers)

    return fn, [(_leaf(device),), (nn.Parameter(_data(device)),)]


def case_a_tensor_is_marked_by_an_attribute(device):
    marked = _data(device)
    marked.gain = 3.0
    return (lambda x: x * getattr(x, "gain", 2.0) + hasattr(x, "gain")), [(_data(device),), (marked,)]


def case_a_gradient_appears_between_calls(device):
    weight = _leaf(device)

    def fn(x):
        return x * 2 if weight.grad is None else x + weight.grad

    return _after_each(fn, device, lambda: setattr(weight, "grad", _data(device)))


# Arguments that are no tensors.


def case_none_then_a_tensor(device):
    return _for_values(lambda x, mask: x * 2 if mask is None else x * mask, device, None, _data(device), None, 3.0)


def case_sign_of_a_zero(device):
    return _for_values(lambda x, zero: 1 / (x.abs() * zero), device, 0.0, -0.0)


def case_function_as_an_argument(device):
    functions = torch.sin, torch.cos, F.gelu, F.silu, lambda x: x * 2, lambda x: x * 3, nn.Tanh(), nn.Sigmoid()
    return _for_values(lambda x, act: act(x) + 1, device, *functions)


def case_closures_of_one_function(device):
    def closed_over(act):
        return lambda x: act(x)

    closures = map(closed_over, (torch.sin, torch.cos))
    defaults = [lambda x, scale=scale: x * scale for scale in (2, 3)]
    partials = [functools.partial(torch.clamp, min=floor, max=1.0) for floor in (0.0, None)]
    return _for_values(lambda x, act: act(x) + 1, device, *closures, *defaults, *partials)


def case_one_function_twice_and_then_two(device):
    x = _data(device)
    return (lambda x, f, g: f(x) + 2 * g(x)), [(x, torch.sin, torch.sin), (x, torch.sin, torch.cos)]


def case_enum_and_class_as_arguments(device):
    Mode = enum.Enum("Mode", "SUM MEAN")

    def fn(x, mode):
        return x.sum(0) if mode is Mode.SUM or mode is int else x.mean(0)

    return _for_values(fn, device, Mode.SUM, Mode.MEAN, int, float)


def case_memory_format_as_an_argument(device):
    x = torch.randn(2, 3, 2, 2, device=device)
    formats = torch.channels_last, torch.contiguous_format
    return (lambda x, layout: (x + 1).contiguous(memory_format=layout)), [(x, layout) for layout in formats]


def case_numpy_values_as_arguments(device):
    values = np.int64(2), np.int64(3), np.array(1.5), np.array(2.5)
    return _for_values(lambda x, scale: x * float(scale), device, *values)


def case_list_of_tensors_grows(device):
    def fn(x, others):
        for other in others:
            x = x + other
        return torch.cat([x * 2, *others])

    return _for_values(fn, device, *([_data(device) for _ in range(count)] for count in (0, 1, 3)))


def case_list_goes_whole_to_a_function(device):
    return _for_values(lambda x, parts: torch.stack(parts) * x, device, *([_data(device)] * n for n in (2, 3)))


def case_lists_of_numbers_are_read_whole(device):
    def fn(x, sizes):
        return x * (math.prod(sizes) + max(sizes) + (sizes == [2, 3]))

    return _for_values(fn, device, [2, 3], [2, 4], [2, 4, 5], (2, 4, 5))


def case_axes_grow(device):
    return _for_values(lambda x, axes: x.sum(axes), device, (0,), (0, 1), [1], [1, 0])


def case_keys_of_a_batch_change(device):
    def fn(x, batch):
        x = x * batch.get("weight", 2.0)
        return x + batch["bias"] if "bias" in batch else x

    return _for_values(fn, device, {}, {"weight": _data(device)}, {"bias": _data(device)}, {"weight": 3.0})


def case_values_of_a_dict_are_summed(device):
    a, b = _data(device), _data(device)
    return _for_values(lambda x, terms: x * sum(terms.values()), device, {"a": a}, {"a": a, "b": b})


def case_set_as_an_argument(device):
    return _for_values(lambda x, flags: x * 2 if "double" in flags else x * 3, device, {"double"}, set(), {"other"})


def case_config_objects_differ(device):
    @dataclasses.dataclass
    class Config:
        dtype: torch.dtype = torch.float32
        cap: float | None = None

    class Negating(Config):
        sign = -1

    def fn(x, config):
        x = x * getattr(config, "sign", 1)
        return (x if config.cap is None else x.clamp(max=config.cap)).to(config.dtype) * 2

    return _for_values(fn, device, Config(), Config(torch.float64), Config(cap=0.5), Negating())


def case_keyword_is_named_like_an_attribute(device):
    model = module_with(lambda self, x, scale: x * self.scale + scale, scale=_data(device))
    return (lambda x, y: model(x, scale=y)), [(_data(device), _data(device))]


def case_paths_to_two_tensors_are_spelled_alike(device):
    inner = module_with(None, b=_data(device))
    return _after_each(module_with(lambda self, x: x * self.a.b + self.a_b, a=inner, a_b=_data(device)), device)


# State that changes between calls.


def case_globals_change(device):
    def fn(x):
        x = SETTINGS["activation"](x).to(DTYPE)
        return x * 2 if SETTINGS["shift"] is None else x + SETTINGS["shift"]

    def change(dtype, **settings):
        globals()["DTYPE"] = dtype
        SETTINGS.update(settings)

    change(torch.float32, activation=torch.tanh, shift=None)
    changes = [{}, {"activation": torch.sin}, {"shift": 1.0}]
    return _after_each(fn, device, *(functools.partial(change, torch.float64, **settings) for settings in changes))


def case_closure_changes(device):
    act = torch.sin

    def change():
        nonlocal act
        act = torch.cos

    return _after_each(lambda x: act(x) * 2, device, change)


def case_thread_local_and_environment_change(device):
    local = threading.local()

    def fn(x):
        return x * getattr(local, "scale", 2) + int(os.environ.get("CASE_SHIFT", "0"))

    os.environ.pop("CASE_SHIFT", None)
    changes = lambda: setattr(local, "scale", 3), lambda: os.environ.update(CASE_SHIFT="1")
    return _after_each(fn, device, *changes, lambda: os.environ.pop("CASE_SHIFT"))


def case_context_variable_holds_an_object(device):
    variable, config = contextvars.ContextVar("config"), types.SimpleNamespace(scale=3)
    variable.set(types.SimpleNamespace(scale=2))
    changes = lambda: variable.set(config), lambda: setattr(config, "scale", 4)
    return _after_each(lambda x: x * variable.get().scale, device, *changes)


def case_class_attribute_changes(device):
    class Settings:
        scale, act = 2, None

    def fn(x):
        return (x if Settings.act is None else Settings.act(x)) * Settings.scale

    changes = lambda: setattr(Settings, "scale", 3), lambda: setattr(Settings, "act", torch.sin)
    return _after_each(fn, device, *changes)


def case_members_are_replaced(device):
    model = module_with(
        lambda self, x: self.act(self.linear(x)) + self.shift,
        linear=nn.Linear(8, 8, bias=False, device=device),
        act=nn.LeakyReLU(0.1),
        shift=_data(device),
    )
    return _after_each(
        model,
        device,
        lambda: setattr(model.linear, "weight", nn.Parameter(torch.randn(8, 8, device=device))),
        lambda: setattr(model.linear, "bias", nn.Parameter(torch.randn(8, device=device))),
        lambda: setattr(model, "shift", _data(device)),
        lambda: setattr(model, "act", nn.LeakyReLU(0.5)),
        lambda: setattr(model, "act", nn.Tanh()),
        lambda: setattr(model, "linear", nn.Linear(8, 8, device=device)),
    )


def case_layers_are_added_and_removed(device):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.tail(x)

    model = module_with(forward, layers=nn.ModuleList([nn.Tanh()]), tail=nn.Sequential(nn.Sigmoid()))
    changes = lambda: model.layers.append(nn.GELU()), lambda: model.tail.append(nn.Tanh()), lambda: model.layers.pop(0)
    return _after_each(model, device, *changes)


def case_hooks_are_added_and_removed(device):
    model, handles = module_with(lambda self, x: self.act(x) * 2, act=nn.Tanh()), []
    return _after_each(
        model,
        device,
        lambda: handles.append(model.act.register_forward_hook(lambda module, args, result: result + 1)),
        lambda: handles.append(model.register_forward_pre_hook(lambda module, args: (args[0] * 3,))),
        lambda: handles.pop(0).remove(),
    )


def case_forward_of_a_layer_is_replaced(device):
    model = module_with(lambda self, x: self.act(x) * 2, act=nn.Tanh())
    return _after_each(model, device, lambda: setattr(model.act, "forward", torch.sin))


def case_parameters_come_in_their_order(device):
    def forward(self, x):
        for position, parameter in enumerate(self.parameters()):
            x = x * position + parameter
        return x

    return _after_each(module_with(forward, **{name: nn.Parameter(_data(device)) for name in "abcdef"}), device)


# Writes to what outlives the call.


def case_attribute_holds_the_last_result(device):
    def forward(self, x):
        result = x * 2 if self.previous is None else x + self.previous
        self.previous = result.detach()
        return result

    model = module_with(forward, previous=None)
    return _after_each(model, device, _no_change, _no_change, lambda: setattr(model, "previous", None), make=_leaf)


def case_buffer_of_a_captured_module_is_rebound(device):
    def forward(self, x):
        with torch.no_grad():
            self.mean = 0.5 * self.mean + 0.5 * x
            self.count += 1
        return x * self.mean / self.count

    model = module_with(forward, mean=_data(device), count=torch.zeros((), device=device))
    return (lambda x, *_: model(x)), ((_leaf(device), model.mean, model.count) for _ in range(3))


def case_attribute_is_made_in_the_first_call(device):
    def forward(self, x):
        if not hasattr(self, "first"):
            self.first, self.dtypes, self.note = x * 2, [x.dtype], "made"
        return x + self.first.to(self.dtypes[0]) * len(self.note)

    return _after_each(module_with(forward), device, _no_change, _no_change)


def case_property_is_assigned(device):
    class Holder:
        stored = None

        @property
        def value(self):
            return self.stored

        @value.setter
        def value(self, value):
            self.stored = value * 2

    holder = Holder()

    def fn(x, _):
        holder.value = x
        return holder.value + 1

    return fn, ((_data(device), holder.stored) for _ in range(3))


def case_forward_hook_keeps_features(device):
    model, features = nn.Sequential(nn.Tanh(), nn.Sigmoid()), {}
    model[0].register_forward_hook(lambda module, args, result: features.update(hidden=result))

    def fn(x, _):
        return model(x) + features["hidden"]

    return fn, ((_leaf(device), features["hidden"].detach() if features else None) for _ in range(3))


def case_losses_are_logged(device):
    log = []

    def fn(x, *_):
        log.append({"loss": x.square().mean().detach()})
        return x * 2

    def calls():
        for step in range(3):
            assert len(log) == step
            yield _leaf(device), *(entry["loss"] for entry in log)

    return fn, calls()


def case_cache_of_keys_grows(device):
    def fn(x, cache):
        cache.append(x * 2)
        return torch.cat(cache).sum(0)

    return _for_values(fn, device, *[[]] * 3)


def case_batch_is_edited(device):
    def fn(x, batch):
        batch["x"] = batch["x"] * x
        return batch.pop("y") + batch["x"]

    def calls():
        for _ in range(2):
            yield _data(device), (batch := {"y": _data(device), "x": _data(device)})
            assert list(batch) == ["x"]
            yield batch["x"], {"y": _data(device), "x": _data(device)}

    return fn, calls()


def case_table_is_made_once(device):
    tables, scales = {}, {torch.float32: 2, torch.float64: 3}

    def fn(x):
        if x.dtype not in tables:
            tables[x.dtype] = torch.arange(8, device=x.device).to(x.dtype).cos()
        return x * tables[x.dtype] * scales[x.dtype]

    return fn, [(_data(device, dtype),) for dtype in (torch.float32, torch.float32, torch.float64, torch.float32)]


def case_global_and_closure_are_assigned(device):
    total = torch.zeros(8, device=device)

    def fn(x, *_):
        global LAST
        nonlocal total
        total, LAST = total + x.sum(0), x * 2
        return x + total

    globals()["LAST"] = None
    return fn, ((_data(device), total, LAST) for _ in range(3))


def case_object_with_tensors_is_stored(device):
    Pair = collections.namedtuple("Pair", "first second")

    class Record:
        def __init__(self, x):
            self.pair = Pair(x + 1, [x * 2])

    def forward(self, x):
        before, self.record = self.record, Record(x)
        return x * 3 if before is None else x + before.pair.first * before.pair.second[0]

    return _after_each(module_with(forward, record=None), device, _no_change, _no_change)


def case_setting_is_changed_and_restored(device):
    model = module_with(lambda self, x: self.drop(x) * 2, drop=nn.Dropout(1.0))

    def fn(x):
        was_training = model.training
        model.eval()
        result = model(x)
        model.train(was_training)
        return result + model(x)

    return _after_each(fn, device, model.eval, model.train)


def case_pruning_by_hook(device):
    linear = prune.l1_unstructured(nn.Linear(8, 4, device=device), "weight", 0.5)
    return _after_each(lambda x: linear(x).tanh(), device, lambda: linear.weight_orig.data.mul_(2), make=_leaf)


def case_defaults_are_objects(device):
    weight = _data(device)

    def fn(x, weight=weight, seen=set()):  # noqa: B006
        result = x * weight * (2 if "called" in seen else 3)
        seen.add("called")
        return result

    return _after_each(fn, device, _no_change)


def case_attribute_is_deleted(device):
    def forward(self, x):
        self.scratch = x * 2
        result = self.scratch + 1
        del self.scratch
        return result

    model = module_with(forward)
    return (lambda x, _: model(x)), ((_data(device), getattr(model, "scratch", None)) for _ in range(2))


def case_list_is_cleared_and_refilled(device):
    terms = []

    def fn(x, *_):
        terms.clear()
        terms.extend((x * 2, x.sin()))
        return sum(terms)

    return fn, ((_data(device), *terms) for _ in range(3))


def case_context_manager_keeps_a_stack(device):
    scales = [2]

    @contextlib.contextmanager
    def scaled(scale):
        scales.append(scale)
        try:
            yield
        finally:
            scales.pop()

    def fn(x):
        with scaled(3):
            x = x * scales[-1]
        return x + scales[-1]

    return _after_each(fn, device, _no_change, lambda: scales.append(5))


def case_average_is_kept_through_data(device):
    def forward(self, x):
        self.average.data.mul_(0.5).add_(x.data)
        return x * self.average.clone()

    return _after_each(module_with(forward, average=_data(device)), device, _no_change, make=_leaf)


def case_a_write_is_read_by_another_way(device):
    class Settings:
        scale = 1

    settings = Settings()

    def fn(x):
        Settings.scale = 2
        vars(settings)["shift"] = 3
        return x * settings.scale + settings.shift

    return _after_each(fn, device, lambda: setattr(Settings, "scale", 5))
