name: Bug report
description: A crash, a wrong number, a compile error or a slow kernel
labels: [bug]
body:
  - type: textarea
    id: what-happened
    attributes:
      label: What happened?
      description: What you expected, and the error message or the output of `thunder-fuser run repro.py`.
    validations:
      required: true
  - type: textarea
    id: repro
    attributes:
      label: The repro
      description: >-
        Paste it whole, from `# >>> thunder_fuser repro` to `# <<< thunder_fuser repro`. A FusionError already holds one.
        After a crash, run `thunder-fuser last --run > repro.py` and then
        `thunder-fuser minify repro.py -o small.py`. It quotes some of your source lines, which you may delete, and
        holds no floating-point data of your tensors. If no fusion ran, paste the smallest program that fails instead.
      render: python
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `thunder-fuser doctor`
      render: text
