# shellcheck shell=bash
# Completes commands and options, which it reads from `scratch --help`. `scratch install` overwrites this file.
_slurm_scratch() {
  local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} word help words
  local command=("${COMP_WORDS[0]}")
  COMPREPLY=()
  help=$("${command[@]}" --help 2>/dev/null)
  for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    [[ $word != -- ]] || return 0
    if [[ $help == *$'\nCommands:'*$'\n  '"$word "* ]]; then
      command+=("$word")
      help=$("${command[@]}" --help 2>/dev/null)
    fi
  done
  if [[ $help =~ $'\n  '"$previous "[\<[]([a-z|]+\|[a-z]+) ]]; then
    words=${BASH_REMATCH[1]//|/ }
  elif [[ $current == -* ]]; then
    words=$(sed -nE '/^Options:/,/^$/s/^  (-., )?(--[a-z][a-z0-9-]*).*/\2/p' <<<"$help")
  else
    words=$(sed -nE '/^Commands:/,/^$/s/^  ([a-z][a-z-]*).*/\1/p' <<<"$help")
  fi
  for word in $words; do
    [[ $word != "$current"* ]] || COMPREPLY+=("$word")
  done
}
# With no word to offer, bash completes a file's name.
complete -o default -F _slurm_scratch scratch slurm-scratch
