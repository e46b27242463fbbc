"""setup.cfg has the metadata. This adds the conditions that no environment marker can state."""

import importlib.metadata
import sysconfig

from setuptools import setup
from setuptools.config.setupcfg import read_configuration

# pip takes the newest `datasets` and `pandas`, and upgrades what those need even if that breaks an installed package:
# transformers 4 needs huggingface_hub below 1. So an old major version that is already installed is kept.
KEEP = {
    ("huggingface_hub", "0"): ["huggingface_hub<1"],
    ("huggingface_hub", "1"): ["huggingface_hub<2"],
    ("numpy", "1"): ["numpy<2", "pyarrow<26"],  # Later pyarrow needs numpy 2, and does not declare that.
}

requirements = list(read_configuration("setup.cfg")["options"]["install_requires"])
folders = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]  # pip takes them off sys.path while it builds.
for (name, major), bounds in KEEP.items():
    if any(each.version.startswith(major + ".") for each in importlib.metadata.distributions(name=name, path=folders)):
        requirements += bounds
# kornia-rs has neither a wheel for musl, as on Alpine, nor sources. Pillow then gives the same values.
if "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or ""):
    requirements = [each for each in requirements if not each.startswith("kornia-rs")]
setup(install_requires=requirements)
