"""The symbols of `torch_symbols.py` in a program: as ops if all of a call can be fused, and otherwise as calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol, BoundSymbolTag

from ...program import Call, Value
from ..aten.functions.call import TorchCall
from ..aten.functions.inlining import Backward, Inlined, inlined
from ..aten.values import Claims
from . import internals, refusals
from .proxies import SYMBOLIC_REFUSAL, is_static, new_value, tensors
from .torch_symbols import Role, call_of, role_of, symbol_for
from .translator import Translator


class TorchStatements:
    """Translates those symbols of one trace. `add` is given them in their order."""

    def __init__(self, translator: Translator, bsyms: Sequence[BoundSymbol]) -> None:
        self._t = translator
        self._read: set[str] = set()
        self._zeros: set[str] = set()  # Autodiff gives a result that nothing uses such a cotangent.
        self._backwards: dict[object, list[BoundSymbol]] = defaultdict(list)  # By the identity of the forward.
        self._identities: dict[str, object] = {}  # By the name of the tape.
        if any(role_of(bsym.sym) is Role.BACKWARD for bsym in bsyms):
            self._survey(bsyms)
        self._inlined: dict[str, Backward] = {}  # By the name of the tape.
        self._drawn: dict[int, BoundSymbol] = {}  # The first symbol of each draw.

    def _survey(self, bsyms: Sequence[BoundSymbol]) -> None:
        for bsym in bsyms:
            self._read.update(x.name for x in bsym.flat_proxy_args)
            if BoundSymbolTag.BACKWARD in bsym.tags and internals.makes_zeros(bsym):
                self._zeros.add(bsym.output.name)
            elif role_of(bsym.sym) is Role.FORWARD:
                tape, (_, _, draw, _) = bsym.output[-1].name, bsym.args
                self._identities[tape] = draw or tape  # A checkpoint's repetition of a random call has its draw.
            elif role_of(bsym.sym) is Role.BACKWARD:
                self._backwards[self._identities.get(bsym.args[0].name)].append(bsym)

    def add(self, bsym: BoundSymbol) -> None:
        if call := call_of(bsym):
            self._add_forward(bsym, call)
        else:
            self._add_backward(bsym)

    def _wanted(self, backward: BoundSymbol) -> dict[int, Proxy]:
        """The gradients that are read, by the position of their operand."""
        *_, wanted = backward.args
        pairs = zip(wanted, backward.output, strict=True)
        return {at: gradient for at, gradient in pairs if gradient.name in self._read}

    def _used(self, backward: BoundSymbol) -> dict[int, Proxy]:
        """The cotangents that count, by the position of their output. A zero could turn another's gradient to NaN."""
        _, _, cotangents, _ = backward.args
        given = {at: g for at, g in enumerate(cotangents) if g is not None}
        return {at: g for at, g in given.items() if g.name not in self._zeros} or given

    def _add_forward(self, bsym: BoundSymbol, call: TorchCall) -> None:
        t, (operands, text, draw, *_) = self._t, bsym.args
        outputs, tape = bsym.output[: len(call.outputs)], bsym.output[len(call.outputs) :]
        backwards = self._backwards.get(self._identities.get(tape[0].name), []) if tape else []
        wanted, used = (tuple(self._wanted(backwards[0])), tuple(self._used(backwards[0]))) if backwards else ((), ())
        values = [t.value(x) for x in operands]
        found = _inlined(bsym, call, wanted, used) if len(backwards) < 2 else f"{call.name} has two backwards"
        if isinstance(found, Inlined):
            t.builder.begin_draws(("torch", draw))
            made, backward = found.translate(t.builder, values)
            for proxy, value in zip(outputs, made, strict=True):
                t.define(proxy, value)
            self._inlined.update((x.name, backward) for x in tape)
            return
        refusals.note(found)
        if draw and (first := self._drawn.setdefault(draw, bsym)) is not bsym:
            # A checkpoint's repetition would draw other numbers, so the backward reads the forward's.
            for proxy, original in zip(bsym.output, first.output, strict=True):
                t.define(proxy, t.value(original))
        elif backwards:
            wanted = tuple(sorted({at for each in backwards for at in self._wanted(each)}))
            self._call(bsym.from_bsym(args=(operands, text, draw, wanted)), call)
        else:
            plain = bsym.from_bsym(sym=symbol_for(call, Role.PLAIN), args=(operands, text, draw), output=outputs)
            self._call(internals.with_own_callable(plain), call, function=lambda *given: tuple(call(*given)))

    def _add_backward(self, bsym: BoundSymbol) -> None:
        t, (tape, text, cotangents, _) = self._t, bsym.args
        wanted, used = self._wanted(bsym), self._used(bsym)
        if backward := self._inlined.get(tape.name):
            for proxy, value in zip(wanted.values(), backward([t.value(g) for g in used.values()]), strict=True):
                t.define(proxy, value)
        else:
            args = tape, text, tuple(map(used.get, range(len(cotangents)))), tuple(wanted)
            self._call(bsym.from_bsym(args=args, output=tuple(wanted.values())), None)

    def _call(self, bsym: BoundSymbol, forward: TorchCall | None, **fields: Any) -> None:
        t = self._t
        operands = tuple(map(t.value, bsym.flat_proxy_args))
        results: tuple[Value, ...] = tuple(t.define(proxy, new_value(proxy)) for proxy in bsym.flat_proxy_outs)
        if forward is None:  # A gradient may be the cotangent itself.
            fields["aliases"] = tuple((at, 1) for at in range(len(results))) if len(operands) == 2 else ()
        else:
            fields["aliases"] = tuple(forward.bases.items())
            fields["reads_addresses"], fields["is_effect"] = forward.reads_addresses, forward.advances_generator
        # Each tape serves one backward.
        is_pure = forward is not None and not forward.is_random and role_of(bsym.sym) is Role.PLAIN
        if not is_pure:
            fields.pop("function", None)
        t.builder.append(
            Call(name=bsym.sym.name, origin=bsym, operands=operands, results=results, is_pure=is_pure, **fields)
        )


def _inlined(bsym: BoundSymbol, call: TorchCall, wanted: tuple[int, ...], used: tuple[int, ...]) -> Inlined | str:
    if not all(map(is_static, tensors(bsym.flat_args))):
        return f"{call.name}: {SYMBOLIC_REFUSAL}"
    if call.bases:
        return f"{call.name}: eager returns a view, which no kernel does"
    return inlined(call, Claims.current(), wanted, used)
