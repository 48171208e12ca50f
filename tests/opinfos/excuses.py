"""The only ways in which a sample of PyTorch's OpInfos and ModuleInfos may differ from eager."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Excuse:
    reason: str
    way: str  # Each is a pattern.
    kinds: str
    subjects: str  # Separated by spaces. An op's name covers its variants.
    text: str = ""  # What the description of the fault has to hold.
    job: str = ""  # What the job's name and the device have to hold.
    is_torchs: bool = False  # torch.compile has to have the same kind of fault with aot_eager.

    def covers(self, job, device, kind, text):
        is_named = any(re.fullmatch(rf"{name}(\..*)?", job.subject) for name in self.subjects.split())
        is_alike = re.fullmatch(self.way, job.way) and re.fullmatch(self.kinds, kind) and re.search(self.text, text)
        return bool(is_named and is_alike and re.search(self.job, f"{job.name} {device}"))


EXCUSES = [
    Excuse(
        "A shape or a Python value depends on the data.",
        "jit",
        "raises",
        "allclose argwhere bincount combinations equal masked_select nn.CTCLoss nn.functional.ctc_loss nonzero "
        "nn.functional.one_hot repeat_interleave tensor_split unique unique_consecutive __getitem__",
        text="depends on the data",
    ),
    Excuse(
        "A proxy keeps its shape.",
        "jit",
        "raises",
        "as_strided resize_ resize_as_ squeeze t transpose unsqueeze",
        text="shape or strides in place",
    ),
    Excuse(
        "An argument is a sparse tensor or a function.",
        "jit",
        "raises",
        "sparse nn.functional.triplet_margin_with_distance_loss",
        text="has an argument that thunder.jit cannot trace",
    ),
    Excuse("Torch cannot functionalize it.", "backend", "raises", "polygamma", job="in-place", is_torchs=True),
    Excuse(
        "For such an input, torch's meta kernel gives other strides than its real one.",
        "jit|backend",
        "strides",
        "_batch_norm_with_update _native_batch_norm_legit mvlgamma native_batch_norm native_dropout_backward",
        job="permuted",
    ),
    Excuse(
        "For such an input, torch's meta kernel gives other strides than its real one.",
        "backend",
        "strides",
        "nn.BatchNorm.d nn.functional.batch_norm zero_",
        job="permuted",
    ),
]


def excuse_for(job, device, kind, text, faults_of_torch):
    covering = (excuse for excuse in EXCUSES if excuse.covers(job, device, kind, text))
    return next((excuse for excuse in covering if not excuse.is_torchs or kind in faults_of_torch()), None)
