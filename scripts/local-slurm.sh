#!/usr/bin/env bash
# A real SLURM cluster on loopback, for tests: two nodes on this machine, each with 4 pretend GPUs. Needs root.
#   local-slurm.sh up DIR; export SLURM_CONF=DIR/slurm.conf; ...; local-slurm.sh down DIR
# Jobs in `test` pre-empt those in `scavenge`. PGG_SLURM_PORT moves the three ports that it takes.
set -euo pipefail
action=${1:?up or down} dir=$(realpath -m "${2:?a scratch folder}")
port=${PGG_SLURM_PORT:-16817}
export SLURM_CONF=$dir/slurm.conf

up() {
  local host
  host=$(hostname -s)
  # The daemons bind to the address of the host's name, so they get a name that is loopback.
  if [[ $(getent ahostsv4 "$host" | awk 'NR == 1 { print $1 }') != 127.0.0.1 ]]; then
    [[ $host != localhost ]] || { echo "localhost is not 127.0.0.1: fix /etc/hosts" >&2; return 1; }
    exec unshare --uts bash -c 'hostname localhost && exec bash "$@"' - "$0" up "$dir"
  fi
  mkdir -p "$dir/state" "$dir/spool-node1" "$dir/spool-node2"
  chmod 755 "$dir"
  cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$dir/munge.sock,cred_expire=5
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MinJobAge=3600
MailProg=/bin/true
GresTypes=gpu
NodeName=DEFAULT CPUs=16 RealMemory=512000 Gres=gpu:4 Features=pretend_gpus
NodeName=node1 NodeHostname=$host NodeAddr=127.0.0.1 Port=$((port + 1))
NodeName=node2 NodeHostname=$host NodeAddr=127.0.0.1 Port=$((port + 2))
PartitionName=test Nodes=ALL Default=YES PriorityTier=2 PreemptMode=OFF
PartitionName=scavenge Nodes=ALL PriorityTier=1
CONF
  for i in 0 1 2 3; do [[ -e $dir/gpu$i ]] || mknod "$dir/gpu$i" c 1 3; done
  echo "Name=gpu File=$dir/gpu[0-3]" >"$dir/gres.conf"
  mungekey -c -f -k "$dir/munge.key"
  munged --socket="$dir/munge.sock" --key-file="$dir/munge.key" --pid-file="$dir/munge.pid" \
    --log-file="$dir/munge.log" --seed-file="$dir/munge.seed"
  slurmctld -c
  slurmd -N node1
  slurmd -N node2
  for _ in {1..100}; do
    [[ $(sinfo -h -p test -o %t) == idle ]] && return
    sleep 0.2
  done
  echo "the nodes did not come up: see $dir/node1.log" >&2
  return 1
}

down() {
  [[ -f $SLURM_CONF ]] || return 0
  scancel --user=root || true
  for _ in {1..200}; do
    [[ -z $(squeue -h) ]] && break
    sleep 0.2
  done
  local pid
  for daemon in node1 node2 slurmctld munge; do
    [[ -f $dir/$daemon.pid ]] || continue
    pid=$(<"$dir/$daemon.pid")
    kill "$pid" || true
    for _ in {1..25}; do
      [[ -f $dir/$daemon.pid && -d /proc/$pid ]] || break
      sleep 0.2
    done
  done
}

case $action in
  up | down) "$action" ;;
  *) echo "usage: $0 up|down DIR" >&2; exit 2 ;;
esac
