# shellcheck shell=bash
# The kernel for bash: an interactive shell, since only that kind outlives an interrupt or a syntax error. The agent
# types its commands, and reads the events that `src/interpreter/piped.rs` describes.

# Cells get descriptors 251 and 252 as their output. The shell's own, such as its prompts, goes nowhere.
exec 250>&0 251>&1 252>&2 >/dev/null 2>&1
set +o history +H -o errtrace
unset HISTFILE MAILCHECK TMOUT

# Leaves the cell with a status, from any depth of functions and loops.
__aenv_leave() {
    __aenv_status=$1
    builtin kill -INT $$
    # The shell acts on the signal before its next command.
    builtin :
}

# `exit` and `set -e` end the cell, and not the shell. In a subshell they are as usual.
exit() {
    local status=${1:-$?}
    [[ $BASHPID == "$$" && $status =~ ^-?[0-9]+$ ]] || builtin exit "$status"
    __aenv_leave $((status & 255))
}
__aenv_failed() {
    [[ $- != *e* || $BASHPID != "$$" ]] || { set +e && __aenv_leave "$1"; }
}

# __aenv_done STATUS ID
__aenv_done() {
    local status=${__aenv_status:-$1} failure=null
    set +e
    unset __aenv_status
    trap '{ __aenv_failed $?; } 2>/dev/null' ERR
    [[ $status == 0 ]] || failure="{\"ename\":\"ExitStatus\",\"evalue\":\"$status\"}"
    builtin printf '{"type":"done","id":"%s","failure":%s}\n' "$2" "$failure" >&250
}

# display [MEDIA_TYPE]: makes a result of standard input.
display() {
    local type=${1:-image/png} content
    if [[ ! $type =~ ^[[:alnum:].+-]+/[[:alnum:].+-]+$ ]]; then
        echo "display: '$type' is not a media type. Usage: display [MEDIA_TYPE] <FILE" >&2
        return 2
    fi
    content=$(base64 -w0) || return
    builtin printf '{"type":"file","media_type":"%s","base64":"%s"}\n' "$type" "$content" >&250
}
