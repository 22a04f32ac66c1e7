"""The quick recipe as a user runs it: accuracy, wall time and peak memory, over several seeds."""

import re
import resource
import tempfile
import time

from benchmarks.common import header, lit_optim, row, spread


def run(seed):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        flags = [f"--seed_everything={seed}", f"--trainer.default_root_dir={folder}"]
        output = lit_optim("fit", "--config=peptide_quick", *flags)
    return float(re.findall(r"val/seq_acc +(\S+)", output)[-1]), time.perf_counter() - start


if __name__ == "__main__":
    accuracy, seconds = zip(*map(run, range(3)), strict=True)
    memory_gib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    header("peptide_quick, 3 seeds")
    row("val/seq_acc", spread(accuracy, 3), 0.97, min(accuracy) >= 0.97)
    row("wall time, s", spread(seconds, 0), 180, max(seconds) <= 180)
    row("peak memory, GiB", f"{memory_gib:.2f}", 2, memory_gib <= 2)
