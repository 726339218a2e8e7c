"""Real processes: a program of a few lines, and generate.py on a terminal."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import time

import pytest

from helpers.common import ROOT

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, rlimits or POSIX signals")


def python(code, **env):
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "2"} | env
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=400)


class Terminal:
    """generate.py on a pseudo-terminal."""

    def __init__(self, *flags):
        import pty

        settings = {"OMP_NUM_THREADS": "1", "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "LC_ALL": "C.UTF-8"}
        self.pid, self.screen = pty.fork()
        if not self.pid:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it, and so would its child
            os.execve(sys.executable, [sys.executable, str(ROOT / "generate.py"), *flags], os.environ | settings)

    def type(self, keys, until="\x1b[?2004h"):
        """By default, until the prompt begins, which is when it turns bracketed paste on."""
        os.write(self.screen, keys.encode(errors="surrogateescape"))
        shown, deadline = b"", time.monotonic() + 120
        while until.encode() not in shown:
            assert select.select([self.screen], [], [], max(0, deadline - time.monotonic()))[0], shown
            shown += os.read(self.screen, 1)
        return shown.decode(errors="replace")

    def ask(self, keys):
        meta = json.loads(re.search(r'\{"text.*\}', self.type(keys, "finish: "))[0])
        self.type("")
        return meta["prompt_ids"]
