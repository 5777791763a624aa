#!/bin/bash
# job.sh KIND NAME DEST MESS SECONDS [OPTION...]: one job of the soak, which reports to ~/ledger/NAME.
#
#   run        scratch run, with the results declared
#   periodic   the same, saving every second
#   here       scratch run --here, in DEST
#   train      scratch run --every --resume, around train.py
#   stage      scratch stage-in, the work, scratch stage-out
#   resident   the same, but the work is to watch its files until ~/stop exists
#   task       what srun starts on each node
#
# Each attempt also does its work in place, in a directory of ~/in-place/NAME, for the audit to compare.
set -u
kind=$1 name=$2 dest=$3 mess=$4 seconds=$5
shift 5
attempt=${SLURM_RESTART_COUNT:-0}
# Several jobs carry on one training.
[[ $kind != train ]] || attempt=$SLURM_JOB_ID.$attempt
in_place=~/in-place/$name/$attempt
data=~/data
[[ $* != *--group=lab* ]] || data=/home/lab/data
report() { echo "$1 $attempt $SLURMD_NODENAME ${*:2}" >>~/ledger/"$name"; }

# The audit works out the same bytes from the name and the size.
make_result() {
  local file=$out/$1.$attempt
  # As a workflow engine does: the result is a link to a file that goes with the job's directory.
  [[ $mess != links ]] || ln -sf "$TMPDIR/$1.$attempt" "$file"
  printf "%-$2s" "$name $attempt $SLURMD_NODENAME $1" >"$file" && report made "$1" "$2"
  # Of a name that all nodes have, the versions of all but the first are kept beside it.
  local ending=
  [[ $1 != same || $SLURM_PROCID == 0 ]] || ending=.$SLURMD_NODENAME
  printf "%-$2s" "$name $attempt $SLURMD_NODENAME $1" >"$in_place/$1.$attempt$ending"
}

begin_work() {
  mkdir -p old/inner empty && echo old >old/inner/file && echo begun | tee log draft doomed script kind >secret &&
    ln -s draft latest
}

# A pass of --every may have saved all that this changes.
end_work() {
  echo ended >>log && mv draft paper && ln -sfn paper latest && ln paper twin && mv old new && rm doomed kind &&
    mkdir kind && echo inside >kind/file && chmod 755 script && chmod 600 secret
}

both_ways() {
  local top
  for top in "$out" "$in_place"; do
    (mkdir -p "$top/work-$SLURMD_NODENAME.$attempt" && cd "$top/work-$SLURMD_NODENAME.$attempt" && "$1") || exit
  done
}

finish() {
  make_result "final-$SLURMD_NODENAME" 2000
  both_ways end_work
}

look_at_files() {
  local file
  for file in "${files[@]}"; do
    [[ -e $file ]] || report deleted "$file"
  done
}

# As the user might, from the login host.
edit_dest() { echo "$attempt" >>"$dest/$1" && report edited "$1"; }

# The user changes a file that the job only has a copy of and, as a rival, one that the job has changed too.
edit_beside_job() {
  local notes=notes.$attempt
  [[ $out != . ]] || { notes=notes && edit_dest settings; }
  [[ $mess != rival ]] || { echo job >>"$out/$notes" && edit_dest "$notes"; }
}

leave_a_mess() {
  mkdir "$LOCAL_SCRATCH/mess" && cd "$LOCAL_SCRATCH/mess" || return
  case $mess in
  closed) mkdir -p a/b/c && : >a/b/c/file && chmod 000 a/b/c a/b a ;;
  deep) for _ in 1 2 3; do path=$(printf 'd/%.0s' {1..700}) && mkdir -p "$path" && cd -P "$path" || return; done ;;
  many) for number in {1..1500}; do : >"$number"; done ;;
  names) touch -- $'new\nline' $'\xff\xfe' -rf '*' ' ' "$(printf 'x%.0s' {1..255})" ;;
  links) ln -s /local/home /local/scratch ~/data loop . && ln -s .. up && ln -s /local/scratch/"$USER" mine ;;
  special) mkfifo fifo && truncate -s 1T sparse && ln sparse twin ;;
  full) cat /dev/zero >large; for ((number = 0; ; number++)); do echo >$number || break; done ;;
  inodes) for ((number = 0; ; number++)); do : >$number || break; done ;;
  open) chmod 777 . "$LOCAL_SCRATCH" ;;
  stray) echo stray >"/local/scratch/$USER/stray-$name" ;;
  # It escapes Slurm, and writes on while the epilog and the sweep work.
  writer) setsid -f bash -c "for n in {1..20}; do mkdir -p w/\$n && : >w/\$n/file; sleep 0.2; done" &>/dev/null ;;
  esac
}

