#!/.aenv/bash -p
# shellcheck shell=bash
if [[ $# != 1 || $1 == -* ]]; then
    echo 'pgrep: the image has no pgrep, and this stand-in takes only: pgrep PATTERN' >&2
    exit 2
fi
status=1
for process in /proc/[0-9]*; do
    if [[ $process != /proc/$$ ]] && IFS= read -r name 2>/dev/null <"$process/comm" && [[ $name =~ $1 ]]; then
        echo "${process#/proc/}"
        status=0
    fi
done
exit "$status"
