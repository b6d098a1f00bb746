# What `submit` asks of SLURM. Copy this file, set it up for your cluster, and choose it with slurm=FILE.
# Each is also a key, as in slurm.partition=gpu. With null, these two are the cluster's defaults.
partition: null
account: null
# Lines of shell that run first in every job, such as `module load cuda`.
# They are stored with the run, so keep tokens out of them.
setup: []
# Any other sbatch options. On the command line, write 'slurm.extra=[--qos=long]'.
extra: []
# The most tasks of an array that run at once.
throttle: null

# What each task asks for. Where these are null, they follow from the models' presets.
time: null
gpus: null
cpus: null
memory_gb: null

# As in --gres=gpu:h100:8.
gpu_type: null
# Models that together need more than this are spread over nodes, with a server each.
gpus_per_node: 8
# The longest wait for those servers.
server_start_minutes: 60

# How often a task may return to the queue for each run, and how long before its time limit it stops to do so.
requeues: 10
warning_seconds: 120

# The report needs no GPU. With null, it runs in the partition of the games.
report_partition: null
report_time: "00:30:00"
report_memory_gb: 16
