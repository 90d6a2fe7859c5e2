"""The fake GPUs that a process sees."""

import os

VARIABLES = {
    "nvidia": ["CUDA_VISIBLE_DEVICES"],
    "amd": ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
    "intel": ["ZE_AFFINITY_MASK"],
}


def vendor():
    if named := os.environ.get("STANDIN_VENDOR"):
        return named
    if "HIP_VISIBLE_DEVICES" in os.environ:
        return "amd"
    if "ZE_AFFINITY_MASK" in os.environ and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return "intel"
    return "nvidia"


def listed(variable):
    return [entry.strip() for entry in os.environ[variable].split(",") if entry.strip()]


def visible():
    """The ids of the visible GPUs, as strings."""
    lists = [listed(name) for name in VARIABLES[vendor()] if name in os.environ]
    if len(lists) == 2 and lists[0] != lists[1]:
        raise ValueError(
            "Inconsistent GPU visibility env vars: "
            f"HIP_VISIBLE_DEVICES={lists[0]} vs CUDA_VISIBLE_DEVICES={lists[1]}."
        )
    if vendor() == "amd" and "ROCR_VISIBLE_DEVICES" in os.environ:
        # HIP numbers the devices that ROCr leaves.
        left = listed("ROCR_VISIBLE_DEVICES")
        return [left[int(i)] for i in lists[0] if int(i) < len(left)] if lists else left
    if lists:
        return lists[0] if len(set(lists[0])) == len(lists[0]) else []
    return [str(index) for index in range(int(os.environ.get("STANDIN_GPUS", "8")))]
