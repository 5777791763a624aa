# shellcheck shell=sh
# Gives an ssh session on a compute node the scratch variables of its job: the one that pam_slurm_adopt
# named, or else the user's only job here. `scratch install` overwrites this file.

# A login shell inside the job, as of `#!/bin/bash -l`, keeps the LOCAL_SCRATCH that it was started with. Other
# profiles come before and after this one, so a trap puts that back as the first command after them all begins.
# shellcheck disable=SC2016,SC2064,SC3028,SC3044,SC3045,SC3047,SC3050,SC3054
slurm_scratch_keep() {
  # A script that reads /etc/profile itself may have chosen another value by then.
  [ -n "${BASH_VERSION-}" ] && shopt -q login_shell || return 0
  [ "${BASH_SOURCE[-1]}:${BASH_LINENO[-1]}" = /etc/profile:0 ] || return 0
  scratch_value=$(sed -zn 's/^LOCAL_SCRATCH=//p' /proc/$$/environ 2>/dev/null | tr -d '\0') || return 0
  [ -n "$scratch_value" ] || return 0
  printf -v scratch_value 'command export LOCAL_SCRATCH=%q 2>/dev/null || :' "$scratch_value"
  eval "$scratch_value"
  # Ours would replace a site's own trap, and bash hides that from a file that is being sourced.
  if grep -qs --exclude=slurm-scratch.sh '^[^#]*trap .*DEBUG' /etc/profile /etc/*bashrc /etc/profile.d/*.sh; then
    return 0
  fi
  # Unlike a command, `case` leaves $_ alone. A subshell starts no trap, so this also acts at the `unset i` that
  # follows the loop over profile.d.
  trap 'case ${BASH_SOURCE[*]:-$0}:$BASH_COMMAND in
    "$0":*) '"$scratch_value"'; trap - DEBUG ;;
    "/etc/profile:unset i"*) '"$scratch_value"' ;;
    esac' DEBUG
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
