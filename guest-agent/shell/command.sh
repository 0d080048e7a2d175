# shellcheck shell=bash disable=SC1090,SC1091
# A shell for a command reads this first, in place of a login. It takes variables and functions from the login files.
# Their output is dropped, and all else that they change is put back. If one ends the shell, another runs the command.

if [[ ${AENV_HOOK+set} ]]; then BASH_ENV=$AENV_HOOK; else unset BASH_ENV; fi
aenv_was=("$PWD" "$SHELLOPTS" "$BASHOPTS" "$IFS" "$@")
trap 'enable exec; umask 022; builtin cd "${aenv_was[0]}" &&
    exec "$BASH" --norc ${BASH_EXECUTION_STRING+-c "$BASH_EXECUTION_STRING" "$0" "${aenv_was[@]:4}"}' EXIT
{
    enable -n exec
    . /.aenv/profiles.sh || :
    enable exec
    trap - EXIT ERR DEBUG RETURN HUP INT QUIT TERM
    [[ $SHELLOPTS/$BASHOPTS == "${aenv_was[1]}/${aenv_was[2]}" ]] || . /.aenv/options.sh
    [[ $PWD == "${aenv_was[0]}" ]] || builtin cd "${aenv_was[0]}"
    umask 022
    disown -a
    IFS=${aenv_was[3]}
    set -- "${aenv_was[@]:4}"
    unset aenv_was AENV_HOOK
} </dev/null &>/dev/null
# Bash remembers whether the last redirected group took input, and would then not give jobs /dev/null as theirs.
{ :; } 2>&-
if [[ ${BASH_ENV-} && -r $BASH_ENV ]]; then . "$BASH_ENV"; fi
