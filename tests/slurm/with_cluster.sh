#!/usr/bin/env bash
# Runs a command beside a one-node Slurm that listens on loopback only, and then stops it.
set -euo pipefail

home=$(mktemp -d)
chmod 755 "$home"
mkdir "$home/state" "$home/spool"
export SLURM_CONF="$home/slurm.conf"
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket=$home/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=2
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
NodeName=node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000
PartitionName=test Nodes=node Default=YES MaxTime=INFINITE
CONF

stop() {
  scancel --user=root || true
  sleep 3
  kill $(jobs -p) || true
  wait
  rm -rf "$home"
}
trap stop EXIT

head -c 128 /dev/urandom > "$home/munge.key"
chmod 600 "$home/munge.key"
munged --foreground --force --socket="$home/munge.socket" --key-file="$home/munge.key" \
  --pid-file="$home/munged.pid" --seed-file="$home/munged.seed" > "$home/munged.log" 2>&1 &
sleep 1
slurmctld -D > "$home/slurmctld.log" 2>&1 &
slurmd -D -N node > "$home/slurmd.log" 2>&1 &
if ! timeout 40 sh -c 'until sinfo -h -o %T 2> /dev/null | grep -qx idle; do sleep 1; done'; then
  tail "$home"/*.log >&2
  exit 1
fi
"$@"
