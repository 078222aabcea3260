"""Generated PTX is kept out of the repository, under a key of everything that decides it."""

import hashlib
import json
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".cache/witnesses"


def generated(name, witness):
    """A witness's PTX, and the description of its launch."""
    key = hashlib.sha256(witness.recipe().encode()).hexdigest()[:12]
    ptx_file, launch_file = (FOLDER / f"{name}-{key}.{suffix}" for suffix in ("ptx", "json"))
    if not launch_file.exists():
        ptx, launch = witness.generate()
        FOLDER.mkdir(parents=True, exist_ok=True)
        ptx_file.write_text(ptx)
        launch_file.write_text(json.dumps(launch))
    return ptx_file.read_text(), json.loads(launch_file.read_text())
