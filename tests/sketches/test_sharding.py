import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_sharded_rows_stay_on_their_devices():
    script = Path(__file__).with_name("on_devices.py")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
