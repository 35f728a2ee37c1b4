"""Draws docs/dashboard.svg: runs some kernels in tmux, and keeps the screen at half time.

python docs/draw_dashboard.py
"""

import io
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from rich.console import Console
from rich.text import Text

COLUMNS, ROWS = 120, 36
PERCENT = 55
OPS = "relu6,sigmoid,gelu,exp,log,tanh,add,mul,sum,var,softmax,layer_norm,rms_norm,matmul,rope,cvm"
KERNELS = ("*-c", "*-opencl", "*-cuda", "*-triton", "relu6-no-upper-clamp", "sum-drops-tail")
ARGUMENTS = ["full", "faults", "--effort", "quick", "--dtype", "f16,bf16,f32", "--op", OPS]
ARGUMENTS += [word for pattern in KERNELS for word in ("-k", pattern)]


def capture(folder: str) -> str:
    def tmux(*words: str) -> str:
        command = ["tmux", "-u", "-S", f"{folder}/socket", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    run = shlex.join([sys.executable, "-m", "orchestrator", "run", *ARGUMENTS])
    tmux("new-session", "-d", "-c", folder, "-x", str(COLUMNS), "-y", str(ROWS), run)
    while True:
        screen = tmux("capture-pane", "-p", "-e")
        if (done := re.search(r"(\d+)%", screen)) and int(done[1]) >= PERCENT:
            break
        time.sleep(0.5)
    run_process = psutil.Process(int(tmux("display-message", "-p", "#{pane_pid}")))
    tmux("send-keys", "C-c")
    run_process.wait()
    return screen


def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        screen = capture(folder)
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text.from_ansi(screen.rstrip()), no_wrap=True)
    picture = console.export_svg(title="orchestrate", unique_id="dashboard")
    without_web_fonts = re.sub(r"\s*@font-face \{.*?\}", "", picture, flags=re.DOTALL)
    Path(__file__).with_name("dashboard.svg").write_text(without_web_fonts)


if __name__ == "__main__":
    main()
