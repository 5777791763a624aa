# shellcheck shell=sh
# Gives an ssh session on a compute node the scratch variables of its job: the one that pam_slurm_adopt
# named, or else the user's only job here. `scratch install` overwrites this file.

# A login shell inside the job, as of `#!/bin/bash -l`, keeps the LOCAL_SCRATCH that it was started with. Other
# profiles come before and after this one, so a trap puts that back as the first command after them all begins.
# shellcheck disable=SC3028,SC3045,SC3047,SC3054
slurm_scratch_keep() {
  [ -n "${BASH_VERSION-}" ] && [ "${BASH_SOURCE[-1]}" = /etc/profile ] && [ -z "$(trap -p DEBUG)" ] || return 0
  slurm_scratch_kept=$(sed -zn 's/^LOCAL_SCRATCH=//p' /proc/$$/environ 2>/dev/null | tr -d '\0')
  [ -z "$slurm_scratch_kept" ] || trap 'if [ "${BASH_SOURCE[*]:-$0}" = "$0" ]; then
    export LOCAL_SCRATCH="$slurm_scratch_kept"; unset slurm_scratch_kept; trap - DEBUG; fi' DEBUG
}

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
  [ -n "$scratch_file" ] || return 0
  # shellcheck disable=SC3013
  if [ "${SLURM_TMPDIR-}" -ef "$scratch_directory" ]; then
    slurm_scratch_keep
    return 0
  fi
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
unset -f slurm_scratch_variables slurm_scratch_keep
unset scratch_file scratch_directory scratch_job scratch_value
