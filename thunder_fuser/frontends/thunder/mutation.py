"""In-place ops. Those that nobody can observe become pure; the others get an order that every later pass keeps."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from thunder.core import prims
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, TensorProxy

from .claims import refusal
from .lost_gradients import warn_of_lost_gradients
from .proxies import shape_of, tensors
from .steps import Joint, Source, Step, producers
from .storage import Storage, is_copy, written_by
from .translate import ALWAYS_VIEWS, VIEWS

_DERIVATION_STEPS = 32  # How far back an in-place op's own arithmetic can reach.


def resolve_names(joint: Joint) -> dict[str, Proxy]:
    """Removes the steps that only rename, and the writes that can be pure.

    Afterwards the forward reads each tensor under the name of its latest write, and the backward reads the value that
    its name had in the forward. Returns each old name's first name.
    """
    first_names = _first_names(joint.steps)
    storage = Storage(joint)
    pure = _pure_copies(joint, storage, first_names)
    warn_of_lost_gradients(joint, storage, first_names, pure)
    last_write = {
        storage.root(target): position
        for position, step in enumerate(joint.steps)
        if step not in pure and not step.backward
        for target in written_by(step.bsym)
    }
    read_backward = {operand.name for step in joint.steps if step.backward for operand in step.operands}
    forward_reads = Counter(operand.name for step in joint.steps if not step.backward for operand in step.operands)
    forward_reads.update(result.name for result in joint.forward_results)

    latest: dict[str, Proxy] = {}  # By first name.
    frozen: dict[str, Proxy] = {}  # What the backward reads for a name of the forward.

    def current(value: Proxy, backward: bool) -> Proxy:
        if backward and value.name in frozen:
            return frozen[value.name]
        first = first_names.get(value.name, value)
        return latest.get(first.name, first)

    def freeze(name: Proxy, position: int, source: Source | None) -> None:
        value = frozen[name.name] = current(name, False)
        if name.name in read_backward and last_write.get(storage.root(name), -1) >= position:
            frozen[name.name] = TensorProxy(like=value)
            snapshot = prims.clone.bind(value, output=frozen[name.name])
            steps.append(Step(snapshot, refusal(snapshot) is None, source))

    # A write through another argument gives no new name, so there the backward wants the value of the last read.
    shared = {storage.root(group[0]) for group in joint.overlapping}
    last_read = {
        operand.name: position
        for position, step in enumerate(joint.steps)
        for operand in step.operands
        if not step.backward and storage.root(operand) in shared
    }
    steps: list[Step] = []
    for position, step in enumerate(joint.steps):
        old_operands, results = step.operands, step.results
        for operand in old_operands:
            if last_read.get(operand.name) == position and operand.name not in frozen:
                freeze(operand, position, step.source)
        if step.id is not PrimIDs.SHALLOW_COPY:
            step.rename({operand.name: current(operand, step.backward) for operand in old_operands})
            steps.append(step)
        if is_copy(step.bsym):
            source, value = step.bsym.args[0], results[0]
            if step in pure and forward_reads[old_operands[0].name] == 1:
                value = source
                steps.pop()
            elif step in pure:
                step.bsym = prims.clone.bind(source, output=value)
                step.claimed = refusal(step.bsym) is None
            latest[first_names[results[0].name].name] = value
        for result in () if step.backward else results:
            if result.name not in last_read:
                freeze(result, position + 1, step.source)
        if step.backward and step.id is PrimIDs.SHALLOW_COPY and old_operands[0].name in frozen:
            frozen[results[0].name] = frozen[old_operands[0].name]
    joint.steps = steps
    joint.forward_results = [current(result, False) for result in joint.forward_results]
    joint.backward_results = [current(result, True) for result in joint.backward_results]
    return first_names


def _first_names(steps: Iterable[Step]) -> dict[str, Proxy]:
    """For each name that a rename or a copy_ gave to a tensor, the name that the tensor was made under."""
    first_names: dict[str, Proxy] = {}
    for step in steps:
        if step.id is PrimIDs.SHALLOW_COPY or is_copy(step.bsym):
            old = step.bsym.args[1 if is_copy(step.bsym) else 0]
            first_names[step.bsym.output.name] = first_names.get(old.name, old)
    return first_names


def _pure_copies(joint: Joint, storage: Storage, first_names: dict[str, Proxy]) -> set[Step]:
    """The forward's writes to an intermediate that no other tensor shows afterwards."""
    if not storage.written:
        return set()
    forward = [step for step in joint.steps if not step.backward]
    made_by = producers(forward)

    def first(value: Proxy) -> str:
        return first_names.get(value.name, value).name

    born = {result.name: position for position, step in enumerate(forward) for result in step.results}
    last_use: dict[str, dict[str, int]] = defaultdict(dict)  # By storage, then by tensor.
    for position, step in enumerate(forward):
        for operand in () if step.id is PrimIDs.SHALLOW_COPY else step.operands:
            last_use[storage.root(operand)][first(operand)] = position
    for result in joint.forward_results:
        last_use[storage.root(result)][first(result)] = len(forward)

    def is_derived(source: Proxy, target: Proxy) -> bool:
        """Arithmetic on the target has its strides, and is a new tensor; any other source might be neither."""
        if storage.root(source) != first(source):
            return False
        pending = [source]
        for _ in range(_DERIVATION_STEPS):
            step = made_by.get(pending.pop(0).name) if pending else None
            if step is not None and (step.id is PrimIDs.SHALLOW_COPY or step.id not in VIEWS):
                operands = [o for o in tensors(step.operands) if shape_of(o) == shape_of(target)]
                if first(target) in map(first, operands):
                    return True
                pending += operands
        return False

    pure = set()
    for position, step in enumerate(forward):
        if is_copy(step.bsym):
            source, target = step.bsym.args[:2]
            root = storage.root(target)
            if root not in made_by or made_by[root].bsym.sym.name.startswith("unpack"):
                continue
            others = (name for name, used in last_use[root].items() if used > position and name != first(target))
            if all(born[name] > position for name in others) and is_derived(source, target):
                pure.add(step)
    return pure


def order_accesses(steps: list[Step], storage: Storage) -> None:
    """Fills in each step's `after`, `apart`, `repeatable` and `writes`.

    A region reads its inputs as they were before it ran. So it can hold a write and a later read only where that read
    goes through the write's own result.
    """
    if not storage.written:
        return
    made_by = producers(steps)
    last_write: dict[str, Step] = {}
    readers: dict[str, list[Step]] = defaultdict(list)
    seen_through: dict[str, Step] = {}  # The write whose result a tensor is, or is a view of.
    for step in steps:
        for operand in filter(storage.is_written, step.operands):
            root = storage.root(operand)
            readers[root].append(step)
            if write := last_write.get(root):
                step.after.append(write)
                may_copy = step.id in VIEWS and step.id not in ALWAYS_VIEWS
                if seen_through.get(operand.name) is not write or may_copy:
                    step.apart.append(write)
                elif step.id in ALWAYS_VIEWS:
                    seen_through[step.bsym.output.name] = write
        for target in written_by(step.bsym):
            root = storage.root(target)
            step.writes, step.repeatable = True, False
            for reader in readers.pop(root):
                reader.repeatable = False
                if reader is not step:
                    step.after.append(reader)
            for name in (root, target.name):
                if (maker := made_by.get(name)) and not is_copy(maker.bsym):
                    maker.repeatable = False
                    step.apart.append(maker)
            last_write[root] = step
            if is_copy(step.bsym):
                seen_through[step.bsym.output.name] = step
