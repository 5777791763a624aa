# shellcheck shell=sh
# Gives an ssh session on a compute node the scratch variables of its job: the one that pam_slurm_adopt
# named, or else the user's only job here. `scratch install` overwrites this file.
slurm_scratch_variables() {
  scratch_file='' scratch_directory=''
  [ -n "$(ls /run/slurm-scratch/jobs 2>/dev/null)" ] || return 0
  for scratch_job in /run/slurm-scratch/jobs/*; do
    [ "${scratch_job##*/}" = "${SLURM_JOB_ID:-${scratch_job##*/}}" ] || continue
    { IFS='=' read -r _ scratch_value <"$scratch_job"; } 2>/dev/null || continue
    # shellcheck disable=SC3067  # dash, bash, ksh, zsh and busybox all have -O.
    [ -O "$scratch_value" ] || continue
    [ "${scratch_directory:-$scratch_value}" = "$scratch_value" ] || return 0
    scratch_file=$scratch_job scratch_directory=$scratch_value
  done
  # A login shell inside the job keeps what the job has set.
  # shellcheck disable=SC3013
  [ -n "$scratch_file" ] && [ ! "${SLURM_TMPDIR-}" -ef "$scratch_directory" ] || return 0
  while IFS='=' read -r scratch_job scratch_value; do
    case $scratch_job in
    'export SLURM_TMPDIR' | 'export LOCAL_SCRATCH') export "${scratch_job#* }=$scratch_value" ;;
    # A session that is not part of the job may outlive its directory.
    'export '*) [ -z "${SLURM_JOB_ID-}" ] || export "${scratch_job#* }=$scratch_value" ;;
    esac
  done <<END
$(SLURM_JOB_ID=${scratch_file##*/} SLURM_RESTART_COUNT='' /etc/slurm-scratch/hooks/task-prolog --alone 2>/dev/null)
END
  # slurmd reads the profile for `sbatch --export=NONE` or `--export=ALL,X=1`. This tells the task prolog.
  export SLURM_SCRATCH_PROFILE=1
}
slurm_scratch_variables
unset -f slurm_scratch_variables
unset scratch_file scratch_directory scratch_job scratch_value