task() {
  # The node crashed under this job, so what was staged in has gone, as it should.
  [[ ! -e $LOCAL_SCRATCH/.scratch-rebooted ]] || { report rebooted; exit 1; }
  files=("$LOCAL_SCRATCH/canary" "$TMPDIR/canary")
  out=${SOAK_OUT:-$LOCAL_SCRATCH/out}
  mkdir -p "$out" "$in_place"
  for file in "${files[@]}"; do : >"$file"; done
  if [[ -n ${SCRATCH_IN-} ]]; then
    files+=("$SCRATCH_IN/large" "$SCRATCH_IN/small/0")
    diff --recursive "$SOAK_DATA" "$SCRATCH_IN"
    (($? != 1 && $? != 2)) || report miscopied "$SCRATCH_IN"
    [[ $SOAK_DATA == ~/data || -O $SCRATCH_IN/large ]] || report shared
  fi
  # A last checkpoint, as a training job writes one.
  trap 'trap "" TERM; look_at_files; make_result last 5000; exit 143' TERM
  report began
  make_result "first-$SLURMD_NODENAME" 300000
  # Under --here, different files of one name are a conflict.
  [[ $out == . && $mess != rival ]] || make_result same 100
  both_ways begin_work
  ((SLURM_PROCID)) || edit_beside_job
  # These leave no room for later results, and must still succeed.
  [[ $mess != @(full|inodes) ]] || finish
  (leave_a_mess)
  sleep "$seconds"
  while [[ $name == resident* && ! -e ~/stop ]]; do look_at_files; sleep 1; done
  look_at_files
  [[ $mess == @(full|inodes) ]] || finish
}

[[ $kind == task ]] || export SOAK_DATA=$data
srun=(srun --quiet --ntasks-per-node=1)
work=("${srun[@]}" ~/job.sh task "$name" "$dest" "$mess" "$seconds")
[[ -d $LOCAL_SCRATCH ]] || { report homeless; exit 1; }
case $kind in
task) task ;;
run | periodic)
  [[ $kind == run ]] || set -- "$@" --every 1s
  report declared
  scratch run --in "$data" "$@" --out "out:$dest" -- "${work[@]}" && report succeeded
  ;;
here)
  mkdir -p "$dest" && cd "$dest" && echo start >>settings && echo start >>notes && report declared &&
    SOAK_OUT=. scratch run --here "$@" -- "${work[@]}" && report succeeded
  ;;
train)
  exec &>>~/logs/"$name.$attempt"
  train=(python -IS ~/train.py)
  report declared
  # The first attempt works until it is warned, and the next one finishes.
  if [[ -n ${SOAK_GRACE-} && $attempt == *.0 ]]; then
    seconds=60
    set -- "$@" "--grace=$SOAK_GRACE"
  fi
  { [[ $dest == *.tar.zst || -e $dest/settings ]] || { mkdir -p "$dest" && echo start >>"$dest/settings"; }; } &&
    scratch run --out "ckpt:$dest" --every 1s --resume "$@" -- \
      "${srun[@]}" --kill-on-bad-exit "${train[@]}" work "$name" "$attempt" "$dest" "$seconds" &&
    "${train[@]}" verify "$name" "$attempt" "$dest"
  ;;
stage | resident)
  SCRATCH_IN=$(scratch stage-in "$data" "$@") && export SCRATCH_IN && "${work[@]}" &&
    scratch stage-out out "$dest" && report declared && report succeeded
  ;;
esac
