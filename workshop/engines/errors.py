"""Why the fused engine may not start."""


class NotCompiled(Exception):
    """Its kernels are not cached, and the job is too small to wait for them."""


class ModelEdited(Exception):
    """Its kernels compute the released architecture, and model.py now computes something else."""
