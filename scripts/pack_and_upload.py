"""Pack renders and publish them to the Hub: python scripts/pack_and_upload.py renders/ user/repo"""

import sys

from pose_shards_builder.tools.cli.main import pack_and_upload

if __name__ == "__main__":
    sys.exit(pack_and_upload())
