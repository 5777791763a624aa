#!/bin/bash
# job.sh KIND NAME MESS SECONDS [STAGE-IN OPTION...]: one job of the soak, which reports to ~/ledger/NAME.
#
#   run        scratch run, with the results declared
#   periodic   the same, saving every second
#   stage      scratch stage-in, the work, scratch stage-out
#   resident   the same, but the work is to watch its files until ~/stop exists
#   task       what srun starts on each node
set -u
kind=$1 name=$2 mess=$3 seconds=$4
shift 4
attempt=${SLURM_RESTART_COUNT:-0}
report() { echo "$1 $attempt $SLURMD_NODENAME ${*:2}" >>~/ledger/"$name"; }

# The audit works out the same bytes from the name and the size.
make_result() {
  local file=$LOCAL_SCRATCH/out/$1.$attempt
  printf "%-$2s" "$name $attempt $SLURMD_NODENAME $1" >"$file" && report made "$1" "$2"
}

look_at_files() {
  local file
  for file in "${files[@]}"; do
    [[ -e $file ]] || report deleted "$file"
  done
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
  open) chmod 777 . "$LOCAL_SCRATCH" ;;
  stray) echo stray >"/local/scratch/$USER/stray-$name" ;;
  # It escapes Slurm, and writes on while the epilog and the sweep work.
  writer) setsid -f bash -c "for n in {1..20}; do mkdir -p w/\$n && : >w/\$n/file; sleep 0.2; done" &>/dev/null ;;
  esac
}

task() {
  files=("$LOCAL_SCRATCH/canary" "$TMPDIR/canary")
  mkdir -p "$LOCAL_SCRATCH/out"
  for file in "${files[@]}"; do : >"$file"; done
  if [[ -n ${SCRATCH_IN-} ]]; then
    files+=("$SCRATCH_IN/large" "$SCRATCH_IN/small/0")
    diff --recursive ~/data "$SCRATCH_IN"
    (($? != 1 && $? != 2)) || report miscopied "$SCRATCH_IN"
  fi
  # A last checkpoint, as a training job writes one.
  trap 'trap "" TERM; look_at_files; make_result last 5000; exit 143' TERM
  report began
  make_result "first-$SLURMD_NODENAME" 300000
  make_result same 100
  (leave_a_mess)
  sleep "$seconds"
  while [[ $name == resident* && ! -e ~/stop ]]; do look_at_files; sleep 1; done
  make_result "final-$SLURMD_NODENAME" 2000
  look_at_files
}

work=(srun --quiet --ntasks-per-node=1 ~/job.sh task "$name" "$mess" "$seconds")
[[ -d $LOCAL_SCRATCH ]] || { report homeless; exit 1; }
case $kind in
task) task ;;
run) report declared; scratch run --in ~/data "$@" --out out:~/results/"$name" -- "${work[@]}" ;;
periodic) report declared; scratch run --in ~/data "$@" --out out:~/results/"$name" --every 1s -- "${work[@]}" ;;
stage | resident)
  SCRATCH_IN=$(scratch stage-in ~/data "$@") && export SCRATCH_IN && "${work[@]}" &&
    scratch stage-out out ~/results/"$name" && report declared
  ;;
esac
