# shellcheck shell=bash disable=SC1090,SC1091,SC2016,SC2034,SC2089,SC2090,SC2317
# A shell for a command reads this first, in place of a login. It takes variables and functions from the login files.
# Their output is dropped, and all else that they change is put back.

if [[ ${AENV_HOOK+set} ]]; then BASH_ENV=$AENV_HOOK; else unset BASH_ENV; fi
aenv_was=("$PWD" "$SHELLOPTS" "$BASHOPTS" "$IFS" "$@")
# Its redirection also makes bash forget any of input, after which jobs would not get /dev/null as theirs.
aenv_restore='{
    trap - EXIT ERR DEBUG RETURN HUP INT QUIT TERM
    enable exec
    [[ $SHELLOPTS/$BASHOPTS == "${aenv_was[1]}/${aenv_was[2]}" ]] || . /.aenv/options.sh
    [[ $PWD == "${aenv_was[0]}" ]] || builtin cd "${aenv_was[0]}"
    umask 022
    disown -a
    IFS=${aenv_was[3]}
    set -- "${aenv_was[@]:4}"
    unset aenv_was aenv_restore aenv_path AENV_HOOK
    unset -f exit id
} 2>&-'
# In a login file it only ends the reading of them, as a fatal error does.
exit() {
    [[ $BASHPID != "$$" ]] || : "${aenv_never_set?}"
    builtin exit "$@"
}
# Most profiles ask this, and starting the program would be a good part of a short command's time.
id() { if [[ $* == -u ]]; then echo "$EUID"; else command id "$@"; fi; }
enable -n exec
# This restores before the command after next. That is the user's if a login file has made bash skip the rest here.
trap 'trap "$aenv_restore" DEBUG' DEBUG
. /.aenv/profiles.sh </dev/null &>/dev/null || :
eval "${aenv_restore-}"
if [[ ${BASH_ENV-} && -r $BASH_ENV ]]; then . "$BASH_ENV"; fi
