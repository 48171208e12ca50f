"""Times a bf16 training step of Hugging Face models, cut to four layers, and prints each target with its figure.

`thunder` is thunderfx with its default executors; `fuser` is thunderfx with fuser_ex alone; `backend` is
torch.compile with our backend; `inductor_no_mask` is torch.compile on a model that is kept from building its mask.
"""

import sys

from . import session
from .model_steps import MODELS, RUNNERS, ModelStep


def main(argv=None):
    parser = session.parser_for("python -m benchmarks.models", __doc__, "build/models.json")
    parser.add_argument("--runners", type=session.choice_of(RUNNERS), default="eager,inductor,fuser")
    parser.add_argument("--only", type=session.choice_of(MODELS), default=list(MODELS), help=",".join(MODELS))
    options = parser.parse_args(argv)
    device = session.device_of(parser, options)
    jobs = [ModelStep(name, runner, device) for name in options.only for runner in options.runners]
    return session.run(jobs, options, device, {"TORCHINDUCTOR_COMPILE_THREADS": "4"}, reuse_workers=False)


if __name__ == "__main__":
    sys.exit(main())
