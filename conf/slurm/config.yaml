# snakemake --profile conf/slurm. With -n it shows the submit lines. Nothing here changes a result.
executor: korch
korch-scheduler: slurm

# Options of sbatch, as your site spells them. A job that reaches its time limit is submitted again.
# korch-all-jobs: --account=speech
korch-cpu-jobs: --time=4:00:00 --mem=2G  # add --partition=NAME if the default will not do
korch-gpu-jobs: --time=24:00:00 --mem=6G --cpus-per-task=2 --gres=gpu:1  # one GPU; or --gpus=a100:1

resources: [gpu=8]  # the most GPUs at a time, over all nodes
jobs: 32  # the most steps in the queue at a time; with use_gpu=no, also the most workers
latency-wait: 60  # seconds that the shared file system may take to show a file
seconds-between-status-checks: 5  # between calls of squeue
