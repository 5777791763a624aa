#!/bin/bash
# workflow.sh SNAKEMAKE...: runs Snakemake for one round after another, with a pause after each.
#
# A Snakemake that is killed leaves its locks, on any filesystem, and its user must --unlock. So `phase` says
# whether it may hold any. Locks beside the phase "unlocked" are ones that it had removed.
put() { echo "$2" >"$1.new" && mv "$1.new" "$1"; }
is_locked() { compgen -G '.snakemake/locks/*' >/dev/null; }
trap 'is_ending=1' TERM

phase=$(<phase) round=$(<round)
echo "resumed round $round, $phase"
if is_locked; then
  [[ $phase == locked ]] || { echo "BAD RESUME: locks that Snakemake had removed"; exit 1; }
  "$@" --unlock
fi
until [[ ${is_ending:-} ]]; do
  put phase locked
  "$@" --cores 2 --scheduler greedy --rerun-incomplete --quiet rules -- "results/$round.txt"
  status=$?
  is_locked || put phase unlocked
  ((status == 0)) || exit "$status"
  [[ -e results/$round.txt ]] && put round $((++round)) && echo "began round $round"
  [[ ! -e ~/end-$SLURM_JOB_ID ]] || break
  sleep 1.5
done
