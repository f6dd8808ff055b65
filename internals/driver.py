"""Whether there is a GPU to use. torch calls one that it cannot use absent, and the work would go to the CPU."""

import os
import re
import warnings

import torch

HIDDEN = ("", "-1")  # values of CUDA_VISIBLE_DEVICES
WRONG_DRIVER = re.compile(r"too old|Error 80[34]")  # those two: a driver that does not match its own library


def has_gpu() -> bool:
    """Raises if there is one that torch cannot use, unless the user has hidden it."""
    with warnings.catch_warnings(record=True, action="always") as caught:  # torch gives its reason as a warning
        if torch.cuda.is_available():
            return True
        if os.environ.get("CUDA_VISIBLE_DEVICES") in HIDDEN:
            return False
        is_present = torch.cuda.device_count() > 0  # counted by NVML, which works with any driver
    reasons = [str(warning.message) for warning in caught or [] if "CUDA initialization" in str(warning.message)]
    if not is_present and not any(map(WRONG_DRIVER.search, reasons)):
        return False
    reason = "its driver may be too old"
    if reasons:
        reason = reasons[0].removeprefix("CUDA initialization: ").split(". Please")[0].split(" (Triggered")[0]
    raise OSError(
        f"this machine has a GPU that torch {torch.__version__} cannot use ({reason}): update the NVIDIA driver, "
        'install a torch that is built for it, or set CUDA_VISIBLE_DEVICES="" to use the CPU'
    )
