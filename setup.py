"""setup.cfg has the metadata. This adds the conditions that no environment marker can state.

They are about the machine that builds the package, which for an install from a path or a git URL is the one that runs
it. With POSE_SHARDS_PORTABLE=1, the build leaves them out, for a wheel that is installed elsewhere.
"""

import importlib.metadata
import os
import sysconfig

from setuptools import setup
from setuptools.config.setupcfg import read_configuration

# pip takes the newest `datasets` and `pandas`, and upgrades what those need even if that breaks an installed package:
# transformers 4 needs huggingface_hub below 1. So an old major version that is already installed is kept.
CAPS = {
    ("huggingface_hub", "0"): ["huggingface_hub<1"],
    ("huggingface_hub", "1"): ["huggingface_hub<2"],
    ("numpy", "1"): ["numpy<2", "pyarrow<26"],  # Later pyarrow needs numpy 2, and does not declare that.
}


def for_this_machine(requirements: list[str]) -> list[str]:
    # pip takes these folders off sys.path while it builds.
    folders = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    for (name, major), caps in CAPS.items():
        installed = importlib.metadata.distributions(name=name, path=folders)
        if any(distribution.version.startswith(major + ".") for distribution in installed):
            requirements = [*requirements, *caps]
    # kornia-rs has neither a wheel for musl, as on Alpine, nor sources. Pillow then gives the same values.
    if "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or ""):
        requirements = [requirement for requirement in requirements if not requirement.startswith("kornia-rs")]
    return requirements


declared = list(read_configuration("setup.cfg")["options"]["install_requires"])
is_portable = os.environ.get("POSE_SHARDS_PORTABLE") == "1"
setup(install_requires=declared if is_portable else for_this_machine(declared))
