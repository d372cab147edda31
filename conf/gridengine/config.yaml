# snakemake --profile conf/gridengine. With -n it shows the submit lines. Nothing here changes a result.
executor: korch
korch-scheduler: gridengine

# Options of qsub, as your site spells them. A job that reaches its h_rt is submitted again.
# korch-all-jobs: -P speech
korch-cpu-jobs: -l h_rt=4:00:00,mem_free=2G  # add -q all.q to name a queue
korch-gpu-jobs: -l h_rt=24:00:00,mem_free=6G,gpu=1  # one GPU; or -q g.q -l gpu=1

resources: [gpu=8]  # the most GPUs at a time, over all hosts
jobs: 32  # the most steps in the queue at a time; with use_gpu=no, also the most workers
latency-wait: 60  # seconds that the shared file system may take to show a file
seconds-between-status-checks: 5  # between calls of qstat
