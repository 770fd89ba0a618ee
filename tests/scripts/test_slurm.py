from tests.helpers import ROOT


def test_job_gets_all_memory_and_keeps_its_log_on_requeue():
    header = (ROOT / "scripts/train.slurm").read_text().partition("\nset ")[0]  # sbatch stops at the first command
    options = {line.removeprefix("#SBATCH ") for line in header.splitlines()}
    assert {"--mem=0", "--requeue", "--open-mode=append"} <= options
