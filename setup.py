"""setup.cfg has the metadata. This adds the one condition that no environment marker can state."""

import sysconfig

from setuptools import setup
from setuptools.config.setupcfg import read_configuration

requirements = read_configuration("setup.cfg")["options"]["install_requires"]
# kornia-rs has neither a wheel for musl, as on Alpine, nor sources. Pillow then gives the same values.
if "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or ""):
    requirements = [each for each in requirements if not each.startswith("kornia-rs")]
setup(install_requires=requirements)
