"""`korch run`: Kaldi's run.pl, with a GPU of its own for each job."""

from orchestrator.base.console import say
from orchestrator.slots.commands import ArrayRunner
from orchestrator.slots.runpl import parse_arguments

USAGE = r"""usage: korch run [OPTION...] [JOB=1:N] LOG COMMAND...

Runs COMMAND in bash once for each job, with JOB replaced by the job's number and the output in LOG.
In a Kaldi recipe:  --cmd "korch run"
Kaldi's nnet3 scripts add --gpu 1 to the jobs that need a GPU; for nnet2's, give --parallel-opts "--gpu 1".

  --gpu N, -l gpu=N         lock N GPUs for each job, and name them in its CUDA_VISIBLE_DEVICES
  --jobs-per-gpu N          let up to N jobs share a GPU (default 1); it does nothing to jobs without one
  --max-jobs-run N, -tc N   run at most N jobs at once (default: what the GPUs, or else the cores, allow)
  --pick WHICH              all (default); incomplete: skip jobs whose logs show an end;
                            failed: skip only those that succeeded

A queue's other options (--mem 4G, -q all.q, -pe smp 4, -V, ...) are accepted and ignored.

example:  korch run --gpu 1 JOB=1:12 log/train.JOB.log train --part JOB \| gzip '>' out.JOB.gz"""


def main(arguments: list[str]) -> int:
    if arguments in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    array = parse_arguments(arguments)
    failed = ArrayRunner(array).run()
    if not failed:
        return 0
    first_log = array.expand(array.log, failed[0])
    if len(array.numbers) > 1:
        logs = array.expand(array.log, "*")
        say(f"{len(failed)} / {len(array.numbers)} failed, log is in {logs}; the first is {first_log}")
    else:
        hint = ". Is JOB=1:N missing before it?" if "JOB" in first_log else ""
        say(f"job failed, log is in {first_log}{hint}")
    return 1
