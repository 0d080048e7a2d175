# shellcheck shell=bash disable=SC1091
# An interactive shell reads this first, in place of a login. It does so only in POSIX mode, which it leaves here.

set +o posix
shopt -u inherit_errexit 2>/dev/null
if [[ ${HISTFILE-} == ~/.sh_history ]]; then HISTFILE=~/.bash_history; fi
if [[ ${AENV_HOOK+set} ]]; then ENV=$AENV_HOOK; else unset ENV; fi
unset AENV_HOOK
. /.aenv/profiles.sh
